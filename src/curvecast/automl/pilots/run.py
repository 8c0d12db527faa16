"""Run the pilots on a table, and summarize their holdout predictions as a flat map of numbers."""

import logging
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from curvecast.automl.blending import OutOfFoldPredictions, fit_mixture
from curvecast.automl.pilots.folds import PilotFolds
from curvecast.automl.pilots.sizing import PILOTS, PilotPlan, plan_pilots, select_pilots
from curvecast.automl.target_losses import has_long_upper_tail
from curvecast.core.arrays import FloatArray, Int32Array, IntArray
from curvecast.core.learner_specs import get_learner_spec
from curvecast.core.threads import limit_threads
from curvecast.learners.curve import Curve, TrialPoint, TrialStatus
from curvecast.learners.protocol import Context
from curvecast.learners.registry import make_learner
from curvecast.learners.trial import Schedule, Trial
from curvecast.metrics.loss_scale import from_log_scale_loss, to_log_scale_loss
from curvecast.metrics.metric import get_default_metric
from curvecast.models.protocol import Model
from curvecast.tabular.table import Table

_EVALUATION_RATIO, _FIRST_EVALUATION_FRACTION = 1.5, 1 / 10
# A pilot stops once its best evaluation is this many behind.
_MAX_EVALUATIONS_WITHOUT_GAIN = 2

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _PilotResult:
    """One pilot at its best iteration."""

    rows: IntArray
    """The ascending indices of the scored rows."""
    outputs: FloatArray
    train_counts: IntArray
    """The number of training rows of each class."""
    last_gain: float
    """The decrease in log-scale loss at the last evaluation, or 0 if it had stopped improving."""


def run_pilots(table: Table, work: float) -> dict[str, float | None]:
    """Return the results of the pilots that `work` affords. docs/forecasts.md lists the keys."""
    folds = PilotFolds.from_table(table)
    pilots = select_pilots(table.task, has_long_upper_tail(table.values))
    plans = plan_pilots(folds.shape, len(folds.train), work, pilots) if folds.train else {}
    if not (results := _run_in_two_threads(plans, folds)):
        return {}
    if blend := _blend_pilots([results[name] for name in pilots if name in results], folds):
        results["blend"] = blend
    values = _summarize(results, folds, table)
    return {name: float(f"{x:.5g}") if math.isfinite(x) else None for name, x in values.items()}


def import_pilot_learners() -> None:
    """Load the pilots' libraries and kernels, which is not safe once several threads run."""
    for spec in PILOTS.values():
        make_learner(spec.learner, {"row_share": 1})  # With the reductions.


def _run_in_two_threads(plans: dict[str, PilotPlan], folds: PilotFolds) -> dict[str, _PilotResult]:
    """Our tree kernels release the GIL. Library learners change global state, so they share one."""

    def run_group(is_library: bool) -> dict[str, _PilotResult]:
        group = {
            n: p for n, p in plans.items() if get_learner_spec(p.learner).is_library == is_library
        }
        results = {}
        for name, plan in group.items():
            try:
                results[name] = _run_pilot(plan, folds)
            except (ValueError, ArithmeticError) as error:  # The other pilots still inform.
                logger.warning("The pilot %r failed, and is omitted: %r", name, error)
        return results

    import_pilot_learners()
    with limit_threads(1), ThreadPoolExecutor(1) as executor:
        trees = executor.submit(run_group, is_library=False)
        results = run_group(is_library=True) | trees.result()
    return {name: results[name] for name in plans if name in results}


def _run_pilot(plan: PilotPlan, folds: PilotFolds) -> _PilotResult:
    learner, metric = (
        make_learner(plan.learner, plan.params),
        get_default_metric(plan.shape.classes),
    )
    train = [folds.get_train_rows(fold, plan.shape.rows) for fold in range(plan.n_folds)]
    holdouts = [
        folds.subsample(rows, plan.shape.holdout_rows) for rows in folds.holdout[: plan.n_folds]
    ]
    features, order = (
        [folds.rows.features[rows] for rows in holdouts],
        np.argsort(np.concatenate(holdouts)),
    )
    rows, history = np.concatenate(holdouts)[order], list[FloatArray]()
    objective, unit = folds.get_objective(rows), folds.objective.get_unit(metric)

    def score_models(models: Sequence[Model], point: TrialPoint) -> TrialPoint:
        pairs = zip(models, features, strict=True)
        history.append(np.concatenate([model.predict(x, 1) for model, x in pairs])[order])
        score = objective.compute_score(metric, history[-1])
        loss = to_log_scale_loss(metric, score, unit) if score is not None else 0
        return point.model_copy(update={"loss": float(loss)})

    def check_early_stopping(curve: Curve) -> TrialStatus | None:
        n_without_gain = len(curve.points) - 1 - int(np.argmin(curve.losses))
        return TrialStatus.CONVERGED if n_without_gain >= _MAX_EVALUATIONS_WITHOUT_GAIN else None

    planned = learner.planned_iterations or 1
    # A forest never overfits with more trees, so only its last model is evaluated.
    first = planned if plan.learner == "bagged_trees" else _FIRST_EVALUATION_FRACTION * planned
    schedule = Schedule(evaluation_ratio=_EVALUATION_RATIO, first_evaluation=math.ceil(first))
    pairs = [(part, part.take(slice(0))) for part in train]
    trial = Trial(learner, pairs, Context(), schedule, score_models, check_early_stopping)
    for _ in trial.run():
        pass
    losses = np.array(trial.curve.losses)
    best = int(losses.argmin())
    last_gain = losses[best - 1] - losses[best] if 0 < best == len(losses) - 1 else 0
    counts = np.bincount(train[0].labels, minlength=folds.rows.n_classes)
    return _PilotResult(rows, history[best], counts, last_gain)


def _blend_pilots(results: Sequence[_PilotResult], folds: PilotFolds) -> _PilotResult | None:
    """Blend `results` as a race would, on the rows that all of them scored."""
    rows = min((result.rows for result in results), key=len)
    rows = rows[np.all([np.isin(rows, result.rows) for result in results], axis=0)]
    if not len(rows):
        return None
    members = [
        OutOfFoldPredictions.calibrate(_select_rows(result, rows), folds.get_objective(rows))
        for result in results
    ]
    mixture = fit_mixture(members, folds.get_objective(rows))
    counts = results[int(mixture.weights.argmax())].train_counts
    return _PilotResult(rows, mixture.outputs, counts, 0)


def _select_rows(result: _PilotResult, rows: IntArray) -> FloatArray:
    return result.outputs[np.searchsorted(result.rows, rows)]


def _summarize(
    results: dict[str, _PilotResult], folds: PilotFolds, table: Table
) -> dict[str, float]:
    """Score each pilot by its difference from a reference pilot on the rows that both scored.

    The reference scored the most rows. A paired difference has far less noise than a score.
    """
    reference = max(results.values(), key=lambda result: len(result.rows))
    cache: dict[tuple[int, bytes], FloatArray] = {}
    units = {metric: folds.objective.get_unit(metric) for metric in folds.objective.metrics}

    def compute_losses(result: _PilotResult, rows: IntArray) -> FloatArray:
        if (key := (id(result), rows.tobytes())) not in cache:
            scores = folds.get_objective(rows).compute_scores(_select_rows(result, rows))
            cache[key] = np.array([to_log_scale_loss(m, scores[m], units[m]) for m in units])
        return cache[key]

    total_counts = np.array(table.class_counts) * table.total_rows / table.file_rows
    values = {"pilot_total_rows": float(table.total_rows)}
    for name, result in results.items():
        rows = np.intersect1d(result.rows, reference.rows)
        shift = compute_losses(reference, reference.rows) - compute_losses(reference, rows)
        losses = compute_losses(result, rows) + np.nan_to_num(shift)
        for metric, loss in zip(units, losses, strict=True):
            values[f"pilot_{name}_{metric}"] = float(
                from_log_scale_loss(metric, loss, units[metric])
            )
        values[f"pilot_{name}_rows"] = _count_effective_rows(result.train_counts, total_counts)
        values[f"pilot_{name}_scored_rows"] = _count_scored_rows(
            folds.rows.labels[rows], total_counts
        )
        values[f"pilot_{name}_last_gain"] = result.last_gain

    best = results.get("blend", reference)
    variances = folds.get_objective(best.rows).compute_class_variances(
        best.outputs, folds.rows.labels[best.rows], len(total_counts)
    )
    scored_counts = np.bincount(folds.rows.labels[reference.rows], minlength=len(total_counts))
    for name, counts in (("holdout", scored_counts), ("total", total_counts)):
        values[f"pilot_{name}_error"] = np.sqrt((variances / np.maximum(counts, 1)).sum())
    return values


def _count_effective_rows(counts: IntArray, total_counts: FloatArray) -> float:
    """Return the size of a proportional sample that is as informative as the class `counts`."""
    importance = total_counts if len(counts) > 2 else np.ones(2)
    variances = [(importance / np.maximum(c, 1)).sum() for c in (total_counts, counts)]
    return total_counts.sum() * variances[0] / variances[1]


def _count_scored_rows(labels: Int32Array, total_counts: FloatArray) -> float:
    """With two classes, the rows of the rare one decide how exact an AUC is."""
    is_binary = len(total_counts) == 2
    return (
        _count_effective_rows(np.bincount(labels, minlength=2), total_counts)
        if is_binary
        else len(labels)
    )
