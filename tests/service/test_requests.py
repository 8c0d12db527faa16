"""The synchronous routes: recommendations, datasets, errors and access control."""

import asyncio
import os
import re
import shlex
import stat
from pathlib import Path
from typing import Annotated
from uuid import uuid4

import httpx
import polars as pl
import pytest
from fastapi import FastAPI, Form

from curvecast.api.body_limit import get_form_limits
from curvecast.core.learner_specs import get_learner_specs
from curvecast.core.limits import Limits
from curvecast.metrics.metric import TASK_METRICS
from tests.processes import wait_until
from tests.service.helpers import assert_problem, make_csv_upload, upload_dataset
from tests.tables import make_frame

BUDGET = {"cores": 2, "time_limit": 30}


def post_recommendation(client, files=None, **fields):
    return client.post(
        "/v1/recommendations", files=files or make_csv_upload(), data=BUDGET | fields
    )


def list_stored_files(home):
    return sorted(path for path in (home / "data").rglob("*") if path.is_file())


def test_recommendation_ranks_every_learner_and_stores_no_file(client, home):
    before = list_stored_files(home)
    recommendation = post_recommendation(client).json()
    assert list_stored_files(home) == before
    assert recommendation["dataset"] == {
        **{"rows": 400, "columns": 4, "classes": 2},
        **{"target": "label", "target_guessed": True, "positive_class": "c1", "sampled": False},
        **{"task": "classification", "task_reason": "The target has two values."},
    }
    ranking = recommendation["ranking"]
    assert {entry["learner"] for entry in ranking} == set(get_learner_specs())
    assert [entry["rank"] for entry in ranking] == list(range(1, len(ranking) + 1))
    scores = [entry["score"]["value"] for entry in ranking if entry["fits"]]
    assert scores == sorted(scores, reverse=True)
    assert 0.85 < scores[0] <= 1
    assert sum(entry["chance_best"] for entry in ranking) == pytest.approx(1, abs=0.02)
    assert ranking[0]["seconds"]["high"] + recommendation["overhead_seconds"] <= 30
    assert post_recommendation(client).json() == recommendation


@pytest.mark.parametrize("metric", TASK_METRICS["classification"])
def test_every_metric_is_forecast_with_an_interval(client, metric):
    recommendation = post_recommendation(
        client, make_csv_upload(n_classes=3), metric=str(metric)
    ).json()
    assert recommendation["metric"] == metric
    scores = [entry["score"] for entry in recommendation["ranking"] if entry["fits"]]
    assert all(score["low"] <= score["value"] <= score["high"] for score in scores)
    values = [score["value"] for score in scores]
    assert values == sorted(values, reverse=metric.higher_is_better)


def test_infeasible_time_limit_reports_the_minimum(client):
    recommendation = post_recommendation(client, time_limit=0.01).json()
    min_seconds = recommendation["least_time_limit"]
    assert not recommendation["ranking"][0]["fits"]
    assert f"{min_seconds:g} s" in recommendation["warnings"][-1]
    assert post_recommendation(client, time_limit=min_seconds).json()["ranking"][0]["fits"]
    assert not post_recommendation(client, time_limit=min_seconds - 0.2).json()["ranking"][0][
        "fits"
    ]


def test_infeasible_memory_limit_reports_the_minimum(client):
    recommendation = post_recommendation(
        client, total_rows=50_000_000, time_limit="1d", memory="5mb"
    ).json()
    min_memory = recommendation["ranking"][0]["memory_mb"]
    assert f"{min_memory:,} MB" in recommendation["warnings"][-1]
    assert "more rows than any in the store" in recommendation["warnings"][-2]
    response = post_recommendation(
        client, total_rows=50_000_000, time_limit="1d", memory=min_memory
    )
    ranking = response.json()["ranking"]
    assert {entry["memory_mb"] for entry in ranking if entry["fits"]} == {min_memory}


def test_plan_agrees_with_the_recommendation_for_each_budget(client):
    table = {"dataset_id": upload_dataset(client), "total_rows": 3_000_000}
    limits = {"cores": 3, "time_limit": "2m", "target_score": 0.8}
    plan = client.post("/v1/plans", data=table | limits).json()
    assert {option["cores"] for option in plan["grid"]} == {1, 2, 3}
    for option in (*plan["grid"][::4], plan["enough"], plan["for_target"]):
        budget = {name: option[name] for name in BUDGET}
        first = client.post("/v1/recommendations", data=table | budget).json()["ranking"][0]
        assert first["fits"]
        assert first["code"] == option["code"]


def test_forecast_from_a_sample_scales_to_total_rows(client):
    small, large = (
        post_recommendation(client).json(),
        post_recommendation(client, total_rows=5_000_000).json(),
    )
    assert large["dataset"]["rows"] == 5_000_000
    assert all(entry["extrapolated"] for entry in large["ranking"])

    def get_first_step_seconds(recommendation):
        return {
            entry["learner"]: entry["curve"][0]["seconds"] for entry in recommendation["ranking"]
        }

    assert (
        get_first_step_seconds(large)["lightgbm"] > 20 * get_first_step_seconds(small)["lightgbm"]
    )


def test_user_input_is_shell_quoted_in_the_command(client):
    target, name = "$(touch x); 'y' --out", "-a b'$(id).csv"
    table = make_frame().rename({"label": target}).write_csv()
    arguments = shlex.split(
        post_recommendation(client, {"file": (name, table)}).json()["ranking"][0]["code"]
    )
    assert arguments[:4] == ["curvecast", "train", f"./{name}", f"--target={target}"]


def test_read_options_are_applied(client):
    fields = {"target": " COLOUR", "ignore": ["noise", "y"], "kinds": '{"label": "nominal"}'}
    dataset = client.post("/v1/datasets", files=make_csv_upload(), data=fields).json()
    assert dataset["dataset"]["target"] == "colour"
    assert dataset["dataset"]["target_guessed"] is False
    assert [column["name"] for column in dataset["columns"] if column["used"]] == ["x", "label"]
    by_id = client.post("/v1/recommendations", data=BUDGET | {"dataset_id": dataset["id"]})
    assert by_id.json() == post_recommendation(client, **fields).json()


def test_dataset_is_listed_until_it_is_deleted(client, home):
    before = list_stored_files(home)
    dataset_id = upload_dataset(client, name="../../escape.csv")
    [file] = set(list_stored_files(home)) - set(before)
    assert file.parent == home / "data" / "datasets"
    assert client.get("/v1/datasets", params={"limit": 1}).json()["items"][0]["id"] == dataset_id
    assert client.delete(f"/v1/datasets/{dataset_id}").status_code == 204
    assert list_stored_files(home) == before
    assert_problem(client.get(f"/v1/datasets/{dataset_id}"), 404, dataset_id)


@pytest.mark.parametrize("route", ["/v1/recommendations", "/v1/datasets"])
@pytest.mark.parametrize(
    ("content", "fields", "status", "expected_text"),
    [
        ("", {}, 422, "empty"),
        ("x,label\n" + "".join(f"{i},a\n" for i in range(30)), {}, 422, "'a'"),
        (make_frame().write_csv(), {"target": "lable"}, 422, "'label'"),
        (make_frame().write_csv(), {"kinds": "{"}, 422, "`kinds`"),
        (make_frame().write_csv(), {"tagret": "x"}, 422, "`tagret`"),
        ("x,y\n" + "1,2\n" * 1_000_000, {}, 413, "limit"),
    ],
    ids=["empty", "one class", "unknown target", "bad kinds", "unknown option", "too large"],
)
def test_invalid_table_is_rejected_and_not_stored(
    client, home, route, content, fields, status, expected_text
):
    files, dataset_count = list_stored_files(home), client.get("/v1/datasets").json()["total"]
    fields = fields | (BUDGET if "recommendations" in route else {})
    assert_problem(
        client.post(route, files={"file": ("t.csv", content)}, data=fields), status, expected_text
    )
    assert list_stored_files(home) == files
    assert client.get("/v1/datasets").json()["total"] == dataset_count


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("cores", value) for value in (0, -1, "two", 1.5)],
        *[("time_limit", value) for value in (0, -5, "nan", "inf", "1e999", "soon")],
        ("metric", "luck"),
    ],
)
def test_invalid_budget_is_rejected(client, field, value):
    assert_problem(post_recommendation(client, **{field: value}), 422, f"`{field}`")


@pytest.mark.parametrize(
    ("fields", "status", "expected_text"),
    [
        ({"cores": 0}, 422, "`cores`"),
        ({"cores": 9_999}, 422, "largest worker"),
        ({"time_limit": -1}, 422, "`time_limit`"),
        ({"learners": ["lightgmb"]}, 422, "'lightgbm'"),
        ({"learner": "knn", "params": {"depth": 3}}, 422, "`depth`"),
        ({"params": {"max_depth": 3}}, 422, "one learner"),
        ({"kind": "search", "method": "pray"}, 422, "`method`"),
        ({"kind": "train", "max_trials": 0}, 422, "`max_trials`"),
        ({"kind": "train", "max_trials": 3, "learner": "tree"}, 422, "`max_trials`"),
        ({"kind": "dance"}, 422, "`kind`"),
        ({"dataset_id": str(uuid4())}, 404, "no dataset"),
    ],
)
def test_invalid_job_is_rejected_and_not_stored(client, fields, status, expected_text):
    body = {"kind": "measure", "dataset_id": upload_dataset(client), **BUDGET, **fields}
    assert_problem(client.post("/v1/jobs", json=body), status, expected_text)
    assert client.get("/v1/jobs").json() == {"items": [], "total": 0}


def test_size_limit_applies_to_a_chunked_body(client):
    chunks = (b" " * 100_000 for _ in range(12))
    response = client.post("/v1/jobs", content=chunks, headers={"content-type": "application/json"})
    assert_problem(response, 413, "limit")


def test_admin_routes_require_the_generated_token(client, home, admin):
    assert stat.S_IMODE((home / "admin-token").stat().st_mode) == 0o600
    for headers in ({}, {"Authorization": "Bearer"}, {"Authorization": "Bearer wrong"}):
        assert_problem(client.post("/v1/admin/retrain", headers=headers), 401, "token")
        assert_problem(client.get("/v1/admin/selectors", headers=headers), 401, "token")
    assert client.get("/v1/admin/selectors", headers=admin).json()[0]["active"]


@pytest.mark.parametrize("headers", [{"Origin": "http://other.example"}, {"Host": "other.example"}])
def test_cross_site_request_is_rejected(client, headers):
    assert_problem(client.get("/v1/datasets", headers=headers), 403, "Cross-site")


def test_swagger_ui_uses_only_local_assets(client):
    page = client.get("/docs").text
    assets = re.findall(r'(?:src|href)="([^"]+)"', page)
    assert len(assets) >= 2
    assert all(asset.startswith("/") and client.get(asset).is_success for asset in assets)
    operation = client.get("/openapi.json").json()["paths"]["/v1/recommendations"]["post"]
    assert list(operation["requestBody"]["content"]) == ["multipart/form-data"]


def test_learners_are_listed_with_their_parameters(client):
    learners = {learner["name"]: learner for learner in client.get("/v1/learners").json()}
    assert list(learners) == list(get_learner_specs())
    assert "max_depth" in learners["tree"]["params"]["properties"]


def test_form_may_repeat_a_field_for_each_column(client):
    names = [f"extra {index}" for index in range(3_000)]
    rows = make_frame(40).select(*(pl.lit(1).alias(name) for name in names), pl.all())
    files = {"file": ("wide.csv", rows.write_csv())}
    dataset = client.post("/v1/datasets", files=files, data={"ignore": names}).json()
    assert dataset["read_options"] == {"ignore": names}
    response = client.post(
        "/v1/descriptions", data={"dataset_id": dataset["id"], "ignore": names[1:]}
    )
    assert response.status_code == 200, response.text


def test_total_size_of_form_fields_is_limited():
    app = FastAPI(form_limits=get_form_limits(Limits()))

    @app.post("/")
    def count_names(ignore: Annotated[list[str], Form()]):
        return len(ignore)

    def post_names(names):
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")
        return asyncio.run(client.post("/", files={"file": ("t.csv", "")}, data={"ignore": names}))

    assert post_names([f"column {index}" for index in range(100_000)]).json() == 100_000
    assert "exceed the limit" in post_names(["x" * 1_000_000] * 9).text


def test_upload_is_spooled_in_the_data_directory(client, home):
    def iter_body():
        yield b'--b\r\nContent-Disposition: form-data; name="file"; filename="t.csv"\r\n\r\n'
        yield make_frame(50_000).write_csv().encode()
        spool_paths.extend(wait_until(list_deleted_files, 30))
        yield b"\r\n--b--\r\n"

    def list_deleted_files():
        paths = map(os.path.realpath, Path(f"/proc/{client.process.pid}/fd").glob("*"))
        return [
            Path(path) for path in paths if path.endswith("(deleted)") and path not in inherited
        ]

    inherited = set(map(os.path.realpath, Path(f"/proc/{client.process.pid}/fd").glob("*")))
    spool_paths, headers = [], {"Content-Type": "multipart/form-data; boundary=b"}
    assert client.post("/v1/descriptions", content=iter_body(), headers=headers).status_code == 200
    assert {path.parent for path in spool_paths} == {home / "data" / "scratch"}


def test_a_stored_dataset_keeps_its_pilot_results(client, home):
    def recommend(dataset, **fields):
        return client.post(
            "/v1/recommendations", data=BUDGET | {"dataset_id": dataset["id"]} | fields
        ).json()

    upload = client.post("/v1/datasets", files=make_csv_upload(), data={"pilot_time": 0}).json()
    assert upload["pilots"] == {}
    unpiloted, piloted = recommend(upload, pilot_time=0), recommend(upload)
    assert piloted == post_recommendation(client).json() != unpiloted
    assert recommend(upload, pilot_time=0.1) not in (piloted, unpiloted)
    stored = client.get(f"/v1/datasets/{upload['id']}").json()
    assert stored["pilots"]["pilot_boosting_roc_auc"] > 0.85
    files = (home / "data" / "datasets").iterdir()
    max(files, key=lambda path: path.stat().st_mtime).write_bytes(
        b""
    )  # No reply may read it again.
    assert (recommend(upload), recommend(upload, pilot_time=0)) == (piloted, unpiloted)
    client.delete(f"/v1/datasets/{upload['id']}")
