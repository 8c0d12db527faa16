"""Timing on MPI ranks, and the rank program of `bench.trees`: `tree_timing DIRECTORY`."""

import json
import pickle
import statistics
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path

from curvecast.learners.communicator import Communicator, MpiCommunicator, SingleProcessCommunicator
from curvecast.learners.protocol import Context, Learner
from curvecast.learners.registry import make_learner
from curvecast.models.protocol import Model
from curvecast.tabular.dataset import Dataset

_REPEAT_SECONDS = 1.5
_MAX_REPEATS = 15


def run_mpi_module(n_ranks: int, module: str, *arguments: str) -> None:
    """Run `python -m module *arguments` on `n_ranks` ranks, and raise if it fails."""
    mpiexec = Path(sys.executable).with_name("mpiexec")
    program = [sys.executable, "-m", "mpi4py", "-m", module, *arguments]
    subprocess.run([mpiexec, "-n", str(n_ranks), *program], check=True)


def time_action[T](action: Callable[[], T], comm: Communicator | None = None) -> tuple[float, T]:
    """Return the median time of the calls that start within `_REPEAT_SECONDS`, and a result."""
    comm = comm or SingleProcessCommunicator()
    seconds: list[float] = []
    while True:
        comm.gather(None)
        start = time.perf_counter()
        result = action()
        seconds.append(max(comm.gather(time.perf_counter() - start)))
        if sum(seconds) > _REPEAT_SECONDS or len(seconds) == _MAX_REPEATS:
            return statistics.median(seconds), result


def fit_model(learner: Learner, train: Dataset, comm: Communicator) -> Model:
    """Return the last model of `learner`, trained without validation rows."""
    return deque(learner.improve(train, train.take(slice(0)), Context(comm)), maxlen=1)[0]


def main(directory: Path) -> None:
    comm = MpiCommunicator()
    train = pickle.loads((directory / "train").read_bytes()).shard(comm.rank, comm.size)
    results = {}
    for name, (learner, params) in json.loads((directory / "workloads").read_text()).items():
        fit = partial(fit_model, make_learner(learner, params), train, comm)
        seconds, model = time_action(fit, comm)
        results[name] = seconds, model.to_artifacts()
    if comm.rank == 0:
        (directory / "results").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
