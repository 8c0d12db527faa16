"""What training costs: time, MPI traffic and memory."""

import ctypes
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil

from curvecast.core.arrays import FloatArray
from curvecast.learners.communicator import Communicator
from curvecast.learners.curve import TrialPoint


class ResourceMonitor:
    """Counts from its creation, except while it is paused. Every rank makes the same calls.

    `setup_seconds` is earlier work that counts as training. Memory is `data_bytes` plus the peak
    that training adds; with None it is not measured, which saves about a millisecond per point.
    """

    def __init__(
        self, comm: Communicator, setup_seconds: float = 0, data_bytes: int | None = None
    ) -> None:
        self._comm, self._setup_seconds = comm, setup_seconds
        self._memory = None if data_bytes is None else PeakMemory()
        self._data_bytes, self._peak_added_bytes = data_bytes or 0, 0
        comm.gather(None)
        self._origin = np.zeros(4)
        self._origin = self.read_counters()

    def read_counters(self) -> FloatArray:
        """Return this rank's wall, CPU and communication seconds, and its bytes sent."""
        clocks = time.perf_counter(), time.process_time()
        return np.array([*clocks, self._comm.seconds, self._comm.bytes_sent]) - self._origin

    @contextmanager
    def pause(self) -> Iterator[None]:
        if self._memory:
            self._peak_added_bytes = max(self._peak_added_bytes, self._memory.get_added_bytes())
        start = self.read_counters()
        yield
        if self._memory:
            self._memory.reset()
        self._comm.gather(None)  # No rank may start its next step while it is paused.
        self._origin += self.read_counters() - start

    def make_point(self, iteration: int, counters: FloatArray) -> TrialPoint:
        """Combine every rank's `counters` into a point without scores. Call it while paused."""
        by_rank = self._comm.gather([*counters.tolist(), self._data_bytes + self._peak_added_bytes])
        wall, cpu, communication, bytes_sent, memory_bytes = zip(*by_rank, strict=True)
        return TrialPoint(
            iteration=iteration,
            seconds=self._setup_seconds + max(wall),
            cpu_seconds=self._setup_seconds + sum(cpu),
            communication_seconds=sum(communication) / len(by_rank),
            bytes_sent=round(sum(bytes_sent)),
            memory_mb=max(sum(memory_bytes), 0) / 2**20,
        )


class PeakMemory:
    """The peak resident memory of this process, relative to that at this object's creation."""

    def __init__(self) -> None:
        # Freed memory that the allocator still holds would be reused without showing.
        with suppress(AttributeError, OSError, TypeError):
            ctypes.CDLL(None).malloc_trim(0)
        self.reset()
        self._initial = psutil.Process().memory_info()

    def get_added_bytes(self) -> int:
        """Exclude file-backed pages, such as a library's code, which all processes share."""
        current, initial = psutil.Process().memory_info(), self._initial
        shared_bytes = getattr(current, "shared", 0) - getattr(initial, "shared", 0)
        return _read_peak_bytes() - initial.rss - shared_bytes

    def reset(self) -> None:
        # Only Linux can. Elsewhere the peak covers earlier work too, and so is an upper bound.
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")


def _read_peak_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":
        # Not getrusage, whose figure starts at the size of the process that launched this one.
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
