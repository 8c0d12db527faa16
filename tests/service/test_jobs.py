"""Jobs on the embedded default, with a real worker and real ranks."""

import json
import signal
from uuid import UUID

import psutil
import pytest

from curvecast.core.machine import count_usable_cores
from curvecast.metastore.models import Job, JobStatus
from curvecast.metastore.store import Store
from tests.processes import run_server, wait_until
from tests.service.helpers import run_end_to_end_workflow, submit_job, upload_dataset, wait_for_job

pytestmark = pytest.mark.skipif(
    count_usable_cores() < 2, reason="a job on two ranks needs two cores"
)

ENDLESS_JOB = {"learner": "boosted_stumps", "params": {"n_estimators": 100_000, "max_depth": 6}}


def list_ranks(process):
    def is_rank(child):
        try:
            arguments = child.cmdline()
        except psutil.NoSuchProcess:
            return False
        return "curvecast.runtime.program" in arguments and arguments[1] == "-P"

    return list(filter(is_rank, psutil.Process(process.pid).children(recursive=True)))


def start_endless_job(client, seed):
    dataset_id = upload_dataset(client, n_rows=30_000, seed=seed)
    job_id = submit_job(client, dataset_id, cores=2, **ENDLESS_JOB)
    wait_until(lambda: len(list_ranks(client.process)) == 2)
    return dataset_id, job_id, list_ranks(client.process)


def wait_for_exit(processes):
    def has_exited(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(has_exited, processes)), 30)


def test_full_workflow(client, admin):
    run_end_to_end_workflow(client, admin)


def test_event_stream_follows_a_job_until_it_finishes(client):
    job_id = submit_job(client, upload_dataset(client, seed=1), learners=["lda", "naive_bayes"])
    with client.stream("GET", f"/v1/jobs/{job_id}/events") as stream:
        events = [json.loads(line[5:]) for line in stream.iter_lines() if line.startswith("data:")]
    assert events[-1]["status"] == "succeeded"
    assert events[-1]["done"] == 2
    assert client.get(f"/v1/jobs/{events[0]['dataset_id']}/events").status_code == 404


def test_run_at_its_time_limit_succeeds_with_a_partial_curve(client):
    job_id = submit_job(
        client, upload_dataset(client, n_rows=30_000, seed=2), run_limit=1, **ENDLESS_JOB
    )
    assert wait_for_job(client, job_id)["result"] == {"runs": {"cut_off": 1}}
    [curve] = client.get(f"/v1/jobs/{job_id}/curves").json()["curves"]
    assert 0 < curve["points"][-1]["iteration"] < 100_000


def test_search_reports_a_hidden_score(client):
    fields = {"kind": "search", "method": "scatter", "learner": "lda", "cores": 2}
    job = wait_for_job(client, submit_job(client, upload_dataset(client, seed=6), **fields))
    assert job["status"] == "succeeded"
    assert job["done"] == job["result"]["evaluated"]
    assert job["result"]["hidden_score"] > 0.85
    assert "x" in job["result"]["columns"]


def test_cancelled_search_keeps_its_best_result(client):
    job_id = submit_job(
        client, upload_dataset(client, seed=5), kind="search", learner="boosted_stumps"
    )
    wait_for_job(client, job_id, lambda job: job["done"] > 3)
    client.post(f"/v1/jobs/{job_id}/cancel")
    job = wait_for_job(client, job_id)
    assert job["status"] == "cancelled"
    assert job["result"]["learner"] == "boosted_stumps"
    assert job["result"]["search_score"] > 0.85
    assert job["result"]["hidden_score"] is None


def test_cancel_stops_the_ranks_and_releases_the_dataset(client, home):
    dataset_id, job_id, ranks = start_endless_job(client, seed=3)
    queued_id = submit_job(client, dataset_id)
    assert client.post(f"/v1/jobs/{queued_id}/cancel").json()["status"] == "cancelled"
    assert client.delete(f"/v1/datasets/{dataset_id}").status_code == 409
    client.post(f"/v1/jobs/{job_id}/cancel")
    assert wait_for_job(client, job_id)["status"] == "cancelled"
    wait_for_exit(ranks)
    assert not list((home / "data" / "scratch").iterdir())
    assert client.delete(f"/v1/datasets/{dataset_id}").status_code == 204


def test_killing_the_worker_stops_its_ranks_and_the_job_is_retried(client):
    _, job_id, ranks = start_endless_job(client, seed=4)
    worker = next(p for p in ranks[0].parents() if p.ppid() == client.process.pid)
    worker.kill()
    wait_for_exit(ranks)
    wait_for_job(client, job_id, lambda job: job["attempt"] == 2)
    client.post(f"/v1/jobs/{job_id}/cancel")
    assert wait_for_job(client, job_id)["status"] == "cancelled"


def test_campaign_survives_a_restart_and_a_killed_server_leaves_no_process(tmp_path):
    environment = {"CURVECAST_HOME": str(tmp_path), "CURVECAST_ADMIN_TOKEN": "secret"}
    environment["CURVECAST_LEASE_SECONDS"] = "3"
    with run_server(environment) as client:
        for seed in range(3):
            upload_dataset(client, private=False, seed=seed)
        campaign_id = client.post(
            "/v1/admin/campaigns",
            json={"cores": 1, "learners": ["lda", "knn"]},
            headers={"Authorization": "Bearer secret"},
        ).json()["id"]
        assert wait_for_job(client, campaign_id, lambda job: job["done"])["total"] == 3
    with run_server(environment) as client:
        assert wait_for_job(client, campaign_id)["status"] == "succeeded"
        members = client.get("/v1/jobs", params={"campaign_id": campaign_id}).json()["items"]
        curves = [client.get(f"/v1/jobs/{job['id']}/curves").json()["curves"] for job in members]
        assert [len(job_curves) for job_curves in curves] == [2, 2, 2]
        children = psutil.Process(client.process.pid).children(recursive=True)
        client.process.kill()
        wait_for_exit(children)


def test_a_job_resumes_at_once_after_a_shutdown_and_after_its_lease_after_a_kill(tmp_path):
    environment = {"CURVECAST_HOME": str(tmp_path), "CURVECAST_LEASE_SECONDS": "3"}
    store, job_id = Store.connect(f"sqlite:///{tmp_path / 'store.sqlite'}"), None

    def get_job():
        with store.read() as session:
            return session.get_one(Job, UUID(job_id))

    for signal_number, expected_attempts, expected_status in [
        (signal.SIGTERM, (1, 0), JobStatus.QUEUED),
        (signal.SIGKILL, (2, 0), JobStatus.RUNNING),
        (signal.SIGTERM, (3, 1), JobStatus.QUEUED),
    ]:
        with run_server(environment) as client:
            job_id = job_id or start_endless_job(client, seed=7)[1]
            wait_until(lambda: len(list_ranks(client.process)) == 2)
            assert (get_job().attempt, get_job().lost_attempts) == expected_attempts
            children = psutil.Process(client.process.pid).children(recursive=True)
            client.process.send_signal(signal_number)
            wait_for_exit(children)
        assert get_job().status is expected_status


def test_cancelled_retraining_stops_and_stores_no_selector(client, admin):
    selectors = client.get("/v1/admin/selectors", headers=admin).json()
    job_id = client.post("/v1/admin/retrain", headers=admin).json()["id"]
    wait_for_job(client, job_id, lambda job: job["status"] == "running")
    client.post(f"/v1/jobs/{job_id}/cancel", headers=admin)
    assert wait_for_job(client, job_id)["status"] == "cancelled"
    assert client.get("/v1/admin/selectors", headers=admin).json() == selectors
