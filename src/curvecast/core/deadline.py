"""A job's time limit and its stop request."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Event

from curvecast.core.errors import StopRequested

Clock = Callable[[], float]


class Deadline:
    """Expires `seconds` after `started`, a `time.monotonic` value that defaults to now.

    With `seconds=None` it never expires. Setting `stop_event` requests an early stop.
    """

    def __init__(
        self, seconds: float | None, stop_event: Event | None = None, started: float | None = None
    ) -> None:
        self._seconds = math.inf if seconds is None else seconds
        self._expires_at = (started or time.monotonic()) + self._seconds
        self._stop_event = stop_event or Event()

    @property
    def remaining_seconds(self) -> float:
        return self._expires_at - time.monotonic()

    @property
    def is_stopped(self) -> bool:
        return self._stop_event.is_set()

    def raise_if_stopped(self) -> None:
        if self.is_stopped:
            raise StopRequested

    @contextmanager
    def exclude_elapsed_time(self, is_setup: bool) -> Iterator[None]:
        """If `is_setup`, extend the deadline by the block's duration: it runs once per install."""
        start = time.monotonic()
        yield
        self._expires_at += is_setup * (time.monotonic() - start)

    @contextmanager
    def restart_after_compilation(self) -> Iterator[None]:
        """Restart the time limit if the block compiles kernels: on a first run all is slow."""
        from numba.core.event import install_timer

        with install_timer("numba:compile", self._restart_timer):
            yield

    def _restart_timer(self, _compile_seconds: float) -> None:
        self._expires_at = time.monotonic() + self._seconds
