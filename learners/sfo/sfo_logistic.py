"""The `sfo_logistic` learner."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field
from threadpoolctl import ThreadpoolController

from curvecast.core.errors import InvalidInput
from curvecast.core.limits import MAX_COUNT
from curvecast.learners.protocol import Context, Learner
from curvecast.learners.sfo.problem import SfoProblem, prepare_problem
from curvecast.learners.sfo.refit import refit_coefficients
from curvecast.learners.sfo.selection import InputSelector, RankBy
from curvecast.learners.sfo.sums import UNIT
from curvecast.learners.space import Range, Space
from curvecast.models.protocol import Model
from curvecast.models.sfo import INPUT, LinearFit, SfoModel, SfoProgress
from curvecast.tabular.dataset import Dataset

_INITIAL_INPUTS, _MAX_INPUTS_PER_STEP = 4, 64
_INITIAL_L2, _L2_RANGE = 0.3, (0.01, 100.0)
_EVIDENCE_L2_FACTOR = 0.7
"""Selection sets most coefficients to zero, so the rest do better with less shrinkage."""
_LOSS_TOLERANCE = 1.0
"""In nats. Validation losses this close count as a tie, which the larger model wins."""
_BLAS = ThreadpoolController().select(user_api="blas")


class SfoLogistic(Learner):
    """Logistic regression, or least squares, with forward selection of a few inputs per step."""

    version: ClassVar[int] = 1
    space: ClassVar[Space] = {
        "segments": Range(1, 12, is_integer=True),
        "patience": Range(2, 10, is_integer=True),
        "shortlist": Range(1, 8, is_integer=True),
    }

    max_steps: int = Field(30, ge=1, le=100_000, description="Maximum number of selection steps.")
    inputs_per_step: int | None = Field(
        None,
        ge=1,
        le=1000,
        description="Maximum number of inputs added per step. By default it grows with the model.",
    )
    patience: int = Field(
        4,
        ge=1,
        le=MAX_COUNT,
        description="Stop after this many steps without a lower validation loss.",
    )
    refit: Literal["never", "end", "every_step"] = Field(
        "every_step", description="When all coefficients are refitted jointly."
    )
    l2: float | None = Field(
        None,
        ge=0,
        le=1e9,
        description="L2 penalty on the total loss. By default it is estimated at each step.",
    )
    segments: int = Field(
        6,
        ge=1,
        le=16,
        description="Number of segments per numeric column. Any contiguous range of them can be an "
        "input, so the model is piecewise linear. With 1 it is linear.",
    )
    shortlist: int | None = Field(
        2,
        ge=1,
        le=1000,
        description="Candidates that pass screening by their first Newton step, per input to add. "
        "They are fully fitted and ranked. None means all candidates.",
    )
    rank_by: RankBy = Field(
        "pooled",
        description="Ranking criterion: the log loss on training and validation "
        "rows together, or the log loss or AUC on the validation rows. In regression each "
        "is the squared error.",
    )
    histogram_bins: int = Field(
        12, ge=2, le=128, description="Bins on each axis of a candidate's histogram."
    )
    max_iter: int = Field(20, ge=1, le=100_000, description="Maximum iterations per refit.")
    tol: float = Field(
        2e-4, ge=0, le=1, description="Predicted relative loss decrease at which a refit stops."
    )

    @property
    def iteration_param(self) -> str:
        return "max_steps"

    @property
    def uses_validation(self) -> bool:
        return True

    def improve(
        self, train: Dataset, validation: Dataset, context: Context, checkpoint: Model | None = None
    ) -> Iterator[Model]:
        model = _check_checkpoint(checkpoint, train) if checkpoint else None
        if model and self._is_finished(model):
            return
        problem = prepare_problem(train, validation, context, self.segments)
        model = model or _make_prior_model(problem)
        while not self._is_finished(model):
            # BLAS rounds differently on another number of threads.
            with _BLAS.limit(limits=1):
                model = self._run_step(problem, model)
                if self.refit == "end":
                    # Each yielded model needs a refit, so yield only at powers of two.
                    if model.iteration.bit_count() > 1 and not self._is_finished(model):
                        continue
                    model = self._refit_at_end(problem, model)
            yield model

    def _is_finished(self, model: SfoModel) -> bool:
        return model.progress.finished or model.iteration >= self.max_steps

    def _get_l2(self, progress: SfoProgress) -> float:
        return progress.l2 if self.l2 is None else self.l2

    def _run_step(self, problem: SfoProblem, model: SfoModel) -> SfoModel:
        fit, l2 = model.latest, self._get_l2(model.progress)
        default_inputs = min(_INITIAL_INPUTS + len(fit.inputs) // 2, _MAX_INPUTS_PER_STEP)
        n_inputs = self.inputs_per_step or default_inputs
        selector = InputSelector(n_inputs, self.shortlist, self.rank_by, self.histogram_bins, l2)
        added, step = selector.select_inputs(problem, fit)
        if not len(added):
            return _record_step(model, fit, _compute_loss(problem, fit), l2, patience=0)
        inputs = np.concatenate([fit.inputs, added])
        extended = LinearFit(inputs, np.pad(fit.coefficients, ((0, len(added)), (0, 0))))
        step = np.vstack([step[:1], np.zeros_like(fit.coefficients[1:]), step[1:]])
        max_iter = self.max_iter if self.refit == "every_step" else 0
        fit, n_effective = refit_coefficients(problem, extended, step, l2, max_iter, self.tol)
        next_l2 = _estimate_l2(fit, n_effective) * problem.estimate_dispersion(fit)
        return _record_step(model, fit, _compute_loss(problem, fit), next_l2, self.patience)

    def _refit_at_end(self, problem: SfoProblem, model: SfoModel) -> SfoModel:
        if not len(model.best.inputs):
            return model
        zero_step, l2 = np.zeros_like(model.best.coefficients), self._get_l2(model.progress)
        final, _ = refit_coefficients(problem, model.best, zero_step, l2, self.max_iter, self.tol)
        return replace(model, final=final)


def _record_step(
    model: SfoModel, fit: LinearFit, loss: float, l2: float, patience: int
) -> SfoModel:
    """Return `model` advanced by one step, with `fit` as its latest fit and `loss` as its loss."""
    previous, iteration = model.progress, model.iteration + 1
    best_iteration = iteration if loss < previous.best_loss else previous.best_iteration
    progress = SfoProgress(
        n_columns=previous.n_columns,
        n_classes=previous.n_classes,
        iteration=iteration,
        best_iteration=best_iteration,
        best_loss=min(loss, previous.best_loss),
        l2=l2,
        finished=iteration - best_iteration >= patience,
    )
    best = fit if loss < previous.best_loss + _LOSS_TOLERANCE else model.best
    return SfoModel(progress, final=best, best=best, latest=fit)


def _estimate_l2(fit: LinearFit, n_effective: float) -> float:
    """Return MacKay's evidence update of the penalty, smoothed towards `_INITIAL_L2`.

    The smoothing adds one pseudo-coefficient to the `n_effective` coefficients of `fit`.
    """
    squares = (fit.coefficients[1:] ** 2).sum()
    # Each class's curvature comes from few rows, so with many classes the estimate is too high.
    n_effective /= fit.coefficients.shape[1] ** (1 / 3)
    l2 = _EVIDENCE_L2_FACTOR * (n_effective + 1) / (2 * squares + 1 / _INITIAL_L2)
    return float(np.clip(l2, *_L2_RANGE))


def _make_prior_model(problem: SfoProblem) -> SfoModel:
    """Return the model with no inputs, which predicts the class frequencies or the mean."""
    n_classes = len(problem.class_weights)
    if problem.is_regression:
        residuals = problem.train.predict(LinearFit(np.empty(0, INPUT), np.zeros((1, 1))))[1]
        intercept = sum(problem.comm.gather(int(residuals.sum()))) / UNIT / problem.class_weights
    else:
        log_weights = problem.comm.broadcast(np.log(problem.class_weights + 1 / n_classes))
        intercept = log_weights if n_classes > 2 else np.diff(log_weights)
    fit = LinearFit(np.empty(0, INPUT), intercept[None])
    progress = SfoProgress(
        n_columns=problem.bins.shape[1],
        n_classes=None if problem.is_regression else n_classes,
        best_loss=_compute_loss(problem, fit),
        l2=_INITIAL_L2,
    )
    return SfoModel(progress, fit, fit, fit)


def _compute_loss(problem: SfoProblem, fit: LinearFit) -> float:
    """Return the loss of `fit` in nats on the validation rows, or else Akaike's estimate."""
    rows, comm = problem.train if problem.validation is None else problem.validation, problem.comm
    if problem.is_regression:  # That of a Gaussian with the fitted variance.
        loss = comm.broadcast(
            rows.count_weighted(comm) * math.log(rows.estimate_variance(fit, comm)) / 2
        )
    else:
        loss = rows.compute_loss(fit, comm)
    n_parameters = len(fit.inputs) * max(int(np.count_nonzero(problem.class_weights)) - 1, 1)
    return loss + n_parameters * (problem.validation is None)


def _check_checkpoint(checkpoint: Model, train: Dataset) -> SfoModel:
    if isinstance(checkpoint, SfoModel):
        progress = checkpoint.progress
        if (progress.n_columns, progress.n_classes or 1) == (train.n_columns, train.n_outputs):
            return checkpoint
    raise InvalidInput(
        f"The checkpoint is not a model of `sfo_logistic` for {train.n_columns} columns and "
        f"{train.n_outputs} outputs. Resume with the learner and the table that created it."
    )
