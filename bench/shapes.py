"""The five tables on which each task's learners are timed: two generated, three from a corpus."""

from pathlib import Path

import numpy as np
import polars as pl

from curvecast.core.arrays import Float32Array, FloatArray, Int32Array
from curvecast.tabular.dataset import Dataset
from curvecast.tabular.target import bin_values
from curvecast.tabular.target_scale import TargetScale
from curvecast.tabular.task import Task

GENERATED = {"tall": (1_000_000, 28), "wide": (50_000, 1_000)}
"""Training rows and columns. Another 20% of the rows are generated for the test set."""
REAL = {"many_class": "letter", "nominal_heavy": "diabetes_130_hospitals", "small": "spambase"}
SHAPES = (*GENERATED, *REAL)
REAL_REGRESSION = {
    "medium": "superconductivity",
    "nominal_heavy": "star_math",
    "small": "abalone_rings",
}


def list_shapes(task: Task) -> list[str]:
    return [*GENERATED, *(REAL_REGRESSION if task is Task.REGRESSION else REAL)]


def load_shape(
    name: str, corpus: Path | None, task: Task = Task.CLASSIFICATION
) -> tuple[Dataset, Dataset]:
    """Return the training and test rows of a shape. One that is not generated needs `corpus`."""
    if name in GENERATED:
        n_rows, n_columns = GENERATED[name]
        table = generate_dataset(n_rows + n_rows // 5, n_columns, task=task)
        return table.take(slice(n_rows)), table.take(slice(n_rows, None))
    table_name = (REAL_REGRESSION if task is Task.REGRESSION else REAL)[name]
    if corpus is None:
        raise ValueError(
            f"The shape {name!r} is the table {table_name!r}, so `corpus` is required."
        )
    return read_split(corpus / f"{table_name}.parquet", task=task)


def generate_dataset(
    n_rows: int, n_columns: int, seed: int = 0, task: Task = Task.CLASSIFICATION
) -> Dataset:
    """Return a target with linear, nonlinear and interaction terms in the first 20 columns."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((n_rows, n_columns), dtype=np.float32)
    log_odds = (
        x[:, :12] @ (0.8 ** np.arange(12, dtype=np.float32))
        + np.sin(2 * x[:, 12])
        + (np.abs(x[:, 13]) - 0.8)
        + 0.8 * x[:, 0] * x[:, 14]
        + 0.5 * x[:, 15] * x[:, 16]
        + (x[:, 17:20] > 1) @ np.array([1, -1, 0.5], np.float32)
    )
    values, levels = log_odds - rng.logistic(size=n_rows), np.zeros(n_columns, np.int32)
    if task is Task.REGRESSION:
        return _make_regression_dataset(x, levels, values)
    return Dataset(x, levels, (values > 0).astype(np.int32), n_classes=2)


def _make_regression_dataset(
    features: Float32Array, levels: Int32Array, values: FloatArray
) -> Dataset:
    bins, scale = bin_values("target", values), TargetScale.fit(values, np.arange(len(values)))
    return Dataset(features, levels, bins, int(bins.max()) + 1, values=values, scale=scale)


def read_split(
    path: Path, seed: int = 0, task: Task = Task.CLASSIFICATION
) -> tuple[Dataset, Dataset]:
    """Shuffle a corpus table and split it 80/20."""
    frame = pl.read_parquet(path).sample(fraction=1, shuffle=True, seed=seed)
    columns, counts = zip(*map(_encode_column, frame.drop("target")), strict=True)
    features, levels = np.column_stack(columns), np.array(counts, np.int32)
    if task is Task.REGRESSION:
        table = _make_regression_dataset(
            features, levels, frame["target"].cast(pl.Float64).to_numpy()
        )
    else:
        labels, n_classes = _encode_column(frame["target"])
        table = Dataset(features, levels, labels.astype(np.int32), n_classes)
    n_train = table.n_rows * 4 // 5
    return table.take(slice(n_train)), table.take(slice(n_train, None))


def _encode_column(column: pl.Series) -> tuple[Float32Array, int]:
    if column.dtype.is_numeric():
        return column.cast(pl.Float32).to_numpy(), 0
    counts = column.drop_nulls().alias("level").value_counts()
    levels = counts.sort("count", "level", descending=True)["level"]
    codes = column.replace_strict(levels, range(len(levels)), return_dtype=pl.Float32)
    return codes.to_numpy(), len(levels)
