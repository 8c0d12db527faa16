"""The search service: select the learners, run the ranks, and report and store the results."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from curvecast.automl.search.types import Evaluation, LearnerSpace
from curvecast.automl.target_losses import adapt_params
from curvecast.core.arrays import BoolArray, FloatArray
from curvecast.core.deadline import Deadline
from curvecast.core.errors import InvalidInput, LearnerUnavailable
from curvecast.core.learner_specs import check_learner_task, get_learner_spec, list_library_learners
from curvecast.core.machine import compute_content_key
from curvecast.core.settings import Settings
from curvecast.learners.registry import can_import_learner, make_learner
from curvecast.learners.space import get_tunable_params
from curvecast.metastore import measurements
from curvecast.metastore.models import Candidate, SearchResult
from curvecast.metastore.store import Store
from curvecast.metrics.metric import convert_loss_to_score
from curvecast.metrics.objectives import select_metric
from curvecast.runtime.clients import run_search_on_ranks
from curvecast.runtime.launcher import plan_search_layout
from curvecast.runtime.messages import SearchProgress, SearchRequest
from curvecast.runtime.staging import stage_split
from curvecast.runtime.staging_directory import StagingDirectory, create_staging_directory
from curvecast.runtime.supervisor import RankSupervisor
from curvecast.schemas.reports import SearchReport
from curvecast.schemas.requests import COLUMNS_PARAM, N_SEARCH_FOLDS, SearchSpec
from curvecast.schemas.tables import DatasetSummary
from curvecast.selector.forecast_table import ForecastTable
from curvecast.selector.ranking import RankedForecast, ResourceLimits, rank_candidates
from curvecast.services.calibration import get_calibrated_machine
from curvecast.services.description import compute_split_meta_features
from curvecast.services.forecaster import ActiveSelector, Forecaster
from curvecast.services.measuring.tables import TableSource, register_table
from curvecast.services.run_records import RunSpec
from curvecast.services.shell_commands import format_train_command
from curvecast.tabular.encoder import ENCODER_VERSION
from curvecast.tabular.read import read_table
from curvecast.tabular.split import SPLIT_VERSION, Split, describe_unused_rows, split_folds
from curvecast.tabular.table import Table
from curvecast.tabular.task import Task

# Beyond this many scored rows, time is better spent on more configurations.
_TARGET_SCORED_ROWS = 3_000
# Reserved for stopping the ranks and storing the results.
_SHUTDOWN_SECONDS = 0.3
# A learner is too slow for a method unless this many single-core fits fit in the budget.
_MIN_FITS = {"factorial": 200, "hill": 100, "genetic": 12, "random": 12, "scatter": 150}


def run_search(
    source: TableSource, spec: SearchSpec, store: Store, settings: Settings, deadline: Deadline
) -> Iterator[SearchReport]:
    """Search `source` until `deadline`, yielding the best result so far.

    Only the last report has a `hidden_score`. Unless `source` is private, the best
    configurations are saved in `store`.
    """
    layout, progress = plan_search_layout(spec.cores, settings), SearchProgress()
    forecaster = ActiveSelector(store).get_forecaster(get_calibrated_machine(settings))
    with (
        create_staging_directory(settings.directories.scratch) as staging,
        RankSupervisor(staging, settings, deadline) as supervisor,
    ):
        # Native learners are imported by this process first, since they may need compiling.
        libraries = [name for name in list_library_learners() if spec.learner in (name, None)]
        supervisor.preload(libraries, layout)
        with deadline.restart_after_compilation():
            table = read_table(source.path, source.options, limits=settings.limits)
            select_metric(spec.metric, table.n_outputs, table.values)
            if spec.learner is not None:
                check_learner_task(spec.learner, table.task)
            table_id = None if source.private else register_table(table, source, store)
            split, masks = split_folds(table, spec.seed, N_SEARCH_FOLDS, test=spec.hidden_share)
            request = _prepare_request(table, split, masks, spec, staging, forecaster)
        epoch_deadline = time.time() + deadline.remaining_seconds - _SHUTDOWN_SECONDS
        for progress in run_search_on_ranks(
            supervisor, request.model_copy(update={"deadline": epoch_deadline}), layout
        ):
            if progress.best is not None:
                yield _build_report(table, split, source, spec, request, progress)
    if progress.best is None:
        hint = progress.errors[0] if progress.errors else "Allow more time, or choose a `metric`."
        raise InvalidInput(f"No candidate got a score in {spec.time_limit:g} s. {hint}")
    if table_id is not None:
        with store.write() as session:
            records = (_build_records(table_id, spec, request, e) for e in progress.top_evaluations)
            measurements.save_search_results(session, records)


def count_scored_folds(spec: SearchSpec, holdout_masks: Sequence[BoolArray]) -> int:
    """Return `spec.folds` or, by default, enough of `holdout_masks` for the target row count."""
    n_folds = spec.folds or math.ceil(_TARGET_SCORED_ROWS / holdout_masks[0].sum())
    return min(n_folds, len(holdout_masks))


def select_learner_spaces(
    spec: SearchSpec, forecast_table: ForecastTable, values: FloatArray | None = None
) -> list[LearnerSpace]:
    """Return the spaces of the learners that are fast enough for `spec`, best forecast first.

    `values` are those of a regression target.
    """

    def make_space(name: str, params: dict[str, Any]) -> LearnerSpace:
        metric = forecast_table.metric
        return make_learner_space(name, adapt_params(name, params, metric, values), metric.task)

    if spec.learner is not None:
        return [make_space(spec.learner, spec.params)]
    seconds = min(spec.time_limit * spec.cores / _MIN_FITS[spec.method], spec.time_limit / 4)
    ranking = rank_candidates(forecast_table, ResourceLimits(1, seconds, include_overhead=False))
    if spec.method == "scatter":
        # Wrappers are sensitive to irrelevant columns, so they separate subsets without tuning.
        params = {e.learner: get_learner_spec(e.learner).wrapper_params for e in ranking}
        names = _iter_fast_learners(entry for entry in ranking if params[entry.learner] is not None)
        return [make_space(name, dict(params[name] or {})) for name in names]
    spaces = (make_space(name, {}) for name in _iter_fast_learners(ranking))
    if spec.method not in ("factorial", "hill"):
        return list(spaces)
    first = next(spaces)  # These methods tune one learner, preferably with several axes.
    tunable = (s for s in chain([first], spaces) if len(get_tunable_params(s.space)) >= 3)
    return [next(tunable, first)]


def make_learner_space(
    name: str, fixed_params: dict[str, Any], task: Task = Task.CLASSIFICATION
) -> LearnerSpace:
    """Return the search space of the learner `name`, without the axes in `fixed_params`."""
    learner = make_learner(name, fixed_params)
    fixed_names = learner.model_fields_set
    space = {
        param: axis for param, axis in learner.get_space(task).items() if param not in fixed_names
    }
    defaults = {param: axis.get_position(getattr(learner, param)) for param, axis in space.items()}
    return LearnerSpace(name, space, defaults, fixed_params)


def _iter_fast_learners(ranking: Iterable[RankedForecast]) -> Iterator[str]:
    """Yield the learners that fit the limits or, if none does, the first. Imports are lazy."""
    names: set[str] = set()
    for entry in ranking:
        is_eligible = entry.learner not in names and (entry.fits or not names)
        if is_eligible and can_import_learner(entry.learner):
            names.add(entry.learner)
            yield entry.learner
    if not names:
        raise LearnerUnavailable(
            "None of the learners that this search can select loads on this machine. "
            "Run `curvecast doctor` for the cause, or set `learner`."
        )


def _prepare_request(
    table: Table,
    split: Split,
    masks: list[BoolArray],
    spec: SearchSpec,
    staging: StagingDirectory,
    forecaster: Forecaster,
) -> SearchRequest:
    """Write the rows and folds of `table` to `staging`, and return the request for the ranks."""
    stage_split(staging, table, split)
    staging.save_array("folds", masks)
    # The meta-features exclude the test rows, which must not influence the choice of learners.
    first_fold = Split(split.train[~masks[0]], split.train[masks[0]], split.test)
    meta_features = compute_split_meta_features(table, first_fold, table.n_rows)
    forecast_table = forecaster.build_forecast_table(meta_features, spec.metric)
    return SearchRequest(
        method=spec.method,
        spaces=select_learner_spaces(spec, forecast_table, table.values),
        metric=forecast_table.metric,
        score_unit=forecast_table.unit,
        seed=spec.seed,
        n_folds=count_scored_folds(spec, masks),
        fit_time_limit=spec.time_limit / 12,
        as_published=spec.as_published,
    )


def _build_report(
    table: Table,
    split: Split,
    source: TableSource,
    spec: SearchSpec,
    request: SearchRequest,
    progress: SearchProgress,
) -> SearchReport:
    assert progress.best is not None
    metric, unit = request.metric, request.score_unit
    best, test_loss = progress.best.configuration, progress.test_loss
    columns, params = [column.name for column in table.used_columns], best.params
    if best.columns is not None:
        columns = [columns[index] for index in best.columns]
        params = params | {COLUMNS_PARAM: columns}
    options = source.options.model_copy(update={"target": table.target})
    warnings = [*table.warnings, *describe_unused_rows(len(split.unused))]
    warnings += [f"A candidate failed. {error}" for error in progress.errors]
    if test_loss is None:
        warnings.append("There is no `hidden_score`, and `search_score` is optimistically biased.")
    if spec.method == "factorial" and progress.is_final and not progress.converged:
        warnings.append("The time limit ended the factorial design early. Allow more time.")
    return SearchReport(
        dataset=DatasetSummary.from_table(table),
        method=spec.method,
        metric=metric,
        learner=best.learner,
        params=params,
        columns=columns,
        search_score=unit * convert_loss_to_score(metric, progress.best.loss),
        hidden_score=None if test_loss is None else unit * convert_loss_to_score(metric, test_loss),
        evaluated=progress.n_evaluated,
        converged=progress.converged,
        factors=[
            replace(f, score=replace(f.score, effect=unit * f.score.effect))
            for f in progress.factors
        ],
        code=format_train_command(
            source.file_name,
            options,
            {
                "learner": best.learner,
                "params": params,
                "cores": spec.cores,
                "metric": metric,
                "seed": spec.seed or None,
            },
        ),
        warnings=warnings,
    )


def _build_records(
    table_id: str, spec: SearchSpec, request: SearchRequest, evaluation: Evaluation
) -> tuple[Candidate, SearchResult]:
    configuration, columns = evaluation.configuration, evaluation.configuration.columns
    learner = make_learner(configuration.learner, configuration.params)
    run = RunSpec(table_id, configuration.learner, learner, spec.seed)
    return run.candidate, SearchResult(
        id=compute_content_key(run.run_id, spec.method, request.metric, columns),
        table_id=table_id,
        candidate_id=run.candidate.id,
        method=spec.method,
        seed=spec.seed,
        learner_version=learner.version,
        encoder_version=ENCODER_VERSION,
        split_version=SPLIT_VERSION,
        columns_kept=None if columns is None else len(columns),
        metric=request.metric,
        score=request.score_unit * convert_loss_to_score(request.metric, evaluation.loss),
        seconds_per_fold=evaluation.seconds,
    )
