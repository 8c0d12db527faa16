"""Registration of this machine as a node whose cores jobs can lease."""

import socket
import time
from contextlib import suppress
from threading import Thread

from sqlalchemy.exc import OperationalError

from curvecast.core.settings import Settings
from curvecast.metastore import jobs
from curvecast.metastore.store import Store
from curvecast.runtime.launcher import count_cluster_cores
from curvecast.runtime.mpi_cleanup import remove_orphaned_mpi_files
from curvecast.services.run_records import make_host_record

_HEARTBEAT_INTERVAL_SECONDS, _CLEANUP_INTERVAL_SECONDS = 20, 2


def register_local_node(store: Store, settings: Settings) -> str:
    """Insert or refresh this machine's `Node` row, and return the node's name."""
    name = settings.node_name or socket.gethostname()
    host = make_host_record(settings)
    with store.write() as session:
        jobs.register_node(session, name, count_cluster_cores(settings), host)
    return name


def start_heartbeat(store: Store, settings: Settings) -> None:
    """Start a daemon thread that refreshes this node's row and removes orphaned MPI files.

    The sweeper deletes a node whose heartbeat has stopped.
    """

    def run_heartbeat() -> None:
        while True:
            for _ in range(_HEARTBEAT_INTERVAL_SECONDS // _CLEANUP_INTERVAL_SECONDS):
                time.sleep(_CLEANUP_INTERVAL_SECONDS)
                remove_orphaned_mpi_files()
            with suppress(OperationalError):
                register_local_node(store, settings)

    Thread(target=run_heartbeat, name="heartbeat", daemon=True).start()
