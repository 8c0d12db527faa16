"""Time the service with one and ten times the shipped store: `python -m bench.growth`.

The larger store is the shipped one copied under new keys and families. It exists only to be timed.
"""

import shutil
import time
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from bench.markdown import print_header, print_row
from bench.speed import measure_median_seconds
from curvecast.core.settings import SHIPPED_SNAPSHOT
from curvecast.metastore.models import Job, JobKind, JobStatus
from tests.deployments import ADMIN_TOKEN, run_deployment
from tests.service.helpers import upload_dataset

JOBS_PER_COPY = 2_000
KEY_COLUMNS = {
    "measured_tables": ("id", "family", "name"),
    "meta_features": ("table_id",),
    "runs": ("id", "table_id"),
    "curve_points": ("run_id",),
    "timings": ("id", "run_id"),
    "timing_points": ("timing_id",),
}


def replicate_snapshot(directory: Path, n_copies: int) -> None:
    """Write a snapshot to `directory` that has `n_copies` of every shipped measurement."""
    shutil.copytree(SHIPPED_SNAPSHOT, directory)
    for name, keys in KEY_COLUMNS.items():
        rows = pl.read_parquet(path := directory / f"{name}.parquet")
        copies = (
            rows.with_columns(pl.col(keys).str.slice(0, 60) + f"~{n}") for n in range(1, n_copies)
        )
        pl.concat([rows, *copies]).write_parquet(path)


def measure_service(n_copies: int) -> list[str]:
    """Return the result cells for a store with `n_copies` of the shipped one."""
    with TemporaryDirectory() as directory:
        replicate_snapshot(snapshot := Path(directory, "snapshot"), n_copies)
        with (
            run_deployment("embedded", Path(directory), snapshot=snapshot) as deployment,
            deployment.make_client(ADMIN_TOKEN) as client,
        ):
            with deployment.store.write() as session:
                fields = {"kind": JobKind.MEASURE, "cores": 1, "status": JobStatus.SUCCEEDED}
                session.add_all(Job(**fields) for _ in range(n_copies * JOBS_PER_COPY))
            form = {"dataset_id": upload_dataset(client), "cores": 2, "time_limit": 30}
            job_id = client.post("/v1/admin/retrain").json()["id"]
            while not (job := client.get(f"/v1/jobs/{job_id}").json())["finished_at"]:
                time.sleep(1)
            client.post(f"/v1/admin/selectors/{job['result']['version']}/activate")
            start, end = (datetime.fromisoformat(job[key]) for key in ("started_at", "finished_at"))
            requests = (
                lambda: client.get("/v1/jobs"),
                lambda: client.post("/v1/recommendations", data=form),
            )
            return [
                f"{job['result']['runs']:,}",
                *(f"{1000 * measure_median_seconds(request, 15):.0f}" for request in requests),
                f"{(end - start).total_seconds():.0f}",
            ]


def main() -> None:
    print_header("Store", "Runs", "A page of jobs, ms", "A recommendation, ms", "Retraining, s")
    for n_copies in (1, 10):
        print_row(f"{n_copies}x", *measure_service(n_copies))


if __name__ == "__main__":
    main()
