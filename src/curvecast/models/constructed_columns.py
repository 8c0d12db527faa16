"""Columns computed from a row's own columns, and the model that was trained with them."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from curvecast.core.arrays import Float32Array, Int32Array, IntArray, iter_row_blocks
from curvecast.models.projection import SvdProjection
from curvecast.models.protocol import (
    Artifacts,
    Model,
    TransformedModel,
    add_prefix,
    pack_arrays,
    select_by_prefix,
    unpack_arrays,
)
from curvecast.tabular.dataset import Dataset

COLUMNS_FILE = "constructed_columns.npz"
OPERATORS = np.subtract, np.multiply, np.divide
_PROJECTION_PREFIX = "projection/"


def compute_keys(features: Float32Array, levels: Int32Array, crosses: IntArray) -> IntArray:
    """Return the (n_rows, n_crosses) index of each row in the table of each of `crosses`.

    A cross is two nominal columns and a table size. A column crossed with itself stands alone.
    A missing or unknown value has the code after the last level.
    """
    first, second, sizes = crosses.T
    first_codes, second_codes = (
        np.fmin(features[:, columns], levels[columns].astype(np.float32)).astype(np.int64)
        for columns in (first, second)
    )
    strides = (levels[first] + 1) * (first != second)
    return (first_codes + second_codes * strides) % sizes


def apply_formulas(features: Float32Array, formulas: IntArray) -> Float32Array:
    """Return a column for each of `formulas`: an index into `OPERATORS`, and two column indices."""
    results = np.empty((len(features), len(formulas)), np.float32)
    for index, operator in enumerate(OPERATORS):
        _, left, right = formulas[is_selected := formulas[:, 0] == index].T
        with np.errstate(all="ignore"):
            results[:, is_selected] = operator(features[:, left], features[:, right])
    results[np.isinf(results)] = np.nan
    return results


@dataclass(frozen=True)
class ConstructedColumns:
    """Numeric columns that follow the original ones: lookups, then formulas, then projections."""

    levels: Int32Array
    """Of the original columns."""
    crosses: IntArray
    """(n_lookups, 3), as `compute_keys` takes them."""
    tables: Float32Array
    """The table of each cross, concatenated."""
    formulas: IntArray
    """(n_formulas, 3), as `apply_formulas` takes them."""
    projection: SvdProjection | None = None

    @property
    def width(self) -> int:
        n_components = self.projection.components.shape[1] if self.projection else 0
        return len(self.crosses) + len(self.formulas) + n_components

    def transform(self, features: Float32Array) -> Float32Array:
        """Return `features` with the constructed columns appended."""
        extended = np.empty((len(features), len(self.levels) + self.width), np.float32)
        offsets = self.crosses[:, 2].cumsum() - self.crosses[:, 2]
        for block in iter_row_blocks(*extended.shape):
            parts = [rows := features[block]]
            if len(self.crosses):
                parts.append(self.tables[offsets + compute_keys(rows, self.levels, self.crosses)])
            if len(self.formulas):
                parts.append(apply_formulas(rows, self.formulas))
            if self.projection:
                parts.append(self.projection.transform(rows))
            np.concatenate(parts, axis=1, out=extended[block])
        return extended

    def extend(self, rows: Dataset) -> Dataset:
        """Return `rows` with the constructed columns appended."""
        if not self.width:
            return rows
        levels = np.pad(rows.levels, (0, self.width))
        return replace(rows, features=self.transform(rows.features), levels=levels)

    def wrap(self, model: Model) -> Model:
        """Return a model of the original columns, given a `model` of the extended ones."""
        return ConstructedModel(self, model) if self.width else model

    def unwrap(self, model: Model | None) -> Model | None:
        """Invert `wrap`."""
        return model.model if self.width and isinstance(model, ConstructedModel) else model

    def to_artifacts(self) -> dict[str, bytes]:
        arrays = dict(vars(self))
        projection = arrays.pop("projection")
        artifacts = add_prefix(_PROJECTION_PREFIX, projection.to_artifacts() if projection else {})
        return {COLUMNS_FILE: pack_arrays(**arrays)} | artifacts

    @classmethod
    def from_artifacts(cls, artifacts: Artifacts) -> Self:
        files = select_by_prefix(_PROJECTION_PREFIX, artifacts)
        projection = SvdProjection.from_artifacts(files) if files else None
        return cls(**unpack_arrays(artifacts[COLUMNS_FILE]), projection=projection)


class ConstructedModel(TransformedModel[ConstructedColumns]):
    TRANSFORMER_PREFIX, MODEL_PREFIX = "", "extended/"
