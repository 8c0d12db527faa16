"""Principal components of a sharded table.

The SVD comes from a Gram matrix that is summed over ranks. Values and components are rounded to
integer multiples of a power of two. Every sum of products is then exact in float64, so the result
depends neither on the number of ranks nor on BLAS's blocking.
"""

import math

import numpy as np
from scipy.linalg import eigh

from curvecast.core.arrays import FloatArray, iter_row_blocks
from curvecast.core.errors import TooLarge
from curvecast.core.threads import limit_threads
from curvecast.learners.communicator import Communicator
from curvecast.learners.shards import gather_sample
from curvecast.models.design_matrix import DesignMatrixEncoder
from curvecast.models.projection import SvdProjection, encode_fixed_point
from curvecast.tabular.dataset import Dataset

MAX_GRAM_SIZE = 12_000
_SAMPLE_CELLS = 2**22
_COMPONENT_STEPS = 2**20


def fit_projection(rows: Dataset, n_components: int, comm: Communicator) -> SvdProjection:
    """Compute the top `n_components` right singular vectors of the standardized `rows`."""
    sample = gather_sample(rows, max(_SAMPLE_CELLS / rows.n_columns, 1000), comm)
    # One thread, or BLAS would round differently from one machine to the next.
    with limit_threads(1):
        design = DesignMatrixEncoder.fit(sample)
    if (size := min(design.width, rows.total_rows)) > MAX_GRAM_SIZE:
        raise TooLarge(
            f"`svd_components` needs at most {MAX_GRAM_SIZE:,} rows or columns, and the table "
            f"has {size:,} or more of each. Lower `row_share`, or leave out columns."
        )
    if design.width > rows.total_rows:  # The smaller Gram matrix has the same eigenvalues.
        values = encode_fixed_point(design, gather_sample(rows, math.inf, comm).features)
        values -= values.mean(axis=0)
        with limit_threads(1):
            directions = values.T @ _compute_eigenvectors(values @ values.T, n_components)
        components = directions / np.maximum(np.linalg.norm(directions, axis=0), 1e-9)
    else:
        components = _compute_eigenvectors(_compute_scatter(design, rows, comm), n_components)
    return SvdProjection(design, comm.broadcast(round_components(components)))


def round_components(components: FloatArray) -> FloatArray:
    """Round unit vectors, so that their products with a fixed-point design matrix are exact."""
    return np.rint(components * _COMPONENT_STEPS) / _COMPONENT_STEPS


def _compute_scatter(design: DesignMatrixEncoder, rows: Dataset, comm: Communicator) -> FloatArray:
    """Return the centred (width, width) Gram matrix of the `rows` of all ranks."""
    gram, sums = np.zeros((design.width, design.width)), np.zeros(design.width)
    for block in iter_row_blocks(rows.n_rows, min(design.width, 1024)):
        values = encode_fixed_point(design, rows.features[block])
        gram += values.T @ values
        sums += values.sum(axis=0)
    comm.sum(gram)
    comm.sum(sums)
    return gram - np.outer(sums, sums / rows.total_rows)


def _compute_eigenvectors(gram: FloatArray, count: int) -> FloatArray:
    """Return from 1 to `count` top eigenvectors of `gram`, without those of rounding noise."""
    if not len(gram):
        return np.zeros((0, 1))
    with limit_threads(1):
        values, vectors = eigh(gram, subset_by_index=(max(len(gram) - count, 0), len(gram) - 1))
    rank = max(np.count_nonzero(values > 1e-10 * values[-1]), 1)
    return vectors[:, ::-1][:, :rank]
