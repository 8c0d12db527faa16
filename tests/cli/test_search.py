import json
import shlex

import numpy as np
import polars as pl
import pytest
from sqlalchemy import func, select

from curvecast.core.settings import Settings
from curvecast.metastore.bootstrap import open_store
from curvecast.metastore.models import Run, SearchResult
from tests.tables import write_table

pytestmark = pytest.mark.alone


def count_rows(model, *conditions):
    with open_store(Settings()).read() as session:
        return session.scalar(select(func.count()).select_from(model).where(*conditions))


def test_scatter_selects_interacting_columns_and_train_reproduces_its_model(run):
    features = np.random.default_rng(0).normal(size=(1_000, 60))
    pl.from_numpy(features).with_columns(label=features[:, 7] * features[:, 40] > 0).write_csv(
        "xor.csv"
    )
    args = [
        "--method",
        "scatter",
        "--learner",
        "knn",
        "--cores",
        2,
        "--time",
        "3m",
        "--seed",
        3,
    ]
    report = run("search", "xor.csv", *args, "--json").json
    assert report["columns"] == ["column_7", "column_40"]
    assert report["converged"] is True
    assert report["hidden_score"] > 0.95

    trained = run(*shlex.split(report["code"])[1:], "--json").json
    assert trained["validation_score"] == pytest.approx(report["hidden_score"])
    pl.read_csv("xor.csv").select(report["columns"]).write_csv("two.csv")
    assert run("predict", "model.curvecast", "two.csv", "--out", "out.csv").status == 0


def test_hidden_score_is_unbiased_and_search_stores_no_runs(run):
    rng = np.random.default_rng(0)
    noise = pl.from_numpy(rng.normal(size=(1_500, 300)))
    noise.with_columns(label=rng.integers(2, size=1_500)).write_parquet("noise.parquet")
    initial_run_count = count_rows(Run)
    args = ["--method", "scatter", "--learner", "naive_bayes", "--hidden-share", 0.9]
    report = run("search", "noise.parquet", *args, "--time", "3m", "--json").json
    # Still optimistic, but without the bias correction it would exceed 0.75.
    assert 0.6 < report["search_score"] < 0.75
    assert report["hidden_score"] == pytest.approx(0.5, abs=0.05)
    assert count_rows(SearchResult, SearchResult.method == "scatter") > 0
    assert count_rows(Run) == initial_run_count


def test_genetic_selects_a_learner_and_stops_at_the_time_limit(run, table):
    report = run("search", table, "--cores", 2, "--time", 10, "--json").json
    assert report["evaluated"] > 8
    assert report["hidden_score"] > 0.85


def test_factorial_reports_the_factors_that_were_not_fixed(run, table):
    args = ["--method", "factorial", "--learner", "tree", "--params", '{"criterion": "gini"}']
    output = run("search", table, *args, "--time", "3m").out
    factors = [line.split()[0] for line in output.splitlines() if line.rstrip(" *").endswith("%")]
    assert factors == ["min_samples_leaf", "smoothing", "nominal_splits"]
    assert '"criterion": "gini"' in output


def test_reduced_model_file_is_independent_of_core_count(run, tmp_path):
    table = write_table(tmp_path / "table.csv", n_rows=3_000, n_classes=3)
    params = {"svd_components": 4, "row_share": 0.7, "one_vs_rest": True, "n_estimators": 20}
    for cores in (1, 3):
        args = [
            "--learner",
            "boosted_stumps",
            "--params",
            json.dumps(params),
            "--cores",
            cores,
        ]
        assert run("train", table, *args, "--out", f"on {cores}").status == 0
    assert (tmp_path / "on 1").read_bytes() == (tmp_path / "on 3").read_bytes()
    assert run("predict", "on 3", table, "--out", "out.csv").status == 0


@pytest.mark.parametrize(
    ("args", "expected_message"),
    [
        (["--method", "unknown"], "--method"),
        (["--params", '{"C": 1}'], "needs a"),
        (["--learner", "svm", "--params", '{"C": -1}'], "`C`"),
        (["--time", 0.01], "Allow more time"),
    ],
)
def test_bad_input_exits_2(run, table, args, expected_message):
    result = run("search", table, *args)
    assert result.status == 2
    assert expected_message in result.err
