"""The inputs of the network and the kernel machine, on which an outlier has little effect."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from curvecast.core.arrays import Float32Array, IntArray, iter_row_blocks
from curvecast.models.design_matrix import DesignMatrixEncoder
from curvecast.models.protocol import (
    Artifacts,
    pack_arrays,
    pack_fields,
    unpack_arrays,
    unpack_fields,
)
from curvecast.tabular.dataset import Dataset

_SAMPLE_ROWS = 4096
_CLIP = 3


@dataclass(frozen=True)
class RobustEncoder:
    """Numeric columns by median and interquartile range, level indicators, missing indicators.

    Every value is then clipped smoothly to ±`_CLIP`.
    """

    design: DesignMatrixEncoder
    incomplete: IntArray
    """The numeric columns that get a missing indicator."""

    @classmethod
    def fit(cls, rows: Dataset) -> Self:
        design = DesignMatrixEncoder.fit(rows)
        sample = rows.features[:: rows.n_rows // _SAMPLE_ROWS + 1].T[design.numeric]
        sample.sort(axis=1)  # Missing values come last.
        n_present = np.count_nonzero(~np.isnan(sample), axis=1)
        positions = np.rint(np.outer(np.maximum(n_present - 1, 0), [0, 0.25, 0.5, 0.75, 1]))
        quantiles = np.take_along_axis(sample, positions.astype(np.int64), axis=1)
        minimum, lower, median, upper, maximum = np.nan_to_num(quantiles.T.astype(np.float64))
        spread = np.where(upper > lower, upper - lower, (maximum - minimum) / 2)
        scale = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 0)
        incomplete = design.numeric[(n_present > 0) & (n_present < sample.shape[1])]
        return cls(replace(design, mean=median, scale=scale), incomplete)

    @property
    def width(self) -> int:
        return self.design.width + len(self.incomplete)

    def transform(self, features: Float32Array) -> Float32Array:
        """Return the (n_rows, width) inputs of `features`."""
        inputs = np.empty((len(features), self.width), np.float32)
        for block in iter_row_blocks(*inputs.shape):
            values = self.design.transform(features[block], np.float32)
            inputs[block, : self.design.width] = values / np.sqrt(1 + (values / _CLIP) ** 2)
            inputs[block, self.design.width :] = np.isnan(features[block][:, self.incomplete])
        return inputs

    def to_artifacts(self) -> dict[str, bytes]:
        return self.design.to_artifacts() | {"robust.npz": pack_arrays(incomplete=self.incomplete)}

    @classmethod
    def from_artifacts(cls, artifacts: Artifacts) -> Self:
        arrays = unpack_arrays(artifacts["robust.npz"])
        return cls(DesignMatrixEncoder.from_artifacts(artifacts), arrays["incomplete"])


@dataclass(frozen=True)
class RobustInputModel:
    """Serializes a dataclass of an `encoder`, arrays and scalars. Its field names are file keys."""

    encoder: RobustEncoder

    def to_artifacts(self) -> dict[str, bytes]:
        return pack_fields(self, "encoder")

    @classmethod
    def from_artifacts(cls, artifacts: Artifacts) -> Self:
        return cls(RobustEncoder.from_artifacts(artifacts), **unpack_fields(artifacts))
