"""Peak memory on 10M x 28 rows: `mpiexec -n 2 python -m mpi4py -m bench.tree_memory LEARNER`.

Each rank generates only its shard. The peak is the sum of the ranks' maximum resident set sizes,
minus that of the idle interpreters and their libraries before any rows existed.
"""

import argparse
import json
import resource
import sys
import time
from dataclasses import replace

from bench import shapes
from bench.tree_timing import fit_model
from curvecast.learners.communicator import MpiCommunicator
from curvecast.learners.registry import make_learner

N_ROWS, N_COLUMNS = 10_000_000, 28


def measure_peak_bytes(comm: MpiCommunicator) -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return sum(comm.gather(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("learner")
    parser.add_argument("params", nargs="?", type=json.loads, default={})
    args = parser.parse_args()
    comm, learner = MpiCommunicator(), make_learner(args.learner, args.params)
    idle = measure_peak_bytes(comm)
    start, stop = (N_ROWS * rank // comm.size for rank in (comm.rank, comm.rank + 1))
    rows = shapes.generate_dataset(stop - start, N_COLUMNS, seed=comm.rank)
    start_time = time.perf_counter()
    fit_model(learner, replace(rows, rows_before=start, rows_after=N_ROWS - stop), comm)
    seconds = time.perf_counter() - start_time
    peak = measure_peak_bytes(comm) - idle
    if comm.rank == 0:
        print(
            f"{args.learner} {args.params}: {seconds:.1f} s, {peak / 1e6:,.0f} MB, "
            f"{peak / (N_ROWS * N_COLUMNS * 4):.2f} times the rows; idle {idle / 1e6:,.0f} MB"
        )


if __name__ == "__main__":
    main()
