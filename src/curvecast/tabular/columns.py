"""Conversion of scanned rows to typed columns, and packing of those into `Cells`."""

import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from curvecast.core.arrays import FloatArray
from curvecast.core.errors import InvalidInput
from curvecast.tabular.kinds import infer_text_kind, is_numeric_identifier, is_row_index
from curvecast.tabular.names import format_samples
from curvecast.tabular.options import ORDERED_KINDS, ColumnKind, ReadOptions
from curvecast.tabular.parsing import DURATION_UNIT
from curvecast.tabular.roles import ColumnRoles, is_unnamed
from curvecast.tabular.scan import ScanResult
from curvecast.tabular.sources.source import Source
from curvecast.tabular.spellings import find_spelling_variants
from curvecast.tabular.table import Cells, CodedColumn, Column
from curvecast.tabular.text_column import TextColumn

_UNUSED_KINDS = (ColumnKind.IDENTIFIER, ColumnKind.CONSTANT)
_MAYBE_VARIANT = re.compile(r"\n(?:-?[0-9]*[.,+]|-?[0-9]+[eE][+-]|(?i:true|false|yes|no|t|y)\n)")
"""A fast check for a level that may have other spellings, between newlines."""
_MERGE_SAMPLE_ROWS = 1000
_MAX_MERGED_FRACTION = 0.02

ColumnValues = pl.Series | CodedColumn
"""A series is numeric, with null for missing values."""


@dataclass(frozen=True)
class ColumnReader:
    """Infers each column's kind and parses it. One column can resolve another's notation."""

    source: Source
    scan: ScanResult
    roles: ColumnRoles
    options: ReadOptions

    def read(self, index: int) -> tuple[Column, ColumnValues | None]:
        """Return the metadata of column `index` and, if it is used, its values."""
        kind = self._kinds[index]
        column = Column(
            self.source.names[index],
            kind,
            missing=int(self.scan.counts.missing[index]),
            used=self.roles.is_feature(index) and kind not in _UNUSED_KINDS,
            declared=index in self.roles.kinds,
        )
        if not column.used:
            return column, None
        values, notation = self.read_as(index, kind)
        if index in self._texts and kind in (*ORDERED_KINDS, ColumnKind.BOOLEAN):
            missing = self._count_missing(index, values)
            column = replace(column, missing=missing, unit=self._texts[index].unit)
        elif self._get_dtype(index) == pl.Duration:
            column = replace(column, unit=DURATION_UNIT)
        return replace(column, notation=notation), values

    def read_numeric_target(self) -> tuple[Column, FloatArray]:
        """Return the metadata of the target and its values, with NaN where one is missing."""
        index = self.roles.target
        values, notation = self.read_as(index, ColumnKind.NUMBER)
        assert isinstance(values, pl.Series)
        is_duration = self._get_dtype(index) == pl.Duration
        column = Column(
            self.source.names[index],
            ColumnKind.NUMBER,
            missing=0,
            used=True,
            notation=notation,
            unit=self._texts[index].unit if index in self._texts else DURATION_UNIT * is_duration,
            declared=index in self.roles.kinds,
        )
        return column, values.cast(pl.Float64).to_numpy() + 0.0  # The sum turns -0.0 into 0.0.

    def read_as(self, index: int, kind: ColumnKind) -> tuple[ColumnValues, str | None]:
        """Return the values of column `index` as `kind`, and the notation if it matters."""
        if index not in self._texts:
            decimal = self.source.decimal if kind is ColumnKind.NUMBER else None
            return convert_typed_column(self._columns[index], kind), decimal
        texts = self._texts[index]
        preferred = [*self._notations.get(kind, ()), _get_default_notation(self.source, texts)]
        values, notation = _parse_text_column(texts, kind, preferred, index in self.roles.kinds)
        if kind is ColumnKind.NOMINAL and isinstance(values, CodedColumn):
            values = _merge_level_spellings(values)
        return values, notation

    def infer_value_kind(self, index: int) -> ColumnKind:
        """Return the kind of column `index`, without the checks for constants and numeric ids."""
        if index in self._texts:
            return infer_text_kind(
                self._texts[index], self._get_dtype(index), self._sample_fraction
            )
        return ColumnKind.DATE if self._columns[index].dtype == pl.Datetime else ColumnKind.NUMBER

    def is_row_index_or_padding(self, index: int) -> bool:
        """Return whether column `index` is unnamed, and is empty or has row numbers."""
        if not is_unnamed(self.source, index) or index in self.roles.kinds:
            return False
        if self.scan.counts.missing[index] == self.scan.counts.n_rows:
            return True
        if index or self.source.names[0] == "column_1" or self._columns[0].has_nulls():
            return False
        numbers = self._columns[0].cast(pl.Float64, strict=False)
        return not numbers.has_nulls() and is_row_index(numbers, self._sample_fraction)

    def _get_dtype(self, index: int) -> pl.DataType | None:
        if self.source.is_categorical(index):
            return pl.Categorical()
        if self.source.dtypes is None:
            return pl.String() if self.source.is_typed else None
        return self.source.dtypes[index]

    @cached_property
    def _columns(self) -> list[pl.Series]:
        return self.scan.rows.get_columns()

    @cached_property
    def _sample_fraction(self) -> float:
        return self.scan.rows.height / self.scan.counts.n_rows

    @cached_property
    def _texts(self) -> dict[int, TextColumn]:
        return {
            index: TextColumn(self.source.names[index], column, self.options)
            for index, column in enumerate(self._columns)
            if column.dtype == pl.String and index != self.roles.class_column
        }

    @cached_property
    def _kinds(self) -> dict[int, ColumnKind]:
        indices = (i for i in range(len(self._columns)) if i != self.roles.target)
        kinds = {i: self.roles.kinds.get(i) or self._detect_kind(i) for i in indices}
        return kinds | {self.roles.target: ColumnKind.NUMBER}

    @cached_property
    def _notations(self) -> dict[ColumnKind, set[str]]:
        """For numbers and for dates, the notation that the file implies, if it implies only one."""
        inferred: dict[ColumnKind, set[str | None]] = {kind: set() for kind in ORDERED_KINDS}
        inferred[ColumnKind.NUMBER].add(self.source.decimal)
        for index, texts in self._texts.items():
            if (kind := self._kinds[index]) in inferred:
                inferred[kind].add(texts.infer_notation(kind))
        present = {kind: set(filter(None, notations)) for kind, notations in inferred.items()}
        return {kind: notations for kind, notations in present.items() if len(notations) == 1}

    def _count_missing(self, index: int, values: ColumnValues) -> int:
        """Count the missing cells of column `index`, including those that parsing added."""
        texts, counts = self._texts[index], self.scan.counts
        is_missing = values.is_null() if isinstance(values, pl.Series) else values.codes == 0
        n_missing = is_missing.sum()
        if n_missing == len(texts.cells) and texts.is_informative.any():
            raise InvalidInput(
                f"No cell of column {texts.name!r} is a {self._kinds[index]}: it has "
                f"{format_samples(texts.strings)}. Set another kind in `kinds`."
            )
        n_file_missing = counts.missing[index] + counts.placeholders[index]
        return int(n_missing if self._sample_fraction == 1 else n_file_missing)

    def _detect_kind(self, index: int) -> ColumnKind:
        counts = self.scan.counts
        # One value plus missing cells is not constant: missingness may be informative.
        if not counts.is_varying[index] and counts.missing[index] in (0, counts.n_rows):
            return ColumnKind.CONSTANT
        kind = self.infer_value_kind(index)
        if kind is not ColumnKind.NUMBER:
            return kind
        numbers = self._columns[index]
        if index in self._texts:
            numbers = numbers.cast(pl.Float64, strict=False)
        name = self.source.names[index]
        is_id = is_numeric_identifier(name, numbers, index == 0, self._sample_fraction)
        return ColumnKind.IDENTIFIER if is_id else kind


def _get_default_notation(source: Source, texts: TextColumn) -> str | None:
    """Return "." unless `texts` has commas or `source` uses ";", where "." may mean thousands."""
    return None if source.separator == ";" or texts.contains_any(",") else "."


def convert_typed_column(column: pl.Series, kind: ColumnKind) -> ColumnValues:
    """Return a numeric `column` unchanged, and a datetime one as Unix seconds of `kind`."""
    if column.dtype != pl.Datetime:
        return column
    return _wrap_numbers(column.dt.epoch("us").cast(pl.Float64).to_numpy() / 1e6, kind)


def _parse_text_column(
    texts: TextColumn, kind: ColumnKind, preferred: Iterable[str | None], coerce: bool
) -> tuple[ColumnValues, str | None]:
    """Return `texts` as `kind`, and the notation. See `TextColumn.parse` for the parameters."""
    if kind is ColumnKind.BOOLEAN:
        return texts.parse_booleans(coerce), None
    if kind not in ORDERED_KINDS:
        return texts.to_coded(), None
    numbers, notation = texts.parse(kind, preferred, coerce)
    return _wrap_numbers(numbers, kind), notation


def _merge_level_spellings(column: CodedColumn) -> CodedColumn:
    """Return `column` with one level for the spellings of a number or a boolean."""
    levels = column.values.tolist()
    if not _MAYBE_VARIANT.search("\n".join(["", *levels, ""])):
        return column
    counts = np.bincount(column.codes, minlength=len(levels) + 1)[1:].tolist()
    if not (variants := find_spelling_variants(dict(zip(levels, counts, strict=True)))):
        return column
    merged = np.array([variants.get(level, level) for level in levels], object)
    values, inverse = np.unique(merged, return_inverse=True)
    return CodedColumn(np.append(0, inverse + 1).astype(np.int32)[column.codes], values)


def _wrap_numbers(numbers: FloatArray, kind: ColumnKind) -> ColumnValues:
    if kind is ColumnKind.DATE:
        return CodedColumn.from_numbers(numbers)
    return pl.Series(numbers).fill_nan(None)


def needs_float64(numbers: pl.Series) -> bool:
    """Return whether float32 would merge `numbers` that must stay distinct.

    Those are any integers, any numbers in a narrow range, and a notable fraction of other numbers.
    A long column of measurements always has a few that agree to seven digits.
    """
    if numbers.dtype == pl.Float32:
        return False
    magnitude, spread = _get_extent(numbers)
    is_narrow = spread <= magnitude / (16 if magnitude > 2**24 else 4096)
    if is_narrow or magnitude > 2**24:
        lower, upper = _find_merged_pairs(np.sort(numbers.to_numpy()))
        if np.any(is_narrow | (lower % 1 == 0) & (upper % 1 == 0)):
            return True
    sample = np.sort(numbers.to_numpy()[:: len(numbers) // _MERGE_SAMPLE_ROWS + 1])
    lower, upper = _find_merged_pairs(sample)
    if not len(lower):
        return False
    is_distinct = upper - lower > 1e-12 * np.abs(upper)  # Unlike 0.1 + 0.2 and 0.3.
    n_merged = np.isin(sample, [lower[is_distinct], upper[is_distinct]]).sum()
    return bool(n_merged > _MAX_MERGED_FRACTION * len(sample))


def _find_merged_pairs(ordered: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the lower and the upper of the adjacent numbers that are equal only as float32."""
    rounded = ordered.astype(np.float32)
    indices = np.flatnonzero((rounded[1:] == rounded[:-1]) & (ordered[1:] != ordered[:-1]))
    return ordered[indices], ordered[indices + 1]


def _get_extent(numbers: pl.Series) -> tuple[float, float]:
    """Return the maximum absolute value and the range of `numbers`."""
    minimum, maximum = numbers.min(), numbers.max()
    if not isinstance(minimum, float) or not isinstance(maximum, float):
        return 0, 0
    return max(-minimum, maximum), maximum - minimum


def pack_cells(values: Mapping[str, ColumnValues], n_rows: int) -> Cells:
    """Pack the columns in `values`, each of `n_rows`, into a float32 matrix and coded columns."""
    numeric = [column for column in values.values() if isinstance(column, pl.Series)]
    frame = pl.DataFrame({str(index): column for index, column in enumerate(numeric)})
    numbers = np.empty((n_rows, len(numeric)), np.float32)
    step = max(2**18 // max(len(numeric), 1), 1024)  # Transpose in cache-sized blocks.

    def fill_block(start: int) -> None:
        # Adding zero turns -0.0 into 0.0, so that equal rows have equal bytes.
        np.add(frame.slice(start, step).to_numpy(), 0, out=numbers[start : start + step])

    coded = {name: column for name, column in values.items() if isinstance(column, CodedColumn)}
    with ThreadPoolExecutor(pl.thread_pool_size()) as pool:
        list(pool.map(fill_block, range(0, frame.height, step)))
    return Cells(numbers, coded)
