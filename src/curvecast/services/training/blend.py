"""Train a blend: prepare a race, run it and report on it, or rebuild a blend from its recipe."""

import math
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from curvecast.automl.race.records import TrialRecord
from curvecast.core.errors import InvalidInput, StopRequested, TrainingFailed
from curvecast.core.learner_specs import (
    check_learner_task,
    list_installed_learners,
    list_own_learners,
)
from curvecast.core.machine import measure_available_memory_mb
from curvecast.learners.curve import TrialStatus
from curvecast.learners.registry import import_learners, make_learner
from curvecast.metrics.loss_scale import count_decimals
from curvecast.metrics.metric import TASK_METRICS
from curvecast.models.blend import BlendSpec
from curvecast.models.intervals import SPREAD_LEARNER
from curvecast.runtime.clients import get_epoch_deadline, run_race_on_rank
from curvecast.runtime.messages import RaceRequest, RaceResult
from curvecast.runtime.supervisor import RankSupervisor
from curvecast.schemas.reports import TrainingReport, TrialSummary
from curvecast.schemas.requests import TrainSpec
from curvecast.selector.forecast_table import CurvePoint, ForecastTable
from curvecast.services.description import compute_table_meta_features
from curvecast.services.forecaster import Forecaster
from curvecast.services.recommendation import get_forecast_warnings
from curvecast.services.training.race_plan import RacePlan, plan_race, stage_folds
from curvecast.services.training.report_context import ReportContext
from curvecast.tabular.positive_class import set_positive_class
from curvecast.tabular.table import Table

# For starting the rank, blending and saving, in addition to the fastest trial.
_MIN_RACE_SECONDS = 0.25
# For stopping the rank, moving the model file and exiting.
_CLOSING_SECONDS = 0.1
_FREE_MEMORY_FRACTION = 0.8


@dataclass(frozen=True)
class RaceInputs:
    context: ReportContext
    meta_features: dict[str, float | None]
    plan: RacePlan
    forecasts: ForecastTable
    """In the user's metric. The plan's forecasts are in the default one."""
    selector_version: int
    fingerprint: str
    """Empty unless the race's curves are to be stored."""
    setup_seconds: float


def prepare_race(
    table: Table,
    spec: TrainSpec,
    supervisor: RankSupervisor,
    forecaster: Forecaster,
) -> RaceInputs:
    """Describe `table`, plan a race and stage the rows."""
    context, deadline = ReportContext(table, spec), supervisor.deadline
    with deadline.restart_after_compilation():
        meta_features = compute_table_meta_features(table)
        import_learners(list_own_learners())
    planner, seconds = forecaster, deadline.remaining_seconds
    if spec.max_trials:  # This machine's calibration is a reading of the clock too.
        planner = replace(
            forecaster, machine=forecaster.get_selector(table.task).hosts.reference_machine
        )
    forecasts = planner.build_forecast_table(meta_features, None)
    plan = plan_race(
        table,
        forecasts,
        list_installed_learners(),
        context.cores,
        None if spec.max_trials else seconds,
        context.metric,
    )
    _, context.n_unused_rows = stage_folds(supervisor.stage, table, plan.validation, spec.seed)
    supervisor.stage.save_array("covariance", plan.covariance)
    fingerprint = table.fingerprint() if spec.learn else ""
    elapsed = (
        spec.effective_time_limit - deadline.remaining_seconds
        if spec.effective_time_limit
        else context.elapsed_seconds
    )
    min_seconds = min(candidate.seconds[0] for candidate in plan.candidates) + _MIN_RACE_SECONDS
    if min_seconds > deadline.remaining_seconds:
        raise _make_time_limit_error(spec, elapsed + 2 * min_seconds)
    forecasts = forecaster.build_forecast_table(meta_features, spec.metric)
    version = forecaster.version
    return RaceInputs(context, meta_features, plan, forecasts, version, fingerprint, elapsed)


def run_race(
    inputs: RaceInputs,
    supervisor: RankSupervisor,
    output_path: Path,
    checkpoint_directory: Path | None,
    on_progress: Callable[[TrialSummary], None],
) -> tuple[TrainingReport, list[TrialRecord]]:
    context, plan, spec = inputs.context, inputs.plan, inputs.context.spec
    request = RaceRequest(
        deadline=get_epoch_deadline(supervisor.deadline.remaining_seconds - _CLOSING_SECONDS),
        staging_path=supervisor.stage.path,
        cores=context.cores,
        memory_mb=spec.memory or _FREE_MEMORY_FRACTION * measure_available_memory_mb(),
        validation=plan.validation,
        seed=spec.seed,
        metric=context.metric,
        curve_metrics=list(TASK_METRICS[context.metric.task]) if spec.learn else [context.metric],
        candidates=plan.candidates,
        max_trials=spec.max_trials,
        refit_fraction=plan.refit_fraction,
        checkpoint_directory=checkpoint_directory,
    )
    result, was_stopped = run_race_on_rank(
        supervisor, request, lambda trial: on_progress(_summarize_trial(trial, inputs))
    )
    if result.recipe is None or result.assessment is None:
        raise StopRequested if was_stopped else _make_no_model_error(inputs, result.trials)
    shutil.move(supervisor.stage.blend_path, output_path)
    is_interrupted = was_stopped or _was_cut_short(spec, result, result.recipe)
    report = context.build_report(
        list(_iter_warnings(inputs, result, is_interrupted)),
        result.importances,
        recipe=_add_positive_class(result.recipe, context),
        finished=not is_interrupted,
        settled=result.has_converged,
        validation_score=result.assessment.score,
        estimated_by=_describe_validation(result.recipe),
        assessment=result.assessment,
        tried=[_summarize_trial(trial, inputs) for trial in result.trials],
        memory_mb=round(result.memory_mb, 1),
        selector_version=inputs.selector_version,
    )
    return report, result.trials


def rebuild_blend(
    table: Table, recipe: BlendSpec, spec: TrainSpec, supervisor: RankSupervisor, output_path: Path
) -> TrainingReport:
    if table.task is not recipe.task:
        raise InvalidInput(f"The `recipe` is for {recipe.task}, but the task is {table.task}.")
    with supervisor.deadline.restart_after_compilation():
        for member in recipe.members:
            check_learner_task(member.learner, table.task)
            make_learner(member.learner, member.params)  # Invalid parameters are the user's error.
        import_learners([SPREAD_LEARNER] * (table.values is not None))
    table, favour = _align_classes(table, recipe)
    context = ReportContext(table, spec)
    n_folds, _ = stage_folds(supervisor.stage, table, recipe.folding, spec.seed)
    del table  # Training needs the memory.
    has_enough_folds = all(len(member.iterations) <= n_folds for member in recipe.members)
    if not has_enough_folds or len(recipe.favour) not in (0, len(context.classes)):
        raise InvalidInput("The `recipe` is for a table with other classes or more rows.")
    members = [
        m.model_copy(update={"threads": min(m.threads, context.cores)}) for m in recipe.members
    ]
    request = RaceRequest(
        staging_path=supervisor.stage.path,
        cores=context.cores,
        memory_mb=spec.memory,
        validation=recipe.folding,
        seed=spec.seed,
        metric=context.metric,
        recipe=recipe.model_copy(
            update={"members": members, "favour": favour, "positive_class": None}
        ),
    )
    result, _ = run_race_on_rank(supervisor, request, on_update=lambda trial: None)
    shutil.move(supervisor.stage.blend_path, output_path)
    return context.build_report(
        warnings=[],
        importances={},
        recipe=_add_positive_class(result.recipe, context),
        finished=True,
        validation_score=None,
        estimated_by="Not estimated. The report that the recipe came from has the score.",
        assessment=None,
        memory_mb=round(result.memory_mb, 1),
    )


def _align_classes(table: Table, recipe: BlendSpec) -> tuple[Table, list[float]]:
    """Apply `recipe`'s positive class unless one was set, and order its decision weights alike."""
    if table.positive_class is None:
        return table, recipe.favour
    original = recipe.positive_class or max(table.classes)  # 0.1.0 sorted the classes.
    if table.positive_class_guessed and original in table.classes:
        table = set_positive_class(table, original)
    return table, recipe.favour[::-1] if table.classes[0] == original else recipe.favour


def _add_positive_class(recipe: BlendSpec | None, context: ReportContext) -> BlendSpec | None:
    return recipe and recipe.model_copy(update={"positive_class": context.dataset.positive_class})


def _was_cut_short(spec: TrainSpec, result: RaceResult, recipe: BlendSpec) -> bool:
    """Return whether the time limit affected a race with `max_trials`."""
    if spec.max_trials is None or spec.effective_time_limit is None:
        return False
    lacks_refit = recipe.folding.folds == 1 and not all(m.on_all_rows for m in recipe.members)
    lacks_trials = len(result.trials) < spec.max_trials and not result.has_converged
    statuses = [trial.curve.status for trial in result.trials]
    return lacks_refit or lacks_trials or TrialStatus.OUT_OF_TIME in statuses


def _summarize_trial(trial: TrialRecord, inputs: RaceInputs) -> TrialSummary:
    metric, forecast = inputs.forecasts.metric, []
    make_point = partial(_make_point, count_decimals(inputs.forecasts.unit, 5))
    if (index := trial.candidate_index) is not None:
        candidate, span = inputs.plan.candidates[index], inputs.plan.operating_points[index]
        scores = inputs.forecasts.to_scores(inputs.forecasts.quality.log_scale_losses[span])
        forecast = list(
            map(make_point, candidate.iterations, candidate.seconds, scores, strict=True)
        )
    points = ((p.iteration, p.seconds, p.scores["validation"][metric]) for p in trial.curve.points)
    return TrialSummary(
        **trial.model_dump(include={"number", "learner", "started_at", "weight"}),
        params=trial.params | trial.best_params,
        tuned=index is None,
        ending=trial.curve.status,
        error=trial.curve.error,
        curve=[make_point(i, seconds, score) for i, seconds, score in points if score is not None],
        forecast=forecast,
    )


def _make_point(decimals: int, iteration: int, seconds: float, score: float) -> CurvePoint:
    return CurvePoint(iteration=iteration, seconds=round(seconds, 4), score=round(score, decimals))


def _iter_warnings(inputs: RaceInputs, result: RaceResult, is_interrupted: bool) -> Iterator[str]:
    yield from get_forecast_warnings(inputs.forecasts)
    for trial in result.trials:
        if trial.curve.error:
            yield f"A trial of {trial.learner} ended early. {trial.curve.error}"
    if (cores := inputs.context.cores) < inputs.context.spec.cores:
        yield f"A race runs on one machine, so it used {cores} cores."
    if is_interrupted:
        yield "Training was stopped. This is the best model up to then."
    elif result.has_converged:
        yield "Training ended early, since further trials no longer improved the model."


def _describe_validation(recipe: BlendSpec) -> str:
    # A few rows or groups may fill fewer folds than `recipe.folding` asks for.
    method = f"{len(recipe.members[0].iterations)}-fold cross-validation"
    if recipe.folding.folds == 1:
        method = f"A hold-out of {recipe.folding.held_share:.0%} of the rows"
    choices = "weights and calibration" if recipe.bounds else "weights, calibration and threshold"
    return (
        f"{method}. Each quarter of the held-out rows was scored by a blend whose iterations, "
        f"{choices} were chosen on the other three."
    )


def _make_no_model_error(inputs: RaceInputs, trials: list[TrialRecord]) -> Exception:
    spec, min_mb = inputs.context.spec, min(c.memory_mb for c in inputs.plan.candidates)
    if spec.memory and min_mb > spec.memory:
        return InvalidInput(f"No model fits in that `memory`. The minimum is {min_mb:,.0f} MB.")
    if (
        errors := [t.curve.error for t in trials if t.curve.error]
    ) or spec.effective_time_limit is None:
        cause = errors[0] if errors else "No candidate is forecast to fit in the free memory."
        return TrainingFailed(f"No learner produced a model. {cause}")
    return _make_time_limit_error(spec, 2 * spec.effective_time_limit)


def _make_time_limit_error(spec: TrainSpec, min_seconds: float) -> InvalidInput:
    return InvalidInput(
        f"A `time_limit` of {spec.effective_time_limit:g} s is too short for any model on this "
        f"table. The minimum is about {math.ceil(min_seconds)} s."
    )
