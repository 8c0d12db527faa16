"""The measured losses as a matrix of splits by operating points, and its imputation."""

from collections.abc import Sequence

import numpy as np

from curvecast.core.arrays import FloatArray, IntArray
from curvecast.metrics.metric import Metric
from curvecast.selector.meta_dataset import RunRecord, SplitRecord
from curvecast.selector.operating_points import OperatingPoints

_IMPUTATION_ROUNDS = 6
_NOISE_VARIANCE = 0.02


def build_loss_matrices(
    splits: Sequence[SplitRecord], points: OperatingPoints, metrics: Sequence[Metric]
) -> FloatArray:
    """Return (n_metrics, n_splits, n_points) log-scale losses, NaN where no run reached a point."""
    losses = np.empty((len(metrics), len(splits), len(points)))
    for row, split in enumerate(splits):
        scores = np.full((len(metrics), len(points)), np.nan)
        for index, run in points.iter_runs(split):
            if run.iterations:
                span = points.spans[index]
                curves = np.array([run.scores[metric] for metric in metrics], np.float64)
                scores[:, span] = _interpolate_curves(run, curves, points.iteration[span])
        losses[:, row] = list(map(split.to_losses, scores, metrics, strict=True))
    return losses


def impute_losses(losses: FloatArray) -> FloatArray:
    """Replace each NaN in `losses` (n_splits, n_points) by its mean given the rest of its row.

    Values are not missing at random: slow candidates are truncated on large tables, where they
    score best. Dropping those cells would evaluate such candidates on small tables only.
    """
    observed = ~np.isnan(losses)
    column_means = np.nansum(losses, axis=0) / np.maximum(observed.sum(axis=0), 1)
    imputed = np.where(observed, losses, column_means)
    noise = _NOISE_VARIANCE * np.eye(losses.shape[1])
    # Alternate between fitting a Gaussian over the points and imputing its conditional means.
    for _ in range(_IMPUTATION_ROUNDS):
        mean = imputed.mean(axis=0)
        centred = imputed - mean
        precision = np.linalg.inv(centred.T @ centred / len(losses) + noise)
        projected = np.where(observed, centred, 0) @ precision
        for row in np.flatnonzero(~observed.all(axis=1)):
            missing = ~observed[row]
            shift = np.linalg.solve(precision[np.ix_(missing, missing)], projected[row, missing])
            imputed[row, missing] = mean[missing] - shift
    return imputed


def _interpolate_curves(run: RunRecord, curves: FloatArray, iterations: IntArray) -> FloatArray:
    positions = np.interp(iterations, run.iterations, np.arange(len(run.iterations)))
    before, after = np.floor(positions).astype(int), np.ceil(positions).astype(int)
    values = curves[:, before] + (positions - before) * (curves[:, after] - curves[:, before])
    return np.where(run.finished | (iterations <= run.iterations[-1]), values, np.nan)
