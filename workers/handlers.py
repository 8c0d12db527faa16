"""One handler for each kind of job. A handler returns the result of its job."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from threading import Event
from uuid import uuid4

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from curvecast.core.deadline import Deadline
from curvecast.core.errors import LeaseLost, StopRequested, TrainingFailed
from curvecast.core.settings import Settings
from curvecast.metastore.artifacts import ArtifactStore
from curvecast.metastore.base import Document
from curvecast.metastore.jobs import check_lease
from curvecast.metastore.models import (
    Job,
    JobKind,
    Predictions,
    RunOutcome,
    StoredDataset,
    StoredModel,
)
from curvecast.metastore.store import Store
from curvecast.schemas.reports import TrialSummary
from curvecast.schemas.requests import MeasureSpec, SearchSpec, TrainSpec
from curvecast.services.measuring.measure import measure_table
from curvecast.services.measuring.tables import TableSource
from curvecast.services.retraining import retrain_selector
from curvecast.services.search import run_search
from curvecast.services.training.train import TrainingJob, train_model
from curvecast.tabular.options import ReadOptions

_PROGRESS_INTERVAL_SECONDS = 0.25
_SUMMARY_FIELDS = {
    "learner",
    "metric",
    "validation_score",
    "fit_seconds",
    "finished",
    "settled",
    "warnings",
}


@dataclass(frozen=True)
class JobContext:
    """The arguments of a handler. `stop_event` is set when the handler must stop early."""

    job: Job
    store: Store
    """Fenced: a write raises `LeaseLost` once the job belongs to another attempt."""
    settings: Settings
    stop_event: Event

    @property
    def artifact_store(self) -> ArtifactStore:
        return ArtifactStore(self.store, self.settings.directories)

    def get_table_source(self) -> TableSource:
        """Return the job's dataset, with the job's read options overriding those of the upload."""
        assert self.job.dataset_id is not None, "deleting a dataset ends its jobs"
        dataset = self.artifact_store.get_artifact(StoredDataset, self.job.dataset_id)
        options = ReadOptions.model_validate(dataset.read_options | self.job.spec["read_options"])
        path, name = self.artifact_store.get_path(dataset), dataset.name
        return TableSource(path, options, name, dataset.family, name, private=dataset.private)

    @contextmanager
    def update_job(self) -> Iterator[Job]:
        """Yield the job's row in a transaction that commits when the `with` block exits."""
        with self.store.write() as session:
            yield session.get_one(Job, self.job.id)


def handle_measure(context: JobContext) -> Document:
    """Measure learning curves, and return the number of runs with each outcome."""
    spec = MeasureSpec.model_validate(context.job.spec["measure"])
    outcome_counts: Counter[RunOutcome] = Counter()
    source, store, settings = context.get_table_source(), context.store, context.settings
    for progress in measure_table(source, spec, store, settings, context.stop_event):
        outcome_counts[progress.result.outcome] += 1
        try:
            with context.update_job() as job:
                job.done, job.total = progress.done, progress.total
                job.run_ids = list(dict.fromkeys([*job.run_ids, progress.result.run_id]))
        except LeaseLost:
            _delete_orphaned_predictions(context, progress.result.run_id)
            raise
    if set(outcome_counts) == {RunOutcome.FAILED}:
        raise TrainingFailed(f"Every run failed. The last error: {progress.result.error}")
    return {"runs": outcome_counts}


def _delete_orphaned_predictions(context: JobContext, run_id: str) -> None:
    """Delete the predictions of a run that was stored, but not listed, before its job ended.

    Deleting the dataset finds predictions only through `Job.run_ids`.
    """
    with replace(context.store, guard=None).write() as session:
        if session.get_one(Job, context.job.id).finished_at is not None:
            session.execute(delete(Predictions).filter_by(run_id=run_id))


def handle_search(context: JobContext) -> Document:
    """Run a search. `Job.result` always has the best report, so cancelling loses nothing."""
    spec = SearchSpec.model_validate(context.job.spec["search"])
    deadline = Deadline(spec.time_limit, context.stop_event)
    source = context.get_table_source()
    for report in run_search(source, spec, context.store, context.settings, deadline):
        with context.update_job() as job:
            job.done, job.result = report.evaluated, report.model_dump(mode="json")
    return report.model_dump(mode="json")


def handle_train(context: JobContext) -> Document:
    """Train and store a model, and return its summary."""
    with context.store.read() as session:
        # An earlier attempt may have stored its model and then crashed.
        model = session.scalar(select(StoredModel).filter_by(job_id=context.job.id))
    model = model or _train_and_store_model(context)
    with context.update_job() as job:
        job.model_id = model.id
    return model.summary


def _train_and_store_model(context: JobContext) -> StoredModel:
    job, settings, source = context.job, context.settings, context.get_table_source()
    spec = TrainSpec.model_validate(job.spec["train"])
    deadline = Deadline(spec.effective_time_limit, context.stop_event)
    checkpoints = settings.directories.get_checkpoint_directory(job.id)
    with context.artifact_store.create_temporary_path("model.curvecast") as model_path:
        names = source.name, source.family
        request = TrainingJob(source.path, source.options, spec, model_path, *names, checkpoints)
        write_progress = _RaceProgressWriter(context)
        report = train_model(request, settings, deadline, write_progress, context.store)
        with context.update_job() as current_job:
            # A cancelled job keeps its model. After a worker shutdown, another attempt resumes it.
            was_interrupted = not report.finished and context.stop_event.is_set()
            if was_interrupted and not current_job.cancel_requested:
                raise StopRequested
        model = StoredModel(
            id=uuid4(),
            owner=job.owner,
            name=source.name,
            dataset_id=job.dataset_id,
            job_id=job.id,
            summary=report.model_dump(mode="json", include=_SUMMARY_FIELDS),
            report=report.model_dump(mode="json"),
        )
        return context.artifact_store.add_artifact(model_path, model)


class _RaceProgressWriter:
    """A race callback that writes the trials' curves to `Job.result`, at a limited rate."""

    def __init__(self, context: JobContext) -> None:
        self._context = context
        self._trials: dict[int, Document] = {}
        self._last_write_time = 0.0

    def __call__(self, trial: TrialSummary) -> None:
        self._trials[trial.number] = trial.model_dump(mode="json")
        if time.monotonic() - self._last_write_time > _PROGRESS_INTERVAL_SECONDS:
            with self._context.update_job() as job:
                job.done, job.result = len(self._trials), {"tried": list(self._trials.values())}
            self._last_write_time = time.monotonic()


def handle_retrain(context: JobContext) -> Document:
    """Retrain the selector on the stored runs, and return the report."""

    def check_not_cancelled(session: Session) -> None:
        # `stop_event` is set only at the next renewal, by when the selector could be active.
        if check_lease(session, context.job.id, context.job.attempt).cancel_requested:
            raise StopRequested

    store = context.store.add_guard(check_not_cancelled)
    report = retrain_selector(store, **context.job.spec, stop=context.stop_event)
    return report.model_dump(mode="json")


JOB_HANDLERS: dict[JobKind, Callable[[JobContext], Document]] = {
    JobKind.MEASURE: handle_measure,
    JobKind.SEARCH: handle_search,
    JobKind.TRAIN: handle_train,
    JobKind.RETRAIN: handle_retrain,
}
