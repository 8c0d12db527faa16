"""The joint fit of all coefficients on all training rows, by preconditioned L-BFGS."""

from collections import deque
from dataclasses import dataclass

import numpy as np

from curvecast.core.arrays import FloatArray
from curvecast.learners.sfo.candidates import BinBasis
from curvecast.learners.sfo.problem import SfoProblem
from curvecast.learners.sfo.sums import (
    UNIT,
    add_bin_scores,
    add_to_bins,
    apply_loss,
    compute_curvatures,
)
from curvecast.models.sfo import Inputs, LinearFit, evaluate_inputs, split_row_blocks

_MIN_RIDGE = 1e-3
_HISTORY_SIZE = 10
_MAX_HALVINGS = 20
_History = deque[tuple[FloatArray, FloatArray]]


@dataclass(frozen=True)
class Hessian:
    """An approximate Hessian of the loss: one matrix times a factor for each output."""

    centres: FloatArray
    """(n_inputs,). Centred on these, the inputs are uncorrelated with the intercept."""
    eigenvectors: FloatArray
    """(n_inputs, n_inputs)."""
    curvatures: FloatArray
    """(n_inputs, n_outputs) curvatures along the eigenvectors, without the penalty."""
    intercept_curvatures: FloatArray
    ridge: float

    @classmethod
    def estimate(cls, problem: SfoProblem, fit: LinearFit, l2: float) -> Hessian:
        """Estimate the Hessian at `fit`, with the penalty `l2`, from the replicated sample."""
        rows = problem.replicated
        curvatures = compute_curvatures(rows.predict(fit)[0], rows.labels)
        sampling_ratio = problem.class_weights.sum() / max(rows.weights.sum(dtype=np.float64), 1)
        curvatures = (curvatures * rows.weights[:, None] + 1e-9) * sampling_ratio
        totals = curvatures.sum(axis=0)
        row_weights = curvatures.sum(axis=1) / totals.sum()
        values = evaluate_inputs(fit.inputs, rows.features, rows.index)
        centres = row_weights @ values
        values -= centres
        values *= np.sqrt(row_weights)[:, None]
        variances, eigenvectors = np.linalg.eigh(values.T @ values)
        # The sample can miss a rare level, so add one row's variance to each direction.
        variances = np.abs(variances) + max(1 - 1 / sampling_ratio, 0) / len(rows)
        return cls(centres, eigenvectors, np.outer(variances, totals), totals, 2 * l2 + _MIN_RIDGE)

    @property
    def effective_parameters(self) -> float:
        """The effective number of coefficients under the penalty."""
        return float((self.curvatures / (self.curvatures + self.ridge)).sum())

    def solve(self, descent: FloatArray) -> FloatArray:
        """Return the Newton step for `descent`, the negative gradient."""
        rotated = self.eigenvectors.T @ (descent[1:] - np.outer(self.centres, descent[0]))
        slopes = self.eigenvectors @ (rotated / (self.curvatures + self.ridge))
        intercept = descent[0] / (self.intercept_curvatures + self.ridge) - self.centres @ slopes
        return np.vstack([intercept, slopes])


@dataclass(frozen=True)
class _Iterate:
    coefficients: FloatArray
    loss: float
    descent: FloatArray
    """The negative gradient of the loss."""


class _RefitObjective:
    """The training loss, plus `l2` times the squared coefficients of `inputs`."""

    def __init__(self, problem: SfoProblem, inputs: Inputs, l2: float) -> None:
        self._problem, self._l2 = problem, l2
        self._basis = BinBasis.from_inputs(inputs, problem.candidates.bin_values)
        self._transposed = self._basis.matrix.T

    def evaluate(self, coefficients: FloatArray) -> _Iterate:
        """Return the loss and gradient at `coefficients`, in one pass and one all-reduce.

        The cost grows with the number of columns used, not with the number of inputs.
        """
        problem, basis, slopes = self._problem, self._basis, coefficients[1:]
        n_outputs = coefficients.shape[1]
        tables = (self._transposed @ slopes).reshape(-1, basis.n_bins, n_outputs)
        sums = np.zeros(tables.size + 1, np.int64)
        histograms = sums[1:].reshape(tables.shape)
        for block in split_row_blocks(len(problem.train), 2 * n_outputs):
            bins, rows = problem.bins[block], problem.train.take(block)
            scores = np.tile(coefficients[0], (len(rows), 1))
            residuals = np.empty(scores.shape, np.int64)
            add_bin_scores(bins, basis.columns, tables, scores)
            sums[0] += apply_loss(scores, rows.labels, rows.weights, residuals)
            add_to_bins(bins, basis.columns, residuals, histograms)
        problem.comm.sum(sums)
        input_sums = basis.matrix @ (histograms.reshape(-1, n_outputs) / UNIT)
        descent = np.vstack([histograms[0].sum(axis=0) / UNIT, input_sums - 2 * self._l2 * slopes])
        return _Iterate(coefficients, sums[0] / UNIT + self._l2 * (slopes * slopes).sum(), descent)

    def search_line(self, start: _Iterate, step: FloatArray) -> _Iterate:
        """Backtrack along `step` until the loss decreases. Return `start` if it never does."""
        for halvings in range(_MAX_HALVINGS):
            point = self.evaluate(start.coefficients + step / 2**halvings)
            if point.loss < start.loss:
                return point
        return start


def refit_coefficients(
    problem: SfoProblem, fit: LinearFit, step: FloatArray, l2: float, max_iter: int, tol: float
) -> tuple[LinearFit, float]:
    """Apply `step` to `fit`, then run at most `max_iter` iterations of L-BFGS.

    Stop when the predicted decrease is below the fraction `tol` of the loss. Return the fit and its
    effective number of parameters.
    """
    objective = _RefitObjective(problem, fit.inputs, l2)
    point = objective.evaluate(fit.coefficients)
    if step.any():
        point = objective.search_line(point, step)
    hessian = Hessian.estimate(problem, LinearFit(fit.inputs, point.coefficients), l2)
    history: _History = deque(maxlen=_HISTORY_SIZE)
    for _ in range(max_iter):
        # Broadcast, since BLAS and LAPACK may round differently on different hosts.
        step = problem.comm.broadcast(_compute_direction(point.descent, history, hessian))
        if (step * point.descent).sum() / 2 <= tol * (point.loss + 1):
            break
        previous, point = point, objective.search_line(point, step)
        # As in the literature, s is the change in the coefficients and y that in the gradient.
        s, y = point.coefficients - previous.coefficients, previous.descent - point.descent
        if (s * y).sum() <= 0:
            break
        history.append((s, y))
    n_effective = problem.comm.broadcast(hessian.effective_parameters)
    return LinearFit(fit.inputs, point.coefficients), n_effective


def _compute_direction(descent: FloatArray, history: _History, hessian: Hessian) -> FloatArray:
    """Run the L-BFGS two-loop recursion, with `hessian` scaled to the last step's curvature."""
    alphas = []
    for s, y in reversed(history):
        alphas.append(np.vdot(s, descent) / np.vdot(s, y))
        descent = descent - alphas[-1] * y
    step = hessian.solve(descent)
    if history:
        s, y = history[-1]
        step *= np.vdot(s, y) / np.vdot(y, hessian.solve(y))
    for (s, y), alpha in zip(history, reversed(alphas), strict=True):
        step += (alpha - np.vdot(y, step) / np.vdot(s, y)) * s
    return step
