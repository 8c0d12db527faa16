"""Check that this machine and its cluster can do the work, and name the fix where they cannot."""

import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from curvecast.core.learner_specs import get_learner_specs
from curvecast.core.scratch import create_scratch_directory
from curvecast.core.settings import Settings
from curvecast.learners.registry import get_learner_class
from curvecast.metastore.bootstrap import open_store
from curvecast.runtime import launcher
from curvecast.runtime.launcher import RankLayout
from curvecast.services.forecaster import load_local_forecaster

_LAUNCH_TIMEOUT_SECONDS, _MIN_FREE_BYTES = 60, 2**30
_RANK_CHECK_SCRIPT = """
import os, sys
from mpi4py import MPI
n_sharing = MPI.COMM_WORLD.allreduce(int(os.path.exists(sys.argv[1])))
MPI.COMM_WORLD.rank or print(MPI.COMM_WORLD.size, n_sharing, flush=True)
"""


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[], object]
    """Raises if the check fails."""
    fix: str


def iter_checks(settings: Settings) -> Iterator[Check]:
    yield Check(
        "data directory",
        partial(_check_free_space, settings),
        "Make it writable and free some space, or point CURVECAST_DATA_DIR elsewhere.",
    )
    yield Check(
        "database", partial(open_store, settings), "Start it, or correct CURVECAST_DATABASE_URL."
    )
    yield Check("selector", partial(load_local_forecaster, settings), "Run `curvecast retrain`.")
    for name in get_learner_specs():
        yield Check(
            f"learner {name}", partial(get_learner_class, name), "Until then it is excluded."
        )
    hosts = launcher.get_host_names(settings)
    yield Check(
        f"MPI on {', '.join(hosts) or 'this machine'}",
        partial(_check_launch, settings, RankLayout(max(len(hosts), 2), 1, hosts)),
        "Check CURVECAST_MPI_LAUNCHER and CURVECAST_MPI_HOSTS. Each host needs a login with no "
        f"password, {sys.executable}, and the data directory at the same path.",
    )


def _check_free_space(settings: Settings) -> None:
    with create_scratch_directory(settings.directories.scratch, "stage") as directory:
        if (free_bytes := shutil.disk_usage(directory).free) < _MIN_FREE_BYTES:
            raise OSError(
                f"Only {free_bytes / 2**20:,.0f} MB are free in {settings.directories.root}."
            )


def _check_launch(settings: Settings, layout: RankLayout) -> None:
    with create_scratch_directory(settings.directories.scratch, "stage") as directory:
        program = [sys.executable, "-P", "-c", _RANK_CHECK_SCRIPT, str(directory)]
        result = subprocess.run(
            [*launcher.build_launcher_arguments(layout, settings), *program],
            env=launcher.build_environment(layout, settings),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_LAUNCH_TIMEOUT_SECONDS,
        )
    if result.returncode:
        raise OSError(f"The ranks did not start: {result.stderr.strip()[-300:]}")
    n_joined, n_sharing = map(int, result.stdout.split()[-2:])
    if n_joined != layout.ranks:
        raise OSError(
            "The ranks did not join: the launcher belongs to another MPI than the one that mpi4py "
            "loaded. Set MPI4PY_LIBMPI to its library."
        )
    if n_sharing != n_joined:
        raise OSError(
            f"Only {n_sharing} of {n_joined} ranks can see {settings.directories.root}. Share it."
        )
