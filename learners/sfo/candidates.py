"""The candidate inputs of a model, and their values on each bin of their columns."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array, vstack

from curvecast.core.arrays import BoolArray, Float32Array, FloatArray, IntArray, UInt8Array
from curvecast.core.jit import UInt64Array
from curvecast.learners.kernels.binning import BinnedTable
from curvecast.models.sfo import Inputs, evaluate_inputs, make_inputs, split_row_blocks
from curvecast.models.tree_ensemble import LAST_BIN, MISSING_BIN


@dataclass(frozen=True)
class BinBasis:
    """Inputs as sparse linear functions of the bins, which avoids a one-hot design matrix."""

    columns: UInt64Array
    matrix: csr_array
    """(n_inputs, n_columns * n_bins)."""
    n_bins: int

    @classmethod
    def from_inputs(cls, inputs: Inputs, bin_values: Float32Array) -> BinBasis:
        """Evaluate `inputs` at the (n_bins, n_columns) `bin_values`."""
        n_bins = len(bin_values)
        columns, positions = np.unique(inputs["column"], return_inverse=True)
        matrices = [csr_array((0, len(columns) * n_bins))]
        for block in split_row_blocks(len(inputs), n_bins // 8):
            values = evaluate_inputs(inputs[block], bin_values, np.arange(n_bins)).T
            indices, bins = np.nonzero(values)
            entries = values[indices, bins], (indices, positions[block][indices] * n_bins + bins)
            matrices.append(csr_array(entries, shape=(len(values), len(columns) * n_bins)))
        return cls(columns.astype(np.uint64), vstack(matrices, format="csr"), n_bins)

    def allocate_histograms(self, width: int) -> IntArray:
        return np.zeros((len(self.columns), self.n_bins, width), np.int64)


@dataclass(frozen=True)
class CandidateInputs:
    """All inputs that forward selection may add."""

    inputs: Inputs
    is_partial: BoolArray
    """Flags the ramps that cover only part of their column's range."""
    bin_values: Float32Array
    """(n_bins, n_columns) representative value of each bin, or -inf if it has none."""


def find_candidates(
    table: BinnedTable,
    sample: Float32Array,
    sample_bins: UInt8Array,
    occupied: BoolArray,
    n_segments: int,
) -> CandidateInputs:
    """Return ramps over `n_segments` segments, level indicators and missing indicators.

    `sample` and `sample_bins` are the replicated rows. `occupied` is an (n_columns, n_bins) mask of
    the bins that hold a row on any rank.
    """
    values, counts = _compute_bin_values(table, sample, sample_bins, occupied.shape[1])
    varies = occupied.sum(axis=1) > 1
    missing_columns = np.flatnonzero(varies & occupied[:, MISSING_BIN])
    has_indicator = occupied & (values >= 0) & (table.is_nominal & varies)[:, None]
    second_of_two = (occupied.cumsum(axis=1) == 2) & (occupied.sum(axis=1, keepdims=True) == 2)
    columns, bins = np.nonzero(has_indicator & ~second_of_two)
    numeric = np.flatnonzero(~table.is_nominal & (table.n_bins > 2))
    ramps, is_partial = _make_ramps(numeric, values[numeric, 1:], counts[numeric, 1:], n_segments)
    indicators = make_inputs(columns, bins - 1, bins - 1, 0)
    inputs = np.concatenate([ramps, indicators, make_inputs(missing_columns, np.inf, np.inf, 1)])
    is_partial = np.pad(is_partial, (0, len(inputs) - len(ramps)))
    return CandidateInputs(inputs, is_partial, np.ascontiguousarray(values.T))


def _compute_bin_values(
    table: BinnedTable, sample: Float32Array, sample_bins: UInt8Array, n_bins: int
) -> tuple[Float32Array, FloatArray]:
    """Return (n_columns, n_bins) values and sample counts. A numeric bin's value is its mean."""
    shape = sample.shape[1], n_bins
    cells = (sample_bins + np.arange(shape[0]) * n_bins).ravel()
    counts = np.bincount(cells, minlength=np.prod(shape)).reshape(shape).astype(np.float64)
    sums = np.bincount(cells, sample.ravel(), np.prod(shape)).reshape(shape)
    bins = np.arange(n_bins)
    nearest = np.minimum(bins - 1, table.n_bins[:, None] - 3).clip(min=0)
    means = np.where(
        counts > 0, sums / np.maximum(counts, 1), np.take_along_axis(table.edges, nearest, axis=1)
    )
    levels = np.where(bins < LAST_BIN, bins - 1, -np.inf)  # The last bin mixes the rarest levels.
    values = np.where(table.is_nominal[:, None], levels, means).astype(np.float32)
    values[(bins >= table.n_bins[:, None]) | np.isinf(values)] = -np.inf
    values[:, MISSING_BIN] = np.nan
    return values, counts


def _make_ramps(
    columns: IntArray, values: Float32Array, counts: FloatArray, n_segments: int
) -> tuple[Inputs, BoolArray]:
    """Return a ramp for each pair of knots of `columns`, and a mask of the partial ramps.

    A missing value is imputed with the column's mean.
    """
    is_finite = np.isfinite(values)
    fractions = (counts + 1e-9 * is_finite) / (counts + 1e-9 * is_finite).sum(axis=1, keepdims=True)
    # Average the row and bin quantiles, so that a frequent value does not take every knot.
    mixed = fractions + is_finite / is_finite.sum(axis=1, keepdims=True)
    positions = np.where(is_finite, (mixed.cumsum(axis=1) - mixed / 2) / 2, np.inf)
    quantiles = np.linspace(0, 1, n_segments + 1)
    nearest = np.column_stack([np.abs(positions - q).argmin(axis=1) for q in quantiles])
    knots = np.take_along_axis(values, nearest, axis=1)
    is_distinct = np.diff(knots.astype(np.float64), prepend=-np.inf) > 0
    first, second = np.triu_indices(n_segments + 1, k=1)
    indices, pair = np.nonzero(is_distinct[:, first] & is_distinct[:, second])
    low, high = knots[indices, first[pair]], knots[indices, second[pair]]
    mean = (fractions * np.where(is_finite, values, 0)).sum(axis=1)[indices]
    fill = ((mean - low) / (high.astype(np.float64) - low)).clip(0, 1)
    is_partial = (low > knots[indices, 0]) | (high < knots[indices, -1])
    return make_inputs(columns[indices], low, high, fill), is_partial
