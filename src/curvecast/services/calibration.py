"""This machine's speed, from a micro-benchmark that is cached in the home directory."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from curvecast.core.files import write_output_file
from curvecast.core.machine import get_hardware_profile
from curvecast.core.settings import Settings
from curvecast.selector.meta_dataset import Machine

_N_REPEATS = 7


def get_calibrated_machine(settings: Settings) -> Machine:
    """Return this machine's id and speed, running the benchmark if it is not cached."""
    if not (path := get_calibration_path(settings)).exists():
        with write_output_file(path) as temporary_path:
            temporary_path.write_text(f"{measure_calibration_ms():.3g}\n")
    return Machine(get_hardware_profile().id, float(path.read_text()))


def get_calibration_path(settings: Settings) -> Path:
    """Return the cache file for this hardware, since different hosts may share a home."""
    return settings.get_home_directory() / f"pace-{get_hardware_profile().id}.txt"


def measure_calibration_ms() -> float:
    """Return the geometric mean of the milliseconds that four workloads take on one core.

    Stored results are compared with new ones, so changing a workload invalidates them all.
    """
    rng = np.random.default_rng(0)
    values, indices = rng.random(1_000_000), rng.integers(1_000_000, size=1_000_000)
    bins, matrix = indices % 256, values[: 400 * 400].reshape(400, 400)
    workloads = (
        lambda: np.bincount(bins, values),
        lambda: values[indices],
        lambda: matrix @ matrix,
        lambda: sum(i * i for i in range(50_000)),
    )
    with threadpool_limits(1):
        return 1000 * statistics.geometric_mean(map(_measure_min_seconds, workloads))


def _measure_min_seconds(workload: Callable[[], object]) -> float:
    """Return the minimum over repeats, which has the least interference from other processes."""
    seconds = []
    for _ in range(_N_REPEATS):
        start = time.perf_counter()
        workload()
        seconds.append(time.perf_counter() - start)
    return min(seconds)
