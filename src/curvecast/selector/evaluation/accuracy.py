"""The accuracy of the score forecasts on a held-out split, beside that of two other methods."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from curvecast.core.arrays import FloatArray
from curvecast.selector.blend_forecasts import BlendForecasts
from curvecast.selector.correction_fit import describe_by_sample
from curvecast.selector.forecast_table import Estimate, ForecastTable
from curvecast.selector.loss_matrix import build_loss_matrices
from curvecast.selector.meta_dataset import (
    MEASURED_TRAIN_FRACTION,
    Machine,
    MetaFeatures,
    RunRecord,
    SplitRecord,
)
from curvecast.selector.ranking import ResourceLimits, rank_points
from curvecast.selector.selector import Selector

FIRST_PICK, WITHOUT_PILOTS, FROM_SAMPLE, BLEND = "first pick", "no pilots", "from a sample", "blend"
_LIMITS = ResourceLimits(cores=2, seconds=10)


@dataclass(frozen=True)
class ScoreOutcome:
    """One forecast of a test score. All values are log-scale losses, NaN where undefined."""

    kind: str
    split: SplitRecord
    forecast: float
    bounds: tuple[float, float]
    measured: float
    quick_forecast: float
    """The validation loss of default LightGBM, stopped at its best iteration."""
    quick_measured: float
    prior_pick: float = np.nan
    """The test loss of the pick by the store's uncorrected forecast."""
    validation_pick: float = np.nan
    """The test loss of the model with the best validation score, among all that were trained."""


def iter_score_outcomes(selector: Selector, split: SplitRecord) -> Iterator[ScoreOutcome]:
    """Yield the outcome of each kind of forecast that `split` has the measurements for."""
    metric, reference = split.metric, selector.hosts.reference_machine
    [[measured]] = build_loss_matrices([split], selector.operating_points, [metric])
    defaults = [run for run in split.runs if run.candidate.key == "lightgbm []"]
    quick = _choose_on_validation(defaults, split)

    def build_table(features: MetaFeatures, machine: Machine) -> ForecastTable:
        return ForecastTable(selector, features, metric, machine, None, MEASURED_TRAIN_FRACTION)

    def pick_point(table: ForecastTable, losses: FloatArray) -> int:
        """A point beyond a truncated curve has no score, so it is passed over."""
        penalty = np.where(np.isnan(measured), np.inf, losses)
        return int(rank_points(table, _LIMITS, penalty)[0][0])

    def make_outcome(kind: str, score: Estimate, loss: float, *picks: float) -> ScoreOutcome:
        value, *bounds = split.to_losses([score.value, score.low, score.high]).tolist()
        return ScoreOutcome(kind, split, value, (min(bounds), max(bounds)), loss, *quick, *picks)

    variants = {FIRST_PICK: split.piloted_features, WITHOUT_PILOTS: split.meta_features}
    variants |= {FROM_SAMPLE: describe_by_sample(split).piloted_features} if split.sample else {}
    for kind, features in variants.items():
        table = build_table(features, reference)
        point = pick_point(table, table.quality.log_scale_losses)
        prior_loss = measured[pick_point(table, table.prior.log_scale_losses)]
        picks = prior_loss, _choose_on_validation(list(split.runs), split)[1]
        yield make_outcome(kind, table.build_forecast(point, 1).score, measured[point], *picks)
    for race in split.races:
        blend = BlendForecasts(build_table(split.piloted_features, race.machine), selector.blend)
        [score] = blend.estimate_scores(race.cores, [race.time_limit])
        yield make_outcome(BLEND, score, float(split.to_losses(race.scores[metric])))


def _choose_on_validation(runs: list[RunRecord], split: SplitRecord) -> tuple[float, float]:
    """Return the lowest validation loss at any iteration of `runs`, and the test loss there."""
    pairs = [
        split.to_losses(np.array([run.validation_scores, run.scores[split.metric]], np.float64))
        for run in runs
        if len(run.validation_scores)
    ]
    validation, test = np.hstack([np.empty((2, 0)), *pairs])
    if np.isnan(validation).all():
        return np.nan, np.nan
    return np.nanmin(validation), test[np.nanargmin(validation)]
