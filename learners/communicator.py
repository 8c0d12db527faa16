"""The collective operations that learners need, in one process or over MPI."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import numpy as np

from curvecast.core.arrays import Array, IntArray

Counts = IntArray


class Communicator(Protocol):
    """The ranks that train one model together. Every rank must make the same calls."""

    rank: int
    size: int
    seconds: float
    """Time spent in collectives so far, including waiting for slower ranks."""
    bytes_sent: int
    """Size of the arrays that this rank has contributed so far."""

    def sum(self, array: Array) -> None:
        """Replace the contiguous `array` with its sum over all ranks."""

    def gather[T](self, value: T) -> list[T]:
        """Return the `value` of every rank, in rank order. It is pickled, so keep it small."""

    def broadcast[T](self, value: T) -> T:
        """Return the `value` of rank 0."""

    def exchange(self, sent: Array, n_sent: Counts, received: Array, n_received: Counts) -> None:
        """Send `n_sent[r]` consecutive rows to each rank r, and receive `n_received[r]` from it."""


class SingleProcessCommunicator:
    """One rank, with no MPI."""

    rank = 0
    size = 1
    seconds = 0.0
    bytes_sent = 0

    def sum(self, array: Array) -> None:
        pass

    def gather[T](self, value: T) -> list[T]:
        return [value]

    def broadcast[T](self, value: T) -> T:
        return value

    def exchange(self, sent: Array, n_sent: Counts, received: Array, n_received: Counts) -> None:
        received[...] = sent


class MpiCommunicator:
    """Every rank of the MPI job that this process belongs to."""

    def __init__(self) -> None:
        from mpi4py import MPI  # Importing it joins the job, which only a rank may do.

        self._world = MPI.COMM_WORLD
        self._in_place = MPI.IN_PLACE
        self.rank = self._world.rank
        self.size = self._world.size
        self.seconds = 0.0
        self.bytes_sent = 0

    def sum(self, array: Array) -> None:
        with self._measure_time():
            self._world.Allreduce(self._in_place, array)
        self.bytes_sent += array.nbytes

    def gather[T](self, value: T) -> list[T]:
        with self._measure_time():
            return self._world.allgather(value)

    def broadcast[T](self, value: T) -> T:
        with self._measure_time():
            return self._world.bcast(value)

    def exchange(self, sent: Array, n_sent: Counts, received: Array, n_received: Counts) -> None:
        row_bytes = sent.itemsize * math.prod(sent.shape[1:])
        with self._measure_time():
            self._world.Alltoallv(
                [sent.reshape(-1).view(np.uint8), n_sent * row_bytes],
                [received.reshape(-1).view(np.uint8), n_received * row_bytes],
            )
        self.bytes_sent += sent.nbytes

    @contextmanager
    def _measure_time(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - start
