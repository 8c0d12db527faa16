"""How ranks are spread over hosts, and the command that starts them."""

import os
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from curvecast.core.errors import InvalidInput
from curvecast.core.learner_specs import get_learner_spec
from curvecast.core.machine import count_usable_cores
from curvecast.core.settings import Settings

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
# Ranks never use SQL or the queue, and so get none of these.
_SECRETS = [f"CURVECAST_{name}" for name in ("DATABASE_URL", "BROKER_URL", "ADMIN_TOKEN", "KEY")]


@dataclass(frozen=True)
class RankLayout:
    ranks: int
    threads: int
    hosts: tuple[str, ...] = ()
    """Empty if the launcher chooses, or if all ranks run on this host."""


RACE_LAYOUT = RankLayout(ranks=1, threads=1)
"""The rank only coordinates. Its children train, and set their own thread counts."""


def get_host_names(settings: Settings) -> tuple[str, ...]:
    return tuple((settings.mpi_hosts or "").replace(",", " ").split())


def count_cluster_cores(settings: Settings) -> int:
    """Return the most cores that one job can have. All hosts are assumed to be like this one."""
    return count_usable_cores() * _count_hosts(settings)


def plan_layout(learner: str, cores: int, settings: Settings) -> RankLayout:
    """Spread `cores` evenly over the hosts, as far as `learner` can use them."""
    n_hosts = min(_count_hosts(settings), cores)
    hosts = get_host_names(settings)[:n_hosts]
    match get_learner_spec(learner).rank_per:
        case "core":
            return RankLayout(cores, 1, hosts)
        case "host":
            return RankLayout(n_hosts, cores // n_hosts, hosts)
        case "job":
            return RankLayout(1, min(cores, count_usable_cores()))


def plan_search_layout(cores: int, settings: Settings) -> RankLayout:
    """Return one worker rank per core, and a coordinator that is mostly idle."""
    return RankLayout(cores + 1, 1, get_host_names(settings)[:cores])


def build_command(layout: RankLayout, staging_path: Path, settings: Settings) -> list[str]:
    python = [sys.executable, "-P"]  # The user's working directory must not shadow any module.
    arguments = [str(staging_path), str(layout.ranks), str(layout.threads)]
    program = ["-m", "curvecast.runtime.program", *arguments]
    if layout.ranks == 1:
        return python + program
    # Under mpi4py's runner, one rank's exception aborts the job and does not hang it.
    return [*build_launcher_arguments(layout, settings), *python, "-m", "mpi4py", *program]


def build_environment(layout: RankLayout, settings: Settings) -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if name not in _SECRETS}
    variables |= dict.fromkeys(_THREAD_VARIABLES, str(layout.threads))
    if layout.hosts:
        variables.setdefault("CURVECAST_TRACKER_HOST", layout.hosts[0])
    if layout.ranks > count_usable_cores() * (len(layout.hosts) or _count_hosts(settings)):
        variables["MPIR_CVAR_ENABLE_HEAVY_YIELD"] = "1"
    return variables


def build_launcher_arguments(layout: RankLayout, settings: Settings) -> list[str]:
    name, *options = shlex.split(settings.mpi_launcher or "mpiexec")
    # The wheel's launcher is beside the interpreter, whose environment may not be activated.
    program = shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name)
    if program is None:
        raise InvalidInput(
            f"Training on {layout.ranks} cores needs {name}, which was not found. "
            "Set CURVECAST_MPI_LAUNCHER, or set `cores` to 1."
        )
    arguments = [program, *options, "-n", str(layout.ranks)]
    if Path(program).name == "srun":
        nodes = ["--nodelist", ",".join(layout.hosts)] if layout.hosts else []
        return [*arguments, "--cpus-per-task", str(layout.threads), "--kill-on-bad-exit", *nodes]
    n_hosts = len(layout.hosts)
    slots = [
        f"{host}:{len(range(i, layout.ranks, n_hosts))}" for i, host in enumerate(layout.hosts)
    ]
    return [*arguments, "-host", ",".join(slots)] if slots else arguments


def _count_hosts(settings: Settings) -> int:
    n_allocated = os.environ.get("SLURM_JOB_NUM_NODES", "1") if settings.mpi_launcher else "1"
    return len(get_host_names(settings)) or int(n_allocated)
