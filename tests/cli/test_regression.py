"""Regression through the commands, on a file with decimal commas and a currency."""

import json

import lightgbm
import polars as pl
import pytest

from tests.snapshots import make_small_snapshot
from tests.tables import make_regression_frame

ROWS = make_regression_frame().with_columns((pl.col("price") * 1_000).round(2))


@pytest.fixture
def prices(tmp_path):
    cells = [f"{x:,.2f} €".translate(str.maketrans(",.", ".,")) for x in ROWS["price"]]
    ROWS.with_columns(price=pl.Series(cells)).write_csv(
        path := tmp_path / "prices.csv", separator=";", decimal_comma=True
    )
    return path


def test_train_predict_score_and_export(run, prices, tmp_path):
    report = run("train", prices, "--learner", "lightgbm", "--out", "model", "--json").json
    assert (report["dataset"]["task"], report["dataset"]["classes"]) == ("regression", None)
    assert 700 < report["validation_score"] < 1_100
    assert run("predict", "model", prices, "--interval", 0.8, "--out", "out.csv").status == 0
    predicted, low, high = pl.read_csv(tmp_path / "out.csv")
    assert ((low < predicted) & (predicted < high)).all()
    score = run("score", "model", prices, "--metric", "mae", "--json").json["score"]
    assert score == pytest.approx((predicted - ROWS["price"]).abs().mean())

    assert run("export", "model", "--out", "native").status == 0
    encoding = json.loads((tmp_path / "native" / "encoding.json").read_text())
    levels = encoding["features"][-1]["levels"]
    features = ROWS.drop("price").with_columns(pl.col("colour").cast(pl.Enum(levels)).to_physical())
    outputs = lightgbm.Booster(model_file=tmp_path / "native" / "lightgbm.txt").predict(
        features.to_numpy().astype("f4")
    )
    target = encoding["target"]
    assert target["factor"] * outputs + target["offset"] == pytest.approx(predicted.to_numpy())


def test_a_classifier_has_no_interval(run, table):
    run("train", table, "--learner", "tree", "--cores", 1, "--out", "model")
    result = run("predict", "model", table, "--interval", 0.9, "--out", "out.csv")
    assert (result.status, "--interval is for regression" in result.err) == (2, True)


@pytest.mark.parametrize("method", ["factorial", "hill", "genetic", "scatter"])
def test_each_search_scores_in_the_unit_of_the_target(run, prices, method):
    flags = "--method", method, "--learner", "sfo_logistic", "--cores", 1, "--time", 8
    report = run("search", prices, *flags, "--folds", 1, "--json").json
    assert report["search_score"] == pytest.approx(800, rel=0.3)
    assert report["hidden_score"] == pytest.approx(800, rel=0.3)


def test_measure_retrain_and_evaluate(run, prices, table, tmp_path, monkeypatch):
    snapshot = make_small_snapshot(
        tmp_path / "snapshot", 14, ["tree", "logistic", "knn"], "regression"
    )
    monkeypatch.setenv("CURVECAST_SNAPSHOT", str(snapshot))
    flags = "--learner", "logistic", "--cores", 1, "--keep-predictions", "--json"
    [curve] = run("measure", prices, *flags).json["tables"][0]["curves"]
    assert (curve["metric"], curve["points"][-1]["score"]) == (
        "rmse",
        pytest.approx(1_000, rel=0.2),
    )
    version = run("retrain", "--json").json["version"]
    run("selectors", "--activate", version)
    regression, classification = (
        run("recommend", path, "--pilot-time", 0, "--json").json["ranking"]
        for path in (prices, table)
    )
    assert {entry["learner"] for entry in regression} == {"tree", "logistic", "knn"}
    assert len(classification) > 20  # The store has no such table, so the shipped selector serves.
    report = run("evaluate", "--task", "regression", "--folds", 2, "--json").json
    assert 0 < report["accuracy"][0]["error"]["value"] < 1
