"""Test an installed wheel: `check_wheel.py CHECKOUT WHEEL`.

`check-wheel` runs this with the interpreter of a new environment, in a temporary directory.
"""

import csv
import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from zipfile import ZipFile

import httpx
import psutil

CURVECAST = Path(sys.executable).with_name("curvecast")
LINKED_PACKAGES = ("api", "learners", "metastore", "migrations", "workers")
GENERIC_NAMES = (*LINKED_PACKAGES, "cli", "selector", "tabular")
"""Top-level names that a user's project may define, and that curvecast 0.1.0 installed."""
INSTALL_HINT = "Python 3.14"
BUDGET = {"cores": 2, "time_limit": 600}
TIMEOUT_SECONDS = 240

RECOMMEND_SCRIPT = """\
import curvecast

print(curvecast.recommend("churn.csv", cores=2, time=600).model_dump_json())
"""


def check_wheel_contents(checkout: Path, wheel: Path) -> None:
    """Assert that `wheel` has one top-level package, with every file that `checkout` tracks."""
    with ZipFile(wheel) as archive:
        members = {name for name in archive.namelist() if ".dist-info/" not in name}
    top_level_names = {name.split("/")[0] for name in members}
    assert top_level_names == {"curvecast"}, top_level_names

    command = ["git", "-C", checkout, "ls-files", "src/curvecast", *LINKED_PACKAGES]
    expected = {
        f"curvecast/{name.removeprefix('src/curvecast/')}"
        for name in run_command(*command).stdout.splitlines()
        if (checkout / name).is_file()  # Git lists the link to a package as a file.
    }
    assert expected, "Git lists no files."
    assert expected <= members, f"Missing from the wheel: {sorted(expected - members)}"


def check_environment() -> None:
    """Assert that this is Python 3.15, without CatBoost or any of `GENERIC_NAMES`."""
    assert sys.version_info[:2] == (3, 15), sys.version
    importable = [name for name in ("catboost", *GENERIC_NAMES) if find_spec(name)]
    assert not importable, f"Unexpectedly importable: {importable}"


def write_decoys(project: Path, import_log: Path) -> None:
    """Write modules named `GENERIC_NAMES` in `project`, which log their import and then fail."""
    # The log also detects an import whose error is caught, or that occurs in a child process.
    source = (
        f"with open({str(import_log)!r}, 'a') as log:\n"
        "    print(__file__, file=log)\n"
        "raise RuntimeError(f'The decoy {__file__} was imported.')\n"
    )
    (project / "migrations" / "versions").mkdir(parents=True)
    modules = [f"{name}.py" for name in GENERIC_NAMES if name != "migrations"]
    for name in (*modules, "migrations/__init__.py", "migrations/env.py"):
        (project / name).write_text(source)


def check_command_line() -> None:
    """Run `example`, `recommend`, `train` and `predict`."""
    run_command(CURVECAST, "example", "churn.csv")

    recommend = [CURVECAST, "recommend", "churn.csv", "--cores", "2", "--time", "600"]
    check_install_hint(run_command(*recommend))
    check_recommendation(json.loads(run_command(*recommend, "--json").stdout))

    train = [CURVECAST, "train", "churn.csv", "--cores", "2", "--time", "10"]
    check_install_hint(run_command(*train, "--out", "churn.curvecast", "--report", "report.json"))
    learners = {trial["learner"] for trial in json.loads(Path("report.json").read_text())["tried"]}
    assert learners, "The race has no trials."
    assert "catboost" not in learners, learners

    run_command(CURVECAST, "predict", "churn.curvecast", "churn.csv", "--out", "predictions.csv")
    with Path("churn.csv").open() as rows, Path("predictions.csv").open() as predictions:
        for _, prediction in zip(csv.DictReader(rows), csv.DictReader(predictions), strict=True):
            assert prediction["prediction"], prediction


def check_library(home: Path) -> None:
    """Call `curvecast.recommend` from a script, with a store in `home` for it to migrate."""
    run_command(CURVECAST, "migrate")
    assert (home / "store.sqlite").is_file(), f"There is no store in {home}."
    Path("script.py").write_text(RECOMMEND_SCRIPT)
    check_recommendation(json.loads(run_command(sys.executable, "script.py").stdout))


def check_server() -> None:
    """Request the web page and one recommendation from `curvecast serve`."""
    with subprocess.Popen([CURVECAST, "serve", "--port", "0"]) as server:
        try:
            url = f"http://127.0.0.1:{wait_for_port(server)}"
            with httpx.Client(base_url=url, timeout=TIMEOUT_SECONDS, trust_env=False) as client:
                client.get("/").raise_for_status()
                files = {"file": ("churn.csv", Path("churn.csv").read_bytes())}
                response = client.post("/v1/recommendations", files=files, data=BUDGET)
            assert response.status_code == 200, response.text
            check_recommendation(response.json())
        finally:
            server.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.wait(30)
            server.kill()


def check_recommendation(recommendation: dict) -> None:
    """Assert that `recommendation` omits CatBoost, and has one warning on how to install it."""
    learners = {entry["learner"] for entry in recommendation["ranking"]}
    assert {"lightgbm", "xgboost"} <= learners, learners
    assert "catboost" not in learners, learners
    warnings = recommendation["warnings"]
    assert " ".join(warnings).count(INSTALL_HINT) == 1, warnings


def check_install_hint(result: subprocess.CompletedProcess[str]) -> None:
    """Assert that `result` has the install hint once, and no result for CatBoost."""
    output = f"{result.stdout}\n{result.stderr}"
    # A message may be wrapped at any space.
    assert " ".join(output.split()).count(INSTALL_HINT) == 1, output
    assert "catboost" not in result.stdout.lower(), output


def run_command(*command: str | Path) -> subprocess.CompletedProcess[str]:
    """Run `command`, assert that it succeeds and return its captured output."""
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert result.returncode == 0, f"{command} failed:\n{result.stdout}{result.stderr}"
    return result


def wait_for_port(server: subprocess.Popen[bytes]) -> int:
    """Return the port that the system assigned to `server`, once it is listening."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        for connection in psutil.Process(server.pid).net_connections("tcp"):
            if connection.status == psutil.CONN_LISTEN:
                return connection.laddr.port
        time.sleep(0.1)
    raise AssertionError(f"The server is not listening. Its exit code is {server.returncode}.")


def main(checkout: Path, wheel: Path) -> None:
    check_wheel_contents(checkout, wheel)
    check_environment()

    project, home, import_log = (Path.cwd() / name for name in ("project", "home", "imports.log"))
    write_decoys(project, import_log)
    os.chdir(project)
    for name in [name for name in os.environ if name.startswith("CURVECAST_")]:
        del os.environ[name]
    # With PYTHONPATH, the decoys are also importable by console scripts and child processes.
    os.environ.update(CURVECAST_HOME=str(home), PYTHONPATH=str(project))
    check_command_line()
    check_library(home)
    check_server()
    assert not import_log.exists(), f"Decoys were imported:\n{import_log.read_text()}"
    print(f"{wheel.name} passed on Python 3.15.")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
