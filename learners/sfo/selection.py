"""One step of forward selection: screen, fit and rank the candidate inputs."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from curvecast.core.arrays import FloatArray, IntArray
from curvecast.learners.sfo.newton import (
    MIN_CURVATURE,
    CellStatistics,
    compute_auc_gains,
    compute_likelihood_gains,
    fit_coefficients,
)
from curvecast.learners.sfo.problem import SfoProblem, WeightedRows
from curvecast.learners.sfo.sums import UNIT, add_to_bins, add_to_moments, compute_curvatures
from curvecast.models.sfo import Inputs, LinearFit, evaluate_inputs, split_row_blocks

_MIN_SHORTLIST = 8
_BATCH_CELLS = 2**17
_PARTIAL_RAMP_PENALTY = 3.0
"""In nats. The best of a column's many partial ramps gains about this much by chance."""

RankBy = Literal["pooled", "log_loss", "auc"]
_HISTOGRAM_CELLS = 2**22
_CACHED_CELLS = 2**15
_MIN_COLUMNS = 16


@dataclass(frozen=True)
class InputSelector:
    """Selects at most `n_inputs` inputs. The other fields are those of `SfoLogistic`."""

    n_inputs: int
    shortlist: int | None
    rank_by: RankBy
    histogram_bins: int
    l2: float

    def select_inputs(self, problem: SfoProblem, fit: LinearFit) -> tuple[Inputs, FloatArray]:
        """Return the inputs to add to `fit`, and a step for the intercept and each of them."""
        candidates = problem.candidates.inputs
        order = _find_unused(candidates, fit.inputs)
        if not len(order):
            return candidates[order], np.zeros_like(fit.coefficients[:1])
        proba, residuals, _ = problem.search_train.predict(fit)
        if self.shortlist:
            gains = compute_first_step_gains(problem, proba, residuals, self.l2)
            gains -= (
                _PARTIAL_RAMP_PENALTY
                * problem.estimate_dispersion(fit)
                * problem.candidates.is_partial
            )
            order = deduplicate_ramps(problem, order[np.argsort(-gains[order], kind="stable")])
            order = order[: max(self.shortlist * self.n_inputs, _MIN_SHORTLIST)]
        if problem.is_regression:
            gains, coefficients, centres = self._fit_least_squares(
                problem, fit, candidates[order], residuals
            )
        else:
            gains, coefficients, centres = self._fit_candidates(
                problem, fit, candidates[order], proba
            )
        best = np.argsort(-gains, kind="stable")[: self.n_inputs]
        best = best[: max(np.count_nonzero(gains > 0), 1)]
        step = np.vstack([-(coefficients * centres)[best].sum(axis=0), coefficients[best]])
        # Broadcast, since NumPy's exp and log may round differently on different hosts.
        return problem.comm.broadcast((candidates[order[best]], step))

    def _fit_candidates(
        self, problem: SfoProblem, fit: LinearFit, inputs: Inputs, proba: FloatArray
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Fit each of `inputs` separately. Return their gains, coefficients and centres."""
        holdout_proba = problem.search_validation.predict(fit)[0]
        compute_gains = compute_auc_gains if self.rank_by == "auc" else compute_likelihood_gains
        n_bins, comm = self.histogram_bins, problem.comm
        step = max(_BATCH_CELLS // (proba.shape[1] * n_bins**2), 1)
        results = []
        for start in range(0, len(inputs), step):
            batch = inputs[start : start + step]
            cells = CellStatistics.from_rows(batch, problem.search_train, proba, n_bins, comm)
            coefficients, centres = fit_coefficients(cells, self.l2)
            holdout = CellStatistics.from_rows(
                batch, problem.search_validation, holdout_proba, n_bins, comm
            )
            gains = compute_gains(holdout, coefficients * (holdout.value - centres))
            if self.rank_by == "pooled":
                gains += compute_gains(cells, coefficients * (cells.value - centres))
            results.append((gains, coefficients[..., 0, 0], centres[..., 0, 0]))
        gains, coefficients, centres = map(np.concatenate, zip(*results, strict=True))
        return gains, coefficients, centres

    def _fit_least_squares(
        self, problem: SfoProblem, fit: LinearFit, inputs: Inputs, residuals: IntArray
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Like `_fit_candidates`, for regression, where five sums give each fit exactly."""
        holdout_residuals = problem.search_validation.predict(fit)[1]
        train = _sum_moments(problem, problem.search_train, inputs, residuals)
        holdout = _sum_moments(problem, problem.search_validation, inputs, holdout_residuals)
        centres = train[1] / np.maximum(train[0], MIN_CURVATURE)
        weight, x, xx, r, xr = np.stack([train, holdout], axis=1)
        slopes, curvatures = xr - centres * r, abs(xx - 2 * centres * x + centres**2 * weight)
        coefficients = slopes[0] / (curvatures[0] + 2 * self.l2 + MIN_CURVATURE)
        gains = coefficients * (slopes - coefficients * curvatures / 2)
        total = gains.sum(axis=0) if self.rank_by == "pooled" else gains[1]
        return total, coefficients[:, None], centres[:, None]


def _sum_moments(
    problem: SfoProblem, rows: WeightedRows, inputs: Inputs, residuals: IntArray
) -> FloatArray:
    moments = np.zeros((5, len(inputs)), np.int64)
    for block in split_row_blocks(len(rows), len(inputs)):
        values = evaluate_inputs(inputs, rows.features, rows.index[block])
        add_to_moments(values, residuals[block], rows.weights[block], moments)
    problem.comm.sum(moments)
    return moments / UNIT


def _find_unused(candidates: Inputs, used: Inputs) -> IntArray:
    """Return the indices of the `candidates` that are not in `used`."""
    is_used = np.isin(candidates["column"], used["column"])
    record_bytes = f"S{used.itemsize}"
    is_used[is_used] = np.isin(candidates[is_used].view(record_bytes), used.view(record_bytes))
    return np.flatnonzero(~is_used)


def compute_first_step_gains(
    problem: SfoProblem, probabilities: FloatArray, residuals: IntArray, l2: float
) -> FloatArray:
    """Return the gain in the loss of one Newton step from zero, for screening every candidate.

    `probabilities` and `residuals` are those of the current fit on `problem.search_train`.
    """
    basis, rows = problem.basis, problem.search_train
    curvatures = compute_curvatures(probabilities, rows.labels)
    curvatures = (curvatures * rows.weights[:, None] * UNIT).astype(np.int64)
    squares = basis.matrix.power(2)
    gains = np.zeros(basis.matrix.shape[0])
    step = max(_HISTOGRAM_CELLS // basis.matrix.shape[1], 1)
    for start in range(0, residuals.shape[1], step):
        outputs = slice(start, start + step)
        amounts = np.hstack([residuals[:, outputs], curvatures[:, outputs]])
        histograms = _build_histograms(problem, amounts)
        total_slope, total_curvature = np.hsplit(histograms[: basis.n_bins].sum(axis=0), 2)
        slope, first_moment = np.hsplit(basis.matrix @ histograms, 2)
        # Centring an input lets the intercept move with it.
        centre = first_moment / np.maximum(total_curvature, MIN_CURVATURE)
        curvature = squares @ np.hsplit(histograms, 2)[1] - centre * first_moment
        slope = slope - centre * total_slope
        gains += (slope * slope / (curvature + 2 * l2 + MIN_CURVATURE)).sum(axis=1) / 2
    return gains


def _build_histograms(problem: SfoProblem, amounts: IntArray) -> FloatArray:
    """Return the (n_columns * n_bins, width) sums of `amounts` over all ranks."""
    columns, histograms = problem.basis.columns, problem.basis.allocate_histograms(amounts.shape[1])
    step = max(_CACHED_CELLS // histograms[0].size, _MIN_COLUMNS)
    for start in range(0, len(columns), step):
        batch = slice(start, start + step)
        add_to_bins(problem.search_bins, columns[batch], amounts, histograms[batch])
    problem.comm.sum(histograms)
    return histograms.reshape(-1, amounts.shape[1]) / UNIT


def deduplicate_ramps(problem: SfoProblem, order: IntArray) -> IntArray:
    """Return `order` with only the first ramp of each column: the others are highly correlated."""
    inputs = problem.candidates.inputs[order]
    is_retained = inputs["low"] == inputs["high"]
    ramps = np.flatnonzero(~is_retained)
    is_retained[ramps[np.unique(inputs["column"][ramps], return_index=True)[1]]] = True
    return order[is_retained]
