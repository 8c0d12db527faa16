"""Inference of the kind of a column."""

import re
from itertools import compress

import numpy as np
import polars as pl

from curvecast.tabular.options import ColumnKind
from curvecast.tabular.parsing import LEADING_ZERO
from curvecast.tabular.spellings import BOOLEAN_PAIRS
from curvecast.tabular.text_column import LOW_CARDINALITY, TextColumn

_MIN_FRACTION = 0.9
_MIN_ID_ROWS = 10
_MAX_PROBED_VALUES = 500
_MAYBE_NUMBER = re.compile(r"[\W]*[0-9][\W0-9eE]*")
_MAYBE_DATE = re.compile(
    r"^.{0,20}[0-9].{0,12}[-/.,: ][0-9]"
    r"|(?i:^[0-9]{0,2}[a-z]{3,9}[-/.,' ]{0,2}[0-9]{2}|^[0-9]{4}[-/ ]?[a-z]|^q[1-4][- ]?[0-9]{4})"
)
_WORD = re.compile(r"[\u3040-\u9fff]|[^\s\u3040-\u9fff]+")
"""Chinese and Japanese have no spaces, so each of their characters counts as a word."""
_IDENTIFIER_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid|guid|key)$|^id[\W_]|^(row|index|idx|#|no\.?|nr\.?)$|^unnamed: 0$"
    r"|^(row|record|serial|case|customer|account|order|invoice)[\W_]*(id|no|nr|num|number)\.?$)"
    r"|[a-z]I[dD]$"
)


def infer_text_kind(
    column: TextColumn, dtype: pl.DataType | None, sample_fraction: float
) -> ColumnKind:
    """Return the kind of a string `column` that has `sample_fraction` of the rows of the file.

    `dtype` is the type that the file format declares for the column, if any.
    """
    stride = slice(None, None, len(column.strings) // _MAX_PROBED_VALUES + 1)
    probed = list(compress(column.strings[stride], column.is_informative[stride]))
    lowered = {value.lower() for value in column.strings[stride]}
    if lowered and any(lowered <= set(pair) for pair in BOOLEAN_PAIRS):
        return ColumnKind.BOOLEAN
    is_typed = dtype == pl.String
    numeric = dtype != pl.Categorical and (column.unit or any(map(_MAYBE_NUMBER.fullmatch, probed)))
    if numeric and not _has_codes(column, is_typed) and _is_parsable(ColumnKind.NUMBER, column):
        return ColumnKind.NUMBER
    if any(map(_MAYBE_DATE.search, probed)) and _is_parsable(ColumnKind.DATE, column):
        return ColumnKind.DATE
    n_distinct, n_present = len(column.strings), np.count_nonzero(column.codes)
    has_many_values = n_distinct > 1000 or n_distinct > max(n_present / 4, LOW_CARDINALITY)
    is_unique = _is_nearly_unique(n_distinct, int(n_present), sample_fraction)
    word_counts = (len(_WORD.findall(text)) for text in probed)
    if (has_many_values or is_unique) and sum(word_counts) >= 3 * len(probed):
        return ColumnKind.TEXT
    return ColumnKind.IDENTIFIER if is_unique else ColumnKind.NOMINAL


def is_numeric_identifier(
    name: str, numbers: pl.Series, is_first: bool, sample_fraction: float
) -> bool:
    """Return whether `numbers` are row identifiers. `is_first` is true for the first column.

    Distinct integers are often measurements, so `name` or their order must also suggest it.
    """
    has_id_name = bool(_IDENTIFIER_NAME.search(name))
    if len(numbers) < _MIN_ID_ROWS or not (has_id_name or numbers.is_sorted()):
        return False
    values = numbers.drop_nulls().to_numpy()
    if not len(values) or (values != np.round(values)).any():
        return False
    if not _is_nearly_unique(len(np.unique(values)), len(values), sample_fraction):
        return False
    is_row_counter = values[-1] - values[0] < len(values) / sample_fraction / _MIN_FRACTION
    starts_near_zero = 0 <= values[0] <= 10 / sample_fraction - 9
    return has_id_name or bool(is_row_counter and (is_first or starts_near_zero))


def is_row_index(numbers: pl.Series, sample_fraction: float) -> bool:
    """Return whether `numbers`, from an unnamed first column, are the index of a data frame."""
    values = numbers.to_numpy()
    if values.min() < 0:
        return False
    if np.count_nonzero(np.diff(values) == 1) >= _MIN_FRACTION * len(values):
        return True  # Concatenated frames restart their counters.
    is_integer = values == np.floor(values)
    integers, copies = values[is_integer], values[~is_integer]  # R names a copy of row 12 "12.1".
    if len(np.unique(integers)) < len(integers) or len(integers) < 0.1 * len(values):
        return False
    return sample_fraction < 1 or bool(np.isin(np.floor(copies), integers[integers > 0]).all())


def _is_parsable(kind: ColumnKind, column: TextColumn) -> bool:
    """Return whether values that are not a `kind` are rare enough to be errors and not levels."""
    invalid = column.find_invalid(kind)
    valid = column.is_informative & ~invalid
    if not invalid.any():
        return True
    if kind is ColumnKind.NUMBER and valid.sum() <= LOW_CARDINALITY:  # Such as 1, 2, 3 and "4+".
        return bool(column.counts[invalid].sum() == 1 and valid.sum() > 5)
    return bool(column.counts[invalid].sum() <= 0.05 * column.counts[valid].sum())


def _has_codes(column: TextColumn, is_typed: bool) -> bool:
    """Return whether the digits in `column` are nominal codes and not quantities."""
    if is_typed:  # Integers that a typed format stores as strings are levels.
        informative = compress(column.strings, column.is_informative)
        is_integer = [value.removeprefix("-").isdecimal() for value in informative]
        if sum(is_integer) >= _MIN_FRACTION * len(is_integer):
            return True
    values = column.distinct
    prefixed = values.str.contains(r"^[A-Za-z]+[0-9][0-9.]*$")  # Such as diagnosis code V27.
    long_integers = values.filter(values.str.contains("^-?[0-9]{16,}$"))
    collides = long_integers.cast(pl.Float64).n_unique() < len(long_integers)
    return bool(values.str.contains(LEADING_ZERO).any() or prefixed.sum() >= 3 or collides)


def _is_nearly_unique(n_distinct: int, n_present: int, sample_fraction: float) -> bool:
    """Return whether few of the `n_present` values are repeats."""
    # A sample shows a repeat only if it has both rows, so the count is scaled up.
    repeats = (n_present - n_distinct) / sample_fraction
    return n_present >= _MIN_ID_ROWS and repeats <= (1 - _MIN_FRACTION) * n_present
