"""Detection of title rows, the header and numeric columns in a text file or a sheet."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl

from curvecast.core.arrays import Array
from curvecast.core.errors import InvalidInput
from curvecast.core.limits import Limits
from curvecast.tabular import parsing
from curvecast.tabular.names import NameIndex, deduplicate_names, format_samples, make_default_names
from curvecast.tabular.options import DecimalMark, ReadOptions
from curvecast.tabular.sources.source import FormatDefaults, check_column_count

_HEAD_ROWS = 200
_HEAD_CELLS = 20_000
_MAX_TITLE_ROWS = 50
NUMERAL = re.compile(r"[-+(]?\W?[0-9][0-9.,' ]*([eE][-+]?[0-9]+)?\W?")

_EXACT_DIGITS = 15


@dataclass(frozen=True)
class Record:
    """One parsed row of a text file or a sheet."""

    line: int
    """The number of its last line, from 1."""
    cells: Sequence[str]
    is_quoted: bool = False
    """Whether its first cell is in quotes."""

    @cached_property
    def n_values(self) -> int:
        """The number of non-empty cells."""
        return sum(map(bool, map(str.strip, self.cells)))


@dataclass(frozen=True)
class TableLayout:
    """The column names of a table, and where its data starts."""

    names: tuple[str, ...]
    has_header: bool
    n_header_lines: int
    """The number of lines before the first data row."""
    numeric: NumericColumns
    warnings: dict[str, str]
    header: tuple[str, ...] = ()
    """The normalized header. Empty if there is none, or if a data row could equal it."""

    def is_repeated_header(self, cells: Sequence[str]) -> bool:
        """Return whether `cells` repeat the header, as in concatenated files.

        Raise `InvalidInput` if they have its names in another order.
        """
        if not self.header or not cells or cells[0].strip().lower() not in self._header_names:
            return False
        names = _normalize_cells(cells)
        if names != self.header and len(names) > 2 and sorted(names) == sorted(self.header):
            raise InvalidInput(
                f"The header is repeated with its columns in another order: "
                f"{format_samples(cells)}. Give every part of the file the same column order."
            )
        return names == self.header

    def find_repeated_headers(self, batch: pl.DataFrame) -> list[int]:
        """Return the indices of the rows of `batch` that repeat the header."""
        named = [i for i, name in enumerate(self.names) if name.lower() in self._text_names]
        dtypes = batch.dtypes
        if not named or any(dtypes[index] != pl.String for index in named):
            return []
        rows = batch.with_row_index()
        for index in named[:3]:
            cells = pl.col(str(index)).str.strip_chars().str.to_lowercase()
            rows = rows.filter(cells.is_in(self.header))
        return [
            index
            for index, *cells in rows.iter_rows()
            if self.is_repeated_header([_format_cell(cell) for cell in cells])
        ]

    def drop_repeated_headers(self, batch: pl.DataFrame) -> pl.DataFrame:
        indices = self.find_repeated_headers(batch)
        return batch.remove(pl.row_index().is_in(indices)) if indices else batch

    @cached_property
    def _header_names(self) -> frozenset[str]:
        return frozenset(("", *self.header))

    @cached_property
    def _text_names(self) -> frozenset[str]:
        return frozenset(filter(_is_name, self.header))


def _format_cell(cell: str | float | None) -> str:
    return f"{cell:.15g}" if isinstance(cell, float) else cell or ""


def _normalize_cells(cells: Sequence[str]) -> tuple[str, ...]:
    return tuple(cell.lower() for cell in map(str.strip, cells) if cell)


def read_head(records: Iterable[Record], header_row: int | None) -> list[Record]:
    """Return enough non-empty `records` to detect the layout, starting at `header_row`."""
    head: list[Record] = []
    n_cells = 0
    for record in records:
        if record.line >= (header_row or 0) and record.n_values:
            head.append(record)
            n_cells += record.n_values
        if len(head) >= _HEAD_ROWS or (len(head) >= 12 and n_cells >= _HEAD_CELLS):
            break
    return head


def find_modal_width(head: Sequence[Record]) -> tuple[int, int]:
    """Return the most frequent number of fields in `head`, and how many rows have it."""
    widths = Counter(len(record.cells) for record in head)
    return max(widths.items(), key=lambda item: (item[1] * min(item[0], 3), item[0]))


def detect_layout(
    head: Sequence[Record],
    options: ReadOptions,
    limits: Limits,
    defaults: FormatDefaults = FormatDefaults(),  # noqa: B008 - Immutable.
) -> TableLayout:
    """Infer the layout from `head`, the first rows, wherever `options` do not specify it."""
    if not head and options.header_row:
        raise InvalidInput(f"`header_row` is {options.header_row}, which is past the last row.")
    if not head:
        raise InvalidInput("The file is empty. Send a table with a header and some rows.")
    width, _ = find_modal_width(head)
    check_column_count(max(width, len(head[0].cells)), limits)
    masked = _mask_missing_values(head, options.missing_values or ())
    if options.header_row is None:
        start, has_header = _find_first_row(masked, width, defaults)
    else:
        start, has_header = 0, options.header_row > 0
    first, below = head[start], head[start + 1 :]
    warnings = {}
    if start:
        warnings["titles"] = (
            f"The lines above line {first.line} were skipped as titles. "
            "If the table starts elsewhere, set `header_row`."
        )
    if options.header_row is None and defaults.has_header and not has_header:
        warnings["header"] = (
            f"Line {first.line} looks like data, so the columns were named column_1 and so on. "
            f"If it is the header, set `header_row` to {first.line}."
        )
    if not has_header:
        names, n_header_lines, below = make_default_names(width), first.line - 1, head[start:]
    else:
        names, n_header_lines = _read_header(first, below), first.line
    is_distinct = has_header and any(map(_is_name, first.cells))
    is_distinct = is_distinct and not _is_data(masked[start], masked[start + 1 :])
    header = _normalize_cells(first.cells) if is_distinct else ()
    rows = [record.cells for record in below if len(record.cells) == len(names)]
    rows = [row for row in rows if not header or _normalize_cells(row) != header]
    numeric = find_numeric_columns(rows, options)
    return TableLayout(names, has_header, n_header_lines, numeric, warnings, header)


def _mask_missing_values(head: Sequence[Record], missing_values: Sequence[str]) -> Sequence[Record]:
    """Return `head` with each of `missing_values` spelled NA, which header detection ignores."""
    spellings = dict.fromkeys(filter(_is_name, missing_values), "NA")
    if not spellings:
        return head
    return [Record(row.line, [spellings.get(c.strip(), c) for c in row.cells]) for row in head]


def _find_first_row(
    head: Sequence[Record], width: int, defaults: FormatDefaults
) -> tuple[int, bool]:
    """Return the index in `head` of the first row of the table, and whether it is a header."""
    start = _count_titles(head, width)
    name_index = NameIndex(defaults.names)
    n_matches = [
        sum(bool(cell.strip() and name_index.find_all(cell)) for cell in set(record.cells))
        for record in head[: start + 1 if defaults.names else 0]
    ]
    if 2 * max(n_matches, default=0) > min(width, len(defaults.names)):
        return n_matches.index(max(n_matches)), True
    first, below = head[start], head[start + 1 :]
    if defaults.has_header:
        return start, not _is_data(first, below)
    if _is_numeric_header(first, below):
        return start, True
    return next(index for index, record in enumerate(head) if len(record.cells) == width), False


def _count_titles(head: Sequence[Record], width: int) -> int:
    """Count the leading rows of `head` that have too few values to be the header."""
    for start, record in enumerate(head[: min(_MAX_TITLE_ROWS, len(head) - 1)]):
        counts = [row.n_values for row in head[start:] if len(row.cells) == width]
        max_values = max(counts, default=0)
        if record.n_values >= max_values:
            return start
        is_sparse = record.n_values <= max(max_values / 2, 1)
        next_row = next(i for i in range(start, len(head)) if head[i].n_values > record.n_values)
        above_header = _is_numeric_header(head[next_row], head[next_row + 1 :])
        # A header with empty names is also sparse, but data follows it.
        above_data = len(record.cells) >= width - 1 and _is_data(head[start + 1], head[start + 2 :])
        if above_data or not (is_sparse or above_header):
            return start
    return 0


def _iter_columns(first: Record, below: Sequence[Record]) -> Iterator[tuple[str, list[str]]]:
    """Yield a cell of `first` and the values `below` it, for up to 51 columns."""
    width = len(first.cells)
    rows = [row.cells for row in below if len(row.cells) == width]
    indices = sorted({*range(min(width, 50)), width - 1})
    others = [row for row in rows if row != first.cells]  # Concatenated files repeat their header.
    if len(others) >= 0.9 * len(rows) or any(
        _is_name(first.cells[index]) and _are_numerals([row[index].strip() for row in others])
        for index in indices
    ):
        rows = others
    for index in indices:
        cells = (row[index].strip() for row in rows)
        yield first.cells[index].strip(), [cell for cell in cells if cell not in parsing.NA_VALUES]


def _are_numerals(cells: Sequence[str]) -> bool:
    return bool(cells) and all(map(NUMERAL.fullmatch, cells[-20:]))


def _is_name(cell: str) -> bool:
    return cell not in parsing.NUMERIC_NA and not _are_numerals([cell])


def _is_numeric_header(first: Record, below: Sequence[Record]) -> bool:
    """Return whether `first` has a non-numeric name above every numeric column `below`."""
    headings = [heading for heading, cells in _iter_columns(first, below) if _are_numerals(cells)]
    names = [heading for heading in headings if heading]
    return bool(names) and all(map(_is_name, names))


def _is_data(first: Record, below: Sequence[Record]) -> bool:
    """Return whether `first` resembles the rows `below`, and so is not a header."""
    nonempty = [cell.strip() for cell in first.cells if cell.strip()]
    if len(nonempty) > 1 and nonempty == [str(number) for number in range(len(nonempty))]:
        return False  # The default column names of pandas.
    is_similar = False
    for heading, cells in _iter_columns(first, below):
        if heading in parsing.NUMERIC_NA:
            continue
        if _are_numerals([heading]) if _are_numerals(cells) or not cells else heading in cells:
            is_similar = True
        elif _are_numerals(cells) or len(set(cells)) <= max(len(cells) / 4, 2):
            return False
    return is_similar


def has_row_names(header: Record, below: Sequence[Record]) -> bool:
    """Return whether the rows `below` start with a name that has no header, as R writes them."""
    rows = [record for record in below if record.cells != header.cells]
    if not rows or any(len(record.cells) != len(header.cells) + 1 for record in rows):
        return False
    cells = [record.cells[0] for record in rows]
    is_label = (cell.isdecimal() or not NUMERAL.fullmatch(cell) for cell in cells)
    is_quoted = all(record.is_quoted for record in (header, *rows))
    return is_quoted or (len(set(cells)) == len(cells) > 2 and all(is_label))


def _read_header(header: Record, below: Sequence[Record]) -> tuple[str, ...]:
    names = list(header.cells)
    rows = [record.cells for record in below if record.cells != header.cells]
    if rows and all(len(row) == len(names) + 1 and not row[-1].strip() for row in rows):
        names.append("")  # A separator ends every row.
    elif has_row_names(header, below):
        names.insert(0, "")
    return deduplicate_names(names)


@dataclass(frozen=True)
class NumericColumns:
    """The columns that the CSV parser can read directly as numbers."""

    decimal: DecimalMark | None
    """The decimal mark, from the options or inferred from the rows."""
    na_values: tuple[str, ...]
    """The spellings of a missing number."""
    indices: frozenset[int] = frozenset()
    widths: dict[int, int] = field(default_factory=dict)
    """The widths of fixed-width integer columns, which may have leading zeros in later rows."""
    na_value: str | None = None
    """The most frequent non-empty marker of a missing number."""


def find_numeric_columns(rows: Sequence[Sequence[str]], options: ReadOptions) -> NumericColumns:
    """Find the numeric columns of `rows`, inferring the decimal mark unless `options` set it."""
    decimal, na_values = options.decimal, parsing.get_numeric_na_values(options)
    if not rows:
        return NumericColumns(decimal, na_values)
    # All the cells in one series, since a call for each column would be slow on a wide table.
    raw = pl.Series([cell for row in rows for cell in row], dtype=pl.String)
    cells = parsing.clean_strings(raw, na_values)

    def to_grid(values: pl.Series) -> Array:
        return values.to_numpy().reshape(len(rows), -1)

    def is_parsed(values: pl.Series) -> Array:
        return np.asarray(to_grid(values.is_not_null() | cells.is_null()).all(axis=0))

    parsable = {
        mark: is_parsed(parsing.parse_numbers(cells, mark)) for mark in parsing.DECIMAL_MARKS
    }
    is_ambiguous = parsable["."] & parsable[","]
    inferred = [mark for mark in parsable if (parsable[mark] & ~is_ambiguous).any()]
    decimal = decimal or (inferred[0] if len(inferred) == 1 else None)
    numeric = parsable[decimal] if decimal else is_parsed(cells.cast(pl.Float64, strict=False))

    is_null = to_grid(cells.is_null())
    digits = to_grid(cells.str.extract("^([0-9]+)$").str.len_bytes().fill_null(0))
    max_digits = digits.max(axis=0)
    has_leading_zero = to_grid(cells.str.contains(parsing.LEADING_ZERO).fill_null(False))
    is_code = has_leading_zero.any(axis=0) | (max_digits > _EXACT_DIGITS)
    numeric = numeric & ~is_code & ~is_null.all(axis=0)
    is_fixed_width = numeric & ((digits == max_digits) | is_null).all(axis=0) & (max_digits > 1)
    markers = raw.filter(pl.Series((is_null & numeric).ravel()) & (raw != ""))
    indices = frozenset(np.flatnonzero(numeric).tolist())
    widths = {index: int(max_digits[index]) for index in np.flatnonzero(is_fixed_width).tolist()}
    return NumericColumns(decimal, na_values, indices, widths, next(iter(markers.mode()), None))
