"""`train` against a time limit, and what can be done with its model."""

import json
import signal
import subprocess
from pathlib import Path

import lightgbm
import numpy as np
import polars as pl
import pytest

from curvecast.core.settings import Settings
from curvecast.metastore.bootstrap import open_store
from curvecast.models.model_file import ModelFile
from curvecast.services.meta_dataset import load_meta_dataset
from tests.processes import CURVECAST, run_process, wait_until
from tests.tables import make_frame, make_wide_frame, write_table

pytestmark = pytest.mark.alone

ENDLESS_LEARNER = [
    "--learner",
    "boosted_stumps",
    "--params",
    '{"n_estimators": 100000, "max_depth": 6}',
]
MARKUP = "<script>alert($1_$)</script>"


def make_imbalanced_frame(n_rows, seed):
    rows = make_frame(n_rows, n_classes=8, seed=seed)
    label = pl.when(pl.col("label") == "c7").then(pl.lit(MARKUP)).otherwise(pl.lit("0 common"))
    return rows.with_columns(label=label).rename({"x": f"x {MARKUP}"})


@pytest.fixture(scope="module")
def race_directory(tmp_path_factory):
    """A directory with table.csv, and the model, report.html and report.json of a race on it."""
    directory = tmp_path_factory.mktemp("raced")
    make_imbalanced_frame(1_500, seed=0).write_csv(directory / "table.csv")
    arguments = [
        "--time",
        "7",
        "--metric",
        "balanced_accuracy",
        "--report",
        "report.html",
        "--json",
    ]
    command = [CURVECAST, "train", "table.csv", "--out", "model", *arguments]
    (directory / "report.json").write_bytes(subprocess.check_output(command, cwd=directory))
    return directory


@pytest.fixture(scope="module")
def report(race_directory):
    return json.loads((race_directory / "report.json").read_text())


def test_the_stated_score_holds_on_new_rows_and_the_tuned_threshold_improves_it(
    run, race_directory, report
):
    rows = make_imbalanced_frame(20_000, seed=1)
    rows.write_csv("new.csv")
    scored = run(
        "score", race_directory / "model", "new.csv", "--metric", "balanced_accuracy", "--json"
    ).json
    assert scored["score"] == pytest.approx(report["validation_score"], abs=0.035)
    assert max(abs(predicted - observed) for predicted, observed in scored["calibration"]) < 0.08

    assert run("predict", race_directory / "model", "new.csv", "--out", "out.csv").status == 0
    predicted, is_rare = pl.read_csv("out.csv"), rows["label"] == MARKUP
    assert (predicted["prediction"] == rows["label"]).mean() == pytest.approx(
        scored["scores"]["accuracy"]
    )
    is_argmax_rare = predicted[f"probability_{MARKUP}"] > 0.5
    untuned = (
        is_argmax_rare.filter(is_rare).mean() + (~is_argmax_rare).filter(~is_rare).mean()
    ) / 2
    assert scored["score"] > untuned + 0.03


def test_the_recipe_rebuilds_the_same_model(run, race_directory):
    arguments = ["--recipe", race_directory / "report.json", "--cores", 1, "--out", "again"]
    assert run("train", race_directory / "table.csv", *arguments).status == 0
    for model, out in ((race_directory / "model", "first.csv"), ("again", "second.csv")):
        assert run("predict", model, race_directory / "table.csv", "--out", out).status == 0
    assert pl.read_csv("first.csv").equals(pl.read_csv("second.csv"))


def test_the_report_shows_the_race_and_keeps_text_as_text(race_directory, report):
    assert len(report["tried"]) > 1
    assert sum(tried["weight"] for tried in report["tried"]) == pytest.approx(1, abs=0.01)
    assert all(t["curve"] and (t["forecast"] or t["tuned"]) for t in report["tried"] if t["weight"])
    assert np.sum(report["assessment"]["confusion"]) == 1_500
    page = (race_directory / "report.html").read_text()
    assert "<svg" in page
    assert "&lt;script" in page
    assert not any(markup in page for markup in ("<script", 'src="http', 'href="http'))


def test_kept_columns_come_through_as_written_but_never_as_formulas(run, race_directory):
    ids = ["007", "=1+1", "@x", "-5", "1e3"]
    make_imbalanced_frame(400, seed=2).head(5).with_columns(pl.Series("=id", ids)).write_csv(
        "new.csv"
    )
    assert (
        run(
            "predict", race_directory / "model", "new.csv", "--keep", "=ID", "--out", "out.csv"
        ).status
        == 0
    )
    kept = pl.read_csv("out.csv", infer_schema=False).to_series(0)
    assert kept.name == "'=id"
    assert kept.to_list() == ["007", "'=1+1", "'@x", "-5", "1e3"]


def test_scoring_names_a_label_that_the_model_never_saw(run, race_directory):
    make_imbalanced_frame(400, seed=2).with_columns(
        pl.col("label").replace({MARKUP: "new"})
    ).write_csv("t.csv")
    result = run("score", race_directory / "model", "t.csv")
    assert result.status == 2
    assert "'new'" in result.err


def test_an_exported_model_predicts_the_same_in_its_own_library(run, table, tmp_path):
    trained = run("train", table, "--learner", "lightgbm", "--out", "model", "--json").json
    assert [entry["column"] for entry in trained["importance"]][::3] == ["x", "noise"]
    assert run("export", "model", "--out", "exported").status == 0
    assert run("predict", "model", table, "--out", "out.csv").status == 0
    encoding = json.loads((tmp_path / "exported" / "encoding.json").read_text())

    def encode_feature(entry):
        column, levels = pl.col(entry["column"]), entry.get("levels")
        return column.replace_strict(levels, range(len(levels))) if levels else column

    features = pl.read_csv(table).select(map(encode_feature, encoding["features"])).to_numpy()
    native_probabilities = lightgbm.Booster(model_file="exported/lightgbm.txt").predict(
        features.astype(np.float32)
    )
    assert native_probabilities == pytest.approx(
        pl.read_csv("out.csv")[f"probability_{encoding['classes'][1]}"].to_numpy()
    )
    assert run("export", "model", "--out", "exported").status == 2


def test_pure_noise_scores_as_chance_and_its_curves_can_join_the_store(run):
    rng = np.random.default_rng(0)
    noise = pl.from_numpy(rng.normal(size=(1_500, 30)))
    noise.with_columns(label=rng.integers(2, size=1_500)).write_parquet("noise.parquet")
    report = run("train", "noise.parquet", "--time", 6, "--learn", "--out", "m", "--json").json
    assert report["validation_score"] == pytest.approx(0.5, abs=0.06)
    [learned] = [s for s in load_meta_dataset(open_store(Settings()))[0] if s.name == "noise"]
    learners = [t["learner"] for t in report["tried"] if t["curve"] and not t["tuned"]]
    assert sorted(record.candidate.learner for record in learned.runs) == sorted(learners)
    assert not learned.is_evaluable


def test_ordered_rows_are_validated_on_the_latest_and_then_refitted_on_all(run):
    make_frame(1_000).with_row_index("day").select("day", pl.exclude("day")).write_csv("t.csv")
    report = run("train", "t.csv", "--order-by", "day", "--time", 6, "--out", "m", "--json").json
    assert report["recipe"]["folding"]["folds"] == 1
    assert report["assessment"]["rows"] == 200
    assert any(member["on_all_rows"] for member in report["recipe"]["members"])


def test_too_short_a_time_limit_is_rejected_with_the_minimum(run, table, tmp_path):
    result = run("train", table, "--time", "0.05", "--out", "model")
    assert result.status == 2
    assert "The minimum is about" in result.err
    assert not (tmp_path / "model").exists()


def test_ctrl_c_keeps_the_best_model_so_far(run, tmp_path):
    table = write_table(tmp_path / "large.csv", n_rows=20_000)
    command = [CURVECAST, "train", table, "--time", "1h", "--out", "model", "--json"]
    with run_process(command, stdout=subprocess.PIPE) as process:
        wait_until(lambda: list((tmp_path / "home").glob("data/scratch/*/*x0*/*.curvecast")))
        process.send_signal(signal.SIGINT)
        report = json.loads(process.communicate()[0])
    assert process.returncode == 0
    assert not report["finished"]
    assert run("score", "model", table, "--json").json["score"] > 0.8
    assert not list((tmp_path / "home" / "data" / "scratch").iterdir())


def test_a_run_that_is_cut_off_reports_the_parameters_that_rebuild_it(run, tmp_path):
    table = write_table(tmp_path / "large.csv", n_rows=20_000)
    cut = run(
        "train", table, *ENDLESS_LEARNER, "--cores", 1, "--time", 4, "--out", "cut", "--json"
    ).json
    assert not cut["finished"]
    arguments = ["--learner", cut["learner"], "--params", json.dumps(cut["params"]), "--cores", 2]
    whole = run("train", table, *arguments, "--out", "whole", "--json").json
    assert whole["validation_score"] == cut["validation_score"]


def test_a_race_on_10000_columns_gives_a_model(run):
    make_wide_frame().write_parquet("wide.parquet")
    assert run("train", "wide.parquet", "--time", 7, "--out", "model", "--json").json["tried"]
    assert run("predict", "model", "wide.parquet", "--out", "out.csv").status == 0
    assert pl.read_csv("out.csv").height == 400


def test_max_trials_gives_the_same_model_on_any_cores_and_calibration(run, table, tmp_path):
    def train_and_predict(*arguments):
        report = run("train", table, "--max-trials", 6, *arguments, "--out", "m", "--json").json
        assert report["finished"]
        assert len(report["tried"]) == 6
        assert run("predict", "m", table, "--out", "out.csv").status == 0
        return report["recipe"], (tmp_path / "out.csv").read_text()

    expected = train_and_predict("--cores", 2)
    [calibration_path] = (tmp_path / "home").glob("pace-*.txt")
    calibration_path.write_text(str(20 * float(calibration_path.read_text())))
    assert train_and_predict("--cores", 1, "--time", "1h") == expected


def test_a_time_limit_interrupts_a_race_with_max_trials(run, table):
    report = run("train", table, "--max-trials", 9_999, "--time", 7, "--out", "m", "--json").json
    assert not report["finished"]
    assert any("stopped" in warning for warning in report["warnings"])


def test_a_recipe_keeps_the_positive_class_that_it_was_made_with(run):
    make_imbalanced_frame(600, seed=0).write_csv("t.csv")
    arguments = ["--max-trials", 2, "--metric", "f1", "--positive-class", "0 common", "--json"]
    report = run("train", "t.csv", *arguments, "--out", "raced").json
    assert report["dataset"]["positive_class"] == "0 common"
    Path("report.json").write_text(json.dumps(report))
    assert run("train", "t.csv", "--recipe", "report.json", "--out", "rebuilt").status == 0
    assert ModelFile.read(Path("rebuilt")) == ModelFile.read(Path("raced"))
    assert "Positive class: 0 common" in run("score", "rebuilt", "t.csv").out


@pytest.mark.parametrize(
    "command",
    [["train", "--max-trials", 3, "--out", "m"], ["search", "--time", 8, "--learner", "tree"]],
)
def test_grouped_and_ordered_rows_score_as_chance_and_the_unused_ones_are_reported(run, command):
    rng = np.random.default_rng(0)
    days, customers = rng.integers(300, size=6_000), rng.integers(200, size=6_000)
    labels = rng.random(6_000) < rng.choice([0.1, 0.9], 300)[days]
    columns = {"day": days, "customer": customers, "x": rng.normal(size=6_000), "late": labels}
    pl.DataFrame(columns).write_csv("t.csv")
    report = run(*command, "t.csv", "--order-by", "day", "--group-by", "customer", "--json").json
    assert report.get("validation_score", report.get("hidden_score")) < 0.62
    assert any("rows took no part" in warning for warning in report["warnings"])
    if "recipe" in report:
        assert 1_500 < report["unused_rows"] < 3_000
        assert all(member["on_all_rows"] for member in report["recipe"]["members"])
