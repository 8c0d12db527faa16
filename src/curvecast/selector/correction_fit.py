"""Fit the store's forecast and its corrections together, out of the same folds of families."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from curvecast.core.arrays import FloatArray
from curvecast.metrics.metric import Metric
from curvecast.selector.correction import (
    CorrectionInput,
    CorrectionModel,
    Corrections,
    fit_correction,
)
from curvecast.selector.meta_dataset import SplitRecord, compute_split_weights
from curvecast.selector.observations import has_pilots
from curvecast.selector.operating_points import OperatingPoints
from curvecast.selector.quality import QualityFit, QualityModel, assign_folds, fit_quality_model

# With fewer families, a correction would fit noise.
_MIN_FAMILIES = 10
# AUC and log loss matter most on the tables whose default metric they are.
_OTHER_TASK_WEIGHT = 0.4
# For a table on which the metric is undefined, such as MAPE where the target has zeros.
_UNDEFINED_WEIGHT = 1e-3


def fit_corrected_quality(
    splits: Sequence[SplitRecord], points: OperatingPoints, metrics: Sequence[Metric]
) -> tuple[QualityModel, Corrections, dict[Metric, FloatArray]]:
    """Also return, by metric, the (n_splits, n_points) out-of-fold forecasts."""
    examples = [*splits, *map(describe_by_sample, filter(lambda split: split.sample, splits))]
    quality, fits = fit_quality_model(examples, points, metrics)
    forecasts = {metric: fit.forecasts.copy() for metric, fit in fits.items()}
    variants = []
    for use_pilots in (False, True):
        rows = [i for i, split in enumerate(examples) if has_pilots(split.pilots) or not use_pilots]
        models = []
        for metric in metrics if len({examples[i].family for i in rows}) >= _MIN_FAMILIES else ():
            model, forecasts[metric][rows] = _fit_metric(
                examples, rows, fits[metric], points, metric, use_pilots
            )
            models.append(model)
        variants.append(tuple(models))
    return (
        quality,
        Corrections(*variants),
        {m: rows[: len(splits)] for m, rows in forecasts.items()},
    )


def describe_by_sample(split: SplitRecord) -> SplitRecord:
    """Return `split` with its runs, as a user would describe it by a sample and `total_rows`."""
    pilots = {name: value for name, value in split.sample.items() if name.startswith("pilot_")}
    meta_features = {name: value for name, value in split.sample.items() if name not in pilots}
    return replace(split, meta_features=meta_features, pilots=pilots, sample={}, races=())


def _fit_metric(
    examples: Sequence[SplitRecord],
    rows: list[int],
    prior: QualityFit,
    points: OperatingPoints,
    metric: Metric,
    use_pilots: bool,
) -> tuple[CorrectionModel, FloatArray]:
    inputs = []
    for row in rows:
        features, runs = examples[row].piloted_features, examples[row].runs
        arguments = points, metric, runs[0].train_rows, use_pilots
        inputs.append(CorrectionInput.build(features, prior.forecasts[row], *arguments))
    is_other_task = [
        metric in (Metric.ROC_AUC, Metric.LOG_LOSS) and s.metric != metric for s in examples
    ]
    weights = compute_split_weights(examples) * np.where(is_other_task, _OTHER_TASK_WEIGHT, 1)
    weights *= np.where(prior.is_measured.any(axis=1), 1, _UNDEFINED_WEIGHT)
    folds = np.unique(assign_folds(examples)[rows], return_inverse=True)[1]
    return fit_correction(
        inputs, prior.losses[rows], prior.is_measured[rows], weights[rows], folds, points
    )
