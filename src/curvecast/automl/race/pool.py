"""Each trial runs in its own process, so that a crash or a kill loses only that trial."""

import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, wait

import psutil

from curvecast.automl.race.records import TaskEnd
from curvecast.core.processes import ChildProcess
from curvecast.learners.curve import TrialStatus

Task = Callable[[], Iterable[object]]


class TrialProcessPool:
    """Runs tasks within `cores` and `memory_mb`. A task's last message is always a `TaskEnd`.

    It forks, so the process that owns it must never train or predict.
    """

    def __init__(self, cores: int, memory_mb: float) -> None:
        self.cores, self.memory_mb, self.peak_memory_mb = cores, memory_mb, 0.0
        self._children: dict[int, ChildProcess] = {}
        self._task_cores: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._children)

    @property
    def free_cores(self) -> int:
        return self.cores - sum(self._task_cores[key] for key in self._children)

    def measure_free_memory_mb(self) -> float:
        used_mb = sum(map(self._measure_task_memory_mb, self._children))
        self.peak_memory_mb = max(self.peak_memory_mb, used_mb)
        return self.memory_mb - used_mb

    def start(self, key: int, task: Task, cores: int) -> None:
        self._children[key], self._task_cores[key] = ChildProcess(_run_task, task, fork=True), cores

    def poll(self, timeout: float) -> Iterator[tuple[int, object]]:
        """Yield the key and message of each task that has one, waiting up to `timeout` seconds."""
        ready = wait([child.connection for child in self._children.values()], max(timeout, 0))
        for key, child in list(self._children.items()):
            if child.connection in ready:
                if isinstance(message := _receive_message(child), TaskEnd):
                    self.kill(key)
                yield key, message
        if self._children and self.measure_free_memory_mb() < 0:
            self.kill(key := max(self._children, key=self._measure_task_memory_mb))
            error = f"The trials together exceeded their memory limit of {self.memory_mb:,.0f} MB."
            yield key, TaskEnd(TrialStatus.OUT_OF_MEMORY, error)

    def kill(self, key: int) -> None:
        self._children.pop(key).kill()

    def kill_all(self) -> None:
        for key in list(self._children):
            self.kill(key)

    def _measure_task_memory_mb(self, key: int) -> float:
        """Exclude the libraries and rows that the task shares with this process."""
        with suppress(psutil.NoSuchProcess):
            added_bytes = _read_private_bytes(self._children[key].pid) - _read_private_bytes(None)
            return max(added_bytes, 0) / 2**20
        return 0


def _read_private_bytes(pid: int | None) -> int:
    memory = psutil.Process(pid).memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def _receive_message(child: ChildProcess) -> object:
    with suppress(EOFError, OSError):
        return child.connection.recv()
    if (exit_code := child.wait() or 0) >= 0:
        return TaskEnd(TrialStatus.FAILED, f"It exited with status {exit_code}.")
    number = -exit_code
    status = TrialStatus.OUT_OF_MEMORY if number == signal.SIGKILL else TrialStatus.FAILED
    return TaskEnd(status, f"It was killed by signal {number} ({signal.strsignal(number)}).")


def _run_task(connection: Connection, task: Task) -> None:
    try:
        for message in task():
            connection.send(message)
    except Exception as error:  # noqa: BLE001 (One candidate's crash must not end the race.)
        status = TrialStatus.OUT_OF_MEMORY if isinstance(error, MemoryError) else TrialStatus.FAILED
        connection.send(TaskEnd(status, f"{type(error).__name__}: {str(error)[:300]}"))
