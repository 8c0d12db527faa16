"""Remove the files that MPICH leaves outside our directories when it is killed."""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

_PATTERNS = {"/dev/shm": "mpich_*", "/tmp": "hydra_hwloc_xmlfile_*"}
_MIN_AGE_SECONDS = 3


def unlink_mapped_mpi_segments() -> None:
    """Once every rank has mapped MPICH's segments they need no name, and so cannot leak."""
    for mapping in psutil.Process().memory_maps() if sys.platform == "linux" else ():
        if mapping.path.startswith("/dev/shm/mpich_"):
            Path(mapping.path).unlink(missing_ok=True)


def remove_orphaned_mpi_files() -> None:
    """Remove this user's files from ranks that were killed while starting, if they are unused."""
    if sys.platform != "linux":
        return
    for path in (path for parent, glob in _PATTERNS.items() for path in Path(parent).glob(glob)):
        with suppress(OSError):
            stat = path.stat()
            is_old = time.time() - stat.st_mtime > _MIN_AGE_SECONDS
            if is_old and stat.st_uid == os.getuid() and not _may_be_in_use(path, stat.st_mtime):
                path.unlink()


def _may_be_in_use(path: Path, created_at: float) -> bool:
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            # A process's start time is known only to the second.
            if process.uids().real != os.getuid() or process.create_time() > created_at + 1:
                continue
            if path.name.startswith("hydra"):
                if "hydra" in process.name():
                    return True
            elif any(mapping.path == str(path) for mapping in process.memory_maps()):
                return True
    return False
