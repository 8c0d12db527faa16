"""The non-inferiority tests that a new selector must pass to replace the active one."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from curvecast.core.arrays import FloatArray
from curvecast.selector.cost import SECONDS_SCALE
from curvecast.selector.cost_fit import compute_cost_error
from curvecast.selector.evaluation.forecasts import iter_time_forecasts
from curvecast.selector.forecast_table import ForecastTable
from curvecast.selector.loss_matrix import build_loss_matrices
from curvecast.selector.meta_dataset import MEASURED_TRAIN_FRACTION, SplitRecord, group_splits
from curvecast.selector.selector import Selector

# Refitting changes some near-tied picks by chance, so a difference counts only beyond a margin.
_MAX_STANDARD_ERRORS, _MARGIN = 2, 0.01
MEASURES = ("loss of the first pick", "forecast error", "time error")


@dataclass(frozen=True)
class Comparison:
    """The paired difference of one measure, new minus old. Each is a log ratio, so lower wins."""

    difference: float
    standard_error: float
    n_tables: int

    @property
    def is_non_inferior(self) -> bool:
        """Whether the new selector may be promoted."""
        return self.difference <= _MARGIN + _MAX_STANDARD_ERRORS * self.standard_error


def compare_selectors(
    new: Selector, old: Selector, splits: Sequence[SplitRecord]
) -> dict[str, Comparison]:
    """Compare `new` and `old` by each of `MEASURES`, where neither had the table's family."""
    splits = [s for s in splits if s.is_evaluable and any(run.iterations for run in s.runs)]
    new_measures, old_measures = (_measure_selector(selector, splits) for selector in (new, old))
    by_key = dict(zip((split.key for split in splits), new_measures - old_measures, strict=True))
    tables = [
        np.ma.masked_invalid([by_key[s.key] for s in table]) for table in group_splits(splits)
    ]
    differences = np.reshape(
        [table.mean(axis=0).filled(np.nan) for table in tables], (-1, len(MEASURES))
    )
    comparisons = {}
    for name, column in zip(MEASURES, differences.T, strict=True):
        if len(values := column[~np.isnan(column)]):
            error = values.std() / np.sqrt(len(values))
            comparisons[name] = Comparison(float(values.mean()), float(error), len(values))
    return comparisons


def _measure_selector(selector: Selector, splits: Sequence[SplitRecord]) -> FloatArray:
    """Return the (n_splits, n_measures) results of `selector`, NaN where it cannot be judged."""
    record = selector.out_of_fold
    row_by_key = {key: row for row, key in enumerate(record.keys.tolist())}
    seen_families = {*record.families.tolist(), *(s.family for s in splits if s.key in row_by_key)}
    measures = np.full((len(splits), len(MEASURES)), np.nan)
    for result, split in zip(measures, splits, strict=True):
        if (row := row_by_key.get(split.key)) is not None:
            point, forecast, time_error = (
                record.picks[row],
                record.losses[row],
                record.time_errors[row],
            )
        elif split.family not in seen_families:
            point, forecast, time_error = _forecast_unseen_split(selector, split)
        else:
            continue
        # It is NaN beyond a truncated curve, whose last score would count against a slow pick.
        loss = build_loss_matrices([split], selector.operating_points, [split.metric])[0, 0, point]
        result[:] = loss, abs(loss - forecast), time_error
    return measures


def _forecast_unseen_split(selector: Selector, split: SplitRecord) -> tuple[int, float, float]:
    """Return the pick of `selector`, its forecast loss, and the mean error of the times."""
    arguments = split.metric, selector.hosts.reference_machine, None, MEASURED_TRAIN_FRACTION
    losses = ForecastTable(selector, split.piloted_features, *arguments).quality.log_scale_losses
    times = iter_time_forecasts(selector, split, split.meta_features)
    pairs = np.array([(time.measured, time.forecast) for curve, time in times if curve.finished])
    errors = (
        compute_cost_error(pairs[:, 0], pairs[:, 1], SECONDS_SCALE)
        if len(pairs)
        else np.array([np.nan])
    )
    return int(losses.argmin()), losses.min(), errors.mean()
