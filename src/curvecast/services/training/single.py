"""Train one named learner: score it on held-out rows, then refit it on all of them."""

import shutil
from collections.abc import Callable
from pathlib import Path

from curvecast.automl.target_losses import adapt_params
from curvecast.core.errors import InvalidInput, StopRequested, TrainingFailed
from curvecast.core.learner_specs import check_learner_task
from curvecast.learners.curve import Checkpoint, TrialStatus
from curvecast.learners.registry import make_learner
from curvecast.learners.trial import CheckpointPolicy
from curvecast.metrics.objectives import select_metric
from curvecast.models.intervals import SPREAD_LEARNER
from curvecast.runtime.clients import TrialResult, run_trial_on_ranks
from curvecast.runtime.launcher import plan_layout
from curvecast.runtime.messages import TrialRequest
from curvecast.runtime.staging import stage_split
from curvecast.runtime.staging_directory import StagingDirectory
from curvecast.runtime.supervisor import RankSupervisor
from curvecast.schemas.reports import TrainingReport
from curvecast.schemas.requests import TrainSpec
from curvecast.services.training.report_context import ReportContext
from curvecast.tabular.dataset import MAX_SCORED_TEST_ROWS, TEST_FRACTION, get_validation_fraction
from curvecast.tabular.split import split_table
from curvecast.tabular.table import Table

# A step may have to be killed, so earlier models are saved along the way.
_CHECKPOINT_RATIO, _CHECKPOINT_SECONDS = 4, 2
# The expected time of the refit over that of the scored fit, which has fewer rows.
_REFIT_TIME_RATIO = 1 / (1 - TEST_FRACTION)
_REFIT_DIRECTORY = "refit"


def train_learner(
    load_table: Callable[[], Table],
    spec: TrainSpec,
    supervisor: RankSupervisor,
    output_path: Path,
    checkpoint_directory: Path | None,
) -> TrainingReport:
    """Train `spec.learner`, from the latest model in `checkpoint_directory` if there is one."""
    assert spec.learner is not None
    with supervisor.deadline.restart_after_compilation():
        learner = make_learner(spec.learner, spec.learner_params)
    table, validation = load_table(), get_validation_fraction(learner.uses_validation)
    check_learner_task(spec.learner, table.task)
    metric = select_metric(spec.metric, table.n_outputs, table.values)
    spec = spec.model_copy(
        update={"params": adapt_params(spec.learner, spec.params, metric, table.values)}
    )
    assert spec.learner is not None
    if table.values is not None:
        with supervisor.deadline.restart_after_compilation():
            make_learner(SPREAD_LEARNER)
    context, refit_stage = ReportContext(table, spec), supervisor.stage.path / _REFIT_DIRECTORY
    split = split_table(table, spec.seed, validation=validation, test=TEST_FRACTION)
    stage_split(supervisor.stage, table, split)
    context.n_unused_rows = len(split.unused)
    if spec.refit:  # With its own encoder, which also knows the levels of the held-out rows.
        refit_stage.mkdir()
        split = split_table(table, spec.seed, validation=validation, test=0)
        stage_split(StagingDirectory(refit_stage), table, split)
    del table, split  # The ranks need the memory.

    directory = checkpoint_directory or supervisor.stage.path

    def run_trial(directory: Path, **fields: object) -> TrialResult:
        assert spec.learner is not None
        directory.mkdir(exist_ok=True)
        request = TrialRequest(
            learner=spec.learner,
            params=spec.learner_params,
            seed=spec.seed,
            evaluation_ratio=_CHECKPOINT_RATIO,
            evaluation_seconds=_CHECKPOINT_SECONDS,
            checkpoint_directory=directory,
            resume_from=CheckpointPolicy(directory, spec.learner).find_latest(),
        ).model_copy(update=fields)
        layout = plan_layout(spec.learner, spec.cores, supervisor.settings)
        result = run_trial_on_ranks(supervisor, request, layout, spec.memory, keep_on_stop=True)
        if checkpoint_directory and result.failure and result.failure.is_retryable:
            raise result.failure.to_exception(spec.learner)
        return result

    scored = run_trial(
        directory,
        scored_subsets=("test",),
        max_scored_rows=MAX_SCORED_TEST_ROWS,
        metric=context.metric,
        assess=True,
        reserved_time_ratio=_REFIT_TIME_RATIO * spec.refit,
    )
    if scored.checkpoint is None:
        raise _make_no_model_error(scored, spec)
    point, params, warnings = scored.checkpoint.point, spec.params, []
    refit, is_complete = None, scored.curve.status is TrialStatus.COMPLETE
    if not is_complete and learner.iteration_param:
        params = params | {learner.iteration_param: point.iteration}
        where = f"{learner.iteration_param}={point.iteration}"
        warnings.append(f"Training ended at {where}. {_describe_early_end(scored)}")
    elif spec.refit:
        refit = TrialResult(time_limit=0)
        if (
            is_complete
            and _REFIT_TIME_RATIO * point.seconds < supervisor.deadline.remaining_seconds
        ):
            # Part of a refit is never kept, so only a resumable job saves it along the way.
            schedule = {"evaluation_ratio": None} | (
                {} if checkpoint_directory else {"evaluation_seconds": None}
            )
            refit = run_trial(directory / _REFIT_DIRECTORY, staging_path=refit_stage, **schedule)
        if not _get_final_checkpoint(refit):
            warnings.append(
                f"The model was not refitted on the held-out rows. {_describe_early_end(refit)}"
            )
    final = _get_final_checkpoint(refit)
    shutil.copyfile((final or scored.checkpoint).paths[0], output_path)
    scored_model = "the model before its refit on all the rows" if final else "the model"
    return context.build_report(
        warnings,
        scored.end.importances if scored.end else {},
        params=params,
        finished=is_complete and not (refit and refit.was_stopped),
        refitted=final is not None,
        validation_score=point.scores["test"][context.metric],
        estimated_by=f"A hold-out of {TEST_FRACTION:.0%} of the rows, unseen by {scored_model}.",
        assessment=scored.end and scored.end.assessment,
        fit_seconds=round(point.seconds + (final.point.seconds if final else 0), 4),
        memory_mb=round(max(point.memory_mb, final.point.memory_mb if final else 0), 1),
    )


def _get_final_checkpoint(result: TrialResult | None) -> Checkpoint | None:
    return result.checkpoint if result and result.curve.status is TrialStatus.COMPLETE else None


def _describe_early_end(result: TrialResult) -> str:
    cause = "It was stopped." if result.was_stopped else "The time limit was reached."
    return result.curve.error or cause


def _make_no_model_error(result: TrialResult, spec: TrainSpec) -> Exception:
    if result.was_stopped:
        return StopRequested()
    if result.curve.error:
        return TrainingFailed(f"{spec.learner} failed. {result.curve.error}")
    return InvalidInput(
        f"{spec.learner} had no model yet at the time limit of {spec.time_limit:g} s. "
        "Allow more time, or ask `curvecast recommend` what fits."
    )
