"""The values that the search methods, the evaluator and the worker ranks exchange."""

import json
import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from curvecast.learners.curve import Curve
from curvecast.learners.space import Choice, Point, Range, get_params_at


@dataclass(frozen=True)
class Configuration:
    """A candidate: a learner, its hyper-parameters and a subset of the columns."""

    learner: str
    params: dict[str, Any] = field(default_factory=dict)
    columns: tuple[int, ...] | None = None
    """Ascending indices into the table's used columns, or None for all of them."""
    fold_columns: tuple[tuple[int, ...], ...] = ()
    """If `columns` were selected using the labels: the selection without each fold's holdout."""
    bias_correction: float = 0
    """Added to its losses, to offset the bias of selecting `columns` on the scored rows."""

    @property
    def key(self) -> Hashable:
        params = json.dumps(self.params, sort_keys=True)
        return self.learner, params, self.columns, self.fold_columns

    def select_fold(self, fold: int) -> Configuration:
        """Return the configuration to fit on `fold`, with that fold's `fold_columns` if any."""
        if not self.fold_columns:
            return self
        return replace(self, columns=self.fold_columns[fold], fold_columns=())


@dataclass(frozen=True)
class LearnerSpace:
    """A learner's search space as plain data, so that rank 0 need not import its library."""

    learner: str
    space: dict[str, Range | Choice]
    default_point: dict[str, float]
    """The point nearest to the learner's default hyper-parameters."""
    fixed_params: dict[str, Any]
    """The hyper-parameters that the user set, which `space` excludes."""

    @property
    def default_configuration(self) -> Configuration:
        return Configuration(self.learner, self.fixed_params)

    def make_configuration(self, point: Point) -> Configuration:
        return Configuration(self.learner, get_params_at(self.space, point) | self.fixed_params)

    def sample_point(self, rng: np.random.Generator) -> Point:
        return {name: rng.random() for name in self.space}


@dataclass(frozen=True)
class FoldRequest:
    """Asks a worker to fit `configuration` once."""

    configuration: Configuration
    repeat: int | None
    """Selects the fold and offsets the seed. None fits on all folds and scores the test rows."""
    time_limit: float
    early_stopping: bool = False


@dataclass(frozen=True)
class FoldResult:
    """A worker's reply to a `FoldRequest`. `curve.seconds` includes scoring."""

    curve: Curve
    iteration_param: str | None = None
    """That of the fitted learner. It can depend on the other hyper-parameters."""

    @property
    def min_loss(self) -> float:
        return min(self.curve.losses, default=math.inf)


@dataclass(frozen=True)
class Evaluation:
    """The cross-validation result of one configuration."""

    configuration: Configuration
    """Its `params` include the best iteration of the mean curve."""
    loss: float
    """The mean over all folds, or an estimate of that if `is_pruned`."""
    seconds: float
    """The mean per fold."""
    fold_losses: tuple[float, ...] = ()
    is_pruned: bool = False

    @property
    def sort_key(self) -> tuple[float, float]:
        """Lower is better: the loss plus 0.001 per doubling of the columns, then the time."""
        columns = self.configuration.columns
        return round(self.loss + 0.001 * math.log2(len(columns) if columns else 1), 6), self.seconds
