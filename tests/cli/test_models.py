import json
import re
import subprocess
import sys
import zipfile

import numpy as np
import polars as pl
import pytest

from tests.tables import make_frame, make_wide_frame

SLOW_FIT = ["--learner", "boosted_stumps", "--params", '{"n_estimators": 100000, "max_depth": 6}']


@pytest.fixture
def model(run, table, tmp_path):
    assert run("train", table, "--learner", "lda", "--cores", 1, "--out", "model").status == 0
    return tmp_path / "model"


def predict_rows(run, model, rows, tmp_path):
    rows.write_csv(tmp_path / "new.csv")
    result = run("predict", model, "new.csv", "--out", "out.csv")
    assert result.status == 0, result.err
    return pl.read_csv(tmp_path / "out.csv", schema_overrides={"prediction": pl.String})


def test_predictions_match_columns_by_name(run, model, tmp_path):
    rows = make_frame(seed=1)
    predicted = predict_rows(run, model, rows, tmp_path)
    assert predicted.columns == ["prediction", "probability_c0", "probability_c1"]
    assert (predicted["prediction"] == rows["label"]).mean() > 0.85
    shuffled = rows.select("colour", pl.lit(7).alias("extra"), "noise", "y", "x")
    assert predict_rows(run, model, shuffled, tmp_path).equals(predicted)


def test_predict_and_score_warn_about_a_column_unlike_training(run, model, table):
    make_frame(seed=1).with_columns(pl.col("x") + 100).write_csv("new.csv")
    for command, *options in (("predict", "--out", "out.csv"), ("score",)):
        assert "training range" not in run(command, model, table, *options).err
        result = run(command, model, "new.csv", *options)
        assert result.status == 0
        assert "'x' is far outside its training range" in result.err


def test_refusal_advises_only_flags_that_predict_has(run, model):
    make_frame().with_columns(x=pl.lit("tall")).write_csv("new.csv")
    result = run("predict", model, "new.csv", "--out", "out.csv")
    assert (result.status, re.findall(r"--[\w-]+", result.err)) == (2, ["--missing-values"])
    assert run("predict", model, "new.csv", "--out", "o", "--missing-values", "tall").status == 0


def test_failed_prediction_preserves_the_existing_output(run, model, tmp_path):
    make_frame().drop("colour").write_csv(tmp_path / "new.csv")
    (tmp_path / "out.csv").write_text("earlier")
    result = run("predict", model, "new.csv", "--out", "out.csv")
    assert result.status == 2
    assert "colour" in result.err
    assert (tmp_path / "out.csv").read_text() == "earlier"
    assert not list(tmp_path.glob(".*"))


def test_input_file_is_never_overwritten(run, model, table):
    content = table.read_bytes()
    assert run("train", table, "--learner", "lda", "--out", table).status == 2
    assert run("predict", model, table, "--out", table).status == 2
    assert run("predict", model, table, "--out", model).status == 2
    assert table.read_bytes() == content


def test_labels_are_unchanged_except_for_escaped_spreadsheet_formulas(run, tmp_path):
    labels = {"c0": "-1", "c1": "=1+1", "c2": "+", "c3": "01"}
    rows = make_frame(n_classes=4).with_columns(pl.col("label").replace(labels))
    rows.write_csv(tmp_path / "t.csv")
    assert run("train", "t.csv", "--learner", "lda", "--out", "model").status == 0
    predicted = predict_rows(run, "model", rows, tmp_path)
    assert set(predicted["prediction"]) == {"-1", "'=1+1", "+", "01"}


def test_corrupt_or_newer_model_file_is_rejected(run, model, table, tmp_path):
    def rewrite_model(name, transform):
        with zipfile.ZipFile(model) as old, zipfile.ZipFile(tmp_path / name, "w") as new:
            for member in old.namelist():
                new.writestr(member, transform(member, old.read(member)))
        return name

    (tmp_path / "truncated").write_bytes(model.read_bytes()[:-40])
    files = {
        "truncated": "not a whole",
        table: "not a whole",
        rewrite_model(
            "newer", lambda _, text: text.replace(b'"format": 1', b'"format": 99')
        ): "Upgrade",
        rewrite_model(
            "empty_members", lambda name, text: b"" if "/" in name else text
        ): "not a whole",
    }
    for file, cause in files.items():
        result = run("predict", file, table, "--out", "out.csv")
        assert result.status == 2
        assert cause in result.err


def test_validation_score_on_noise_is_unbiased(run, tmp_path):
    rng = np.random.default_rng(0)
    noise = pl.from_numpy(rng.normal(size=(2_000, 60)))
    noise.with_columns(label=rng.integers(2, size=2_000)).write_parquet(tmp_path / "noise.parquet")
    report = run("train", "noise.parquet", "--learner", "sfo_logistic", "--out", "m", "--json").json
    assert report["validation_score"] == pytest.approx(0.5, abs=0.08)


def test_time_limit_too_short_for_any_model_is_invalid_input(run, table, tmp_path):
    result = run("train", table, *SLOW_FIT, "--time", "0.01", "--out", "model")
    assert result.status == 2
    assert "no model yet" in result.err
    assert not (tmp_path / "model").exists()


def test_model_file_is_identical_on_any_core_count(run, table, tmp_path):
    for cores in (1, 3):
        arguments = ["--learner", "boosted_stumps", "--cores", cores, "--seed", 5]
        assert run("train", table, *arguments, "--out", f"on {cores}").status == 0
    assert (tmp_path / "on 1").read_bytes() == (tmp_path / "on 3").read_bytes()


def test_400_rows_by_10000_columns_train_and_predict(run):
    arguments = ["--learner", "tree"]
    make_wide_frame().write_parquet("wide.parquet")
    report = run("train", "wide.parquet", *arguments, "--cores", 2, "--out", "model", "--json").json
    assert report["dataset"]["columns"] == 10_000
    assert run("predict", "model", "wide.parquet", "--out", "out.csv").status == 0
    assert pl.read_csv("out.csv").height == 400


def test_predict_with_a_tree_imports_only_what_it_needs(run, table):
    assert run("train", table, "--learner", "tree", "--cores", 1, "--out", "model").status == 0
    script = (
        "import atexit, json, sys\n"
        "atexit.register(lambda: print(json.dumps(list(sys.modules))))\n"
        "from curvecast.cli.main import main\n"
        "main()\n"
    )
    command = [sys.executable, "-c", script, "predict", "model", table, "--out", "out.csv"]
    modules = set(json.loads(subprocess.check_output(command)))
    assert pl.read_csv("out.csv").height == make_frame().height
    assert "curvecast.models.predictor" in modules
    libraries = {"alembic", "catboost", "celery", "fastapi", "httpx", "jinja2", "lightgbm"}
    libraries |= {"matplotlib", "mpi4py", "pandas", "rich", "sklearn", "sqlalchemy", "xgboost"}
    assert modules & libraries == set()
    packages = {"automl", "metastore", "runtime", "schemas", "sdk", "selector", "services"}
    packages |= {"cli.service", "cli.store", "cli.tables", "learners.registry", "learners.trees"}
    assert modules & {f"curvecast.{name}" for name in packages} == set()
