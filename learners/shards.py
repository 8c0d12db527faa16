"""Samples of a sharded table that are the same for any number of ranks."""

import math
from dataclasses import replace

import numpy as np

from curvecast.learners.communicator import Communicator
from curvecast.tabular.dataset import Dataset, concatenate_datasets


def sample_rows(rows: Dataset, fraction: float) -> Dataset:
    """Return a systematic sample of `fraction` of `rows`, the same for any number of ranks.

    A row is sampled where `fraction` times the global row index passes an integer.
    """
    n_before = np.ceil(fraction * (rows.rows_before + np.arange(rows.n_rows + 1))).astype(np.int64)
    sample = rows.take(np.flatnonzero(np.diff(n_before)))
    rows_after = math.ceil(fraction * rows.total_rows) - int(n_before[-1])
    return replace(sample, rows_before=int(n_before[0]), rows_after=rows_after)


def gather_sample(rows: Dataset, max_rows: float, comm: Communicator) -> Dataset:
    """Return on every rank the same sample of at most `max_rows` of the `rows` of all ranks."""
    fraction = min(max_rows / rows.total_rows, 1)
    return concatenate_datasets(comm.gather(sample_rows(rows, fraction)))
