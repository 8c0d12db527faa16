"""One attempt at a claimed job: renew its lease, run its handler and record the outcome."""

import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from threading import Event, Thread

from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import Session
from structlog.contextvars import bound_contextvars

from curvecast.core.errors import (
    InvalidInput,
    LeaseLost,
    RanksKilled,
    StopRequested,
    TrainingFailed,
)
from curvecast.core.settings import Settings
from curvecast.metastore import jobs
from curvecast.metastore.models import Job, JobStatus
from curvecast.metastore.store import Store
from curvecast.workers.handlers import JOB_HANDLERS, JobContext

# Each renewal also polls `cancel_requested`, which is why the interval is short.
_RENEWAL_INTERVAL_SECONDS = 0.5
# Without a delay, a disk that is briefly full would exhaust `max_attempts`.
_RETRY_DELAY_SECONDS = 2

logger = logging.getLogger(__name__)


def run_attempt(job: Job, store: Store, settings: Settings, shutdown_event: Event) -> None:
    """Run the claimed `job` and record its new status. Setting `shutdown_event` requeues it."""
    stop_event = Event()
    fenced_store = store.add_guard(lambda session: jobs.check_lease(session, job.id, job.attempt))
    with bound_contextvars(job_id=str(job.id), attempt=job.attempt):
        logger.info("Job started.", extra={"kind": job.kind})
        try:
            with _keep_lease(job, store, settings.lease_seconds, stop_event, shutdown_event):
                record_outcome = _run_handler(
                    JobContext(job, fenced_store, settings, stop_event), shutdown_event
                )
                with store.write() as session:
                    status = record_outcome(session).status
        except (LeaseLost, OperationalError) as error:
            # The job did not cause this. Its lease expires, and another attempt resumes it.
            logger.warning("Job lost: %s.", type(error).__name__)
            return
        logger.info("Attempt ended.", extra={"status": status})
    if status is not JobStatus.QUEUED:
        shutil.rmtree(settings.directories.checkpoints / job.id.hex, ignore_errors=True)


def _run_handler(context: JobContext, shutdown_event: Event) -> Callable[[Session], Job]:
    """Run the handler of `context.job`, and return a function that records the outcome."""
    job, max_attempts = context.job, context.settings.max_attempts
    finish = partial(jobs.finish_attempt, job_id=job.id, attempt=job.attempt)
    retry = partial(jobs.retry_job, job_id=job.id, attempt=job.attempt, max_attempts=max_attempts)
    try:
        return partial(finish, status=JobStatus.SUCCEEDED, result=JOB_HANDLERS[job.kind](context))
    except StopRequested:
        return partial(finish, status=JobStatus.QUEUED)
    except RanksKilled as error:
        if shutdown_event.is_set():  # Slurm signals the ranks together with their worker.
            return partial(finish, status=JobStatus.QUEUED)
        return partial(retry, cause=str(error))
    except (OSError, MemoryError) as error:
        context.stop_event.wait(_RETRY_DELAY_SECONDS)
        cause = getattr(error, "strerror", None) or type(error).__name__
        return partial(retry, cause=f"{cause} on the worker.")
    except (InvalidInput, TrainingFailed) as error:
        bad_input = isinstance(error, InvalidInput)
        return partial(finish, status=JobStatus.FAILED, error=str(error), bad_input=bad_input)
    except LeaseLost, OperationalError:
        raise
    except Exception as error:
        logger.exception("Job failed.")
        cause = f"{type(error).__name__}. The worker's log has the details."
        return partial(finish, status=JobStatus.FAILED, error=cause)


@contextmanager
def _keep_lease(
    job: Job, store: Store, lease_seconds: float, stop_event: Event, shutdown_event: Event
) -> Iterator[None]:
    """Renew the lease on `job` in a thread for the duration of the `with` block.

    The thread sets `stop_event` on cancellation, on loss of the lease, or on `shutdown_event`.
    """
    release_event = Event()

    def run_renewals() -> None:
        while not release_event.wait(min(_RENEWAL_INTERVAL_SECONDS, lease_seconds / 3)):
            if shutdown_event.is_set():
                stop_event.set()
            try:
                # The lease may outlast a database outage, so a connection error is not fatal.
                with suppress(OperationalError), store.write() as session:
                    renewed_job = jobs.renew_lease(session, job.id, job.attempt, lease_seconds)
                    if renewed_job.cancel_requested:
                        stop_event.set()
            except LeaseLost:
                stop_event.set()
                return

    thread = Thread(target=run_renewals, name="lease", daemon=True)
    thread.start()
    try:
        yield
    finally:
        release_event.set()
        thread.join()
