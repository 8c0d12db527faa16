"""Inject faults into a deployment at random times while jobs run, and check its invariants."""

import os
import random
import shutil
import signal
import subprocess
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

import httpx
import psutil
from sqlalchemy import func, select

from curvecast.core.settings import Settings
from curvecast.metastore.models import Job, StoredModel
from curvecast.workers.queue import make_celery, wake_worker
from tests.deployments import run_deployment, send_signal
from tests.processes import wait_until
from tests.service.helpers import upload_dataset

LEASE_SECONDS = 2
RANK_MODULE = "curvecast.runtime.program"
STUMP_PARAMS = {"n_estimators": 2_000, "max_depth": 3}
CANDIDATES = [{"learner": "boosted_stumps", "params": STUMP_PARAMS}, {"learner": "tree"}]
JOB_REQUESTS = {
    "measure": {"kind": "measure", "candidates": CANDIDATES, "time_limit": "10m"},
    "train one": {"kind": "train", "learner": "boosted_stumps", "params": STUMP_PARAMS},
    "race": {"kind": "train", "time_limit": 9},
}


class FaultInjector:
    def __init__(self, deployment, seed, has_small_disk):
        self.deployment, self.rng, self.fault_counts = deployment, random.Random(seed), Counter()
        self.submitted_jobs, self.finished_jobs = {}, {}
        self.dataset_id = upload_dataset(deployment.client, n_rows=5_000)
        self.faults = [self.kill_rank, self.kill_mpiexec, self.kill_worker, self.kill_api]
        self.faults += [self.kill_all_processes, self.send_duplicate_messages, self.freeze_worker]
        self.faults += [self.restart_redis, self.restart_postgres] * bool(deployment.postgres)
        self.faults += [self.fill_disk] * has_small_disk

    def inject_faults(self, n_faults):
        """Inject `n_faults` faults, in rounds that have each fault once in random order."""
        while self.fault_counts.total() < n_faults:
            shuffled_faults = self.rng.sample(self.faults, len(self.faults))
            for fault in shuffled_faults[: n_faults - self.fault_counts.total()]:
                self.wait_for_process("mpiexec" if fault == self.kill_mpiexec else RANK_MODULE)
                time.sleep(self.rng.uniform(0, 1.2) * (fault != self.kill_mpiexec))
                fault()
                self.fault_counts[fault.__name__] += 1
            # Faults outpace jobs. Drain the queue, so that faults also hit newly started jobs.
            wait_until(lambda: not self.count_open_jobs())

    def wait_for_process(self, pattern):
        """Submit jobs until a process has `pattern` in its command line."""

        def find_processes():
            if self.count_open_jobs() < 2:
                self.submit_job(self.rng.choice(list(JOB_REQUESTS)))
            return self.deployment.find_processes(pattern)

        wait_until(find_processes)

    def submit_job(self, name):
        body = JOB_REQUESTS[name] | {
            "dataset_id": self.dataset_id,
            "cores": 2,
            "seed": len(self.submitted_jobs),
        }
        job = self.request_with_retry(
            "POST", "/v1/jobs", json=body, headers={"Idempotency-Key": uuid4().hex}
        )
        self.submitted_jobs[job["id"]] = name

    def count_open_jobs(self):
        jobs = self.request_with_retry("GET", "/v1/jobs?limit=500")["items"]
        for job in jobs:
            if job["id"] in self.finished_jobs or job["finished_at"]:
                assert self.finished_jobs.setdefault(job["id"], job) == job, (
                    "a finished job changed"
                )
        return sum(not job["finished_at"] for job in jobs)

    def request_with_retry(self, method, route, **request_options):
        """Return the JSON response, retrying on connection errors and on status 503."""

        def send_request():
            with suppress(httpx.TransportError):
                response = self.deployment.client.request(method, route, **request_options)
                assert response.is_success or response.status_code == 503, response.text
                return response.is_success and response.json()

        return wait_until(send_request)

    def kill_rank(self):
        self.wait_for_process(RANK_MODULE)
        ranks = [
            process
            for process in self.deployment.find_processes(RANK_MODULE)
            if process not in self.deployment.find_processes("mpiexec")
        ]
        for rank in self.rng.sample(ranks, min(len(ranks), 1)):
            send_signal(rank)

    def kill_mpiexec(self):
        time.sleep(self.rng.uniform(0, 0.8))
        for launcher in self.deployment.find_processes("mpiexec"):
            send_signal(launcher)

    def kill_worker(self):
        if self.deployment.worker:
            return self.restart_services(self.deployment.worker)
        return send_signal(wait_until(self.deployment.find_worker_process))

    def kill_api(self):
        self.restart_services(self.deployment.api)

    def kill_all_processes(self):
        for process in self.deployment.find_processes():
            send_signal(process)
        self.restart_services(*filter(None, (self.deployment.api, self.deployment.worker)))

    def send_duplicate_messages(self):
        with make_celery(Settings(**self.deployment.settings)) as celery:
            wake_worker(celery)
            wake_worker(celery)

    def freeze_worker(self):
        send_signal(worker := wait_until(self.deployment.find_worker_process), signal.SIGSTOP)
        time.sleep(LEASE_SECONDS + 2.2)  # Long enough for a sweep to reclaim the job.
        send_signal(worker, signal.SIGCONT)

    def restart_redis(self):
        self.restart_services(self.deployment.redis)

    def restart_postgres(self):
        self.restart_services(
            self.deployment.postgres, signal_number=signal.SIGQUIT
        )  # As in a crash.

    def fill_disk(self):
        filler_path = self.deployment.home_directory / "filler"
        with suppress(OSError), filler_path.open("wb", buffering=0) as file:
            os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(filler_path).free)
        time.sleep(1.5)
        filler_path.unlink()

    def restart_services(self, *services, signal_number=signal.SIGKILL):
        for service in services:
            service.stop(signal_number)
            service.start()

    def check_invariants(self):
        """Assert that every job succeeded exactly once, and left no file or process behind."""
        deployment = self.deployment
        assert self.finished_jobs.keys() == self.submitted_jobs.keys(), (
            "a job was lost or duplicated"
        )
        for job_id, name in self.submitted_jobs.items():
            job = self.finished_jobs[job_id]
            assert job["status"] == "succeeded", (name, job)
            if name == "measure":
                curves = self.request_with_retry("GET", f"/v1/jobs/{job_id}/curves")["curves"]
                assert [curve["outcome"] for curve in curves] == ["finished"] * 2, curves
                iterations = [point["iteration"] for point in curves[0]["points"]]
                assert iterations[0] == 1
                assert iterations[-1] == STUMP_PARAMS["n_estimators"]
                assert iterations == sorted(set(iterations))
            else:
                assert job["result"]["validation_score"] > 0.9
        with deployment.store.read() as session:
            model_paths = {
                deployment.home_directory / "data" / "models" / file_name
                for file_name in session.scalars(select(StoredModel.file))
            }
            self.attempt_count = session.scalar(select(func.sum(Job.attempt)))
        assert len(model_paths) == sum(name != "measure" for name in self.submitted_jobs.values())
        with suppress(AssertionError):
            wait_until(lambda: len(deployment.list_data_files()) == len(model_paths) + 1, 20)
        assert {
            path for path in deployment.list_data_files() if path.parent.name != "datasets"
        } == model_paths
        wait_until(lambda: not list_rank_commands(deployment.home_directory), 20)


def list_rank_commands(directory):
    """Return the command lines of the ranks that use `directory`, including orphaned ranks."""
    lines = (
        " ".join(process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"])
    )
    return [line for line in lines if RANK_MODULE in line and str(directory) in line]


def list_mpi_files():
    return {*Path("/dev/shm").glob("mpich*"), *Path("/tmp").glob("hydra_hwloc*")}


@contextmanager
def mount_small_disk(directory):
    """Mount a small tmpfs on `directory` if permitted, and yield whether it is mounted."""
    directory.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=600m", "curvecast-test", directory]
    is_mounted = (
        bool(shutil.which("mount")) and not subprocess.run(mount, capture_output=True).returncode
    )
    try:
        yield is_mounted
    finally:
        if is_mounted:
            subprocess.run(["umount", "--lazy", directory], check=True)


def run_fault_injection(kind, directory, n_faults=None, seed=0, excluded=()):
    """Inject `n_faults` faults (by default, each once) and return the `FaultInjector`.

    `excluded` names the faults to leave out.
    """
    initial_files, settings = (
        list_mpi_files(),
        {"lease_seconds": LEASE_SECONDS, "max_attempts": 1_000},
    )
    with (
        mount_small_disk(directory / "home") as has_small_disk,
        run_deployment(kind, directory, **settings) as deployment,
    ):
        injector = FaultInjector(deployment, seed, has_small_disk)
        injector.faults = [fault for fault in injector.faults if fault.__name__ not in excluded]
        injector.inject_faults(n_faults or len(injector.faults))
        injector.check_invariants()
        new_files = list_mpi_files() - initial_files
        # Some of the files may belong to a concurrent test, hence the long timeout.
        wait_until(lambda: not new_files & list_mpi_files(), 90)
    return injector
