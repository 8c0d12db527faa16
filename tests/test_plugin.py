"""A learner in another distribution, used through the `curvecast` command."""

import json
import os
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import polars as pl
import pytest

from curvecast.selector.operating_points import MIN_TABLES
from tests.snapshots import make_small_snapshot
from tests.tables import write_table

NAME = "nearest_centroid"


@pytest.fixture(scope="module")
def site_packages(tmp_path_factory):
    """A directory in which the wheel of tests/plugin is installed."""
    directory = tmp_path_factory.mktemp("site_packages")
    build = f"from hatchling.build import build_wheel; build_wheel({str(directory)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=Path(__file__).parent / "plugin", check=True)
    [wheel] = directory.glob("*.whl")
    with ZipFile(wheel) as archive:
        archive.extractall(directory)
    return directory


@pytest.fixture
def run_command(site_packages, tmp_path):
    """Runs `curvecast` in `tmp_path`, which is also on the import path, with a new store."""
    snapshot = make_small_snapshot(tmp_path / "snapshot", n_tables=MIN_TABLES, learners=["lda"])
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(site_packages), str(tmp_path)]),
        "CURVECAST_HOME": str(tmp_path / "home"),
        "CURVECAST_SNAPSHOT": str(snapshot),
    }
    write_table(tmp_path / "table.csv", seed=100)

    def run_command(arguments):
        command = [Path(sys.executable).with_name("curvecast"), *arguments.split()]
        process = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stderr
        return process

    return run_command


def test_a_plugin_trains_and_predicts_although_another_is_broken(run_command, tmp_path):
    metadata = tmp_path / "broken-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: broken\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[curvecast.learners]\nbroken = no_module:SPEC\n")

    process = run_command(f"train table.csv --learner {NAME} --cores 1 --out model")
    assert "The learner plugin 'broken' is skipped" in process.stderr
    run_command("predict model table.csv --keep label --out predictions.csv")
    predictions = pl.read_csv(tmp_path / "predictions.csv", infer_schema=False)
    assert (predictions["prediction"] == predictions["label"]).mean() > 0.7


def test_a_plugin_is_measured_ranked_and_raced(run_command, tmp_path):
    (tmp_path / "tables").mkdir()
    for seed in range(MIN_TABLES):
        write_table(tmp_path / "tables" / f"{seed}.csv", n_rows=300 + 20 * seed, seed=seed)

    options = "--cores 1 --json"
    measure = f"measure tables --learner {NAME} --learner lda --beside-other-work {options}"
    assert len(json.loads(run_command(measure).stdout)["tables"]) == MIN_TABLES

    retraining = json.loads(run_command("retrain --json").stdout)
    assert retraining["promoted"], retraining["verdict"]
    ranking = json.loads(run_command(f"recommend table.csv {options}").stdout)["ranking"]
    assert NAME in [entry["learner"] for entry in ranking]

    report = json.loads(run_command(f"train table.csv --max-trials 4 --out model {options}").stdout)
    assert NAME in [trial["learner"] for trial in report["tried"]]
