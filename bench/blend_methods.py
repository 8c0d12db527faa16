"""Compare ways to blend predictions on small tables: `python -m bench.blend_methods CORPUS`.

Each blend is fitted on a split's validation rows and scored on its test rows. A figure is the mean
over tables of the log ratio to the product's method, so above 0 is worse.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from bench.campaign import PREDICTIONS_DIRECTORY
from bench.markdown import print_header, print_row
from bench.replay_race import compute_loss
from curvecast.core.arrays import Array, FloatArray
from curvecast.core.settings import SHIPPED_SNAPSHOT
from curvecast.metastore.predictions import read_predictions, unpack_predictions
from curvecast.metrics.calibration import compute_logits, softmax
from curvecast.metrics.metric import get_default_metric
from curvecast.metrics.objectives import ClassificationObjective, Objective
from curvecast.tabular.dataset import TEST_FRACTION, VALIDATION_FRACTION
from curvecast.tabular.options import ReadOptions
from curvecast.tabular.read import read_table
from curvecast.tabular.split import split_table
from curvecast.tabular.task import Task

MAX_TABLE_ROWS = 5_000
Weighting = Callable[[Objective, Array], FloatArray]


def fit_default_weights(objective: Objective, terms: Array) -> FloatArray:
    return objective.fit_blend_weights(terms)


def fit_bagged_weights(objective: Objective, terms: Array) -> FloatArray:
    samples = np.random.default_rng(0).integers(len(objective), size=(8, len(objective)))
    return np.mean([objective[rows].fit_blend_weights(terms[:, rows]) for rows in samples], axis=0)


def fit_mixture_weights(n_rounds: int, objective: Objective, terms: Array) -> FloatArray:
    """Run expectation-maximization with no limit on the members."""
    weights = np.ones(len(terms))
    for _ in range(n_rounds):
        weights *= terms @ (objective.normalized_weights / (weights @ terms))
    return weights


def fit_greedy_weights(objective: Objective, terms: Array) -> FloatArray:
    """Select 25 times with replacement, as AutoGluon does."""
    counts = np.zeros(len(terms))
    for _ in range(25):
        counts[objective.compute_losses(counts @ terms + terms).mean(axis=1).argmin()] += 1
    return counts / counts.sum()


def average_probabilities(weights: FloatArray, outputs: Array) -> Array:
    return np.tensordot(weights, outputs, 1)


def average_logits(weights: FloatArray, outputs: Array) -> Array:
    return softmax(np.tensordot(weights, list(map(compute_logits, outputs)), 1)).T


METHODS: dict[str, tuple[Weighting, Callable[[FloatArray, Array], Array]]] = {
    "The product's": (fit_default_weights, average_probabilities),
    "Its weights, on logits": (fit_default_weights, average_logits),
    "Its weights, averaged over 8 bootstrap samples": (fit_bagged_weights, average_probabilities),
    "Any number of members, 8 rounds": (partial(fit_mixture_weights, 8), average_probabilities),
    "Any number of members, 20 rounds": (partial(fit_mixture_weights, 20), average_probabilities),
    "Any number of members, 200 rounds": (partial(fit_mixture_weights, 200), average_probabilities),
    "Greedy selection": (fit_greedy_weights, average_probabilities),
}


def iter_losses(validation: Objective, test: Objective, runs: list) -> Iterator[tuple[str, float]]:
    """Yield each method's log-scale test loss, for `runs` of validation and test outputs."""
    calibrated = [list(map(validation.fit_calibration(run[0]).apply, run)) for run in runs]
    fitted, scored = (np.array(outputs) for outputs in zip(*calibrated, strict=True))
    terms = np.array(list(map(validation.select_terms, fitted)))
    for name, (fit_weights, average) in METHODS.items():
        weights = fit_weights(validation, terms)
        calibration = validation.fit_calibration(average(weights, fitted))
        yield name, compute_loss(test.metric, test, calibration.apply(average(weights, scored)))


def measure_table(path: Path, table_id: str, runs: pl.DataFrame) -> FloatArray:
    """Return each method's log ratio to the first, averaged over the splits of the table."""
    table, by_seed = read_table(path, ReadOptions(task=Task.CLASSIFICATION)), defaultdict(list)
    seeds = dict(runs["id", "seed"].iter_rows())
    for packed in read_predictions(PREDICTIONS_DIRECTORY, table_id):
        by_seed[seeds[packed.run_id]].append(unpack_predictions(packed))
    metric, losses = get_default_metric(table.n_classes), []
    objective = ClassificationObjective(table.labels, None, metric, table.n_classes)
    for seed, outputs in by_seed.items():
        rows = split_table(table, seed, validation=VALIDATION_FRACTION, test=TEST_FRACTION)
        n_validation, n_test = map(len, outputs[0])  # Only the first rows are stored.
        parts = objective[rows.validation[:n_validation]], objective[rows.test[:n_test]]
        losses.append([loss for _, loss in iter_losses(*parts, outputs)])
    return np.mean([np.subtract(row, row[0]) for row in losses], axis=0)


def main(corpus: Path) -> None:
    tables, runs = (
        pl.read_parquet(SHIPPED_SNAPSHOT / f"{n}.parquet") for n in ("measured_tables", "runs")
    )
    small = tables.filter(pl.col("rows") < MAX_TABLE_ROWS, task=Task.CLASSIFICATION.value)
    paths = {
        table_id: corpus / f"{name}.parquet" for table_id, name in small["id", "name"].iter_rows()
    }
    ratios = np.ma.masked_invalid(
        [measure_table(path, key, runs) for key, path in paths.items() if path.exists()]
    )
    print_header("Method", "Log ratio", "Standard error", "Tables")
    for name, column in zip(METHODS, ratios.T, strict=True):
        error = column.std() / column.count() ** 0.5
        print_row(name, f"{column.mean():+.3f}", f"{error:.3f}", column.count())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
