"""Limits BLAS and OpenMP to the threads that a learner or a model was given."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import scipy
from threadpoolctl import ThreadpoolController

_SCIPY_DIRECTORY = str(Path(scipy.__file__).resolve().parent)  # Also a prefix of `scipy.libs`.


def find_thread_pools() -> list[Any]:
    """Return the controllers of the thread pools that this process has loaded."""
    return _scan_libraries(len(sys.modules))


@lru_cache(maxsize=1)
def _scan_libraries(module_count: int) -> list[Any]:
    """A scan takes longer than training a small model, so repeat it only after an import."""
    return ThreadpoolController().lib_controllers


@contextmanager
def limit_threads(threads: int) -> Iterator[None]:
    """Limit each loaded pool to `threads`. threadpoolctl's `limit` costs more than a prediction."""
    # The NumPy and SciPy wheels each bundle a BLAS whose idle threads spin. A solver that used
    # both had twice its threads and ran ten times slower, so SciPy's gets one thread.
    pools = find_thread_pools()
    original_counts = [pool.get_num_threads() for pool in pools]
    for pool in pools:
        pool.set_num_threads(1 if _SCIPY_DIRECTORY in pool.filepath else threads)
    try:
        yield
    finally:
        for pool, n_threads in zip(pools, original_counts, strict=True):
            pool.set_num_threads(n_threads)
