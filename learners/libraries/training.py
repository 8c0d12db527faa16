"""What all library learners share: row preparation, the step schedule, and resuming."""

import warnings
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np
from pydantic import Field

from curvecast.core.arrays import FloatArray
from curvecast.core.errors import InvalidInput
from curvecast.core.threads import limit_threads
from curvecast.learners.communicator import Communicator
from curvecast.learners.protocol import Context, Learner
from curvecast.models.estimators import Estimator, LibraryModel, LibraryRegressor
from curvecast.models.protocol import Model
from curvecast.tabular.dataset import Dataset
from curvecast.tabular.row_statistics import get_row_weights

Steps = Generator[tuple[int, Estimator]]
"""The last iteration of each step, with its estimator."""


class SingleStepLearner(Learner):
    """A learner that trains in one step. A subclass implements `fit`."""

    def improve(
        self, train: Dataset, validation: Dataset, context: Context, checkpoint: Model | None = None
    ) -> Iterator[Model]:
        return train_at_once(self.fit, train, context, checkpoint)

    @abstractmethod
    def fit(self, rows: Dataset, context: Context) -> Estimator:
        """Fit an estimator to `rows`, which are prepared as `train_in_steps` describes."""


class IterativeLearner(Learner):
    """A learner that trains in steps. A subclass implements `iter_steps`."""

    @property
    def iteration_param(self) -> str:
        return "n_estimators"

    def improve(
        self, train: Dataset, validation: Dataset, context: Context, checkpoint: Model | None = None
    ) -> Iterator[Model]:
        initial = getattr(checkpoint, "estimator", None)
        iter_steps = partial(self.iter_steps, initial=initial)
        return train_in_steps(iter_steps, train, context, checkpoint, self._get_origin(train))

    def _get_origin(self, train: Dataset) -> float:
        """Return the value of a regression target that the library sees as 0."""
        return train.scale.mean

    @abstractmethod
    def iter_steps(self, rows: Dataset, context: Context, initial: Estimator | None) -> Steps:
        """Train on `rows`, and yield at the end of each of `iter_step_ranges`.

        `initial` is the checkpoint's estimator. A learner that cannot continue exactly from it
        starts again, and the steps up to the checkpoint are skipped.
        """


class BoosterLearner(IterativeLearner):
    """A gradient-boosting library, which has a choice of losses in regression."""

    loss: Literal["squared_error", "absolute_error", "poisson", "tweedie"] = Field(
        "squared_error",
        exclude_if=lambda name: name == "squared_error",
        description="In regression. `poisson` suits counts, and `tweedie` amounts with many zeros.",
    )

    def _get_origin(self, train: Dataset) -> float:
        if self.loss != "squared_error" and train.values is None:
            raise InvalidInput("`loss` does not apply to classification. Omit it from `params`.")
        if self.loss not in ("poisson", "tweedie"):
            return train.scale.mean
        if not train.scale.is_non_negative:
            raise InvalidInput(f"`loss` {self.loss} needs a target that is never negative.")
        return 0


def train_in_steps(
    iter_steps: Callable[[Dataset, Context], Steps],
    train: Dataset,
    context: Context,
    checkpoint: Model | None,
    origin: float,
) -> Iterator[Model]:
    """Yield the models of `iter_steps` on `train` that come after `checkpoint`.

    `iter_steps` gets rows in which each of two or more classes occurs, with positive weights that
    average 1, and a seed that fits in 31 bits. Regression targets are measured from `origin`. It
    runs within `context.threads`.
    """
    start = checkpoint.iteration if checkpoint else 0
    rows, class_weights = _prepare_rows(train, context.comm)
    make_model: Callable[..., Model] = partial(LibraryModel, class_weights=class_weights)
    is_constant = rows.values is None and rows.n_classes < 2
    if is_constant or (context.comm.size == 1 and _is_uninformative(rows)):
        if rows.values is not None:
            mean = get_row_weights(rows) @ rows.targets / max(rows.n_rows, 1)
            make_model = partial(LibraryRegressor, offset=float(mean))
        if not start:
            yield make_model(1, estimator=None)
        return
    if rows.values is not None:
        make_model = partial(LibraryRegressor, offset=(origin - rows.scale.mean) / rows.scale.std)
        rows = replace(rows, scale=replace(rows.scale, mean=origin))
    with closing(iter_steps(rows, replace(context, seed=context.seed % 2**31))) as steps:
        while True:
            with limit_threads(context.threads), warnings.catch_warnings():
                # scikit-learn warns that many small classes suggest a regression problem.
                warnings.filterwarnings("ignore", "The number of unique classes")
                step = next(steps, None)
            if step is None:
                return
            iteration, estimator = step
            if iteration > start:
                yield make_model(iteration, estimator=estimator)


def train_at_once(
    fit: Callable[[Dataset, Context], Estimator],
    train: Dataset,
    context: Context,
    checkpoint: Model | None,
) -> Iterator[Model]:
    """Yield the one model that `fit` gives on `train`, or none if there is a `checkpoint`."""

    def iter_steps(rows: Dataset, context: Context) -> Steps:
        yield 1, fit(rows, context)

    if checkpoint:
        return iter(())
    return train_in_steps(iter_steps, train, context, None, train.scale.mean)


def _prepare_rows(train: Dataset, comm: Communicator) -> tuple[Dataset, FloatArray]:
    """Drop the rows and classes of zero weight. Also return the total weight of every class."""
    if train.weights is not None and not train.weights.all():
        train = train.take(np.flatnonzero(train.weights))
    local_weights = np.bincount(train.labels, get_row_weights(train), train.n_classes)
    totals = np.append(local_weights, train.n_rows).astype(np.float64)
    comm.sum(totals)
    class_weights, n_rows = totals[:-1], totals[-1]
    # Libraries set penalties against summed weights, so the weights' unit would change the model.
    scale = n_rows / class_weights.sum() if n_rows else 1
    is_present = class_weights > 0
    labels = (np.cumsum(is_present, dtype=np.int32) - 1)[train.labels]
    weights = None if train.weights is None else train.weights * scale
    rows = replace(train, labels=labels, n_classes=int(is_present.sum()), weights=weights)
    return rows, class_weights * scale


def _is_uninformative(rows: Dataset) -> bool:
    """Return whether all `rows` have the same regression target, or the same features."""
    if rows.values is not None and (rows.values == rows.values[:1]).all():
        return True
    features, first = rows.features, rows.features[0]
    blocks = (features[start : start + 64] for start in range(0, len(features), 64))
    return all(((block == first) | np.isnan(block) & np.isnan(first)).all() for block in blocks)
