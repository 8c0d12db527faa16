"""One launch of the ranks, seen from outside: send requests, receive events, terminate."""

import os
import re
import signal
import subprocess
import sys
from collections import deque
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Thread
from typing import IO

import psutil
from pydantic import ValidationError

from curvecast.core.processes import signal_on_pipe_close
from curvecast.runtime.messages import EVENT, Event, RankFailure, Request

_EXIT_TIMEOUT_SECONDS = 2


class RankProcess:
    """Runs `command`, a rank or an MPI launcher, which is terminated when this process exits.

    If `is_launcher`, it gets SIGTERM, which it forwards. A single rank ignores that, and is killed.
    """

    def __init__(self, command: list[str], environment: dict[str, str], is_launcher: bool) -> None:
        self._is_launcher = is_launcher
        read_fd, self._keepalive_fd = os.pipe()
        self._process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[read_fd] if sys.platform == "linux" else [],
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # Ctrl-C reaches only us, and we stop the ranks in order.
        )
        if sys.platform == "linux":
            exit_signal = signal.SIGTERM if is_launcher else signal.SIGKILL
            signal_on_pipe_close(read_fd, self._process.pid, exit_signal)
        os.close(read_fd)
        assert self._process.stdin is not None
        self._requests, self._cpu_seconds = self._process.stdin, 0.0
        self._events: SimpleQueue[Event] = SimpleQueue()
        self._log: deque[str] = deque(maxlen=40)
        self._log_reader = Thread(target=self._read_log, args=(self._process.stderr,), daemon=True)
        self._log_reader.start()
        Thread(target=self._read_events, args=(self._process.stdout,), daemon=True).start()

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def send(self, request: Request) -> None:
        with suppress(BrokenPipeError):  # The ranks have died, and `receive` will report why.
            print(request.model_dump_json(), file=self._requests, flush=True)

    def receive(self, timeout: float) -> Event | None:
        with suppress(Empty):
            return self._events.get(timeout=max(timeout, 0))
        return None

    def read_cpu_seconds(self, pid: int) -> float:
        """Return the CPU time of the local process `pid`, or the last reading if it is gone."""
        with suppress(psutil.NoSuchProcess):
            self._cpu_seconds = sum(psutil.Process(pid).cpu_times()[:2])
        return self._cpu_seconds

    def measure_memory_mb(self) -> float:
        """Return the resident memory of the ranks on this host."""
        with suppress(psutil.NoSuchProcess):
            root = psutil.Process(self._process.pid)
            return sum(p.memory_info().rss for p in (root, *root.children(recursive=True))) / 2**20
        return 0

    def terminate(self) -> None:
        with suppress(BrokenPipeError):
            self._requests.close()
        if self._is_launcher:
            self._process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_TIMEOUT_SECONDS)
        self._process.kill()
        self._process.wait()

    def _read_events(self, lines: IO[str]) -> None:
        with lines:
            for line in lines:
                try:
                    self._events.put(EVENT.validate_json(line))
                except ValidationError:
                    self._log.append(line)  # The launcher's own output.
        exit_code = self._process.wait()
        os.close(self._keepalive_fd)
        self._log_reader.join(_EXIT_TIMEOUT_SECONDS)
        self._events.put(RankFailure(cause=self._describe_exit(exit_code), is_retryable=True))

    def _read_log(self, lines: IO[str]) -> None:
        with lines:
            self._log.extend(lines)

    def _describe_exit(self, exit_code: int) -> str:
        lines = [text for line in list(self._log) if (text := line.strip(" =\n"))]
        match = re.search(r"signal (\d+)", " ".join(lines))
        number = -exit_code if exit_code < 0 else int(match[1]) if match else 0
        if number == 0:
            return f"The ranks exited with status {exit_code}: {' '.join(lines[-3:])}"
        hint = ", as when the machine runs out of memory" if number == signal.SIGKILL else ""
        return f"A rank was killed by signal {number} ({signal.strsignal(number)}){hint}."
