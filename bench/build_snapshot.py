"""Rebuild the shipped snapshot: `python -m bench.build_snapshot CORPUS HOME [PASS ...]`.

CORPUS holds the tables of one task.

It starts a service under HOME and submits `measure` jobs. The store there starts as a copy of the
shipped one and existing runs are skipped, so an interrupted build resumes. The passes `times`,
`generated` and `races` need an otherwise idle machine. The pass `ship` drops what is outdated,
retrains, and, if the selector is promoted, writes the snapshot and the predictions into the
repository.
"""

import argparse
import shutil
import signal
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
from sqlalchemy import select

from bench.campaign import PREDICTIONS_DIRECTORY
from bench.campaign.descriptions import refresh_meta_features
from bench.campaign.outdated import delete_outdated_measurements
from bench.campaign.passes import PASSES, JobStep
from bench.campaign.tables import list_corpus_tables
from bench.campaign.zero_shot import suggest_flaml_candidate
from curvecast.core.machine import count_usable_cores
from curvecast.core.settings import SHIPPED_SNAPSHOT, Settings
from curvecast.learners.candidates import load_shipped_candidates
from curvecast.metastore.bootstrap import open_store
from curvecast.metastore.models import MeasuredTable, Predictions, Run
from curvecast.metastore.predictions import export_predictions, read_predictions
from curvecast.metastore.snapshot import export_snapshot
from curvecast.metastore.store import Store
from curvecast.services.retraining import retrain_selector
from curvecast.tabular.task import Task
from tests.processes import CURVECAST, run_process, run_server


@contextmanager
def run_service(home: Path) -> Iterator[httpx.Client]:
    """Run a server and one worker per core. The core leases give a timed job the whole machine."""
    environment = {"CURVECAST_HOME": str(home), "CURVECAST_LEASE_SECONDS": "300"}
    with run_server(environment) as client, ExitStack() as workers:
        for _ in range(count_usable_cores() - 1):
            workers.enter_context(run_process([CURVECAST, "worker"], environment))
        for status in ("queued", "running"):
            for job in client.get("/v1/jobs", params={"status": status}).json()["items"]:
                client.post(f"/v1/jobs/{job['id']}/cancel")
        yield client


def run_step(client: httpx.Client, done_file: Path, step: JobStep) -> None:
    """Run `step`, and keep its dataset: deleting it would delete its runs' predictions."""
    start = time.monotonic()
    with (
        TemporaryDirectory() as directory,
        (path := step.table.write_parquet(Path(directory))).open("rb") as file,
    ):
        form = {"family": step.table.family, "pilot_time": 0, "task": step.table.task}
        upload = client.post("/v1/datasets", data=form, files={"file": (step.table.name, file)})
        dataset_id = upload.raise_for_status().json()["id"]
        shipped = [
            {"learner": name, "params": params}
            for name, params in load_shipped_candidates(step.table.task)
        ]
        if step.table.task is Task.CLASSIFICATION and "races" not in step.options:
            shipped.append(suggest_flaml_candidate(path))
        candidates = [] if "races" in step.options else shipped
    request = {"kind": "measure", "dataset_id": dataset_id, "candidates": candidates}
    request |= {"time_limit": "1d", "keep_predictions": True} | step.options
    job = client.post("/v1/jobs", json=request).raise_for_status().json()
    while job["finished_at"] is None:
        time.sleep(0.3)
        job = client.get(f"/v1/jobs/{job['id']}").json()
    result = job["error"] or job["result"]
    print(f"{step.label}: {result} in {time.monotonic() - start:.0f} s", file=sys.stderr)
    if job["status"] == "succeeded":
        with done_file.open("a") as done:
            print(step.label, file=done)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("home", type=Path)
    parser.add_argument("passes", nargs="*", default=[*PASSES, "ship"], help=", ".join(PASSES))
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    import_predictions(store := open_store(Settings(home=arguments.home)))
    if passes := [name for name in arguments.passes if name != "ship"]:
        run_passes(passes, arguments.corpus, arguments.home)
    if "ship" in arguments.passes:
        export_store(arguments.corpus, store)


def import_predictions(store: Store) -> None:
    with store.write() as session:
        run_ids = set(session.scalars(select(Run.id)))  # An earlier `ship` may have dropped some.
        for table_id in session.scalars(select(MeasuredTable.id)).all():
            for shipped in read_predictions(PREDICTIONS_DIRECTORY, table_id):
                if shipped.run_id in run_ids and session.get(Predictions, shipped.run_id) is None:
                    session.add(shipped)


def export_store(corpus: Path, store: Store) -> None:
    refresh_meta_features(store, list_corpus_tables(corpus))
    delete_outdated_measurements(store)
    print(retrained := retrain_selector(store))
    if not retrained.promoted:
        sys.exit("The new selector is worse than the active one, so nothing was written.")
    shutil.rmtree(PREDICTIONS_DIRECTORY)
    with store.read_consistent() as session:
        export_snapshot(session, SHIPPED_SNAPSHOT, zstd_level=17)  # Takes a minute, saves 20%.
        export_predictions(session, PREDICTIONS_DIRECTORY)


def run_passes(passes: list[str], corpus: Path, home: Path) -> None:
    with run_service(home) as client:
        (done_file := home / "done.txt").touch()
        done = done_file.read_text().splitlines()
        for name in passes:
            steps = [s for s in PASSES[name](list_corpus_tables(corpus)) if s.label not in done]
            is_concurrent = all(step.options.get("beside_other_work") for step in steps)
            executor = ThreadPoolExecutor(count_usable_cores() if is_concurrent else 1)
            try:
                list(executor.map(partial(run_step, client, done_file), steps))
            finally:
                executor.shutdown(wait=False, cancel_futures=True)


if __name__ == "__main__":
    main()
