"""Temporary directories with crash cleanup: each has a lock that is released on process exit."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from filelock import FileLock, Timeout

# A new lock file exists briefly before it is locked.
_MIN_LOCK_AGE_SECONDS = 2


@contextmanager
def create_scratch_directory(parent: Path, prefix: str) -> Iterator[Path]:
    """Yield a new locked directory in `parent`, named with `prefix`, and remove it on exit."""
    directory = parent / f"{prefix}-{uuid4().hex}"
    lock_file = directory.with_suffix(".lock")
    try:
        with FileLock(lock_file, thread_local=False):
            try:
                directory.mkdir(mode=0o700)
                yield directory
            finally:
                shutil.rmtree(directory, ignore_errors=True)
    finally:
        lock_file.unlink(missing_ok=True)


def iter_orphaned_directories(parent: Path, prefix: str) -> Iterator[Path]:
    """Yield each `prefix` directory in `parent` whose process has died, and then remove it."""
    for directory in {path.with_suffix("") for path in parent.glob(f"{prefix}-*")}:
        lock_file = directory.with_suffix(".lock")
        with suppress(FileNotFoundError):
            if time.time() - lock_file.stat().st_mtime < _MIN_LOCK_AGE_SECONDS:
                continue
        with suppress(Timeout), FileLock(lock_file, timeout=0):
            yield directory
            shutil.rmtree(directory, ignore_errors=True)
            lock_file.unlink(missing_ok=True)
