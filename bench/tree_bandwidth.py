"""Histograms against a plain read: `mpiexec -n 2 python -m mpi4py -m bench.tree_bandwidth`.

All ranks run concurrently, each on rows far larger than the caches. Only bytes that must come from
memory count: the bins and each row's entry, but not the sums, which stay in the cache.
"""

import numpy as np

from bench import shapes
from bench.tree_timing import time_action
from curvecast.learners.communicator import MpiCommunicator, SingleProcessCommunicator
from curvecast.learners.kernels.binning import bin_table
from curvecast.learners.trees.entries import ClassRows
from curvecast.learners.trees.split_finder import SplitFinder, build_histograms
from curvecast.learners.trees.splits import NEWTON, SplitRules
from curvecast.learners.trees.stumps import StumpGrower

N_ROWS, N_COLUMNS = 5_000_000, 28


def main() -> None:
    comm, local_comm = MpiCommunicator(), SingleProcessCommunicator()
    rows = shapes.generate_dataset(N_ROWS, N_COLUMNS, seed=comm.rank)
    table = bin_table(rows, 255, local_comm)
    root = ClassRows.from_dataset(rows, local_comm).make_root(local_comm)
    nodes, columns = np.zeros(1, np.int64), np.arange(N_COLUMNS)[None]
    sums = np.empty((1, rows.n_classes, table.n_bins.sum()), np.int64)
    histogram_arguments = table.bins, table.n_bins, root.entries, root.spans, nodes, columns, sums
    rules = SplitRules(NEWTON, 32, 1, 1, N_COLUMNS, 1.0)
    grower = StumpGrower(table, SplitFinder(table, rules, 1), 1)
    values, totals = np.ones((1, N_ROWS), np.int64), np.full((1, 1), N_ROWS)
    words = rows.features.view(np.int64)
    passes = {
        "plain read": (words.nbytes, lambda: np.bitwise_or.reduce(words, axis=None)),
        "tree histogram": (
            table.bins.nbytes + root.entries.nbytes,
            lambda: build_histograms(*histogram_arguments),
        ),
        "stump histogram": (
            table.bins.nbytes + values.nbytes,
            lambda: grower.grow(values, totals, local_comm),
        ),
    }
    rates = {
        name: comm.size * n_bytes / time_action(action, comm)[0]
        for name, (n_bytes, action) in passes.items()
    }
    if comm.rank == 0:
        for name, rate in rates.items():
            print(f"{name}: {rate / 1e9:.1f} GB/s, {rate / rates['plain read']:.0%}")


if __name__ == "__main__":
    main()
