"""Load test with 50 concurrent clients: `python -m bench.load embedded|deployed [MINUTES]`.

Each client has its own API key, and sleeps for about a second between requests. Halfway through,
requests that exceed each limit are sent too. The server's processes run under a memory limit.
"""

import asyncio
import random
import resource
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx
import numpy as np

from bench.markdown import print_header, print_row
from tests.deployments import Deployment, run_deployment
from tests.faults import RANK_MODULE
from tests.processes import wait_until
from tests.service.helpers import make_csv_upload, submit_job, upload_dataset, wait_for_job
from tests.tables import make_frame

N_CLIENTS, MAX_MEMORY_BYTES, MAX_UPLOAD_BYTES = 50, 4 * 2**30, 50 * 2**20
UPLOAD, ROW = make_csv_upload(n_rows=1_000), make_frame().head(1).to_dicts()
TRAIN_JOB = {"kind": "train", "learner": "tree", "cores": 1}
LONG_JOB = TRAIN_JOB | {"learner": "boosted_stumps", "params": {"n_estimators": 10**6}, "cores": 2}
LIMITS = {
    "limits__max_bytes": MAX_UPLOAD_BYTES,
    "quotas__stored_bytes": 20 * 2**20,
    "quotas__requests_per_minute": 1_000,
}
ACTION_WEIGHTS = {"budget": 30, "list": 30, "predict": 33, "recommend": 4, "upload": 2, "job": 0.5}


class LoadTest:
    """Sends requests to `deployment` for `seconds`, and records the measurements."""

    def __init__(self, deployment: Deployment, seconds: float) -> None:
        self.deployment, self.seconds = deployment, seconds
        self.statuses: Counter[int] = Counter()
        self.latencies: list[float] = []
        self.health_latencies: list[float] = []
        self.memory_samples: list[tuple[float, float]] = []
        self.job_ids: list[str] = []
        self.limit_results: list[tuple[str, int, float]] = []
        # Keys with one owner share a dataset and a model, so only one model is trained.
        self.keys = [deployment.create_api_key("lab") for _ in range(N_CLIENTS)]
        with deployment.make_client(self.keys[0]) as client:
            self.dataset_id = upload_dataset(client)
            job_id = submit_job(client, self.dataset_id, **TRAIN_JOB)
            self.model_id = wait_for_job(client, job_id)["model_id"]

    async def run(self) -> None:
        self.start = time.monotonic()
        clients = (self.run_client(key, random.Random(seed)) for seed, key in enumerate(self.keys))
        await asyncio.gather(*clients, self.monitor_health(), asyncio.to_thread(self.exceed_limits))

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.start

    def make_async_client(self, key: str) -> httpx.AsyncClient:
        headers = {"Authorization": f"Bearer {key}"}
        return httpx.AsyncClient(
            base_url=self.deployment.url, headers=headers, timeout=60, trust_env=False, verify=False
        )

    async def run_client(self, key: str, rng: random.Random) -> None:
        async with self.make_async_client(key) as client:
            while self.elapsed < self.seconds:
                await asyncio.sleep(rng.uniform(0, 2))
                start = time.monotonic()
                [action] = rng.choices(list(ACTION_WEIGHTS), list(ACTION_WEIGHTS.values()))
                response = await self.send_request(client, action, rng)
                self.statuses[response.status_code] += 1
                self.latencies.append(time.monotonic() - start)

    async def send_request(
        self, client: httpx.AsyncClient, action: str, rng: random.Random
    ) -> httpx.Response:
        budget = {"cores": rng.randint(1, 8), "time_limit": rng.randint(2, 600)}
        dataset = {"dataset_id": self.dataset_id}
        match action:
            case "budget":
                return await client.post("/v1/recommendations", data=budget | dataset)
            case "recommend":
                return await client.post("/v1/recommendations", data=budget, files=UPLOAD)
            case "list":
                return await client.get(f"/v1/{rng.choice(['datasets', 'jobs', 'models'])}")
            case "predict":
                return await client.post(f"/v1/models/{self.model_id}/predictions", json=ROW)
            case "upload":
                return await client.post("/v1/datasets", files=UPLOAD)
        response = await client.post("/v1/jobs", json=TRAIN_JOB | dataset)
        if response.is_success:
            self.job_ids.append(response.json()["id"])
        return response

    async def monitor_health(self) -> None:
        async with self.make_async_client(self.keys[0]) as client:
            while self.elapsed < self.seconds:
                start = time.monotonic()
                (await client.get("/health")).raise_for_status()
                self.health_latencies.append(time.monotonic() - start)
                if len(self.health_latencies) % 25 == 0:
                    sample = self.elapsed, await asyncio.to_thread(self.measure_memory_mb)
                    self.memory_samples.append(sample)
                await asyncio.sleep(0.2)

    def measure_memory_mb(self) -> float:
        """Sum over the API, its readers and the worker. Ranks last only for a job."""
        ranks = self.deployment.find_processes(RANK_MODULE)
        services = [process for process in self.deployment.find_processes() if process not in ranks]
        return sum(p.memory_info().rss for p in services if p.is_running()) / 2**20

    def exceed_limits(self) -> None:
        """Halfway through the test, send one request that exceeds each request limit."""
        time.sleep(self.seconds / 2)
        json_headers = {"Content-Type": "application/json"}
        form_headers = {"Content-Type": "multipart/form-data; boundary=b"}
        part_header = b'--b\r\nContent-Disposition: form-data; name="file"; filename="t"\r\n\r\n'
        with self.deployment.make_client(self.deployment.create_api_key("limits")) as client:
            job = TRAIN_JOB | {"dataset_id": upload_dataset(client)}
            requests: dict[str, tuple[str, dict[str, Any]]] = {
                "A 60 MB upload without `Content-Length`": (
                    "datasets",
                    {"content": iter([part_header, *[b"1" * 2**20] * 60]), "headers": form_headers},
                ),
                "JSON of 2 MB": ("jobs", {"content": b" " * 2**21, "headers": json_headers}),
                "JSON nested 500,000 deep": (
                    "jobs",
                    {"content": b"[" * 500_000, "headers": json_headers},
                ),
                "More cores than a worker has": ("jobs", {"json": job | {"cores": 999}}),
                "A time limit above the maximum": ("jobs", {"json": job | {"time_limit": "9d"}}),
            }
            for name, (route, arguments) in requests.items():
                start = time.monotonic()
                status = client.post(f"/v1/{route}", **arguments).status_code
                self.limit_results.append((name, status, time.monotonic() - start))

    def exceed_quotas(self) -> None:
        """Exhaust each quota, and then time the cancellation of the first job, which is running."""
        deployment = self.deployment
        with deployment.make_client(deployment.create_api_key("quotas")) as client:
            job = LONG_JOB | {"dataset_id": upload_dataset(client)}
            upload = make_csv_upload(n_rows=200_000)
            requests = {
                "Too many open jobs": lambda: client.post("/v1/jobs", json=job),
                "Too many stored bytes": lambda: client.post("/v1/datasets", files=upload),
                "Too many requests": lambda: client.get("/v1/none"),
            }
            job_id = self.repeat_until_rejected(requests)[0]
            ranks = deployment.find_processes(RANK_MODULE)
        with deployment.make_client(deployment.create_api_key("quotas")) as client:
            for queued in client.get("/v1/jobs?status=queued&limit=500").json()["items"]:
                client.post(f"/v1/jobs/{queued['id']}/cancel")
            start, status = time.monotonic(), client.post(f"/v1/jobs/{job_id}/cancel").status_code
            wait_until(lambda: not deployment.find_processes(RANK_MODULE))
            name = f"Cancel, until {len(ranks)} processes exit"
            self.limit_results.append((name, status, time.monotonic() - start))

    def repeat_until_rejected(self, requests: dict[str, Callable[[], httpx.Response]]) -> list[str]:
        """Repeat each of `requests` until a 413 or a 429. Return the ids of what they created."""
        ids = []
        for name, request in requests.items():
            while (response := request()).status_code not in (413, 429):
                ids.append(response.json().get("id"))
            seconds = response.elapsed.total_seconds()
            self.limit_results.append((name, response.status_code, seconds))
        return ids


def main(kind: str, minutes: float) -> None:
    # Each child process inherits the limit.
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    with (
        TemporaryDirectory() as directory,
        run_deployment(kind, Path(directory), **LIMITS) as deployment,
    ):
        asyncio.run((test := LoadTest(deployment, 60 * minutes)).run())
        with deployment.make_client(test.keys[0]) as client:
            statuses = Counter(wait_for_job(client, job_id)["status"] for job_id in test.job_ids)
        test.exceed_quotas()
    memory = [megabytes for elapsed, megabytes in test.memory_samples if elapsed >= 60]
    latencies = np.quantile(test.latencies, [0.5, 0.99]).round(3) * 1000
    health_latencies = np.quantile(test.health_latencies, [0.5, 0.99, 1]).round(3) * 1000
    print_header("Measure", kind)
    print_row("Responses, by status", dict(test.statuses))
    print_row("Latency: median, 99th percentile, ms", latencies)
    print_row("Jobs, by status", dict(statuses))
    print_row("/health: median, 99th percentile, maximum, ms", health_latencies)
    print_row("Memory after a minute, and its maximum, MB", f"{memory[0]:.0f}, {max(memory):.0f}")
    for name, status, seconds in test.limit_results:
        print_row(name, f"{status} in {1000 * seconds:.0f} ms")


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]) if sys.argv[2:] else 5)
