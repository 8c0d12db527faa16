"""The server's supervision of workers: recovery from dead workers, lost messages and crashes."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, Thread

from celery import Celery

from curvecast.core.processes import ChildProcess
from curvecast.core.settings import Settings
from curvecast.metastore import jobs
from curvecast.metastore.artifacts import ArtifactStore
from curvecast.metastore.store import Store
from curvecast.workers.queue import wake_worker

_SWEEP_INTERVAL_SECONDS = 2
_SHUTDOWN_TIMEOUT_SECONDS = 10

logger = logging.getLogger(__name__)


class EmbeddedWorker:
    """The worker that `curvecast serve` runs as a child process when no broker is configured."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._process = ChildProcess(_run_embedded_worker, settings)

    def restart_if_exited(self) -> None:
        if self._process.wait(timeout=0) is not None:
            self._process = ChildProcess(_run_embedded_worker, self._settings)

    def stop(self) -> None:
        """Send SIGTERM, on which the worker requeues its job, and wait for it to exit."""
        self._process.terminate(_SHUTDOWN_TIMEOUT_SECONDS)


def _run_embedded_worker(_connection: object, settings: Settings) -> None:
    from curvecast.workers.worker import run_worker  # Only the child needs the learners.

    run_worker(settings)


@contextmanager
def run_sweeper(
    store: Store, celery: Celery, settings: Settings, worker: EmbeddedWorker | None
) -> Iterator[None]:
    """Run periodic sweeps in a thread for the duration of the `with` block.

    A sweep restarts `worker` if it has exited, requeues the jobs whose leases have expired, wakes
    a worker if a job can start, and removes orphaned files.
    """
    stop_event = Event()

    def run_sweeps() -> None:
        while not stop_event.wait(_SWEEP_INTERVAL_SECONDS):
            try:
                if worker is not None:
                    worker.restart_if_exited()
                with store.write() as session:
                    jobs.reclaim_expired_jobs(session, settings.max_attempts)
                    has_claimable_job = jobs.has_claimable_job(session)
                if has_claimable_job:
                    wake_worker(celery)
                ArtifactStore(store, settings.directories).remove_orphaned_files()
            except Exception:
                logger.exception("A sweep failed. The next sweep will retry.")

    thread = Thread(target=run_sweeps, name="sweeper", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
