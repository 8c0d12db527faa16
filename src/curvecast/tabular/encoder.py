"""Encoding of table cells as the float32 feature matrix that learners take."""

from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Annotated

import numpy as np
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from curvecast.core.arrays import Array, Float32Array, Int32Array, IntArray
from curvecast.core.errors import InvalidInput
from curvecast.tabular.dataset import Dataset
from curvecast.tabular.drift import ColumnProfile, fit_profiles
from curvecast.tabular.file_format import FileFormat
from curvecast.tabular.options import ColumnKind
from curvecast.tabular.table import Cells, CodedColumn, Column, Table
from curvecast.tabular.target_scale import TargetScale
from curvecast.tabular.task import Task
from curvecast.tabular.transforms import (
    CalendarTransform,
    ColumnTransform,
    OffsetTransform,
    OrdinalTransform,
    TextTransform,
)

ENCODER_VERSION = 1

_BLOCK_CELLS = 2**19
"""Output is written a block of rows at a time, so that writing a column stays in the cache."""

_STORED_KEYS = {"transforms": "recipes", "tag": "recipe", "notation": "spelling"}
"""The keys in encoder.json that differ from their field names, at any depth."""
_OMIT_NONE = Field(exclude_if=lambda value: value is None)


@dataclass(frozen=True)
class Encoder:
    """The column transforms fitted on the training rows. It is stored as encoder.json."""

    __pydantic_config__ = ConfigDict(
        alias_generator=lambda name: _STORED_KEYS.get(name, name), serialize_by_alias=True
    )

    columns: tuple[Column, ...]
    """The columns that rows to predict must have."""
    transforms: dict[str, Annotated[ColumnTransform, Field(discriminator="tag")]]
    """By column name. A column without a transform is numeric and passes through."""
    target: str
    classes: tuple[str, ...]
    """The labels as text. Of two, the second is the positive class. Empty in regression."""
    version: int = ENCODER_VERSION
    file_format: FileFormat = field(default_factory=FileFormat)
    profiles: dict[str, ColumnProfile] = field(default_factory=dict)
    """By column name. Empty in a model file that predates them."""
    target_scale: Annotated[TargetScale | None, _OMIT_NONE] = None
    target_column: Annotated[Column | None, _OMIT_NONE] = None
    """Like `target_scale`, it is set only in regression."""

    @classmethod
    def fit(cls, table: Table, rows: Array) -> Encoder:
        """Learn levels, words and origins from only the `rows` of `table`."""
        columns, coded = table.used_columns, table.cells.coded
        rows = np.sort(rows) if coded else rows  # Reading memory in order is much faster.
        transforms = {
            column.name: _make_transform(column.kind, coded[column.name], table.labels, rows)
            for column in columns
            if column.name in coded
        }
        return cls(
            columns,
            transforms,
            table.target,
            table.classes,
            file_format=table.file_format or FileFormat(),
            profiles=fit_profiles(columns, table.cells, rows),
            target_scale=None if table.values is None else TargetScale.fit(table.values, rows),
            target_column=table.target_column,
        )

    @property
    def task(self) -> Task:
        return Task.CLASSIFICATION if self.target_scale is None else Task.REGRESSION

    @property
    def positive_class(self) -> str | None:
        """None unless there are two classes."""
        return self.classes[1] if len(self.classes) == 2 else None

    @cached_property
    def feature_names(self) -> tuple[str, ...]:
        return tuple(name for column in self.columns for name in self._get_names(column.name))

    @cached_property
    def feature_columns(self) -> tuple[str, ...]:
        """The name of the column that each feature comes from."""
        return tuple(column.name for column in self.columns for _ in self._get_names(column.name))

    @cached_property
    def levels(self) -> Int32Array:
        """(n_features,). 0 for a numeric feature, and k for a nominal one coded 0..k-1."""
        transforms = map(self.transforms.get, self.feature_columns)
        return np.array(list(map(_count_levels, transforms)), np.int32)

    def transform(self, table: Table, rows: Array, out: Float32Array | None = None) -> Float32Array:
        """Return the (len(rows), n_features) features of `table`, written to `out` if given.

        The array is in C order. Values are finite, or NaN if missing or unknown.
        """
        return self.encode(table.cells, rows, out)

    def encode(self, cells: Cells, rows: Array, out: Float32Array | None = None) -> Float32Array:
        """Like `transform`, for `cells` without a table."""
        if out is None:
            out = np.empty((len(rows), len(self.feature_columns)), np.float32)
        if len(rows) and not 0 <= np.min(rows) <= np.max(rows) < len(cells.numbers):
            raise IndexError(f"`rows` must be in the range 0 to {len(cells.numbers) - 1}.")
        if not self.transforms:  # With mode="raise", NumPy would write through a copy of `out`.
            return np.take(cells.numbers, rows, axis=0, out=out, mode="clip")
        lookups = [
            (self._feature_offsets[name], *_build_lookup(transform, cells.coded[name], rows))
            for name, transform in self.transforms.items()
        ]
        step = max(_BLOCK_CELLS // out.shape[1], 1024)
        for offset in range(0, len(rows), step):
            block = slice(offset, offset + step)
            numbers = cells.numbers.take(rows[block], axis=0)
            for source, destination in self._passthrough_slices:
                out[block, destination] = numbers[:, source]
            for start, features, codes in lookups:
                out[block, start : start + features.shape[1]] = features.take(codes[block], axis=0)
        return out

    def to_json(self) -> str:
        return _get_type_adapter().dump_json(self).decode()

    @classmethod
    def from_json(cls, text: str) -> Encoder:
        """Parse the `text` from `to_json`. Raise `InvalidInput` if it is invalid."""
        try:
            encoder = _get_type_adapter().validate_json(text)
        except ValidationError as error:
            raise InvalidInput("The saved encoder is damaged. Train the model again.") from error
        if encoder.version != ENCODER_VERSION:
            raise InvalidInput(
                f"The saved encoder has version {encoder.version}, and this release reads "
                f"version {ENCODER_VERSION}. Train the model again."
            )
        return encoder

    def _get_names(self, column: str) -> list[str]:
        transform = self.transforms.get(column)
        return transform.get_feature_names(column) if transform else [column]

    @cached_property
    def _feature_offsets(self) -> dict[str, int]:
        """The index of each column's first feature."""
        return {name: start for start, name in reversed(list(enumerate(self.feature_columns)))}

    @cached_property
    def _passthrough_slices(self) -> list[tuple[slice, slice]]:
        """Each run of adjacent numeric features, as slices of `Cells.numbers` and the output."""
        indices = np.flatnonzero([name not in self.transforms for name in self.feature_columns])
        starts = np.flatnonzero(np.diff(indices, prepend=-2) > 1).tolist()
        return [
            (slice(start, stop), slice(indices[start], indices[start] + stop - start))
            for start, stop in zip(starts, [*starts[1:], len(indices)], strict=False)
        ]


def _count_levels(transform: ColumnTransform | None) -> int:
    return max(len(transform.levels), 1) if isinstance(transform, OrdinalTransform) else 0


def _make_transform(
    kind: ColumnKind, column: CodedColumn, labels: Int32Array, rows: Array
) -> ColumnTransform:
    match kind:
        case ColumnKind.NUMBER:
            return OffsetTransform.fit(column.take(rows))
        case ColumnKind.DATE:
            return CalendarTransform.fit(column.take(rows))
        case ColumnKind.TEXT:
            shuffled = np.random.default_rng(0).permutation(rows)  # `fit` reads only a prefix.
            return TextTransform.fit(column.take(shuffled), labels[shuffled])
        case _:
            return OrdinalTransform.fit(column.take(rows), keep_unseen=kind is ColumnKind.BOOLEAN)


def _build_lookup(
    transform: ColumnTransform, column: CodedColumn, rows: Array
) -> tuple[Float32Array, Array]:
    """Return the features of the distinct values, and the index into them of each of `rows`."""
    values, codes = column.values, column.codes.take(rows)
    if len(values) > len(rows):  # Transform only the values that occur in `rows`.
        used_codes, inverse = np.unique(np.append(0, codes), return_inverse=True)
        values, codes = values[used_codes[1:] - 1], inverse[1:].astype(np.int32)
    present = transform.apply(values)
    missing = np.full((1, present.shape[1]), np.nan)
    features = np.concatenate([missing, present], dtype=np.float32)
    return features, codes.astype(np.min_scalar_type(len(values)))


@cache
def _get_type_adapter() -> TypeAdapter[Encoder]:
    return TypeAdapter(Encoder)


def encode_dataset(table: Table, encoder: Encoder, rows: IntArray) -> Dataset:
    """Return the `rows` of `table`, encoded by `encoder`, with their targets and weights."""
    return Dataset(
        encoder.transform(table, rows),
        encoder.levels,
        table.labels[rows],
        table.n_classes,
        weights=None if table.weights is None else table.weights[rows],
        values=None if table.values is None else table.values[rows],
        scale=encoder.target_scale or TargetScale(),
    )
