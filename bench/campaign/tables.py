"""The campaign's tables: the corpus, samples of its large tables, and generated larger ones."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from bench.shapes import generate_dataset
from curvecast.tabular.task import Task

# Rows, numeric columns, nominal columns, classes.
_GENERATED_SHAPES = {
    Task.CLASSIFICATION: (
        *((1_000_000, 20, 0, 2), (200_000, 20, 10, 6), (60_000, 600, 0, 2)),
        *((3_000_000, 20, 3, 2), (800_000, 60, 0, 4)),
    ),
    Task.REGRESSION: ((800_000, 20, 3, 1), (40_000, 300, 0, 1)),
}


@dataclass(frozen=True)
class CampaignTable:
    name: str
    family: str
    n_rows: int
    load_frame: Callable[[], pl.DataFrame]
    task: Task = Task.CLASSIFICATION

    def write_parquet(self, directory: Path) -> Path:
        self.load_frame().write_parquet(path := directory / f"{self.name}.parquet")
        return path


def list_corpus_tables(corpus: Path) -> list[CampaignTable]:
    """Return the tables in a low-discrepancy order, so that any prefix spans all sizes."""
    index = pl.read_csv(corpus / "index.csv").sort("rows", "name")
    task = Task.CLASSIFICATION if "classes" in index.columns else Task.REGRESSION
    sources = [
        CampaignTable(
            name, family, rows, partial(pl.read_parquet, corpus / f"{name}.parquet"), task
        )
        for name, family, rows in index["name", "family", "rows"].iter_rows()
    ]
    return [sources[i] for i in sorted(range(len(sources)), key=lambda i: i * 0.6180339887 % 1)]


def sample_table(source: CampaignTable, divisor: int) -> CampaignTable:
    n_rows = source.n_rows // divisor
    return CampaignTable(
        f"{source.name}@1in{divisor}",
        source.family,
        n_rows,
        lambda: source.load_frame().sample(n_rows, seed=0),
        source.task,
    )


def list_generated_tables(task: Task) -> list[CampaignTable]:
    """In regression the shapes have no classes, which their names give as 1."""
    return [
        CampaignTable(
            "generated_{}x{}+{}x{}".format(*shape),
            "generated",
            shape[0],
            partial(_generate_frame, *shape),
            task,
        )
        for shape in _GENERATED_SHAPES[task]
    ]


def _generate_frame(n_rows: int, n_numeric: int, n_nominal: int, n_classes: int) -> pl.DataFrame:
    rows, rng = generate_dataset(n_rows, n_numeric, seed=n_rows), np.random.default_rng(n_rows)
    labels, nominal = rows.labels.astype(np.int64), {}
    for index in range(n_nominal):
        levels = rng.zipf(1.5, n_rows) % 5 ** (1 + index % 4)
        labels ^= (levels % 3 == 0) & (rng.random(n_rows) < 0.5 / (1 + index) ** 2)
        nominal[f"level_{index}"] = "v" + pl.Series(levels).cast(pl.String)
    noisy_product = rows.features[:, 1] * rows.features[:, 2] + rng.normal(0, 0.5, n_rows)
    if n_classes == 1:
        return pl.from_numpy(rows.features).with_columns(
            **nominal, target=noisy_product + 2 * labels
        )
    thresholds = np.quantile(noisy_product, np.arange(2, n_classes, 2) / n_classes)
    band = np.searchsorted(thresholds, noisy_product)
    return pl.from_numpy(rows.features).with_columns(**nominal, target=labels + 2 * band)
