"""Plan a race: its folds, the threads of each trial, and the forecasts that guide it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from curvecast.automl.race.records import CandidateForecast
from curvecast.automl.race.trials import get_max_scored_rows
from curvecast.automl.target_losses import adapt_params, list_variants
from curvecast.core.arrays import FloatArray
from curvecast.core.learner_specs import get_learner_spec
from curvecast.metrics.metric import Metric
from curvecast.models.blend import ValidationSpec
from curvecast.runtime.staging import stage_split
from curvecast.runtime.staging_directory import StagingDirectory
from curvecast.selector.forecast_table import ForecastTable, list_core_counts
from curvecast.tabular.dataset import TEST_FRACTION
from curvecast.tabular.split import requires_holdout, split_folds, split_holdout
from curvecast.tabular.table import Table

# A fold count is affordable if it leaves time for this many trials of the top candidates.
_MIN_TRIALS_BY_FOLDS = {8: 14, 5: 5, 3: 4}
_N_TOP_CANDIDATES, _LOSS_TOLERANCE = 8, 0.02
# Below this many rows a single holdout is too noisy, whatever the time limit.
_MIN_HOLDOUT_TABLE_ROWS = 2_000
# Without a clock, the folds depend only on the row count.
_UNTIMED_FOLDS, _MAX_UNTIMED_FOLD_ROWS = 5, 20_000
_MIN_HOLDOUT_FRACTION, _MAX_HOLDOUT_FRACTION, _TARGET_HOLDOUT_ROWS = 0.05, 0.2, 4_000
_REFIT_FRACTION = 0.25
# More threads per trial mean fewer trials, so they must lower the log-scale loss by this much.
_MIN_GAIN_FOR_THREADS = 0.06
# A trial's evaluations cost about this many predictions by its last model.
_SCORING_COST_RATIO = 3
_FORECAST_TRAINING_FRACTION = 1 - TEST_FRACTION
# A variant has the forecast of its candidate, and this much more variance in log-scale loss.
_N_VARIED_FAMILIES, _VARIANT_VARIANCE = 4, 0.06**2

_Entry = tuple[int, dict[str, Any]]
"""The index of a forecast candidate, and the hyper-parameters to race it with."""


@dataclass(frozen=True)
class RacePlan:
    validation: ValidationSpec
    refit_fraction: float
    """Of the time, reserved for refitting the members on all the rows."""
    candidates: list[CandidateForecast]
    operating_points: list[slice]
    """Each candidate's, in the forecast table."""
    covariance: FloatArray


def plan_race(
    table: Table,
    forecasts: ForecastTable,
    learners: Sequence[str],
    cores: int,
    seconds: float | None,
    metric: Metric | None = None,
) -> RacePlan:
    """Plan a race of `learners`. With `seconds` of None, the plan does not depend on `cores`.

    It uses the uncorrected forecasts, since the race updates them by its own trials.
    """
    points, losses = forecasts.operating_points, forecasts.prior.log_scale_losses
    indices = [i for i, candidate in enumerate(points.candidates) if candidate.learner in learners]
    slices = [points.spans[index] for index in indices]
    if seconds is None:
        n_folds = _UNTIMED_FOLDS if table.n_rows <= _MAX_UNTIMED_FOLD_ROWS else 1
    else:
        n_folds = _count_affordable_folds(table.n_rows, forecasts, slices, cores * seconds)
    validation = _choose_validation(table, n_folds)

    n_holdout_rows = table.n_rows * validation.held_share * validation.folds
    n_scored_rows = min(n_holdout_rows, get_max_scored_rows(table.n_outputs))
    scoring_seconds = _SCORING_COST_RATIO * forecasts.predict_seconds_per_row * n_scored_rows
    n_fits = validation.folds * (1 - validation.held_share) / _FORECAST_TRAINING_FRACTION
    is_threaded = np.array(
        [
            c.learner in learners and get_learner_spec(c.learner).is_threaded
            for c in points.candidates
        ]
    )
    is_threaded, selected = is_threaded[points.candidate_index], np.r_[tuple(slices)]

    def forecast_trial_seconds(threads: int) -> FloatArray:
        fit_seconds = np.where(
            is_threaded, forecasts.predict_seconds(threads), forecasts.predict_seconds(1)
        )
        return fit_seconds * n_fits + scoring_seconds

    def compute_penalized_loss(threads: int) -> float:
        is_feasible = forecast_trial_seconds(threads)[selected] < 0.8 * (seconds or 0)
        penalty = _MIN_GAIN_FOR_THREADS * np.log2(threads) / np.log2(max(cores, 2))
        return np.min(losses[selected], initial=9, where=is_feasible) + penalty

    threads = 1 if seconds is None else min(list_core_counts(cores), key=compute_penalized_loss)
    entries = [
        (
            i,
            adapt_params(
                points.candidates[i].learner,
                points.candidates[i].params,
                metric or forecasts.metric,
                table.values,
            ),
        )
        for i in indices
    ]
    variants = _list_variants(entries, forecasts, table)
    slices += [points.spans[index] for index, _ in variants]
    candidates = [
        CandidateForecast(
            learner=points.candidates[index].learner,
            params=params,
            threads=threads if is_threaded[span][0] else 1,
            iterations=points.iteration[span].tolist(),
            log_scale_losses=losses[span].tolist(),
            seconds=forecast_trial_seconds(threads)[span].tolist(),
            memory_mb=forecasts.predict_memory_mb(1)[span][0] * validation.folds,
        )
        for (index, params), span in zip(entries + variants, slices, strict=True)
    ]
    refit_fraction = _REFIT_FRACTION * (requires_holdout(table) and n_folds > 1)
    covariance = forecasts.prior.compute_covariance(np.r_[tuple(slices)])
    owners = np.repeat(np.arange(len(slices)), [span.stop - span.start for span in slices])
    covariance += _VARIANT_VARIANCE * ((owners[:, None] == owners) & (owners >= len(entries)))
    return RacePlan(validation, refit_fraction, candidates, slices, covariance)


def _list_variants(entries: list[_Entry], forecasts: ForecastTable, table: Table) -> list[_Entry]:
    """Return other losses and target transforms for the best of `entries` in each family."""
    points, losses = forecasts.operating_points, forecasts.prior.log_scale_losses
    by_family: dict[object, list[_Entry]] = {}
    for index, params in sorted(entries, key=lambda entry: losses[points.spans[entry[0]]].min()):
        spec = get_learner_spec(name := points.candidates[index].learner)
        if len(by_family) < _N_VARIED_FAMILIES and not by_family.get(
            key := (spec.family, spec.losses)
        ):
            by_family[key] = [(index, p) for p in list_variants(name, params, table.values)]
    return [variant for variants in by_family.values() for variant in variants]


def stage_folds(
    stage: StagingDirectory, table: Table, validation: ValidationSpec, seed: int
) -> tuple[int, int]:
    """Stage all rows, with each fold's holdout mask. Return the number of folds and of unused rows.

    Unused rows come last, beyond the masks, so that only a refit trains on them.
    """
    if validation.folds == 1:
        split, masks = split_holdout(table, seed, validation.held_share, test=0)
    else:
        split, masks = split_folds(table, seed, validation.folds, test=0)
    encoder_rows = split.train[~masks[0]] if len(masks) == 1 else split.train
    stage_split(
        stage, table, replace(split, train=np.append(split.train, split.unused)), encoder_rows
    )
    stage.save_array("folds", masks)
    return len(masks), len(split.unused)


def _choose_validation(table: Table, n_folds: int) -> ValidationSpec:
    if n_folds > 1 and not requires_holdout(table):
        return ValidationSpec(folds=n_folds, held_share=round(1 / n_folds, 3))
    fraction = min(
        max(_TARGET_HOLDOUT_ROWS / table.n_rows, _MIN_HOLDOUT_FRACTION), _MAX_HOLDOUT_FRACTION
    )
    return ValidationSpec(folds=1, held_share=round(fraction, 3))


def _count_affordable_folds(
    n_rows: int, forecasts: ForecastTable, slices: list[slice], core_seconds: float
) -> int:
    losses, seconds = forecasts.prior.log_scale_losses, forecasts.predict_seconds(1)
    top = sorted(slices, key=lambda span: losses[span].min())[:_N_TOP_CANDIDATES]
    fit_seconds = np.median(
        [seconds[s][losses[s] <= losses[s].min() + _LOSS_TOLERANCE][0] for s in top]
    )
    for n_folds, n_trials in _MIN_TRIALS_BY_FOLDS.items():
        # Early stopping runs a trial to about 1.5 times its best iteration.
        trial_seconds = 1.5 * fit_seconds * (n_folds - 1) / _FORECAST_TRAINING_FRACTION
        if trial_seconds * n_trials <= core_seconds:
            return n_folds
    return 3 if n_rows < _MIN_HOLDOUT_TABLE_ROWS and 3 * fit_seconds < core_seconds else 1
