"""Logistic or linear regression with an elastic-net penalty, fitted by L-BFGS."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from queue import SimpleQueue
from threading import Thread
from typing import Any, ClassVar

import numpy as np
from pydantic import Field
from scipy.optimize import Bounds, minimize

from curvecast.core.arrays import Array, FloatArray
from curvecast.core.limits import MAX_COUNT, MAX_MAGNITUDE, MIN_POSITIVE
from curvecast.learners.libraries.training import (
    IterativeLearner,
    Steps,
)
from curvecast.learners.protocol import Context, iter_step_ranges
from curvecast.learners.space import Choice, Range, Space
from curvecast.models.design_matrix import DesignMatrixEncoder
from curvecast.models.estimators import DenseNetwork, DenseRegressor, Estimator
from curvecast.tabular.dataset import Dataset
from curvecast.tabular.row_statistics import get_row_weights

MAX_INDICATOR_WEIGHTS = 50_000
"""The matrix is sparse, so what bounds the indicators is the solver's memory for their weights."""


class Logistic(IterativeLearner):
    """Multinomial logistic regression, or least squares, on standardised and one-hot columns."""

    version = 1
    space: ClassVar[Space] = {"C": Range(0.001, 300), "l1_ratio": Choice((0, 0.5, 1))}

    max_iter: int = Field(100, ge=1, le=MAX_COUNT, description="Maximum L-BFGS iterations.")
    C: float = Field(1, ge=MIN_POSITIVE, le=1e100, description="Inverse strength of the penalty.")
    l1_ratio: float = Field(0, ge=0, le=1, description="Fraction of the penalty that is L1.")
    tol: float = Field(
        1e-4, gt=0, le=MAX_MAGNITUDE, description="Gradient tolerance for convergence."
    )

    @property
    def iteration_param(self) -> str:
        return "max_iter"

    def iter_steps(self, rows: Dataset, context: Context, initial: Estimator | None) -> Steps:
        n_outputs = 1 if rows.n_outputs <= 2 else rows.n_outputs
        network_class = DenseNetwork if rows.values is None else DenseRegressor
        design = DesignMatrixEncoder.fit(rows, MAX_INDICATOR_WEIGHTS // n_outputs)
        strength = 1 / (self.C * rows.n_rows)
        objective = _LogisticObjective(
            design.transform_compact(rows.features),
            rows.targets,
            get_row_weights(rows) / rows.n_rows,
            l1=strength * self.l1_ratio,
            l2=strength * (1 - self.l1_ratio),
        )
        point = np.zeros((2 if objective.l1 else 1) * (design.width + 1) * n_outputs)
        bounds = Bounds(0, np.inf) if objective.l1 else None
        with closing(iter_lbfgs_steps(objective, point, bounds, self.tol)) as iterates:
            for start, stop in iter_step_ranges(self.max_iter, context):
                points = [point, *islice(iterates, stop - start)]
                point = points[-1]
                if len(points) > 1 or not start:
                    yield stop, network_class(design, (objective.to_layer(point),))
                if len(points) <= stop - start:
                    return


@dataclass(frozen=True)
class _LogisticObjective:
    """Mean log loss, or half the squared error if `labels` are floats, plus the penalty.

    The biases are not penalized. L1 is not differentiable at 0. With it, a point has the positive
    and negative part of each weight, both bounded below by 0, and the penalty is their sum.
    """

    matrix: Any
    labels: Array
    row_weights: FloatArray
    l1: float
    l2: float

    def to_layer(self, point: FloatArray) -> FloatArray:
        """Reshape `point` to (n_inputs + 1, n_outputs), with the biases last."""
        signed = np.subtract(*np.split(point, 2)) if self.l1 else point
        return signed.reshape(self.matrix.shape[1] + 1, -1)

    def __call__(self, point: FloatArray) -> tuple[float, FloatArray]:
        layer = self.to_layer(point)
        weights = layer[:-1]
        logits = np.ascontiguousarray(weights.T @ self.matrix.T)
        logits += layer[-1][:, None]
        compute_loss = _compute_binary_loss if len(logits) == 1 else _compute_softmax_loss
        if self.labels.dtype.kind == "f":
            compute_loss = _compute_squared_loss
        losses, errors = compute_loss(logits, self.labels)
        errors *= self.row_weights
        loss = losses @ self.row_weights + self.l2 / 2 * np.vdot(weights, weights)
        gradient = np.vstack([(errors @ self.matrix).T + self.l2 * weights, errors.sum(axis=1)])
        if not self.l1:
            return loss, gradient.ravel()
        penalty = np.full((2, *layer.shape), self.l1)
        penalty[:, -1] = 0
        return loss + penalty.ravel() @ point, (np.stack([gradient, -gradient]) + penalty).ravel()


def _compute_squared_loss(logits: FloatArray, labels: Array) -> tuple[FloatArray, FloatArray]:
    errors = logits - labels
    return errors[0] ** 2 / 2, errors


def _compute_binary_loss(logits: FloatArray, labels: Array) -> tuple[FloatArray, FloatArray]:
    """Return each row's log loss, and its derivative by the (1, n_rows) `logits`."""
    softplus = np.maximum(logits, 0) + np.log1p(np.exp(-np.abs(logits)))
    return (softplus - labels * logits)[0], np.exp(logits - softplus) - labels


def _compute_softmax_loss(logits: FloatArray, labels: Array) -> tuple[FloatArray, FloatArray]:
    """Return each row's log loss, and its gradient. Overwrite (n_classes, n_rows) `logits`."""
    true_class = labels, np.arange(len(labels))
    logits -= logits.max(axis=0)
    true_logits = logits[true_class]
    errors = np.exp(logits, out=logits)
    totals = errors.sum(axis=0)
    errors /= totals
    errors[true_class] -= 1
    return np.log(totals) - true_logits, errors


def iter_lbfgs_steps(
    objective: Callable[..., Any], initial_point: FloatArray, bounds: Any, tolerance: float
) -> Generator[FloatArray]:
    """Yield each iterate of SciPy's L-BFGS-B, until no gradient component exceeds `tolerance`.

    `objective` returns the loss and its gradient. A restart for each step would discard the
    curvature estimate. So the solver runs once, in a thread that blocks in its callback while the
    caller has control.
    """
    results: SimpleQueue[FloatArray | Exception | None] = SimpleQueue()
    should_continue: SimpleQueue[bool] = SimpleQueue()
    options = {"gtol": tolerance, "ftol": 1e-14, "maxls": 50, "maxiter": 2**30, "maxfun": 2**30}

    def publish_iterate(point: FloatArray) -> None:
        results.put(point)
        if not should_continue.get():
            raise StopIteration

    def run_solver() -> None:
        try:
            settings = {"bounds": bounds, "callback": publish_iterate, "options": options}
            minimize(objective, initial_point, method="L-BFGS-B", jac=True, **settings)
            results.put(None)
        except Exception as error:  # noqa: BLE001 (It is raised again in the caller's thread.)
            results.put(error)

    Thread(target=run_solver, daemon=True).start()
    try:
        while (result := results.get()) is not None:
            if isinstance(result, Exception):
                raise result
            yield result
            should_continue.put(True)
    finally:
        should_continue.put(False)
