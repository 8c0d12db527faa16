"""A multi-user deployment, both embedded and on PostgreSQL with Redis."""

import io
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest
from sqlalchemy import func, select

import curvecast
from curvecast.metastore.models import ApiKey, MeasuredTable
from tests.deployments import ADMIN_TOKEN, DEPLOYMENT_KINDS, run_deployment, send_signal
from tests.processes import wait_until
from tests.service.helpers import (
    assert_problem,
    make_csv_upload,
    submit_job,
    upload_dataset,
    wait_for_job,
)
from tests.tables import make_frame

SECRET_CELL = "zebra-marmalade"
RANK_PROGRAM = "curvecast.runtime.program"
QUICK_JOB = {"kind": "train", "learner": "tree"}
ENDLESS_JOB = {"kind": "train", "learner": "boosted_stumps", "params": {"n_estimators": 1_000_000}}
QUOTAS = {
    "open_jobs": 3,
    "stored_bytes": 3_000_000,
    "requests_per_minute": 1_000,
    "job_seconds": 4_000,
}


@pytest.fixture(scope="module", params=DEPLOYMENT_KINDS)
def deployment(request, tmp_path_factory):
    settings = {f"quotas__{name}": value for name, value in QUOTAS.items()}
    settings |= {"require_keys": True, "max_attempts": 2, "lease_seconds": 5, "reader_processes": 2}
    with run_deployment(
        request.param, tmp_path_factory.mktemp("deployment"), **settings
    ) as deployment:
        yield deployment
        components = list(filter(None, (deployment.api, deployment.worker)))
        for component in components:
            component.process.terminate()
        assert all(component.process.wait(30) in (0, 143) for component in components), (
            "SIGTERM must cause a clean exit"
        )


@pytest.fixture
def user(deployment, request):
    """A client whose API key has a separate owner for each test."""
    with deployment.make_client(deployment.create_api_key(request.node.name)) as client:
        yield client


def make_secret_upload():
    rows = make_frame().with_columns(pl.col("colour").replace({"red": SECRET_CELL}))
    return {"file": ("secret.csv", rows.write_csv())}


def test_resources_of_another_owner_are_not_found(deployment, user):
    dataset_id = upload_dataset(user)
    job = wait_for_job(user, submit_job(user, dataset_id, **QUICK_JOB))
    routes = [f"datasets/{dataset_id}", f"jobs/{job['id']}", f"models/{job['model_id']}"]
    dataset, job_route, model = routes
    get_routes = [
        *routes,
        f"{job_route}/curves",
        f"{job_route}/events",
        f"{model}/file",
        f"{model}/report",
    ]
    request = {"dataset_id": dataset_id, "cores": 1, "time_limit": 9}
    for key in (
        deployment.create_api_key("other"),
        deployment.create_api_key("an admin", admin=True),
    ):
        with deployment.make_client(key) as other:
            responses = [other.get(f"/v1/{route}") for route in get_routes]
            responses += [other.delete(f"/v1/{route}") for route in (dataset, model)]
            responses += [
                other.put(f"/v1/{dataset}/options", json={}),
                other.post(f"/v1/{job_route}/cancel"),
                other.post(f"/v1/{model}/predictions", json=[{"x": 1}]),
                other.post("/v1/jobs", json=QUICK_JOB | request),
                other.post("/v1/recommendations", data=request),
            ]
            assert {response.status_code for response in responses} == {404}
            totals = [
                other.get(f"/v1/{name}").json()["total"] for name in ("datasets", "jobs", "models")
            ]
            assert totals == [0, 0, 0]
    assert all(user.get(f"/v1/{route}").is_success for route in get_routes)


def test_cli_creates_and_revokes_a_key_that_is_stored_hashed(deployment):
    key = deployment.run_command("keys", "create", "ada").stdout.strip()
    with deployment.make_client(key) as ada, deployment.store.read() as session:
        assert ada.get("/v1/datasets").is_success
        assert_problem(ada.get("/v1/admin/selectors"), 403, "admin")
        row = session.scalars(select(ApiKey).filter_by(owner="ada")).one()
        assert key[-20:] not in repr(vars(row))
        assert deployment.run_command("keys", "revoke", row.id).returncode == 0
        assert_problem(ada.get("/v1/datasets"), 401, "key")
    assert_problem(deployment.client.get("/v1/datasets"), 401, "key")


def test_key_is_checked_before_the_body_is_read(deployment):
    with socket.create_connection(
        ("127.0.0.1", deployment.client.base_url.port), timeout=30
    ) as connection:
        head = "POST /v1/datasets HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000000\r\n"
        connection.sendall(f"{head}Content-Type: multipart/form-data; boundary=b\r\n\r\n".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 401")


def test_model_predicts_from_a_file_or_from_rows(user, tmp_path):
    job = wait_for_job(
        user, submit_job(user, upload_dataset(user), kind="train", time_limit=9, cores=2)
    )
    route, rows = f"/v1/models/{job['model_id']}", make_frame(50, seed=1)
    (tmp_path / "model").write_bytes(user.get(f"{route}/file").content)
    expected = curvecast.load(tmp_path / "model").predict_proba(rows)[:, 1]
    files, fields = {"file": ("new.csv", rows.write_csv(separator=";"))}, {"keep": "label"}
    from_file = pl.read_csv(
        io.StringIO(user.post(f"{route}/predictions", files=files, data=fields).text)
    )
    from_rows = user.post(f"{route}/predictions", json={"rows": rows.to_dicts(), "keep": ["label"]})
    for predicted in (from_file, pl.DataFrame(from_rows.json()["predictions"])):
        assert predicted["probability_c1"].to_numpy() == pytest.approx(expected)
        assert predicted["label"].equals(rows["label"])
    assert_problem(user.post(f"{route}/predictions", json=[{"x": 1}]), 422, "'colour'")
    assert (
        user.get(f"/v1/jobs/{job['id']}/curves").json()["tried"]
        == user.get(f"{route}/report").json()["tried"]
    )


def test_deleted_dataset_leaves_no_cell_values_in_files_logs_or_metrics(deployment, user):
    dataset_id = user.post("/v1/datasets", files=make_secret_upload()).json()["id"]
    job = wait_for_job(user, submit_job(user, dataset_id, target="colour", **QUICK_JOB))
    assert SECRET_CELL in user.get(f"/v1/models/{job['model_id']}/report").text
    assert (
        user.post("/v1/datasets", files=make_secret_upload(), data={"weight": "colour"}).status_code
        == 422
    )
    assert user.delete(f"/v1/datasets/{dataset_id}").status_code == 204
    assert user.get(f"/v1/models/{job['model_id']}").status_code == 404
    files = [
        deployment.log_file,
        *(path for path in deployment.home_directory.rglob("*") if path.is_file()),
    ]
    contents = [path.read_bytes() for path in files] + [deployment.client.get("/metrics").content]
    for secret in (SECRET_CELL, ADMIN_TOKEN, user.headers["Authorization"][-20:]):
        assert not any(secret.encode() in content for content in contents)
    lines = [
        json.loads(line) for line in deployment.log_file.read_text().splitlines() if line[:1] == "{"
    ]
    assert any(line.get("job_id") == job["id"] for line in lines)
    assert any(job["id"] in line["event"] and line["request_id"] for line in lines)


def test_private_dataset_is_excluded_from_the_meta_store(deployment, user):
    dataset_id = user.post(
        "/v1/datasets", files=make_csv_upload("mine.csv"), data={"private": True}
    ).json()["id"]
    for fields in ({"kind": "measure"}, {"kind": "train", "learn": True}):
        body = {"dataset_id": dataset_id, "cores": 1} | fields
        assert_problem(user.post("/v1/jobs", json=body), 422, "private")
    search = {"kind": "search", "method": "factorial", "learner": "tree", "folds": 1}
    assert wait_for_job(user, submit_job(user, dataset_id, **search))["status"] == "succeeded"
    with deployment.store.read() as session:
        assert not session.scalar(select(func.count()).where(MeasuredTable.name == "mine.csv"))


def list_measured_names(deployment):
    with deployment.store.read() as session:
        return set(session.scalars(select(MeasuredTable.name)))


def test_upload_is_private_until_its_owner_shares_or_measures_it(deployment, user):
    def is_private(dataset_id):
        return user.get(f"/v1/datasets/{dataset_id}").json()["private"]

    ids = {
        name: upload_dataset(
            user, private=False if name == "shared" else None, name=name, seed=seed
        )
        for seed, name in enumerate(("default", "shared", "measured", "learned"), 20)
    }
    assert [is_private(dataset_id) for dataset_id in ids.values()] == [True, False, True, True]
    search = {"kind": "search", "method": "factorial", "learner": "tree", "folds": 1}
    for name, fields in (
        ("default", search),
        ("measured", {"learner": "lda"}),
        ("learned", {"kind": "train", "max_trials": 1, "learn": True}),
    ):
        assert wait_for_job(user, submit_job(user, ids[name], **fields))["status"] == "succeeded"
    assert [is_private(dataset_id) for dataset_id in ids.values()] == [True, False, False, False]

    with deployment.make_client(ADMIN_TOKEN) as admin:
        body = {"cores": 1, "learner": "lda"}
        response = admin.post("/v1/admin/campaigns", json=body | {"dataset_ids": [ids["default"]]})
        assert_problem(response, 422, "private")
        campaign = wait_for_job(admin, admin.post("/v1/admin/campaigns", json=body).json()["id"])
        members = admin.get("/v1/jobs", params={"campaign_id": campaign["id"]}).json()["items"]
    assert {job["dataset_id"] for job in members} == {
        ids[name] for name in ids if name != "default"
    }
    assert list_measured_names(deployment) & ids.keys() == {"shared", "measured", "learned"}


def test_owner_changes_and_deletes_datasets_during_a_campaign(deployment, user):
    ids = [upload_dataset(user, private=False, n_rows=5_000, seed=seed) for seed in (30, 31, 32)]
    body = {"dataset_ids": ids, "cores": 1, "time_limit": "1h"} | ENDLESS_JOB
    del body["kind"]
    with deployment.make_client(ADMIN_TOKEN) as admin:
        campaign_id = admin.post("/v1/admin/campaigns", json=body).json()["id"]

        def find_running_member():
            filters = {"campaign_id": campaign_id, "status": "running"}
            return next(iter(admin.get("/v1/jobs", params=filters).json()["items"]), None)

        def wait_for_training():
            wait_until(lambda: deployment.find_processes(RANK_PROGRAM))
            return wait_until(find_running_member)["dataset_id"]

        ids.remove(deleted_id := wait_for_training())
        assert user.delete(f"/v1/datasets/{deleted_id}").status_code == 204
        ids.remove(changed_id := wait_for_training())
        assert user.delete(f"/v1/datasets/{ids[0]}").status_code == 204
        response = user.put(f"/v1/datasets/{changed_id}/options", json={"target": "colour"})
        assert response.json()["dataset"]["target"] == "colour"
        assert admin.get(f"/v1/jobs/{campaign_id}").json()["done"] == 3
        members = admin.get("/v1/jobs", params={"campaign_id": campaign_id}).json()["items"]
        assert [job["status"] for job in members] == ["cancelled"] * 3
    assert wait_for_job(user, submit_job(user, changed_id, **QUICK_JOB))["status"] == "succeeded"
    assert not deployment.find_processes(RANK_PROGRAM)
    assert not [path for path in deployment.list_data_files() if "scratch" in path.parts]


def test_concurrent_posts_with_one_idempotency_key_create_one_job(user):
    body, headers = (
        QUICK_JOB | {"dataset_id": upload_dataset(user), "cores": 1},
        {"Idempotency-Key": "once"},
    )
    with ThreadPoolExecutor(6) as pool:
        responses = list(
            pool.map(lambda _: user.post("/v1/jobs", json=body, headers=headers), range(6))
        )
    assert (
        len({response.json()["id"] for response in responses})
        == user.get("/v1/jobs").json()["total"]
        == 1
    )
    assert_problem(user.post("/v1/jobs", json=body | {"seed": 1}, headers=headers), 409, "Another")


def test_numbers_beyond_the_database_range_are_rejected(user):
    dataset_id, too_large = upload_dataset(user), 10**10
    lightgbm = {"learner": "lightgbm", "params": {"n_estimators": too_large}}
    member = lightgbm | {"seed": 0, "threads": 1, "iterations": [1], "power": 1, "weight": 1}
    folding = {"folds": 1, "held_share": 0.2}
    recipe = {"folding": folding, "members": [member], "power": 1, "favour": []}
    for fields, name in (
        ({"kind": "measure", **lightgbm}, "n_estimators"),
        ({"kind": "train", "recipe": recipe}, "n_estimators"),
        ({"kind": "train", "memory": "1e999"}, "memory"),
        ({"kind": "train", "seed": too_large}, "seed"),
        ({"kind": "search", "cores": too_large}, "cores"),
    ):
        response = user.post("/v1/jobs", json={"dataset_id": dataset_id, "cores": 1} | fields)
        assert_problem(response, 422, f"`{name}`")
    assert_problem(user.get("/v1/jobs", params={"offset": too_large}), 422, "`offset`")


def test_exceeded_quota_is_named_in_the_response(user):
    body = {"dataset_id": upload_dataset(user), "cores": 2} | ENDLESS_JOB
    assert_problem(user.post("/v1/jobs", json=body | {"time_limit": "2h"}), 422, "4000 s")
    nested = {"content": "[" * 100_000, "headers": {"Content-Type": "application/json"}}
    assert_problem(user.post("/v1/jobs", **nested), 422, "nested")
    assert_problem(
        user.post("/v1/datasets", files=make_csv_upload(n_rows=110_000)), 413, "3,000,000 bytes"
    )
    *accepted, rejected = [user.post("/v1/jobs", json=body) for _ in range(4)]
    assert_problem(rejected, 429, "3 jobs open")
    for response in reversed(accepted):
        user.post(f"/v1/jobs/{response.json()['id']}/cancel")

    def exceed_rate_limit():
        responses = (user.get("/v1/none") for _ in range(500))
        return next((response for response in responses if response.status_code == 429), None)

    rate_limited = wait_until(exceed_rate_limit)
    assert int(rejected.headers["Retry-After"]) >= 1
    assert int(rate_limited.headers["Retry-After"]) >= 1


def test_killed_rank_resumes_from_its_checkpoint_until_max_attempts(deployment, user):
    job_id = submit_job(user, upload_dataset(user, n_rows=20_000), **ENDLESS_JOB)

    def get_checkpoint_times():
        """Return the modification time of each checkpoint, by iteration."""
        return {
            int(path.name.partition(".")[0]): path.stat().st_mtime_ns
            for path in deployment.list_data_files()
            if path.parent.name == job_id.replace("-", "") and path.match("[0-9]*.0.curvecast")
        }

    before = wait_until(lambda: max(times := get_checkpoint_times(), default=0) >= 256 and times)
    for attempt in (1, 2):
        wait_for_job(user, job_id, lambda job, attempt=attempt: job["attempt"] == attempt)
        [rank] = wait_until(lambda: deployment.find_processes(RANK_PROGRAM))
        if attempt == 2:
            wait_until(lambda: len(get_checkpoint_times()) > len(before))
            assert get_checkpoint_times()[1] == before[1], (
                "training restarted from the first iteration"
            )
        send_signal(rank)
    job = wait_for_job(user, job_id)
    assert job["status"] == "failed"
    assert "signal 9" in job["error"]


def test_cancelled_race_retains_its_best_model(deployment, user):
    job_id = submit_job(
        user, upload_dataset(user, n_rows=20_000), kind="train", time_limit="1h", cores=2
    )
    wait_for_job(user, job_id, lambda job: job["done"] > 2)
    user.post(f"/v1/jobs/{job_id}/cancel")
    job = wait_for_job(user, job_id)
    assert job["status"] == "cancelled"
    assert job["result"]["finished"] is False
    assert user.get(f"/v1/models/{job['model_id']}").json()["summary"]["validation_score"] > 0.9
    assert not deployment.find_processes(RANK_PROGRAM)


def test_race_with_max_trials_is_reproducible(user):
    dataset_id, rows = upload_dataset(user), make_frame(50, seed=1).to_dicts()
    predictions = []
    for _ in range(2):
        job_id = submit_job(user, dataset_id, kind="train", cores=2, max_trials=3, time_limit=None)
        job = wait_for_job(user, job_id)
        assert job["status"] == "succeeded", job
        route = f"/v1/models/{job['model_id']}"
        assert len(user.get(f"{route}/report").json()["tried"]) == 3
        predictions.append(user.post(f"{route}/predictions", json=rows).json()["predictions"])
    assert predictions[0] == predictions[1]


def test_client_matches_local_calls_and_leaves_no_dataset(deployment):
    rows, key = make_frame().to_pandas(), deployment.create_api_key("client")
    with (
        curvecast.Client(deployment.url, key) as client,
        deployment.make_client(key) as http_client,
    ):
        assert client.describe(rows, ignore=["noise"]) == curvecast.describe(rows, ignore=["noise"])
        for values in ([], ["red", "1,5"]):
            assert client.describe(rows, missing_values=values) == curvecast.describe(
                rows, missing_values=values
            )
        remote = client.train(rows, learner="tree", cores=1)
        local = curvecast.train(rows, learner="tree", cores=1)
        assert (remote.predict_proba(rows) == local.predict_proba(rows)).all()
        assert client.recommend(rows, time="1m").ranking[0].fits
        client.search(rows, method="factorial", learner="tree", folds=1, cores=1)
        assert "table.parquet" not in list_measured_names(deployment)
        assert client.plan(rows, cores=2).enough.cores == 1
        for method, arguments in (
            (client.describe, {"target": "lable"}),
            (client.train, {"time": 0.01}),
        ):
            with pytest.raises(curvecast.InvalidInput, match=r"'label'|too short"):
                method(rows, **arguments)
        assert http_client.get("/v1/datasets").json()["total"] == 0
    with (
        pytest.raises(PermissionError),
        curvecast.Client(deployment.url, "wrong") as unauthorized_client,
    ):
        unauthorized_client.describe(rows)


def test_metrics_count_requests_and_jobs(deployment, user):
    wait_for_job(user, submit_job(user, upload_dataset(user), **QUICK_JOB))
    text = deployment.client.get("/metrics").text
    assert 'curvecast_jobs{kind="train",status="succeeded"}' in text
    assert 'route="/v1/jobs/{job_id}"' in text
