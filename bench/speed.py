"""Time every feature through HTTP, the command line and Python: `python -m bench.speed`."""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import httpx
import numpy as np
import polars as pl

import curvecast
from bench.markdown import print_header, print_row
from tests.processes import CURVECAST, run_server
from tests.service.helpers import submit_job, wait_for_job

# Rows, numeric columns, nominal columns, classes.
TABLES = {
    "tiny": (1_000, 6, 2, 2),
    "ordinary": (10_000, 50, 0, 2),
    "tall": (1_000_000, 24, 4, 2),
    "wide": (400, 10_000, 0, 2),
}
BUDGET = {"cores": 2, "time_limit": 30}
RACE_SECONDS, SEARCH_SECONDS = {"tiny": 5, "ordinary": 5, "tall": 10, "wide": 10}, 12
Action = Callable[[], object]


class Feature(NamedTuple):
    """A feature's call through each interface, or None where it has none."""

    name: str
    http: Action | None = None
    command: Action | None = None
    python: Action | None = None


def write_table(path: Path, n_rows: int, n_numeric: int, n_nominal: int, n_classes: int) -> None:
    rng = np.random.default_rng(0)
    numeric = rng.normal(size=(n_rows, n_numeric)).round(5)
    levels = np.array([f"level {i}" for i in range(12)])
    nominal = {f"kind_{i}": rng.choice(levels, n_rows) for i in range(n_nominal)}
    logits = numeric[:, :6] @ rng.normal(size=(6, n_classes)) + rng.gumbel(size=(n_rows, n_classes))
    pl.from_numpy(numeric).with_columns(**nominal, label=logits.argmax(axis=1)).write_csv(path)


def measure_median_seconds(action: Action, repeats: int) -> float:
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def post_file(client: httpx.Client, route: str, path: Path, **fields: object) -> httpx.Response:
    with path.open("rb") as file:
        return client.post(f"/v1/{route}", files={"file": file}, data=fields).raise_for_status()


def make_command(*arguments: object) -> Action:
    command = [CURVECAST, *map(str, arguments)]
    return partial(subprocess.run, command, check=True, capture_output=True)


def iter_features(client: httpx.Client, path: Path, time_limit: int) -> Iterator[Feature]:
    """Yield the features on the table at `path`. The caller must run each before taking the next.

    Predictions and scores use the model from the race of `time_limit` seconds.
    """
    dataset_id = post_file(client, "datasets", path).json()["id"]
    model_path, jobs = path.with_name("model"), []

    def run_job(**fields: object) -> None:
        jobs.append(wait_for_job(client, submit_job(client, dataset_id, cores=2, **fields)))

    yield Feature(
        "describe",
        partial(post_file, client, "descriptions", path),
        make_command("describe", path),
        partial(curvecast.describe, path),
    )
    for name, route in (("recommend", "recommendations"), ("plan", "plans")):
        yield Feature(
            name,
            partial(post_file, client, route, path, **BUDGET),
            make_command(name, path),
            partial(getattr(curvecast, name), path),
        )
    yield Feature(
        "recommend, no pilots",
        partial(post_file, client, "recommendations", path, **BUDGET, pilot_time=0),
        make_command("recommend", path, "--pilot-time", 0),
        partial(curvecast.recommend, path, pilot_time=0),
    )
    form = BUDGET | {"dataset_id": dataset_id}
    yield Feature("a new budget", http=partial(client.post, "/v1/recommendations", data=form))
    yield Feature(
        "train one tree",
        partial(run_job, kind="train", learner="tree"),
        make_command("train", path, "--learner", "tree", "--out", model_path),
        partial(curvecast.train, path, learner="tree"),
    )
    yield Feature(
        f"train, {time_limit} s",
        partial(run_job, kind="train", time_limit=time_limit),
        make_command("train", path, "--time", time_limit, "--out", model_path),
        partial(curvecast.train, path, time=time_limit),
    )
    model, route = curvecast.load(model_path), f"models/{jobs[-1]['model_id']}/predictions"
    yield Feature(
        "predict",
        partial(post_file, client, route, path),
        make_command("predict", model_path, path, "--out", path.with_name("out.csv")),
        partial(model.predict_proba, path),
    )
    yield Feature(
        "score", command=make_command("score", model_path, path), python=partial(model.score, path)
    )
    yield Feature(
        f"search, {SEARCH_SECONDS} s",
        partial(run_job, kind="search", time_limit=SEARCH_SECONDS),
        make_command("search", path, "--time", SEARCH_SECONDS),
        partial(curvecast.search, path, time=SEARCH_SECONDS),
    )
    row = pl.read_csv(path, n_rows=1).to_dicts()
    yield Feature(
        "predict one row",
        http=partial(client.post, f"/v1/{route}", json=row),
        python=partial(model.predict, row),
    )


def measure_startup_times(home: Path) -> dict[str, float]:
    def time_server(**environment: str) -> float:
        start = time.perf_counter()
        with run_server({"CURVECAST_HOME": str(home)} | environment):
            return time.perf_counter() - start

    run_import = partial(subprocess.run, [sys.executable, "-c", "import curvecast"], check=True)
    return {
        "curvecast --help": measure_median_seconds(make_command("--help"), 5),
        "import curvecast": measure_median_seconds(run_import, 5),
        "serve, the first time": time_server(NUMBA_CACHE_DIR=str(home / "kernels")),
        "serve": time_server(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(TABLES), help=", ".join(TABLES))
    parser.add_argument("--forecasts", action="store_true", help="skip what needs training")
    arguments = parser.parse_args()
    with TemporaryDirectory() as directory:
        os.environ["CURVECAST_HOME"] = f"{directory}/home"
        startup_times, rows = measure_startup_times(Path(directory, "home")), []
        with run_server({}) as client:
            time.sleep(4)  # The worker is still importing its learners.
            for table in arguments.tables:
                write_table(path := Path(directory, "table.csv"), *TABLES[table])
                for name, *actions in iter_features(client, path, RACE_SECONDS[table]):
                    if arguments.forecasts and name.startswith("train"):
                        break
                    is_slow = name.startswith(("train", "search")) or table in ("tall", "wide")
                    repeats = 21 if name.endswith(("row", "budget")) else 1 if is_slow else 3
                    cells = [
                        f"{measure_median_seconds(action, repeats):.3f}" if action else ""
                        for action in actions
                    ]
                    rows.append([table, name, *cells])
    print_header("Start", "Seconds")
    for name, seconds in startup_times.items():
        print_row(name, f"{seconds:.2f}")
    print_header("Table", "Feature", "HTTP", "Command", "Python")
    for row in rows:
        print_row(*row)


if __name__ == "__main__":
    main()
