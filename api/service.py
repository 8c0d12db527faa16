"""The components of a running server, and their lifecycle."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from celery import Celery
from fastapi import Depends, Request

from curvecast.api.readers import ReaderPool
from curvecast.core.settings import Settings
from curvecast.metastore.artifacts import ArtifactStore
from curvecast.metastore.bootstrap import open_store
from curvecast.metastore.jobs import get_slowest_host
from curvecast.metastore.store import Store
from curvecast.schemas.tables import Description
from curvecast.selector.meta_dataset import Machine
from curvecast.services.calibration import get_calibrated_machine
from curvecast.services.description import get_pilot_work
from curvecast.services.forecaster import ActiveSelector, Forecaster
from curvecast.tabular.options import ReadOptions
from curvecast.workers.node import register_local_node
from curvecast.workers.queue import make_celery
from curvecast.workers.submission import JobSubmitter
from curvecast.workers.sweeper import EmbeddedWorker, run_sweeper


@dataclass(frozen=True)
class Service:
    """The components that routes depend on."""

    store: Store
    celery: Celery
    settings: Settings
    artifacts: ArtifactStore
    readers: ReaderPool
    selector: ActiveSelector
    submitter: JobSubmitter
    machine: Machine

    def describe(self, path: Path, options: ReadOptions, pilot_time: float | None) -> Description:
        """Describe the table at `path` in a reader process, with pilots of `pilot_time`."""
        return self.readers.describe(path, options, get_pilot_work(pilot_time, self.settings))

    def get_forecaster(self, cores: int) -> Forecaster:
        """Return a forecaster for the slowest worker host with `cores`, or else for this host."""
        with self.store.read() as session:
            host = get_slowest_host(session, cores)
        return self.selector.get_forecaster(Machine(host.id, host.pace) if host else self.machine)


@contextmanager
def run_service(settings: Settings) -> Iterator[Service]:
    """Start the reader pool, the sweeper and, if there is no broker, the embedded worker."""
    machine = get_calibrated_machine(settings)  # First, while the cores are still idle.
    with ExitStack() as stack:
        readers = ReaderPool(settings.reader_processes, settings.limits)
        store, celery, worker = open_store(settings), make_celery(settings), None
        stack.callback(store.engine.dispose)
        if settings.broker_url is None:
            register_local_node(store, settings)
            celery.control.purge()  # This queue keeps delivered messages until it is purged.
            worker = EmbeddedWorker(settings)
            stack.callback(worker.stop)
        stack.enter_context(run_sweeper(store, celery, settings, worker))
        artifacts, selector = ArtifactStore(store, settings.directories), ActiveSelector(store)
        submitter = JobSubmitter(store, celery, settings.quotas)
        yield Service(store, celery, settings, artifacts, readers, selector, submitter, machine)


async def _get_service(request: Request) -> Service:
    return request.state.service


ServiceDep = Annotated[Service, Depends(_get_service)]
