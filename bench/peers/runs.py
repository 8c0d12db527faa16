"""Run one system on one table, and return its test loss and its wall time."""

import json
import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from bench.campaign.tables import CampaignTable
from curvecast.metrics.metric import Metric, convert_score_to_loss, get_default_metric
from curvecast.metrics.scores import score
from curvecast.tabular.options import ReadOptions
from curvecast.tabular.read import read_table
from curvecast.tabular.split import split_table
from curvecast.tabular.task import Task
from tests.processes import CURVECAST

CORES, MAX_TEST_ROWS = 2, 20_000
PEER_TIMEOUT_SECONDS = 600
INTERVAL_LEVEL = 0.9


def write_split(table: CampaignTable, directory: Path) -> None:
    """Write the target as text or as floats, which settles the task for every system."""
    dtype = pl.Float64 if table.task is Task.REGRESSION else pl.String
    frame = table.load_frame().with_columns(pl.col("target").cast(dtype))
    split = split_table(read_table(frame, ReadOptions(task=table.task)), 0, validation=0, test=0.25)
    frame[split.train].write_parquet(directory / "train.parquet")
    frame[split.test[:MAX_TEST_ROWS]].write_parquet(directory / "test.parquet")


def run_curvecast(
    directory: Path,
    task: Task,
    time_limit: float,
    variables: dict[str, str],
    program: str = CURVECAST,
) -> dict[str, Any]:
    """Train on the split in `directory`. The time is that of the whole command."""
    environment = os.environ | variables
    options: dict[str, Any] = {"cwd": directory, "env": environment, "capture_output": True}
    flags = ["--time", str(time_limit), "--cores", str(CORES), "--out", "model", "--json"]
    flags += ["--task", task] * (program == CURVECAST)  # Release 0.1.0 has one task.
    start = time.monotonic()
    process = subprocess.run([program, "train", "train.parquet", *flags], **options)
    seconds = round(time.monotonic() - start, 2)
    if process.returncode:
        return {"seconds": seconds, "loss": None}
    flags = ["--out", "out.csv", *["--interval", str(INTERVAL_LEVEL)] * (task is Task.REGRESSION)]
    subprocess.run([program, "predict", "model", "test.parquet", *flags], check=True, **options)
    report = json.loads(process.stdout)
    result = {"seconds": seconds, "loss": _compute_test_loss(directory, task)}
    fit_seconds = sum(trial["curve"][-1]["seconds"] for trial in report["tried"] if trial["curve"])
    result["fitting_fraction"] = round(fit_seconds / (CORES * seconds), 3)
    if task is Task.REGRESSION:
        stated_loss = report["validation_score"] ** 2 / _read_target(directory, "train").var()
        result |= _assess_intervals(directory)
    else:
        stated_loss = convert_score_to_loss(Metric(report["metric"]), report["validation_score"])
    return result | {"stated_loss": round(stated_loss, 6)}


def run_peer(
    system: str, directory: Path, task: Task, time_limit: float, python: Path
) -> dict[str, Any]:
    """Fit `system` on the split in `directory`, with the interpreter `python`."""
    script = Path(__file__).with_name("fit_peer.py")
    command = list(map(str, (python, script, system, directory, time_limit, CORES)))
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True) as process:
        with suppress(subprocess.TimeoutExpired):
            process.wait(PEER_TIMEOUT_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # Its children would slow the next run.
    if not (directory / "timing.json").exists():
        return {"seconds": None, "loss": None}
    seconds = json.loads((directory / "timing.json").read_text())["seconds"]
    result = {"seconds": round(seconds, 2), "loss": _compute_test_loss(directory, task)}
    if (path := directory / "models.json").exists():  # AutoGluon only warns when a model fails.
        names = json.loads(path.read_text())
        result["networks"] = sum("NeuralNet" in name for name in names["trained"])
        result["failed_models"] = names["failed"]
    return result


def _read_target(directory: Path, part: str) -> np.ndarray:
    return pl.read_parquet(directory / f"{part}.parquet")["target"].to_numpy()


def _assess_intervals(directory: Path) -> dict[str, float]:
    """`relative_width` is over the constant width that covers as many of the same test rows."""
    test, predictions = (
        _read_target(directory, "test"),
        pl.read_csv(directory / "out.csv", infer_schema=False),
    )
    value, low, high = predictions.cast(pl.Float64).to_numpy().T
    coverage = np.mean((low <= test) & (test <= high))
    constant_width = 2 * np.quantile(abs(test - value), coverage)
    return {
        "test_rows": len(test),
        "coverage": round(float(coverage), 4),
        "relative_width": round(float(np.mean(high - low) / constant_width), 4),
    }


def _compute_test_loss(directory: Path, task: Task) -> float | None:
    """Score `out.csv`. A class that it omits gets the same small probability for every system."""
    train, test = (_read_target(directory, part) for part in ("train", "test"))
    predictions = pl.read_csv(directory / "out.csv", infer_schema=False)
    if predictions.is_empty():  # FLAML's output if it had no time for any model.
        return None
    if task is Task.REGRESSION:
        errors = predictions["prediction"].cast(pl.Float64).to_numpy() - test
        return round(float(np.mean(errors**2) / np.mean((test - train.mean()) ** 2)), 6)
    classes = sorted({*train, *test})
    zeros = pl.zeros(len(test), eager=True)
    columns = [predictions.get_column(f"probability_{c}", default=zeros) for c in classes]
    probabilities = np.maximum(np.column_stack([c.cast(pl.Float64) for c in columns]), 1e-6)
    metric, labels = get_default_metric(len(classes)), np.searchsorted(classes, test.tolist())
    value = score(metric, labels, probabilities / probabilities.sum(axis=1, keepdims=True))
    assert value is not None
    return round(convert_score_to_loss(metric, value), 6)
