"""Start the product and the servers that it needs, as real processes on loopback."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

CURVECAST = str(Path(sys.executable).with_name("curvecast"))


def get_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, timeout=240):
    """Poll `condition` and return its first truthy value. `timeout` allows for JIT compilation."""
    deadline, interval = time.monotonic() + timeout, 0.02
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(
            interval := min(1.2 * interval, 0.25)
        )  # Polling takes CPU time from the product.
    return value


@contextmanager
def run_process(command, environment=None, **options):
    """Yield a process that runs `command` with `environment` added, and terminate it on exit."""
    process = subprocess.Popen(command, env=os.environ | (environment or {}), **options)
    try:
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(20)
        process.kill()
        process.wait()


@contextmanager
def run_server(environment, command=None, port=None):
    """Yield a client of `curvecast serve` once it is ready. `client.process` is the server."""
    port = port or get_free_port()
    command = command or [CURVECAST, "serve", "--port", str(port)]
    with (
        run_process(command, environment) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=240, trust_env=False) as client,
    ):

        def is_ready():
            assert process.poll() is None, "the server exited"
            with suppress(httpx.TransportError):
                return client.get("/ready").is_success

        wait_until(is_ready)
        client.process = process
        yield client


class RestartableProcess:
    """A subprocess that can be stopped and started again. `options` go to `Popen`."""

    stop_signal = signal.SIGTERM

    def __init__(self, command, **options):
        self._command, self._options = command, options

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        self.process = subprocess.Popen(self._command, **self._options)

    def stop(self, signal_number=None):
        self.process.send_signal(signal_number or self.stop_signal)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(20)
        self.process.kill()
        return self.process.wait()


class Postgres(RestartableProcess):
    """A temporary PostgreSQL server that trusts the user `curvecast`."""

    stop_signal = signal.SIGINT  # SIGTERM would wait for pooled connections.

    def __init__(self):
        initdb_paths = [
            *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")),
            shutil.which("initdb"),
        ]
        if not initdb_paths[0]:
            pytest.skip("needs PostgreSQL's server programs")
        self._bin_directory, self.port = Path(initdb_paths[0]).parent, get_free_port()
        self._directory = directory = tempfile.mkdtemp()
        self.url = f"postgresql://curvecast@127.0.0.1:{self.port}/postgres"
        options = {"cwd": directory, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        if os.geteuid() == 0:  # PostgreSQL does not run as root.
            shutil.chown(directory, "nobody")
            options["user"] = "nobody"
        initdb_options = ["--username=curvecast", "--auth=trust", "--no-sync", "--encoding=UTF8"]
        subprocess.run(
            [self._bin_directory / "initdb", *initdb_options, directory], check=True, **options
        )
        self._address_options = ["-h", "127.0.0.1", "-p", str(self.port)]
        server = [
            self._bin_directory / "postgres",
            "-D",
            directory,
            "-k",
            directory,
            "-F",
            *self._address_options,
        ]
        super().__init__(server, **options)

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._directory)

    def start(self):
        super().start()
        probe_command = [self._bin_directory / "pg_isready", "--quiet", *self._address_options]
        wait_until(lambda: subprocess.run(probe_command).returncode == 0, 60)


class Redis(RestartableProcess):
    """A temporary Redis server with no persistence."""

    def __init__(self):
        if not shutil.which("redis-server"):
            pytest.skip("needs redis-server")
        self.port = get_free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        super().__init__(command, stdout=subprocess.DEVNULL)
