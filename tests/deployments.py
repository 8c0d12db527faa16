"""A full deployment as real processes, on the embedded default or on PostgreSQL and Redis."""

import os
import signal
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import httpx
import psutil

from curvecast.core.settings import Settings
from curvecast.metastore.api_keys import create_key
from curvecast.metastore.store import Store
from tests.processes import (
    CURVECAST,
    Postgres,
    Redis,
    RestartableProcess,
    get_free_port,
    wait_until,
)

DEPLOYMENT_KINDS = ("embedded", "deployed")
ADMIN_TOKEN = "the-admin-token"


class Deployment:
    """The API, a worker and their servers. `stack` stops them, and `settings` configure them."""

    def __init__(self, kind, directory, stack, **settings):
        self.home_directory, self.log_file = directory / "home", directory / "log"
        self.settings = {"home": self.home_directory, "admin_token": ADMIN_TOKEN}
        self.postgres = self.redis = self.worker = None
        if kind == "deployed":
            self.postgres = stack.enter_context(Postgres())
            self.redis = stack.enter_context(Redis())
            self.settings |= {"database_url": self.postgres.url, "broker_url": self.redis.url}
        self.environment = {
            f"CURVECAST_{name.upper()}": str(value)
            for name, value in (self.settings | settings).items()
        }
        log = stack.enter_context(self.log_file.open("ab"))
        options = {"env": os.environ | self.environment, "stdout": log, "stderr": log}
        self.url = f"http://127.0.0.1:{(port := get_free_port())}"
        self.api = stack.enter_context(
            RestartableProcess([CURVECAST, "serve", "--port", str(port)], **options)
        )
        if kind == "deployed":
            self.worker = stack.enter_context(RestartableProcess([CURVECAST, "worker"], **options))
        self.client = stack.enter_context(self.make_client(None))
        self.store = Store.connect(Settings(**self.settings).get_store_url())
        stack.callback(self.store.engine.dispose)
        wait_until(self.is_ready)

    def make_client(self, key):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return httpx.Client(base_url=self.url, headers=headers, timeout=240, trust_env=False)

    def create_api_key(self, owner, admin=False):
        with self.store.write() as session:
            return create_key(session, owner, admin)

    def is_ready(self):
        assert self.api.process.poll() is None, self.log_file.read_text()
        with suppress(httpx.TransportError):
            return self.client.get("/ready").json().get("cores")

    def run_command(self, *arguments):
        environment = os.environ | self.environment
        return subprocess.run(
            [CURVECAST, *arguments], env=environment, capture_output=True, text=True
        )

    def find_processes(self, *arguments):
        """Return this deployment's processes whose command lines contain all `arguments`."""
        matches = []
        for service in filter(None, (self.api, self.worker)):
            with suppress(psutil.NoSuchProcess):
                root = psutil.Process(service.process.pid)
                for process in (root, *root.children(recursive=True)):
                    with suppress(psutil.NoSuchProcess):
                        command_line = " ".join(process.cmdline())
                        if all(argument in command_line for argument in arguments):
                            matches.append(process)
        return matches

    def find_worker_process(self):
        if self.worker:
            return psutil.Process(self.worker.process.pid)
        # Of the server's children, only the worker loads every learner at its start.
        for child in self.find_processes("spawn_main"):
            with suppress(psutil.NoSuchProcess):
                if any("libxgboost" in mapping.path for mapping in child.memory_maps()):
                    return child
        return None

    def list_data_files(self):
        return sorted(path for path in (self.home_directory / "data").rglob("*") if path.is_file())


@contextmanager
def run_deployment(kind, directory, **settings):
    with ExitStack() as stack:
        yield Deployment(kind, directory, stack, **settings)


def send_signal(process, signal_number=signal.SIGKILL):
    with suppress(psutil.NoSuchProcess):
        process.send_signal(signal_number)
