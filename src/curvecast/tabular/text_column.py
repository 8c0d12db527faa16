"""Parsing a string column as numbers, dates or booleans. Ambiguous input is an error."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import polars as pl

from curvecast.core.arrays import BoolArray, FloatArray, Int32Array, IntArray
from curvecast.core.errors import InvalidInput
from curvecast.tabular import parsing
from curvecast.tabular.names import format_samples
from curvecast.tabular.options import ColumnKind, DateOrder, ReadOptions
from curvecast.tabular.spellings import BOOLEAN_PAIRS
from curvecast.tabular.table import CodedColumn

_BOOLEAN_VALUES = {text: float(bit) for pair in BOOLEAN_PAIRS for bit, text in enumerate(pair)}
LOW_CARDINALITY = 20
_WITH_UNIT = re.compile(r"[-+]?[0-9][0-9.,]*(?:\s|(?=°|[kcm][gml]$))(°?[^\W\d][^\d\s]{0,11})")
_DURATION_START = re.compile(r"-?[0-9]+(?: days?,? [-+]?[0-9]+)?:[0-9]{2}:")
_NOT_A_TIME = re.compile(r" days?,? [-+]?[0-9]+:|^(?:-[0-9]+|2[5-9]|[3-9][0-9]|[0-9]{3,}):", re.M)
"""A duration that cannot be a time of day."""
_NUMERIC_NA = frozenset(parsing.NUMERIC_NA)
_ORDERS: tuple[DateOrder, ...] = ("dmy", "mdy")
_AMBIGUITY_HINTS = {
    ColumnKind.NUMBER: "`decimal` to '.' if commas separate thousands, or to ',' otherwise",
    ColumnKind.DATE: "`date_order` to dmy or mdy",
}

Parses = Mapping[Any, FloatArray]
"""For each notation (a decimal mark or date order), the parsed distinct values; NaN if invalid."""


@dataclass(frozen=True)
class TextColumn:
    """A string column. All parsing is done once per distinct value."""

    name: str
    cells: pl.Series
    options: ReadOptions
    fixed_unit: str | None = None
    """The unit from training. None detects it."""

    @cached_property
    def distinct(self) -> pl.Series:
        """The sorted distinct values, without null."""
        return pl.Series(self.strings, dtype=pl.String) if self._is_short else self._sorted_distinct

    @cached_property
    def strings(self) -> list[str]:
        """`distinct` as a list, for operations that are faster in Python than in Polars."""
        if self._is_short:
            return sorted(set(self.cells.to_list()) - {None})
        return self._sorted_distinct.to_list()

    @cached_property
    def codes(self) -> Int32Array:
        """(n_rows,). 0 for null, and i + 1 for `distinct[i]`."""
        if self._is_short:
            codes = {word: code for code, word in enumerate([None, *self.strings])}
            return np.array([codes[cell] for cell in self.cells.to_list()], np.int32)
        physical = self.cells.cast(pl.Enum(self.distinct)).to_physical().to_numpy()
        return np.nan_to_num(physical.astype(float) + 1).astype(np.int32)

    @property
    def _is_short(self) -> bool:
        """Whether Python is faster: one Polars call costs as much as 1,000 cells in Python."""
        return len(self.cells) <= 1000

    @cached_property
    def _sorted_distinct(self) -> pl.Series:
        return self.cells.unique().drop_nulls().sort()

    def contains_any(self, characters: str) -> bool:
        """Return whether any value contains one of `characters`."""
        return any(character in self._joined for character in characters)

    @cached_property
    def _joined(self) -> str:
        return "\n".join(self.strings)

    @cached_property
    def counts(self) -> IntArray:
        """(n_distinct,). The number of rows with each distinct value."""
        return np.bincount(self.codes, minlength=len(self.strings) + 1)[1:]

    @cached_property
    def is_informative(self) -> BoolArray:
        """(n_distinct,). False for a placeholder such as a dash."""
        placeholders = _NUMERIC_NA if self.options.missing_values is None else ()
        return np.array([word not in placeholders for word in self.strings], np.bool_)

    @cached_property
    def unit(self) -> str:
        """The suffix common to every number, such as kg in 12.5 kg, or an empty string.

        It is `DURATION_UNIT` for durations such as 26:00:00.
        """
        if self.fixed_unit is not None:
            return self.fixed_unit
        if self._has_durations:
            return parsing.DURATION_UNIT
        n_distinct = len(self.strings)
        if n_distinct <= LOW_CARDINALITY or not _WITH_UNIT.fullmatch(self.strings[n_distinct // 2]):
            return ""
        matches = map(_WITH_UNIT.fullmatch, compress(self.strings, self.is_informative))
        units = {match[1] if match else "" for match in matches}
        return units.pop() if len(units) == 1 else ""

    @property
    def _has_durations(self) -> bool:
        first = next(compress(self.strings, self.is_informative), "")
        return bool(_DURATION_START.match(first) and _NOT_A_TIME.search(self._joined))

    @cached_property
    def _number_parses(self) -> Parses:
        marks = (self.options.decimal,) if self.options.decimal else parsing.DECIMAL_MARKS
        texts = self.distinct
        if self.unit:
            texts = texts.str.strip_suffix(self.unit).str.strip_chars()
        candidates = marks if self.contains_any(".,") else marks[:1]
        parses = {mark: parsing.parse_numbers(texts, mark) for mark in candidates}
        if self.unit == parsing.DURATION_UNIT:
            durations = parsing.parse_durations(texts)
            parses = {mark: numbers.fill_null(durations) for mark, numbers in parses.items()}
        return {mark: numbers.to_numpy() for mark, numbers in parses.items()}

    @cached_property
    def _date_parses(self) -> Parses:
        order = self.options.date_order
        parsed = parsing.parse_dates(self.distinct, (order,) if order else _ORDERS)
        return {order: seconds.to_numpy() for order, seconds in parsed.items()}

    def get_parses(self, kind: ColumnKind) -> Parses:
        """Return the distinct values parsed as `kind` in each possible notation."""
        return self._date_parses if kind is ColumnKind.DATE else self._number_parses

    def _get_best_parses(self, kind: ColumnKind) -> Parses:
        """Return the parses as `kind` that have the fewest invalid values."""
        parses = self.get_parses(kind)
        failures = {notation: np.isnan(values).sum() for notation, values in parses.items()}
        return {key: parses[key] for key in parses if failures[key] == min(failures.values())}

    def find_invalid(self, kind: ColumnKind) -> BoolArray:
        """Return a mask of the distinct values that are not a `kind` in any notation."""
        return np.isnan(list(self.get_parses(kind).values())).all(axis=0) & self.is_informative

    def infer_notation(self, kind: ColumnKind) -> str | None:
        """Return the notation that parses more values as `kind` than any other, if one does."""
        parses = self._get_best_parses(kind)
        if kind is ColumnKind.NUMBER and not self.contains_any(".,"):
            return None
        return next(iter(parses)) if len(parses) == 1 else None

    def parse(
        self, kind: ColumnKind, preferred: Iterable[str | None], coerce: bool
    ) -> tuple[FloatArray, str | None]:
        """Return the (n_rows,) values parsed as `kind`, and the notation if it matters.

        The first applicable notation in `preferred` resolves an ambiguity. With `coerce`, an
        invalid cell becomes NaN and does not raise `InvalidInput`.
        """
        parses = self._get_best_parses(kind)
        values, *alternatives = parses.values()
        notation = self.infer_notation(kind)
        if alternatives and not np.array_equal(values, alternatives[0], equal_nan=True):
            notation = next((choice for choice in preferred if choice in parses), None)
            if notation is None:
                example = self.distinct.filter((values != alternatives[0]) & ~np.isnan(values))[0]
                raise InvalidInput(
                    f"Column {self.name!r} has {format_samples([example])}, which is ambiguous, "
                    f"and no other value in the file resolves it. Set {_AMBIGUITY_HINTS[kind]}."
                )
            values = parses[notation]
        if not coerce:
            self._check_valid(kind, np.isnan(values) & self.is_informative)
        is_present = np.abs(values) <= parsing.FLOAT32_MAX
        if missing_values := self.options.missing_values:
            codes = parsing.parse_missing_codes(missing_values, kind is ColumnKind.DATE)
            is_present &= ~np.isin(values, codes)
        return np.append(np.nan, np.where(is_present, values, np.nan))[self.codes], notation

    def parse_booleans(self, coerce: bool) -> CodedColumn:
        """Return the column coded as false and true. `coerce` is as in `parse`."""
        numbers = _BOOLEAN_VALUES | {"0": 0.0, "0.0": 0.0, "1": 1.0, "1.0": 1.0}
        values = np.array([numbers.get(text.lower(), np.nan) for text in self.strings])
        if not coerce:
            self._check_valid(ColumnKind.BOOLEAN, np.isnan(values) & self.is_informative)
        codes = np.append(0, np.nan_to_num(values + 1)).astype(np.int32)
        return CodedColumn(codes[self.codes], np.array(["false", "true"], object))

    def to_coded(self) -> CodedColumn:
        """Return the dictionary-encoded strings, in Unicode normal form NFC."""
        cells = self.cells
        if "e-0" in self._joined:
            cells = parsing.restore_decimal_points(cells)
        if not unicodedata.is_normalized("NFC", self._joined):
            cells = cells.str.normalize("NFC")
        column = self if cells is self.cells else TextColumn(self.name, cells, self.options)
        return CodedColumn(column.codes, np.array(column.strings, object))

    def _check_valid(self, kind: ColumnKind, invalid: BoolArray) -> None:
        if invalid.any():
            examples = format_samples(self.distinct.filter(invalid).to_list())
            raise InvalidInput(
                f"Column {self.name!r} holds {kind}s, but {self.counts[invalid].sum():,} of its "
                f"cells cannot be parsed: {examples}. Fix them, or set the column in `kinds` to "
                f"{kind} to treat them as missing, or to nominal to keep every cell as text."
            )
