"""SIGTERM keeps the best result so far, whether it reaches the command or all of its processes."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from curvecast.sdk.signals import interrupt_on_sigterm
from tests.deployments import send_signal
from tests.processes import CURVECAST, run_process, run_server, wait_until
from tests.tables import write_table

ENDLESS_LEARNER = ["--learner", "boosted_stumps", "--params", '{"n_estimators": 1000000}']


@pytest.fixture
def table(tmp_path):
    return write_table(tmp_path / "large.csv", n_rows=20_000)


def terminate_all_processes(process):
    """Signal `process` and its descendants, as Slurm does."""
    root = psutil.Process(process.pid)
    for member in (*root.children(recursive=True), root):
        send_signal(member, signal.SIGTERM)


def list_checkpoints():
    return list(Path("home").glob("data/scratch/stage-*/**/[0-9]*.curvecast"))


def wait_for_checkpoints():
    """Wait for a second checkpoint, since the first has then been reported to the command."""
    first_paths = set(wait_until(list_checkpoints))
    wait_until(lambda: set(list_checkpoints()) - first_paths)


@pytest.mark.parametrize(
    "arguments",
    [["--cores", "1"], [*ENDLESS_LEARNER, "--cores", "1"], [*ENDLESS_LEARNER, "--cores", "2"]],
    ids=["race", "one rank", "two ranks"],
)
def test_terminating_every_process_keeps_the_best_model(run, table, arguments):
    command = [CURVECAST, "train", table, *arguments, "--time", "1h", "--out", "model", "--json"]
    with run_process(command, stdout=subprocess.PIPE) as process:
        wait_for_checkpoints()
        terminate_all_processes(process)
        output = process.communicate()[0]
    assert process.returncode == 0
    assert not json.loads(output)["finished"]
    assert run("score", "model", table, "--json").json["score"] > 0.7
    assert not list(Path("home/data/scratch").iterdir())


def test_terminating_every_process_prints_the_best_candidate(run, table):
    script = (
        "import pathlib, curvecast.sdk.local as local, curvecast.cli.main as cli\n"
        "local.format_search_status = lambda _: pathlib.Path('reported').touch()\n"
        "cli.main()"
    )
    arguments = ["search", table, "--learner", "boosted_stumps", "--cores", "1", "--time", "1h"]
    command = [sys.executable, "-c", script, *arguments, "--json"]
    with run_process(command, stdout=subprocess.PIPE) as process:
        wait_until(Path("reported").exists)
        terminate_all_processes(process)
        output = process.communicate()[0]
    assert process.returncode == 0
    assert json.loads(output)["search_score"] > 0.85


def test_python_program_saves_its_model_and_then_terminates(run, table):
    script = (
        f"import curvecast; curvecast.train({str(table)!r}, learner='boosted_stumps', cores=1,"
        "params={'n_estimators': 1_000_000}, out='model')"
    )
    with run_process([sys.executable, "-c", script]) as process:
        wait_for_checkpoints()
        process.terminate()
        assert process.wait() == -signal.SIGTERM
    assert run("score", "model", table, "--json").json["score"] > 0.7


def test_terminated_client_keeps_its_result_and_leaves_no_dataset(run, table, tmp_path):
    with run_server({"CURVECAST_HOME": str(tmp_path / "server")}) as client:

        def has_progress():
            jobs = client.get("/v1/jobs", params={"status": "running"}).json()["items"]
            return jobs and jobs[0]["done"] > 2

        for arguments, score_name in (
            (["train", "--out", "model"], "validation_score"),
            (["search", "--learner", "boosted_stumps"], "search_score"),
        ):
            flags = ["--server", str(client.base_url), "--cores", "1", "--time", "1h", "--json"]
            with run_process(
                [CURVECAST, *arguments, table, *flags], stdout=subprocess.PIPE
            ) as process:
                wait_until(has_progress)
                assert client.get("/v1/datasets").json()["items"][0]["private"]
                process.terminate()
                assert json.loads(process.communicate()[0])[score_name] > 0.85
            assert process.returncode == 0
            assert client.get("/v1/datasets").json()["total"] == 0
    assert run("score", "model", table, "--json").json["score"] > 0.85


def test_only_an_uncaught_interrupt_reaches_the_previous_handler():
    calls = []
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: calls.append("previous"))
    try:
        with interrupt_on_sigterm():
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)
        assert calls == []
        with pytest.raises(KeyboardInterrupt), interrupt_on_sigterm():
            signal.raise_signal(signal.SIGTERM)
        assert calls == ["previous"]
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
