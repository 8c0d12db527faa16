"""Fit every model of a selector on the meta-dataset."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from curvecast.core.arrays import FloatArray, IntArray
from curvecast.core.errors import InvalidInput
from curvecast.metrics.metric import Metric
from curvecast.selector.blend_forecasts import BlendForecasts
from curvecast.selector.blend_model import BlendModel, build_blend_terms, fit_blend_weights
from curvecast.selector.correction_fit import fit_corrected_quality
from curvecast.selector.forecast_table import ForecastTable
from curvecast.selector.hosts import fit_cost_models
from curvecast.selector.meta_dataset import MEASURED_TRAIN_FRACTION, SplitRecord, encode_families
from curvecast.selector.methods import DEFAULT_METHOD, SelectionMethod
from curvecast.selector.observations import Observations, has_pilots
from curvecast.selector.operating_points import OperatingPoints
from curvecast.selector.paper_models import BUDGETS, fit_paper_model
from curvecast.selector.replay import Replay
from curvecast.selector.selector import ALL_METRICS, OutOfFoldResults, Selector

MIN_FAMILIES = 3
_N_PAPER_FOLDS = 3
# With fewer races, the offset of a blend fits noise, so its forecast stays that of the best model.
_MIN_RACES = 30


def fit_selector(
    splits: Sequence[SplitRecord],
    method: SelectionMethod = DEFAULT_METHOD,
    metrics: Sequence[Metric] = ALL_METRICS,
) -> Selector:
    """Fit on `splits`, all of one task, a selector that orders candidates by `method`.

    It forecasts those of `metrics` that belong to the task.
    """
    points = OperatingPoints.from_splits(splits)
    splits = [s for s in splits if any(run.iterations for _, run in points.iter_runs(s))]
    if (n_families := len({split.family for split in splits})) < MIN_FAMILIES:
        raise InvalidInput(
            f"The store has timed curves for {n_families} families of tables, and a selector "
            f"needs {MIN_FAMILIES}. Measure more tables first."
        )
    metrics = [metric for metric in metrics if metric.task is splits[0].task]
    quality, corrections, forecasts = fit_corrected_quality(splits, points, metrics)
    cost, hosts, time_errors = fit_cost_models(splits, points)
    losses = np.array([forecasts[split.metric][row] for row, split in enumerate(splits)])
    picks, paper_models = losses.argmin(axis=1), []
    if method is not SelectionMethod.CURVES:
        scaled = [hosts.scale_to_reference(split, points) for split in splits]
        paper_models.append(fit_paper_model(method, scaled, replay := Replay(points, cost)))
        picks = _cross_fit_paper_picks(method, scaled, replay, losses)
    out_of_fold = OutOfFoldResults(
        keys=np.array([split.key for split in splits]),
        picks=picks,
        losses=losses[np.arange(len(splits)), picks],
        time_errors=np.array([time_errors.get(split.key, np.nan) for split in splits]),
        families=np.unique([split.family for split in splits]),
    )
    models = quality, cost, hosts, out_of_fold, tuple(paper_models), corrections
    selector = Selector(*models, blend=(), operating_points=points)
    return replace(selector, blend=_fit_blend_models(selector, splits, forecasts))


def _fit_blend_models(
    selector: Selector, splits: Sequence[SplitRecord], forecasts: Mapping[Metric, FloatArray]
) -> tuple[BlendModel, ...]:
    """Fit each metric's model to the races of `splits`, given the out-of-fold `forecasts`."""
    examples: dict[Metric, list[FloatArray]] = {metric: [] for metric in forecasts}
    for row, split in enumerate(splits):
        features, train_rows = split.piloted_features, split.runs[0].train_rows
        for race in split.races:
            arguments = split.metric, race.machine, None, MEASURED_TRAIN_FRACTION
            blend = BlendForecasts(ForecastTable(selector, features, *arguments), ())
            for metric, losses in forecasts.items():
                budget = blend.find_affordable(losses[row], race.cores, [race.time_limit])
                seen = Observations.from_features(
                    features, metric, train_rows, has_pilots(features)
                )
                single_loss = losses[row][budget.points]
                [terms] = build_blend_terms(features, seen, losses[row], budget.work_ratios)
                offset = split.to_losses(race.scores.get(metric), metric) - single_loss
                examples[metric] += [np.r_[row, offset, terms]] * bool(np.isfinite(offset))
    tables = {m: np.array(rows) for m, rows in examples.items() if len(rows) >= _MIN_RACES}
    return tuple(
        BlendModel(
            np.array(metric), fit_blend_weights(table[:, 2:], table[:, 1], table[:, 0].astype(int))
        )
        for metric, table in tables.items()
    )


def _cross_fit_paper_picks(
    method: SelectionMethod, splits: Sequence[SplitRecord], replay: Replay, losses: FloatArray
) -> IntArray:
    """Return the out-of-fold pick of `method` for each split. The forecast `losses` break ties."""
    folds, picks = encode_families(splits) % _N_PAPER_FOLDS, np.zeros(len(splits), np.int64)
    for fold in range(_N_PAPER_FOLDS):
        train = [splits[row] for row in np.flatnonzero(folds != fold).tolist()]
        model = fit_paper_model(method, train, replay)
        for row in np.flatnonzero(folds == fold).tolist():
            preferences = model.predict_preferences(splits[row].meta_features, *BUDGETS[-1])
            picks[row] = np.lexsort((losses[row], -preferences[replay.points.candidate_index]))[0]
    return picks
