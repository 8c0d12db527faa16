"""The web page in a real browser."""

import json
import shutil

import polars as pl
import pytest
from playwright.sync_api import expect, sync_playwright

import curvecast
from tests.service.helpers import upload_dataset
from tests.tables import make_frame, write_table

MARKUP = "<img src=x onerror=alert(1)>"
BROWSER_FLAGS = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=BROWSER_FLAGS)


@pytest.fixture
def page(browser, client):
    """The web page. The test fails on a script error, a dialog or a request to another origin."""
    page, violations, base_url = browser.new_page(), [], str(client.base_url)
    page.on("pageerror", violations.append)
    page.on("dialog", lambda dialog: violations.append(dialog.message) or dialog.dismiss())
    page.route(
        lambda url: url.startswith("http") and not url.startswith(base_url), violations.append
    )
    page.goto(base_url)
    yield page
    page.close()
    assert violations == []


def choose_file(page, tmp_path, rows, name="table.csv"):
    rows.write_csv(tmp_path / name)
    page.set_input_files("#file", tmp_path / name)


def test_upload_train_and_predict_with_the_keyboard(page, tmp_path):
    uploads = []
    page.on(
        "request",
        lambda request: uploads.append(request) if request.url.endswith("/datasets") else None,
    )
    rows = make_frame(1_000).rename({"x": MARKUP, "label": f"{MARKUP}!"})
    choose_file(page, tmp_path, rows, name=f"{MARKUP}.csv")
    expect(page.locator("#ranking tr.selected")).to_be_visible()
    page.get_by_text("Check the columns").press("Enter")
    expect(page.locator("#columns-table")).to_contain_text(MARKUP)
    assert page.locator("main img").count() == 0

    page.get_by_label("Use noise").press("Space")
    expect(page.locator("#columns-summary")).to_contain_text("3 used")
    for key in ("Home", "ArrowRight", "ArrowRight", "ArrowRight"):
        page.locator("#time").press(key)
    expect(page.locator("#chart")).to_contain_text("limit 10 s")
    page.locator("#ranking button").nth(2).press("Enter")
    expect(page.locator("#code-title")).to_contain_text("#3")
    assert len(uploads) == 1

    page.locator("#train").press("Enter")
    expect(page.locator("#outcome")).to_contain_text("on held-out rows")
    expect(page.locator("#chart-title")).to_have_text("Measured curves")

    def download_file(action):
        with page.expect_download() as download:
            action()
        return download.value.path()

    model, report = (
        download_file(lambda name=name: page.get_by_role("button", name=name).press("Enter"))
        for name in ("Model", "Report")
    )
    assert MARKUP not in report.read_text()
    rows.drop("noise").write_csv(new := tmp_path / "new.csv")
    predicted = download_file(lambda: page.locator("#outcome input").set_input_files(new))
    assert (
        pl.read_csv(predicted)["prediction"].to_list()
        == curvecast.load(model).predict(new).tolist()
    )

    for view, expected_text in (("Datasets", MARKUP), ("Jobs", "succeeded"), ("Models", "blend")):
        page.get_by_role("link", name=view).press("Enter")
        expect(page.locator(f"#{view.lower()}-view")).to_contain_text(expected_text)
    assert page.locator("main img").count() == 0


def test_error_is_shown_and_can_be_corrected_on_a_narrow_screen(page, tmp_path):
    page.set_viewport_size({"width": 360, "height": 740})
    choose_file(page, tmp_path, make_frame().with_columns(source=1))
    expect(page.get_by_role("alert")).to_contain_text("nothing to learn")
    page.get_by_label("Target column").fill("label")
    page.get_by_label("Target column").press("Enter")
    expect(page.locator("#chart .trace").first).to_be_attached()
    expect(page.get_by_role("alert")).to_be_hidden()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_admin_view_prompts_for_the_token(page, admin):
    page.get_by_role("link", name="Admin").click()
    page.get_by_label("API key").fill(admin["Authorization"].split()[1])
    page.get_by_label("API key").press("Enter")
    expect(page.locator("#coverage")).to_contain_text("lightgbm")
    expect(page.locator("#selectors")).to_contain_text("active")


def test_swagger_ui_authorize_button_sends_the_key(page, client, admin):
    page.goto(f"{client.base_url}/docs")
    page.get_by_role("button", name="Authorize").first.click()
    page.locator(".modal-ux input").fill(admin["Authorization"].split()[1])
    page.locator(".modal-ux .authorize").click()
    page.locator(".modal-ux .btn-done").click()
    page.locator("[data-path='/v1/admin/selectors']").click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text('"active": true')


def test_upload_is_private_unless_the_box_is_ticked(page, client, tmp_path):
    for name, is_shared in (("first.csv", False), ("second.csv", True), ("third.csv", False)):
        if is_shared:
            page.get_by_label("Share the next upload").check()
        choose_file(page, tmp_path, make_frame(), name)
        expect(page.locator("#drop-title")).to_have_text(name)
        expect(page.locator("#drop-hint")).to_contain_text("Shared" if is_shared else "Private")
        assert client.get("/v1/datasets").json()["items"][0]["private"] is not is_shared

    page.get_by_role("link", name="Datasets").click()
    page.evaluate("window.prompts = []; void (window.confirm = (text) => !prompts.push(text))")
    for name in ("second.csv", "third.csv"):
        page.get_by_role("row", name=name).get_by_role("button", name="Delete").click()
    shared_prompt, private_prompt = page.evaluate("prompts")
    assert "learning curves stay" in shared_prompt
    assert "has nothing about it" in private_prompt


def test_positive_class_and_missing_values_can_be_set(page, client, tmp_path):
    choose_file(page, tmp_path, make_frame())
    expect(page.locator("#drop-hint")).to_contain_text("The positive class is “c1”")
    page.get_by_text("How to read it").click()
    page.get_by_role("textbox", name="Positive class").fill("c0")
    page.get_by_label("Missing values").fill('red,"1,5"')
    page.get_by_role("button", name="Read again").click()
    expect(page.locator("#drop-hint")).to_contain_text("The positive class is “c0”")
    expect(page.get_by_label("Missing values")).to_have_value('red,"1,5"')
    page.locator("#target").select_option("colour")
    expect(page.get_by_role("textbox", name="Positive class")).to_have_value("")
    dataset_id = client.get("/v1/datasets").json()["items"][0]["id"]
    options = client.get(f"/v1/datasets/{dataset_id}").json()["read_options"]
    assert options == {"target": "colour", "missing_values": ["red", "1,5"]}


def execute_in_swagger(page, base_url, operation_id, dataset_id, table_path):
    """Send an operation's prefilled request, with only an id or a file added. Return its JSON."""
    page.goto(f"{base_url}/docs")
    operation = page.locator(f".opblock[id*='-{operation_id}_v1']")
    operation.locator(".opblock-summary-control").click()
    operation.get_by_role("button", name="Try it out").click()
    expect(operation.get_by_role("button", name="Execute")).to_be_visible()
    if (field := operation.locator("[data-param-name=dataset_id] input")).count():
        field.fill(dataset_id)
    if (field := operation.locator("input[type=file]")).count():
        field.set_input_files(table_path)
    if operation_id == "submit_job":
        body = operation.locator("textarea")
        body.fill(json.dumps(json.loads(body.input_value()) | {"dataset_id": dataset_id}))
    page.wait_for_timeout(500)  # Swagger UI debounces its inputs.
    with page.expect_response(lambda response: "/v1/" in response.url, timeout=60_000) as event:
        operation.get_by_role("button", name="Execute").click()
    assert event.value.ok, event.value.text()
    return event.value.json()


def test_prefilled_swagger_requests_equal_those_without_options(page, client, tmp_path):
    path = write_table(tmp_path / "table.csv")
    dataset_id, files = upload_dataset(client), {"file": (path.name, path.read_bytes())}

    def execute_operation(operation_id):
        return execute_in_swagger(page, client.base_url, operation_id, dataset_id, path)

    budget = {"cores": 2, "time_limit": "30s"}
    for name, fields in (("description", {}), ("recommendation", budget), ("plan", budget)):
        expected = client.post(f"/v1/{name}s", files=files, data=fields).json()
        assert execute_operation(f"create_{name}") == expected
    for operation_id in ("upload_dataset", "replace_options"):
        dataset = execute_operation(operation_id)
        assert (dataset["read_options"], dataset["family"], dataset["private"]) == (
            {},
            "table",
            True,
        )
    job = execute_operation("submit_job")
    assert execute_operation("list_jobs")["total"] == client.get("/v1/jobs").json()["total"]
    client.post(f"/v1/jobs/{job['id']}/cancel")
