"""Splitting lines of delimited text into records, such that no stray quote merges rows.

Quotes follow RFC 4180 wherever that gives a row of the table's width. The csv module alone would
also join the lines between two stray quotes, and drop the quotes of `"Big" pipe`.
"""

import csv
import re
from _csv import Reader
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from curvecast.tabular.sources.layout import NUMERAL, Record

_BACKSLASH_ESCAPE = re.compile(r'(\\\\)|\\"')


@dataclass(frozen=True)
class RecordFormat:
    """The separator of a file, and what its first rows show about the others."""

    separator: str
    width: int | None = None
    """The number of fields in a row, if it is known."""
    samples: Sequence[Sequence[str]] = ()
    """Rows of `width` cells."""

    def has_merged_rows(self, cells: Sequence[str]) -> bool:
        """Return whether one of `cells` is several rows between two stray quotes.

        The lines of such a cell have the fields of a row, with values like those of each column.
        """
        return any("\n" in cell and self._is_merged(cells, i) for i, cell in enumerate(cells))

    def _is_merged(self, cells: Sequence[str], index: int) -> bool:
        first, *others = filter(None, f".{cells[index]}.".splitlines())
        lines = [self.separator * index + first, *others]
        lines[-1] += self.separator * (len(cells) - 1 - index)
        rows = [line.split(self.separator) for line in lines]
        # The padding above stands for the cells outside the quotes, which are no evidence.
        matches = [
            sum(self._is_typical(cell, i, cells) for i, cell in enumerate(row) if i != index)
            for row in rows
            if len(row) == len(cells)
        ]
        n_informative = len(rows) - (index == 0) - (index == len(cells) - 1)
        min_matches = 2 if f"{self.separator} " in cells[index] else 1  # As in an address.
        is_majority = 2 * sum(map(bool, matches)) > n_informative
        is_even = len(rows[0]) == len(rows[-1]) == len(cells)
        return is_even and is_majority and sum(matches) >= min_matches

    def _is_typical(self, cell: str, index: int, cells: Sequence[str]) -> bool:
        pattern = _get_pattern(cell)
        is_known = len(cells) == self.width and pattern in self._patterns[index]
        return bool(pattern) and (is_known or pattern == _get_pattern(cells[index]))

    @cached_property
    def _patterns(self) -> list[set[str]]:
        return [{_get_pattern(row[i]) for row in self.samples} for i in range(self.width or 0)]

    @cached_property
    def field_patterns(self) -> list[re.Pattern[str]]:
        """Ways to split one line. Each captures a field's text inside quotes, or else whole."""
        separator = re.escape(self.separator)
        end = " +|$" if self.separator == " " else f" *(?:{separator}|$)"
        start = "(?:^|(?<= ))(?! )" if self.separator == " " else f"(?:^|(?<={separator})) *"
        # The second allows unescaped quotes inside. A TSV file may have no quoting at all.
        quoted = ['(?:[^"]|"")*+', ".{0,1000}?", *["(?!)"] * (self.separator == "\t")]
        return [re.compile(f'{start}(?:"({text})"(?={end})|([^{separator}]*))') for text in quoted]


def _get_pattern(cell: str) -> str:
    cell = cell.strip()
    return "0" if NUMERAL.fullmatch(cell) else re.sub("[0-9]+", "0", cell)


@dataclass
class RecordReader:
    """Reads the records of each block that it is given, and of `blocks` while a quote is open."""

    format: RecordFormat
    blocks: Iterator[bytes]
    line: int = 0
    """The number of the last line that was read."""
    stray_quote_lines: list[int] = field(default_factory=list)
    """The lines on which a field starts with a quote that was read as an ordinary character."""
    unclosed_quote_line: int | None = None
    """The line of a quote that is still open at the end of the file, or past the size limit."""
    _pending: deque[bytes] = field(default_factory=deque)

    def iter_file(self) -> Iterator[Record]:
        for block in self.blocks:
            yield from self.iter_records(block)

    def iter_records(self, block: bytes) -> Iterator[Record]:
        """Yield the records of `block`, and of each block that an open quote reaches into."""
        self._pending.extend(block.splitlines(keepends=True))
        while self._pending:
            yield from self._iter_regular_records()
            if self._pending:
                is_quoted = self._pending[0].startswith(b'"')
                cells, n_lines = self._split_record()
                for _ in range(n_lines):
                    self._pending.popleft()
                self.line += n_lines
                yield Record(self.line, cells, is_quoted)

    def _iter_regular_records(self) -> Iterator[Record]:
        """Yield records while each is one well-formed line of the table's width. This is faster."""
        pending, separator = self._pending, self.format.separator

        def iter_lines() -> Iterator[str]:
            line = -1
            while pending and line != self.line:  # A record may not ask for a second line.
                line = self.line
                yield pending[0].decode().strip(" \r\n")

        with suppress(csv.Error):
            for cells in _make_csv_reader(iter_lines(), separator):
                if len(cells) != self.format.width:
                    return
                self.line += 1
                yield Record(self.line, cells, pending.popleft().startswith(b'"'))

    def _split_record(self) -> tuple[list[str], int]:
        """Return the cells of the next record, and its number of lines."""
        separator, width = self.format.separator, self.format.width
        text = self._pending[0].decode().strip(" \r\n")
        if '"' not in text:
            cells = text.split(separator) if text else []
            return list(filter(None, cells)) if separator == " " else cells, 1
        uneven = None
        for repair in (str, _replace_backslash_escapes, self._strip_padding):
            cells, n_lines = self._read_strictly(repair)
            if cells and not (n_lines > 1 and self.format.has_merged_rows(cells)):
                if width in (None, len(cells)):
                    return cells, n_lines
                uneven = uneven or (cells, n_lines)
        splits = [pattern.findall(text) for pattern in self.format.field_patterns]
        fields = next((fields for fields in splits if len(fields) == width), None)
        if uneven and not fields:
            return uneven
        fields = fields or splits[0]
        if any(whole.startswith('"') for _, whole in fields):
            self.stray_quote_lines.append(self.line + 1)
        return [quoted.replace('""', '"') or whole for quoted, whole in fields], 1

    def _read_strictly(self, repair: Callable[[str], str]) -> tuple[list[str], int]:
        """Return the next record after `repair` of each line, with no cells if it is malformed."""
        separator = self.format.separator
        lines = (repair(line.decode()) for line in self._peek_lines())
        if separator == " ":
            lines = (line.strip(" \r\n") + "\n" for line in lines)
        reader = _make_csv_reader(lines, separator)
        try:
            return next(reader), reader.line_num
        except csv.Error as error:
            if "expected after" not in str(error):
                self.unclosed_quote_line = self.line + 1
            return [], 0

    def _peek_lines(self) -> Iterator[bytes]:
        yield from self._pending
        for block in self.blocks:
            lines = block.splitlines(keepends=True)
            self._pending.extend(lines)
            yield from lines

    def _strip_padding(self, line: str) -> str:
        return re.sub(f'" +(?=[{re.escape(self.format.separator)}\r\n])', '"', line)


def _make_csv_reader(lines: Iterator[str], separator: str) -> Reader:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)


def _replace_backslash_escapes(line: str) -> str:
    r"""Double the quotes in `line` that are escaped as \", as R, Spark and MySQL write them."""
    return _BACKSLASH_ESCAPE.sub(lambda match: match[1] or '""', line)
