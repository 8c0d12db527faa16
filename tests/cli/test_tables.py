import os
import shlex
import subprocess
from pathlib import Path

import pytest

from curvecast.core.settings import Settings
from curvecast.metastore.bootstrap import open_store
from curvecast.services.meta_dataset import load_meta_dataset
from tests.processes import CURVECAST, run_server
from tests.tables import make_frame


def test_recommended_command_trains_the_first_entry(run):
    assert run("example", "my table.csv").status == 0
    assert run("example", "my table.csv").status == 2
    recommendation = run("recommend", "my table.csv", "--cores", 1, "--time", "30s", "--json").json
    first = recommendation["ranking"][0]
    report = run(*shlex.split(first["code"])[1:], "--json").json
    assert report["learner"] == first["learner"]
    assert report["params"] == first["params"]
    assert report["validation_score"] == pytest.approx(first["score"]["value"], abs=0.1)


def test_describe_lists_columns_and_meta_features(run, table):
    description = run("describe", table, "--kind", "noise=nominal", "--ignore", "y", "--json").json
    assert [(c["name"], c["kind"], c["used"]) for c in description["columns"]] == [
        ("x", "number", True),
        ("y", "number", False),
        ("noise", "nominal", True),
        ("colour", "nominal", True),
    ]
    assert description["columns"][2]["missing"] == make_frame()["noise"].null_count()
    assert description["meta_features"]["class_entropy"] == pytest.approx(1)


def test_column_names_cannot_inject_markup_or_terminal_sequences(run, tmp_path):
    names = {"x": "[bold]x[/oops]", "y": "a\x1b[2Jb", "label": ":smile:"}
    make_frame().rename(names).write_parquet(tmp_path / "names.parquet")
    for command in ("describe", "recommend"):
        output = run(command, "names.parquet").out
        assert "Target: :smile: (guessed" in output
        assert "\x1b" not in output
    assert "[bold]x[/oops]" in run("describe", "names.parquet").out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--cores", 0], "--cores"),
        (["--time", "-5"], "--time: A time limit must be positive"),
        (["--time", "soon"], "'soon' is not a time"),
        (["--target", "lable"], "'label'"),
        (["--target", "x", "--metric", "roc_auc"], "regression"),
        (["--memory", "lots"], "--memory: 'lots' is no amount of memory"),
        (["--pilot-time", "-1"], "--pilot-time"),
        (["--pilot-time", "2m"], "at most 60 s"),
        (["--metric", "luck"], "--metric"),
        (["--kind", "x=colourful"], "colourful"),
        (["--date-order", "dym"], "--date-order"),
        (["--plot", "plot.gif"], "--plot must end in"),
    ],
)
def test_invalid_input_exits_2_and_names_the_cause(run, table, arguments, cause):
    result = run("recommend", table, *arguments)
    assert result.status == 2
    assert result.out == ""
    assert cause in result.err


def test_packages_in_the_working_directory_do_not_shadow_curvecast(tmp_path, table):
    for name in ("api", "cli", "curvecast", "learners", "tabular"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("raise SystemExit('shadowed')")
    arguments = ["train", table, "--learner", "tree", "--cores", "2", "--out", "model"]
    subprocess.run([CURVECAST, *arguments], cwd=tmp_path, check=True)
    assert (tmp_path / "model").is_file()


def test_slurm_script_quotes_the_file_name_and_trains_a_model(run, tmp_path):
    name = "$(touch hacked)\n#SBATCH --nodes=99 '.csv"
    make_frame().write_csv(tmp_path / name)
    script = run("plan", name, "--cores", 1, "--sbatch").out
    assert script.split("\ncurvecast train")[0].splitlines()[2:4] == [
        "#SBATCH --nodes=1",
        "#SBATCH --ntasks=1",
    ]
    environment = {"PATH": f"{Path(CURVECAST).parent}:{os.defpath}"}
    script = f"{script.rstrip()} --max-trials 1 --time 4m"  # This module shares the cores.
    subprocess.run(["sh", "-c", script], env=os.environ | environment, check=True)
    assert (tmp_path / "model.curvecast").is_file()
    assert not (tmp_path / "hacked").exists()


def test_a_measured_race_is_stored_once_with_the_pilots_of_its_split(run, table, tmp_path):
    def measure():
        return run("measure", table, "--learner", "lda", "--race", "5s", "--cores", 1, "--json")

    [race] = (first := measure()).json["tables"][0]["races"]
    assert (race["limit_seconds"], race["cores"]) == (5, 1)
    assert race["test_scores"]["roc_auc"] > 0.85
    assert (second := measure()).json == first.json
    assert "blend: in the store" in second.err
    [split] = [s for s in load_meta_dataset(open_store(Settings()))[0] if s.name == "table"]
    assert split.pilots["pilot_total_rows"] == split.races[0].train_rows == 320
    assert split.sample["pilot_boosting_rows"] == pytest.approx(60, rel=0.1)


def test_plan_warns_when_target_score_is_unreachable(run, table):
    result = run("plan", table, "--target-score", 1.5)
    assert "Returns diminish beyond" in result.out
    assert "No budget is forecast to reach roc_auc 1.5" in result.err


def test_server_option_gives_the_local_description(run, table, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with run_server({"CURVECAST_HOME": str(tmp_path / "server")}) as client:
        url = f"http://127.0.0.1:{client.base_url.port}"
        description = run("describe", table, "--server", url, "--json").json
    expected = run("describe", table, "--json").json
    assert description["dataset"] == expected["dataset"]
    assert description["columns"] == expected["columns"]


def test_max_trials_is_rejected_with_a_single_learner(run, table):
    result = run("train", table, "--max-trials", 2, "--learner", "lda", "--out", "model")
    assert result.status == 2
    assert "--max-trials needs a race" in result.err
