"""The worker process: on each wake-up message, it runs jobs until it can claim no more."""

import logging
import os
import warnings
from contextlib import suppress
from threading import Event, Lock

from celery.exceptions import SecurityWarning
from celery.signals import setup_logging, worker_shutting_down
from sqlalchemy.exc import OperationalError

from curvecast.core.learner_specs import list_installed_learners
from curvecast.core.logs import configure_logging
from curvecast.core.settings import Settings
from curvecast.learners.registry import import_learners
from curvecast.metastore import jobs
from curvecast.metastore.bootstrap import open_store
from curvecast.metastore.models import Job
from curvecast.workers.attempt import run_attempt
from curvecast.workers.node import register_local_node, start_heartbeat
from curvecast.workers.queue import WAKE_TASK_NAME, make_celery

logger = logging.getLogger(__name__)


def run_worker(settings: Settings) -> None:
    """Run jobs until SIGTERM or Ctrl-C, either of which requeues the current job."""
    configure_logging()
    setup_logging.connect(lambda **_: None, weak=False)  # Or Celery would replace our handler.
    store = open_store(settings)
    node_name = register_local_node(store, settings)
    start_heartbeat(store, settings)
    logger.info("Loading the learners. The first time, their kernels compile for about 40 s.")
    import_learners(list_installed_learners())
    logger.info("Ready for jobs.")
    shutdown_event, job_lock = Event(), Lock()

    def handle_shutdown(**_: object) -> None:
        shutdown_event.set()
        if not job_lock.locked():
            os._exit(0)  # All state is in SQL, and Celery's own shutdown takes seconds.

    worker_shutting_down.connect(handle_shutdown, weak=False)

    def claim_job() -> Job | None:
        with suppress(OperationalError), store.write() as session:
            return jobs.claim_job(session, node_name, settings.lease_seconds)
        return None  # The database is unreachable. A sweep wakes this worker once it recovers.

    def drain_queue() -> None:
        with job_lock:
            while not shutdown_event.is_set() and (job := claim_job()):
                run_attempt(job, store, settings, shutdown_event)
        if shutdown_event.is_set():
            handle_shutdown()

    app = make_celery(settings)
    app.task(name=WAKE_TASK_NAME, shared=False)(drain_queue)
    warnings.filterwarnings("ignore", category=SecurityWarning)  # The operator may choose root.
    # The solo pool does not fork, which would hang a child once OpenMP has run.
    standalone_options = ["--without-gossip", "--without-mingle", "--without-heartbeat"]
    app.worker_main(["--quiet", "worker", "--pool=solo", "--loglevel=WARNING", *standalone_options])
