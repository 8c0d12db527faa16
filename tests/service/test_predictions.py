"""The prediction route: types, warnings, and the request that Swagger UI prefills."""

import csv
import io
import json

import pytest
from playwright.sync_api import expect

from tests.service.helpers import assert_problem, submit_job, wait_for_job
from tests.service.test_page import browser, page  # noqa: F401 - Fixtures.
from tests.tables import make_frame, make_regression_frame

COLUMN = "colour\N{SNOWMAN}\r\nX-Injected: 1"
ROWS = make_frame().rename({"colour": COLUMN})


@pytest.fixture(scope="module")
def route(client):
    ROWS.with_columns(label=ROWS["label"] == "c1").write_parquet(content := io.BytesIO())
    dataset = client.post("/v1/datasets", files={"file": ("t.parquet", content.getvalue())}).json()
    job = wait_for_job(client, submit_job(client, dataset["id"], kind="train", learner="lda"))
    return f"/v1/models/{job['model_id']}/predictions"


def test_json_has_typed_labels_and_kept_values(client, route):
    rows = [{"id": 2**60 + 1, "x": 3.125, "y": 0, "noise": None, COLUMN: "red"}]
    reply = client.post(route, json={"rows": rows, "keep": ["id", "x", "noise"]}).json()
    assert json.dumps(reply["predictions"][0]).startswith(
        '{"id": 1152921504606846977, "x": 3.125, "noise": null, "prediction": true,'
    )
    assert reply["warnings"] == []


def test_misspelled_key_is_rejected_in_a_batch(client, route):
    rows = ROWS[:2].to_dicts()
    rows[1]["nosie"] = rows[1].pop("noise")
    assert_problem(client.post(route, json=rows), 422, "row 2: 'noise'")


def test_warnings_are_in_the_json_reply_and_in_a_header_of_the_csv_reply(client, route):
    rows = ROWS.with_columns(ROWS[COLUMN].str.head(1)).to_dicts()
    [warning] = client.post(route, json=rows).json()["warnings"]
    assert repr(COLUMN) in warning
    response = client.post(route, json=rows, headers={"Accept": "text/csv"})
    assert json.loads(response.headers["Curvecast-Warnings"]) == [warning]
    assert "X-Injected" not in response.headers


def test_prefilled_options_change_nothing(client, route):
    operation = client.get("/openapi.json").json()["paths"]["/v1/models/{model_id}/predictions"]
    bodies = operation["post"]["requestBody"]["content"]
    assert list(bodies["application/json"]["example"]) == ["rows"]
    fields = bodies["multipart/form-data"]["schema"]["properties"]
    prefilled = {name: fields[name]["examples"][0] or "" for name in fields.keys() - {"file"}}
    assert set(prefilled.values()) == {""}
    files = {"file": ("new.csv", ROWS.write_csv())}
    response = client.post(route, files=files, data=prefilled)
    assert response.status_code == 200
    assert response.text == client.post(route, files=files).text
    assert "Curvecast-Warnings" not in response.headers


def test_page_shows_the_warnings_of_the_latest_file(route, page, tmp_path):  # noqa: F811
    ROWS.with_columns(ROWS["x"] + 100).write_csv(tmp_path / "shifted.csv")
    ROWS.write_csv(tmp_path / "ordinary.csv")
    page.get_by_role("link", name="Models").click()
    notes = page.locator("#models-view .note")
    for name, expected in (("shifted.csv", ["'x' is far outside"]), ("ordinary.csv", [])):
        with page.expect_download():
            page.set_input_files("#models-view input[type=file]", tmp_path / name)
        expect(notes).to_have_count(len(expected))
        expect(notes).to_contain_text(expected)


def test_regression_has_numbers_and_intervals_in_json_in_csv_and_on_the_page(
    client,
    page,  # noqa: F811
    tmp_path,
):
    (rows := make_regression_frame()).write_csv(path := tmp_path / "prices.csv")
    dataset = client.post("/v1/datasets", files={"file": ("prices.csv", path.read_bytes())}).json()
    assert dataset["dataset"]["task"] == "regression"
    job = wait_for_job(client, submit_job(client, dataset["id"], kind="train", learner="tree"))
    route = f"/v1/models/{job['model_id']}/predictions"
    [row] = client.post(route, json={"rows": rows[:1].to_dicts(), "interval": 0.9}).json()[
        "predictions"
    ]
    assert row["prediction_low"] < row["prediction"] < row["prediction_high"]
    assert client.post(f"{route}?interval=0.9", json=rows[:1].to_dicts()).json()["predictions"] == [
        row
    ]
    response = client.post(route, files={"file": path.read_bytes()}, data={"interval": 0.9})
    assert next(csv.DictReader(io.StringIO(response.text))) == {k: str(v) for k, v in row.items()}
    assert_problem(client.post(f"{route}?interval=2", json=rows[:1].to_dicts()), 422, "`interval`")

    page.goto(str(client.base_url))
    page.set_input_files("#file", path)
    expect(page.locator("#drop-hint")).to_contain_text("The task is regression.")
    page.select_option("#metric", "mae")
    expect(page.locator("#blend")).to_contain_text("mae 0.")
