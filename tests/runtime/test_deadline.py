import time

import numba
import pytest

from curvecast.core.deadline import Deadline


def test_deadline_restarts_only_after_compilation():
    deadline = Deadline(100, started=time.monotonic() - 90)
    with deadline.restart_after_compilation():
        pass
    assert deadline.remaining_seconds <= 10
    with deadline.restart_after_compilation():
        numba.njit(lambda: 1)()
    assert deadline.remaining_seconds == pytest.approx(100, abs=5)
