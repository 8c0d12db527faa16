"""Requests and assertions that the tests of the HTTP service share."""

from tests.processes import wait_until
from tests.snapshots import N_TABLES
from tests.tables import make_frame


def make_csv_upload(name="table.csv", **frame_options):
    """Return the `files` of a request, with the table `make_frame(**frame_options)` as CSV."""
    return {"file": (name, make_frame(**frame_options).write_csv())}


def upload_dataset(client, private=None, **frame_options):
    """Upload a generated table and return its dataset id."""
    fields = {} if private is None else {"private": private}
    response = client.post("/v1/datasets", files=make_csv_upload(**frame_options), data=fields)
    assert response.status_code == 201, response.text
    return response.json()["id"]


def submit_job(client, dataset_id, **fields):
    """Submit a job, by default a `measure` job, and return its id."""
    body = {"kind": "measure", "dataset_id": dataset_id, "cores": 1, "time_limit": "3m"} | fields
    response = client.post("/v1/jobs", json=body)
    assert response.status_code == 202, response.text
    return response.json()["id"]


def wait_for_job(client, job_id, condition=lambda job: job["finished_at"]):
    """Poll the job `job_id` until `condition(job)`, and return it. Fail if it finishes first."""

    def get_matching_job():
        job = client.get(f"/v1/jobs/{job_id}").json()
        assert condition(job) or not job["finished_at"], job
        return job if condition(job) else None

    return wait_until(get_matching_job)


def run_end_to_end_workflow(client, admin):
    """Upload, recommend, measure on two ranks, read the curves, retrain, and roll back."""
    dataset_id = upload_dataset(client, n_rows=600)
    request = {"dataset_id": dataset_id, "cores": 2, "time_limit": "30s"}
    before = client.post("/v1/recommendations", data=request).json()
    assert before["ranking"][0]["fits"]

    job_id = submit_job(client, dataset_id, cores=2, learners=["boosted_stumps", "lightgbm"])
    job = wait_for_job(client, job_id)
    assert job["status"] == "succeeded", job
    assert job["done"] == job["total"] == 2, job
    curves = client.get(f"/v1/jobs/{job_id}/curves").json()["curves"]
    assert {(curve["learner"], curve["cores"], curve["outcome"]) for curve in curves} == {
        ("boosted_stumps", 2, "finished"),
        ("lightgbm", 2, "finished"),
    }
    for curve in curves:
        seconds = [point["seconds"] for point in curve["points"]]
        assert len(seconds) > 3
        assert seconds == sorted(seconds)
        assert curve["points"][-1]["score"] > 0.85

    retraining = client.post("/v1/admin/retrain", headers=admin)
    assert retraining.status_code == 202
    result = wait_for_job(client, retraining.json()["id"])["result"]
    new, old = client.get("/v1/admin/selectors", headers=admin).json()
    assert new["active"] == result["promoted"]
    assert old["active"] != result["promoted"]
    assert new["summary"]["tables"] == N_TABLES + 1
    client.post(f"/v1/admin/selectors/{new['version']}/activate", headers=admin)

    after = client.post("/v1/recommendations", data=request).json()
    assert before["selector_version"] == old["version"]
    assert after["selector_version"] == new["version"]
    assert after["ranking"] != before["ranking"]

    client.post(f"/v1/admin/selectors/{old['version']}/activate", headers=admin)
    assert client.post("/v1/recommendations", data=request).json() == before


def assert_problem(response, status, expected_text):
    """Assert that `response` is a problem with `status`, and `expected_text` in its detail."""
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    assert response.json()["status"] == status
    assert expected_text in response.json()["detail"]
