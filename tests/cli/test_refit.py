"""A named learner is scored on held-out rows, and then fitted on all of them."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import curvecast
from tests.processes import CURVECAST
from tests.tables import make_frame

MEMORIZER = ("--learner", "knn", "--params", '{"n_neighbors": 1}', "--cores", 1)


@pytest.fixture
def noise(tmp_path):
    rng = np.random.default_rng(0)
    frame = pl.from_numpy(rng.normal(size=(500, 3))).with_columns(label=rng.integers(2, size=500))
    frame.write_csv(path := tmp_path / "noise.csv")
    return path


def get_accuracy(run, model, table):
    return run("score", model, table, "--metric", "accuracy", "--json").json["score"]


def test_the_model_knows_every_row_and_its_score_is_from_held_out_ones(run, noise):
    refitted = run("train", noise, *MEMORIZER, "--out", "all", "--json").json
    held_out = run("train", noise, *MEMORIZER, "--no-refit", "--out", "part", "--json").json
    assert (refitted["refitted"], held_out["refitted"]) == (True, False)
    assert refitted["validation_score"] == held_out["validation_score"] < 0.65
    assert get_accuracy(run, "all", noise) == 1
    assert get_accuracy(run, "part", noise) == pytest.approx(0.9, abs=0.04)


@pytest.mark.parametrize("flag", ["--refit", "--no-refit"])
def test_a_report_rebuilds_the_same_model(run, noise, flag):
    report = run("train", noise, *MEMORIZER, flag, "--out", "first", "--json").json
    if flag == "--no-refit":  # As release 0.1.0 wrote it.
        del report["refitted"]
    Path("report.json").write_text(json.dumps(report))
    assert run("train", noise, "--recipe", "report.json", "--out", "second").status == 0
    assert Path("first").read_bytes() == Path("second").read_bytes()


def test_the_refit_knows_the_levels_of_only_the_latest_rows():
    shops = ["old", "other"] * 80 + ["new"] * 40
    frame = pl.DataFrame(
        {
            "day": range(200),
            "shop": shops,
            "label": [s == "new" or i % 9 == 0 for i, s in enumerate(shops)],
        }
    )
    model = curvecast.train(frame, learner="logistic", order_by="day", cores=1)
    assert model.predict(frame.tail(5).drop("label")).tolist() == [True] * 5


def test_a_timed_out_fit_is_kept_and_not_refitted(run, table):
    endless = ("--learner", "boosted_stumps", "--params", '{"n_estimators": 1000000}')
    report = run("train", table, *endless, "--cores", 1, "--time", 4, "--out", "m", "--json").json
    assert (report["finished"], report["refitted"]) == (False, False)


def test_the_script_for_a_sample_trains_a_blend_on_the_whole_table(run, tmp_path):
    make_frame(n_rows=1_200).write_csv("whole table.csv")
    make_frame(n_rows=300).write_csv("sample.csv")
    limits = ("--total-rows", 1_200, "--cores", 1, "--time", 8)
    script = run("plan", "sample.csv", *limits, "--sbatch").out
    assert "sample.csv" not in script
    assert "--time " in script.splitlines()[-1]
    environment = os.environ | {"PATH": f"{Path(CURVECAST).parent}:{os.defpath}"}
    script = f"{script.rstrip()} --max-trials 1 --time 4m"  # This module shares the cores.
    command, options = ["sh", "-c", script], {"capture_output": True, "text": True}
    assert "Set TABLE" in subprocess.run(command, env=environment, check=False, **options).stderr
    environment["TABLE"] = "whole table.csv"
    output = subprocess.run(command, env=environment, check=True, **options).stdout
    assert "1,200 rows" in output
    assert "Trained a blend" in output
