"""Random draws and row weights that do not depend on the number of ranks.

The generator is counter-based: a draw is a function of a key and a position only.
"""

import math

import numpy as np
from numba import int64, uint64

from curvecast.core.arrays import Float32Array, FloatArray, IntArray, UInt8Array
from curvecast.core.errors import InvalidInput, TooLarge
from curvecast.core.jit import helper, kernel
from curvecast.learners.communicator import Communicator
from curvecast.tabular.dataset import Dataset

_POISSON_CDF = np.cumsum([math.exp(-1) / math.factorial(k) for k in range(7)])
_POISSON_THRESHOLDS = tuple(np.uint32(probability * 2**32) for probability in _POISSON_CDF)
MAX_ROWS = 2**29 - 1


@helper
def hash_position(key: int, position: int) -> int:
    """Return 63 bits of the SplitMix64 output at `position` in the stream `key`."""
    bits = uint64(key) + uint64(position + 1) * uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> uint64(27))) * uint64(0x94D049BB133111EB)
    return int64((bits ^ (bits >> uint64(31))) >> uint64(1))


@kernel()
def derive_key(key: int, position: int) -> int:
    """Return the key of the substream at `position` in the stream `key`."""
    return hash_position(key, position)


def make_key(seed: int) -> int:
    """Return the key of the root stream for `seed`."""
    return derive_key(seed % 2**63, 0)


@kernel(writes=["draws"])
def draw_integers(key: int, start: int, draws: IntArray) -> None:
    """Fill `draws` with non-negative integers from position `start` of the stream `key`."""
    for i in range(len(draws)):
        draws[i] = hash_position(key, start + i)


@kernel(writes=["draws"])
def draw_poisson(key: int, start: int, draws: UInt8Array) -> None:
    """Fill `draws` with bootstrap counts: Poisson with mean 1, truncated at 7."""
    for i in range(len(draws)):
        uniform = np.uint32(hash_position(key, start + i))
        count = 0
        for threshold in _POISSON_THRESHOLDS:
            count += int(uniform >= threshold)
        draws[i] = count


def sample_rows(shard: Dataset, size: int, key: int) -> IntArray:
    """Draw one row from each of `size` equal ranges of the table. Return the indices in `shard`."""
    size = min(size, shard.total_rows)
    bounds = np.arange(size + 1) * shard.total_rows // max(size, 1)
    draws = np.empty(size, np.int64)
    draw_integers(key, 0, draws)
    local = bounds[:-1] + draws % np.diff(bounds) - shard.rows_before
    return local[(local >= 0) & (local < shard.n_rows)]


def normalize_weights(rows: Dataset, comm: Communicator) -> Float32Array:
    """Return the weights of `rows`, scaled so that the positive ones of all ranks average 1.

    At this scale the fixed-point sums cannot overflow.
    """
    if rows.total_rows > MAX_ROWS:
        raise TooLarge(f"{rows.total_rows:,} rows exceed the limit of {MAX_ROWS:,}. Use a sample.")
    if rows.weights is None:
        return np.ones(rows.n_rows, np.float32)
    local_summary = int(np.count_nonzero(rows.weights)), float(rows.weights.max(initial=0))
    counts, maxima = zip(*comm.gather(local_summary), strict=True)
    n_positive = sum(counts)
    if n_positive == 0:
        raise InvalidInput("Every row has weight 0. At least one weight must be positive.")
    scaled = rows.weights / max(maxima)
    unit = 2.0 ** (62 - n_positive.bit_length())
    total = sum(comm.gather(int((scaled * unit).astype(np.int64).sum()))) / unit
    return (scaled * (n_positive / total)).astype(np.float32)


def compute_root_mean_square(
    values: FloatArray, weights: Float32Array, total_rows: int, comm: Communicator
) -> float:
    """Return that of the `values` of all ranks, under the result of `normalize_weights`."""
    squares = weights * values**2
    if not (maximum := max(comm.gather(float(squares.max(initial=0))))):
        return 0
    unit = 2.0 ** (62 - total_rows.bit_length())
    total = sum(comm.gather(int((squares / maximum * unit).astype(np.int64).sum())))
    return math.sqrt(total / unit * maximum / total_rows)
