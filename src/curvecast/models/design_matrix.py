"""Standardization and one-hot encoding of features, fitted on the training rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import scipy  # Its subpackages load on first use.

from curvecast.core.arrays import (
    Array,
    Float32Array,
    FloatArray,
    Int32Array,
    IntArray,
    iter_row_blocks,
)
from curvecast.models.protocol import (
    Artifacts,
    pack_arrays,
    pack_fields,
    unpack_arrays,
    unpack_fields,
)
from curvecast.tabular.dataset import Dataset

MAX_ABS_VALUE = 1e30
"""Tree libraries add and subtract values in float32, which must not overflow."""
MAX_Z_SCORE = 1000
MAX_DENSE_INDICATORS = 256
MAX_DENSE_INDICATOR_CELLS = 2**26

MatrixFunction = Callable[[FloatArray], FloatArray]


def clip_extremes(features: Float32Array) -> Float32Array:
    """Clip `features` to ±`MAX_ABS_VALUE`. It is copied only if a value is out of range."""
    min_value = np.fmin.reduce(features, axis=None, initial=0)
    max_value = np.fmax.reduce(features, axis=None, initial=0)
    if max(-min_value, max_value) <= MAX_ABS_VALUE:
        return features
    return np.clip(features, -MAX_ABS_VALUE, MAX_ABS_VALUE)


@dataclass(frozen=True)
class OneHotEncoder:
    """An indicator for each of the most frequent levels. A missing value counts as a level.

    The field names are keys in model files.
    """

    levels: Int32Array
    """(n_columns,). The number of levels of each column; 0 for a numeric column."""
    slots: Int32Array
    """For each nominal column, the indicator index of each level and then of NaN; -1 for none."""

    @classmethod
    def fit(cls, rows: Dataset, max_indicators: int) -> OneHotEncoder:
        """Assign indicators to the `max_indicators` most frequent levels in `rows`."""
        sizes = rows.levels[rows.levels > 0] + 1
        counts = np.zeros(sizes.sum(), np.int64)
        for block in iter_row_blocks(rows.n_rows, len(sizes)):
            indices = _get_level_indices(rows.features[block], rows.levels)
            counts += np.bincount(indices.ravel(), minlength=len(counts))
        for start, size in zip(np.cumsum(sizes) - sizes, sizes, strict=True):
            present = start + np.flatnonzero(counts[start : start + size])
            if len(present) <= 2:  # One indicator would be constant, or the other's complement.
                counts[present[0]] = 0
        n_indicators = min(max_indicators, np.count_nonzero(counts))
        most_frequent = np.argsort(-counts, kind="stable")[:n_indicators]
        slots = np.full(len(counts), -1, np.int32)
        slots[np.sort(most_frequent)] = np.arange(len(most_frequent))
        return cls(rows.levels, slots)

    @property
    def width(self) -> int:
        return int(self.slots.max(initial=-1)) + 1

    def find_nonzero(self, features: Float32Array) -> tuple[IntArray, Int32Array]:
        """Return the row index and the indicator index of every 1 that encodes `features`."""
        slots = self.slots[_get_level_indices(features, self.levels)]
        has_indicator = slots >= 0
        return np.nonzero(has_indicator)[0], slots[has_indicator]


def _get_level_indices(features: Float32Array, levels: Int32Array) -> Int32Array:
    nominal = levels > 0
    sizes = levels[nominal] + 1
    codes = np.fmin(features[:, nominal], levels[nominal].astype(np.float32))  # NaN comes last.
    return codes.astype(np.int32) + (np.cumsum(sizes, dtype=np.int32) - sizes)


@dataclass(frozen=True)
class DesignMatrixEncoder:
    """Encodes numeric columns as mean-imputed z-scores, followed by the nominal indicators."""

    numeric: IntArray
    mean: FloatArray
    scale: FloatArray
    one_hot: OneHotEncoder

    @classmethod
    def fit(cls, rows: Dataset, max_indicators: int | None = None) -> DesignMatrixEncoder:
        """Fit to `rows`. The default `max_indicators` bounds the size of a dense matrix."""
        numeric = np.flatnonzero(rows.levels == 0)
        if max_indicators is None:
            max_indicators = min(MAX_DENSE_INDICATORS, MAX_DENSE_INDICATOR_CELLS // rows.n_rows)
        max_indicators = max(max_indicators, 4 * (rows.n_columns - len(numeric)))
        mean = _compute_means(rows, numeric, lambda values: values)
        std = np.sqrt(_compute_means(rows, numeric, lambda values: (values - mean) ** 2))
        varies = std > 1e-10 * np.abs(mean)  # A smaller value is rounding error in the mean.
        scale = np.divide(1, std, out=np.zeros_like(std), where=varies)
        return cls(numeric, mean, scale, OneHotEncoder.fit(rows, max_indicators))

    @property
    def width(self) -> int:
        return len(self.numeric) + self.one_hot.width

    def transform(self, features: Float32Array, dtype: type = np.float64) -> Array:
        """Return the dense (n_rows, width) design matrix of `features`."""
        matrix: Array = np.zeros((len(features), self.width), dtype)
        for block in iter_row_blocks(*features.shape):
            matrix[block, : len(self.numeric)] = self._standardize(features[block])
            matrix[block, len(self.numeric) :][self.one_hot.find_nonzero(features[block])] = 1
        return matrix

    def transform_compact(self, features: Float32Array) -> Any:
        """Return the same matrix as `transform`, in CSR format if it is mostly zeros."""
        if self.width <= 5 * features.shape[1]:
            return self.transform(features)
        blocks = [self._to_sparse(features[block]) for block in iter_row_blocks(*features.shape)]
        return scipy.sparse.vstack(blocks, format="csr")

    def map_blocks(self, function: MatrixFunction, features: Array, row_cells: int = 0) -> Array:
        """Apply `function` to the design matrix of `features`, one block of rows at a time.

        `row_cells` is the number of cells that `function` allocates for each row.
        """
        blocks = iter_row_blocks(len(features), self.width + row_cells)
        return np.concatenate([function(self.transform(features[block])) for block in blocks])

    def to_artifacts(self) -> dict[str, bytes]:
        return {"design.npz": pack_arrays(mean=self.mean, scale=self.scale, **vars(self.one_hot))}

    @classmethod
    def from_artifacts(cls, artifacts: Artifacts) -> DesignMatrixEncoder:
        arrays = unpack_arrays(artifacts["design.npz"])
        one_hot = OneHotEncoder(arrays["levels"], arrays["slots"])
        return cls(np.flatnonzero(one_hot.levels == 0), arrays["mean"], arrays["scale"], one_hot)

    def _standardize(self, features: Float32Array) -> FloatArray:
        z_scores = features.take(self.numeric, axis=1) - self.mean
        z_scores *= self.scale
        z_scores[np.isnan(z_scores)] = 0
        return np.clip(z_scores, -MAX_Z_SCORE, MAX_Z_SCORE, out=z_scores)

    def _to_sparse(self, features: Float32Array) -> Any:
        nonzero = self.one_hot.find_nonzero(features)
        shape = len(features), self.one_hot.width
        indicators = scipy.sparse.csr_array((np.ones(len(nonzero[0])), nonzero), shape)
        z_scores = scipy.sparse.csr_array(self._standardize(features))
        return scipy.sparse.hstack([z_scores, indicators], format="csr")


def _compute_means(rows: Dataset, columns: IntArray, function: MatrixFunction) -> FloatArray:
    """Return the mean of `function` over the non-missing values of `columns`; 0 if none."""
    sums, counts = np.zeros((2, len(columns)))
    for block in iter_row_blocks(rows.n_rows, len(columns)):
        terms = function(rows.features[block].take(columns, axis=1).astype(np.float64))
        missing = np.isnan(terms)
        counts += len(terms)
        if missing.any():
            terms[missing] = 0
            counts -= missing.sum(axis=0)
        sums += np.ones(len(terms)) @ terms
    return sums / np.maximum(counts, 1)


@dataclass(frozen=True)
class DesignMatrixModel:
    """Serializes a dataclass of a `design` encoder, arrays and scalars.

    The field names of a subclass are keys in model files, so they cannot be renamed.
    """

    design: DesignMatrixEncoder

    def to_artifacts(self) -> dict[str, bytes]:
        return pack_fields(self, "design")

    @classmethod
    def from_artifacts(cls, artifacts: Artifacts) -> Self:
        return cls(DesignMatrixEncoder.from_artifacts(artifacts), **unpack_fields(artifacts))
