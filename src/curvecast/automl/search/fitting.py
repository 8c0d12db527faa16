"""What a worker runs: one trial of one configuration on one fold."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from curvecast.automl.search.types import FoldRequest, FoldResult
from curvecast.core.arrays import BoolArray, IntArray
from curvecast.learners.curve import Curve, TrialPoint, TrialStatus
from curvecast.learners.protocol import Context
from curvecast.learners.registry import make_learner
from curvecast.learners.trial import Schedule, Trial
from curvecast.metrics.metric import Metric, convert_score_to_loss
from curvecast.metrics.objectives import make_objective
from curvecast.models.protocol import Model
from curvecast.tabular.dataset import Dataset

_EVALUATION_RATIO = 1.5
_MAX_SCORED_ROWS = 10_000
# A trial stops early at iteration `_PATIENCE_FACTOR * best_iteration + _PATIENCE_ITERATIONS`.
_PATIENCE_FACTOR, _PATIENCE_ITERATIONS = 2, 20


@dataclass(frozen=True)
class SearchData:
    """The encoded rows of a search, and their folds."""

    train: Dataset
    holdout_masks: Sequence[BoolArray]
    """For each fold, which rows of `train` it scores."""
    test: Dataset
    column_of_feature: IntArray
    """(n_features,): the index of the table column that each feature encodes."""

    @property
    def n_columns(self) -> int:
        return int(self.column_of_feature.max()) + 1

    def select_rows(self, request: FoldRequest) -> tuple[Dataset, Dataset]:
        """Return the rows to fit and the rows to score, with the columns of `request`."""
        train, test = self.train, self.test
        if request.configuration.columns is not None:
            mask = np.isin(self.column_of_feature, request.configuration.columns)
            train, test = _select_features(train, mask), _select_features(test, mask)
        if request.repeat is None:
            return train, test
        is_holdout = self.holdout_masks[request.repeat % len(self.holdout_masks)]
        scored_indices = np.flatnonzero(is_holdout)[:_MAX_SCORED_ROWS]
        return train.take(np.flatnonzero(~is_holdout)), train.take(scored_indices)


def run_fold(
    request: FoldRequest, data: SearchData, metric: Metric, seed: int, unit: float = 1
) -> FoldResult:
    """Fit `request` on `data`, and return its losses by `metric` over `unit`, or its error."""
    try:
        return _run_trial(request, data, metric, seed, unit)
    except Exception as error:  # noqa: BLE001 (One configuration's crash must not end the search.)
        message = f"{request.configuration.learner}: {type(error).__name__}: {error}"
        return FoldResult(Curve(status=TrialStatus.FAILED, error=message))


def _run_trial(
    request: FoldRequest, data: SearchData, metric: Metric, seed: int, unit: float
) -> FoldResult:
    learner = make_learner(request.configuration.learner, request.configuration.params)
    train, holdout = data.select_rows(request)
    objective = make_objective(holdout)

    def score_models(models: Sequence[Model], point: TrialPoint) -> TrialPoint:
        value = objective.compute_score(metric, models[0].predict(holdout.features))
        loss = math.inf if value is None else convert_score_to_loss(metric, value / unit)
        return point.model_copy(update={"loss": loss})

    start = time.perf_counter()
    ratio = None if request.repeat is None else _EVALUATION_RATIO
    trial = Trial(
        learner,
        [train.split_validation(learner.uses_validation)],
        Context(seed=seed + (request.repeat or 0)),
        Schedule(request.time_limit, evaluation_ratio=ratio),
        score_models,
        _check_early_stopping if request.early_stopping else lambda curve: None,
    )
    list(trial.run())
    trial.curve.seconds = time.perf_counter() - start  # Scoring uses the search's time too.
    return FoldResult(trial.curve, learner.iteration_param)


def _check_early_stopping(curve: Curve) -> TrialStatus | None:
    best = min(curve.points, key=lambda point: point.loss)
    limit = _PATIENCE_FACTOR * best.iteration + _PATIENCE_ITERATIONS
    return TrialStatus.CONVERGED if curve.points[-1].iteration >= limit else None


def _select_features(rows: Dataset, mask: BoolArray) -> Dataset:
    return replace(rows, features=rows.features.compress(mask, axis=1), levels=rows.levels[mask])
