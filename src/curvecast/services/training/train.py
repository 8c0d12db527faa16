"""The entry point of training. The rank starts first, and imports while the table is read."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from curvecast.core.deadline import Deadline
from curvecast.core.files import write_output_file
from curvecast.core.learner_specs import (
    list_own_learners,
)
from curvecast.core.settings import Settings
from curvecast.runtime.launcher import RACE_LAYOUT
from curvecast.runtime.staging_directory import StagingDirectory, create_staging_directory
from curvecast.runtime.supervisor import RankSupervisor
from curvecast.schemas.reports import TrainingReport, TrialSummary
from curvecast.schemas.requests import COLUMNS_PARAM, TrainSpec
from curvecast.tabular.options import ReadOptions

if TYPE_CHECKING:
    from curvecast.metastore.store import Store
    from curvecast.services.forecaster import Forecaster
    from curvecast.tabular.table import Table


@dataclass(frozen=True)
class TrainingJob:
    source: Any
    """A path, a data frame or a `Table`."""
    options: ReadOptions
    spec: TrainSpec
    output_path: Path
    name: str = "table"
    family: str | None = None
    """With `name`, it identifies the table in the store if `spec.learn` is set."""
    checkpoint_directory: Path | None = None
    """Receives what a later attempt needs in order to resume this one."""
    reuses_rank: bool = False
    """Keep the race's rank for the next race, which then needs no imports."""

    def load_table(self, settings: Settings) -> Table:
        from curvecast.tabular.read import read_table
        from curvecast.tabular.table import Table, select_columns

        table = self.source
        if not isinstance(table, Table):
            task = self.options.task or (self.spec.recipe and self.spec.recipe.task)
            table = read_table(
                table, self.options.model_copy(update={"task": task}), limits=settings.limits
            )
        column_names = self.spec.params.get(COLUMNS_PARAM)
        return table if column_names is None else select_columns(table, column_names)


def train_model(
    job: TrainingJob,
    settings: Settings,
    deadline: Deadline,
    on_progress: Callable[[TrialSummary], None],
    store: Store | None = None,
) -> TrainingReport:
    """Write a model to `job.output_path`. After a stop or Ctrl-C, it is the best one so far."""
    spec, checkpoints = job.spec, job.checkpoint_directory
    with (
        write_output_file(job.output_path, job.source) as path,
        create_staging_directory(settings.directories.scratch) as stage,
        RankSupervisor(stage, settings, deadline) as supervisor,
    ):
        if spec.learner is None:
            _start_race_rank(job, supervisor)
        from curvecast.services.training import blend, single

        # No variable here holds the table, so that it is freed once it is staged.
        load_table = partial(job.load_table, settings)
        if spec.learner is not None:
            report = single.train_learner(load_table, spec, supervisor, path, checkpoints)
            return _store_validation(report, path, stage)
        if spec.recipe is not None:
            report = blend.rebuild_blend(load_table(), spec.recipe, spec, supervisor, path)
            return _store_validation(report, path, stage)
        forecaster = _load_forecaster(settings, store, deadline)
        inputs = blend.prepare_race(load_table(), spec, supervisor, forecaster)
        report, trials = blend.run_race(inputs, supervisor, path, checkpoints, on_progress)
        _store_validation(report, path, stage)
    if spec.learn:
        from curvecast.metastore.bootstrap import open_store
        from curvecast.services.training.race_records import save_race_runs

        store = store or open_store(settings)
        save_race_runs(inputs, trials, job.name, job.family or job.name, store, settings)
    return report


def _store_validation(
    report: TrainingReport, model_path: Path, stage: StagingDirectory
) -> TrainingReport:
    """Add the score, and any intervals in `stage`, to the file `model_path`. Return `report`."""
    from curvecast.models.model_file import ValidationSummary, append_intervals

    summary = ValidationSummary(report.validation_score, report.metric, report.estimated_by)
    summary.append_to(model_path)
    if stage.intervals_path.exists():
        append_intervals(model_path, stage.intervals_path.read_bytes())
    return report


def _start_race_rank(job: TrainingJob, supervisor: RankSupervisor) -> None:
    """Preload our own learners. The race imports a library only when it chooses one."""
    if job.reuses_rank:
        supervisor.reuse_idle_race_rank()
    if job.spec.cores > 1:
        supervisor.preload(list_own_learners() if job.spec.is_race else [], RACE_LAYOUT)


def _load_forecaster(settings: Settings, store: Store | None, deadline: Deadline) -> Forecaster:
    from curvecast.services.calibration import get_calibrated_machine, get_calibration_path
    from curvecast.services.forecaster import ActiveSelector, load_local_forecaster

    with deadline.exclude_elapsed_time(not get_calibration_path(settings).exists()):
        machine = get_calibrated_machine(settings)
    if store is None:
        return load_local_forecaster(settings)
    return ActiveSelector(store).get_forecaster(machine)
