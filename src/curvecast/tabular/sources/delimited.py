"""CSV, TSV and other delimited text formats.

Polars parses each well-formed block. It cannot report which line is malformed, and it pads short
rows silently, so any other block is first normalized by a `RecordReader`.
"""

import csv
import io
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import numpy as np
import polars as pl

from curvecast.core.errors import InvalidInput
from curvecast.tabular.names import NameIndex, format_samples
from curvecast.tabular.options import ReadOptions
from curvecast.tabular.parsing import LEADING_ZERO, clean_expr, parse_numbers
from curvecast.tabular.sources import text
from curvecast.tabular.sources.layout import (
    NUMERAL,
    Record,
    TableLayout,
    detect_layout,
    find_modal_width,
    has_row_names,
    read_head,
)
from curvecast.tabular.sources.records import RecordFormat, RecordReader
from curvecast.tabular.sources.source import (
    LONG_INTEGER,
    FormatDefaults,
    Source,
    exceeds_exact_range,
)
from curvecast.tabular.sources.text import TextFile

_SEPARATORS = "\t;|,"
"""The comma has the lowest priority in a tie, because it also appears inside numbers."""
_NAMED_SEPARATORS = {"tab": "\t", r"\t": "\t", "space": " "}
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[\s,;]*', re.IGNORECASE)

_PREFETCH_COUNT = 3


def open_delimited(file: TextFile, options: ReadOptions, defaults: FormatDefaults) -> Source:
    """Open `file`, detecting its separator and layout unless `options` specify them."""
    csv.field_size_limit(max(csv.field_size_limit(), file.limits.max_cell_length))
    separator, head = _find_separator(file, options, defaults)
    layout = detect_layout(head, options, file.limits, defaults)
    file.warnings.update(layout.warnings)
    samples = [record.cells for record in head if len(record.cells) == len(layout.names)]
    record_format = RecordFormat(separator, len(layout.names), samples)
    reader = _DelimitedReader(file, record_format, layout, options.uneven_rows)
    return Source(
        layout.names,
        reader.iter_batches,
        separator=separator,
        decimal=layout.numeric.decimal,
        has_header=layout.has_header,
        warnings=file.warnings,
    )


def _find_separator(
    file: TextFile, options: ReadOptions, defaults: FormatDefaults
) -> tuple[str, list[Record]]:
    """Return the separator that gives the most rows of equal width, and the first rows."""
    lines = list(islice(filter(None, map(str.strip, file.iter_lines())), 200)) or [""]
    declared = _SEPARATOR_LINE.fullmatch(lines[0])

    def read_rows(separator: str, width: int | None = None) -> list[Record]:
        records = RecordReader(RecordFormat(separator, width), file.iter_blocks(2**16)).iter_file()
        return read_head((row for row in records if row.line > bool(declared)), options.header_row)

    if separator := options.separator or (declared and declared[1]):
        separator = _NAMED_SEPARATORS.get(separator, separator)
        if len(separator.encode()) != 1 or separator in '"\r\n':
            raise InvalidInput(f"`separator` is {separator!r}. Give one character, such as ; or |.")
        head = read_rows(separator)
    else:
        heads = {char: read_rows(char) for char in _list_separators(lines, defaults)}
        scores = {char: _get_even_fraction(head, char) for char, head in heads.items()}
        separator = max(scores, key=scores.__getitem__, default=",")
        if not scores.get(separator):  # One column: any character that it lacks will do.
            unused = [char for char in ",\t" if not any(char in line for line in lines)]
            separator = defaults.separator or next(iter(unused), ",")
        head = heads.get(separator) or read_rows(separator)
    if head and any('"' in line for line in lines):  # The width tells which quotes are stray.
        head = read_rows(separator, find_modal_width(head)[0])
    return separator, head


def _list_separators(lines: list[str], defaults: FormatDefaults) -> list[str]:
    """Return the characters that may separate the fields of `lines`, in order of priority."""
    if lines[0] and NameIndex(defaults.names).find_all(lines[0].strip('"')):
        return []  # The header is the name of one column.
    unquoted = [re.sub('"[^"]*"', "", line) for line in lines]
    has_header_of_names = lines[0].startswith('"') and not set(unquoted[0]) & set(_SEPARATORS)
    allows_space = has_header_of_names or not any("," in line for line in unquoted)
    candidates = _SEPARATORS + " " * allows_space
    if len(defaults.names) == 2 and not defaults.has_header:  # One value, such as 1,5 or New York.
        is_numeric = all(map(NUMERAL.fullmatch, lines))
        candidates = _SEPARATORS.replace(",", "") if is_numeric else _SEPARATORS
    candidates = (defaults.separator or "") + candidates
    return [char for char in candidates if any(char in line for line in lines)]


def _get_even_fraction(head: list[Record], separator: str) -> float:
    """Return the fraction of `head` that has the most frequent width, or 0 if that is 1."""
    if not head:
        return 0
    width, n_rows = find_modal_width(head)
    if separator == " ":  # Spaces also separate words, so every row must agree.
        if has_row_names(head[0], head[1:]):
            return head[0].is_quoted or width > 2
        return width > 1 and n_rows == len(head)
    return n_rows / len(head) if width > 1 else 0


@dataclass(frozen=True)
class _DelimitedReader:
    file: TextFile
    format: RecordFormat
    layout: TableLayout
    uneven_rows: str | None

    @property
    def separator(self) -> str:
        return self.format.separator

    def iter_batches(self, text_columns: Set[int]) -> Iterator[pl.DataFrame]:
        numbers = self.layout.numeric.indices - text_columns
        widths = {i: width for i, width in self.layout.numeric.widths.items() if i in numbers}
        # Each batch has an overhead per column, so a wide table needs larger blocks.
        size = text.BLOCK_BYTES * min(1 + len(self.layout.names) // 2000, 4)
        blocks = _skip_lines(self.file.iter_blocks(size), self.layout.n_header_lines)
        parsed = _prefetch(lambda block: (block, *self._try_parse(block, numbers)), blocks)
        next_blocks = (block for block, *_ in parsed)
        reader = RecordReader(self.format, next_blocks, self.layout.n_header_lines)
        skipped: list[int] = []
        for block, batch, n_lines in parsed:
            if batch is not None:
                reader.line += n_lines
                yield self._restore_codes(batch, block, widths)
                continue
            for normalized in self._format_rows(self._iter_rows(reader, block, skipped), size):
                yield self._restore_codes(self._parse(normalized, numbers), normalized, widths)
        if skipped:
            self.file.warnings["skipped"] = (
                f"{len(skipped):,} rows with the wrong number of fields were skipped, "
                f"the first on line {skipped[0]:,}."
            )
        if lines := reader.stray_quote_lines:
            self.file.warnings["quotes"] = (
                "A quote that starts a field but does not enclose it was kept as a character in "
                f"{len(lines):,} of the rows, the first on line {lines[0]:,}."
            )

    def _try_parse(self, block: bytes, numbers: Set[int]) -> tuple[pl.DataFrame | None, int]:
        """Return the rows of `block` and its line count, or (None, 0) if it is malformed."""
        quoted = b'"' in block
        if self.separator == " " or (quoted and not self._is_well_quoted(block)):
            return None, 0
        try:
            batch = self._parse(block, numbers)
        except pl.exceptions.PolarsError:
            return None, 0
        if self.layout.find_repeated_headers(batch):
            return None, 0
        if batch[:, -1].has_nulls():  # A short or blank row leaves a null there.
            outside_quotes = re.sub(rb'"[^"]*"', b"", block) if quoted else block
            if outside_quotes.count(self.separator.encode()) != batch.height * (batch.width - 1):
                return None, 0
        n_lines = block.count(b"\n") if quoted else batch.height
        if n_lines > batch.height and self._has_merged_rows(batch):
            return None, 0
        return batch, n_lines

    def _has_merged_rows(self, batch: pl.DataFrame) -> bool:
        """Check the rows that have a multi-line cell whose first line would complete the row."""
        is_suspect = (
            cells.str.extract("^(.*)\n").str.count_matches(self.separator, literal=True)
            == batch.width - 1 - int(cells.name)
            for cells in batch
            if cells.dtype == pl.String and cells.str.contains("\n", literal=True).any()
        )
        suspects = batch.filter(pl.any_horizontal(False, *is_suspect))
        suspects = suspects.cast(pl.String).fill_null("")
        return any(map(self.format.has_merged_rows, suspects.iter_rows()))

    def _is_well_quoted(self, block: bytes) -> bool:
        separator = rf"\x{ord(self.separator):02x}"
        fields = rf'^(?:(?:(?:"[^"]*")+\r?|[^"\n{separator}]*)[\n{separator}])*$'
        return pl.Series([block]).cast(pl.String).str.contains(fields).item()

    def _parse(self, block: bytes, numbers: Set[int]) -> pl.DataFrame:
        decimal = self.layout.numeric.decimal
        points_are_decimal = decimal == "." or (decimal is None and self.separator != ";")
        # Polars accepts a decimal point even with `decimal_comma`.
        if points_are_decimal or b"." not in block:
            with suppress(pl.exceptions.ComputeError):
                return self._read_csv(block, numbers)
        batch = self._read_csv(block, frozenset())
        names = [str(index) for index in numbers]
        converted = []
        for texts in batch.select(clean_expr(pl.col(names), self.layout.numeric.na_values)):
            values = parse_numbers(texts, decimal) if decimal else texts.cast(float, strict=False)
            if values.null_count() == texts.null_count() and (decimal or points_are_decimal):
                converted.append(values)
        return batch.with_columns(converted)

    def _restore_codes(
        self, batch: pl.DataFrame, block: bytes, widths: dict[int, int]
    ) -> pl.DataFrame:
        """Turn numeric columns of `batch` back into strings if float64 would merge their values.

        Those have leading zeros or very long integers. A column is checked for zeros once, when a
        value first has fewer digits than its entry in `widths`.
        """
        columns = batch.get_columns()
        narrow = [
            index
            for index, width in widths.items()
            if columns[index].dtype.is_float()
            and np.any(columns[index].to_numpy() < 10 ** (width - 1))
        ]
        suspects = narrow + [i for i, column in enumerate(columns) if exceeds_exact_range(column)]
        if not suspects:
            return batch
        texts = self._read_csv(block, frozenset()).get_columns()
        for index in narrow:
            del widths[index]
        for index in suspects:
            if texts[index].str.strip_chars().str.contains(f"{LEADING_ZERO}|{LONG_INTEGER}").any():
                columns[index] = texts[index]
        return pl.DataFrame(columns)

    def _read_csv(self, block: bytes, numbers: Set[int]) -> pl.DataFrame:
        indices = range(len(self.layout.names))
        has_prefix = block.startswith(b"x")  # Polars would detect "x^" as a zlib header.
        missing = self.layout.numeric.na_value
        return pl.read_csv(
            b"\n" + block if has_prefix else block,
            skip_lines=int(has_prefix),
            has_header=False,
            separator=self.separator,
            decimal_comma=self.layout.numeric.decimal == ",",
            schema={str(i): pl.Float64 if i in numbers else pl.String for i in indices},
            null_values=dict.fromkeys(map(str, numbers), missing) if missing and numbers else None,
        )

    def _iter_rows(
        self, reader: RecordReader, block: bytes, skipped: list[int]
    ) -> Iterator[Sequence[str]]:
        """Yield the data rows of `block`, and append the lines of skipped ones to `skipped`."""
        titles: deque[Record] = deque()  # Concatenated files repeat these above each header.
        for record in reader.iter_records(block):
            if reader.unclosed_quote_line == record.line:
                self._check_unclosed_quote(record, reader.stray_quote_lines)
            if self.layout.is_repeated_header(record.cells):
                titles.clear()
                continue
            is_even = len(record.cells) == len(self.layout.names)
            if not is_even and record.n_values:
                titles.append(record)
            while len(titles) > (0 if is_even else self.layout.n_header_lines - 1) and titles:
                yield from self._fix_uneven_row(titles.popleft(), skipped)
            if is_even:
                yield record.cells
        for record in titles:
            yield from self._fix_uneven_row(record, skipped)

    def _check_unclosed_quote(self, record: Record, stray_lines: list[int]) -> None:
        """Reject a quote that is never closed, unless its row shows that it is stray."""
        if stray_lines[-1:] != [record.line]:  # The quote was escaped with a backslash.
            return
        # In the last field, it may be where a file with quoted cells was truncated.
        is_last = record.cells[-1].startswith('"') and self.separator != "\t"
        if (is_last and len(stray_lines) == 1) or len(record.cells) != len(self.layout.names):
            raise InvalidInput(
                f"Line {record.line:,} opens a quote that is never closed, or that encloses more "
                f"than `max_cell_length` characters: {format_samples(record.cells[-1:])}. Close "
                "or remove the quote."
            )

    def _format_rows(self, rows: Iterator[Sequence[str]], size: int) -> Iterator[bytes]:
        """Yield `rows` as well-formed CSV, in blocks of about `size` bytes."""
        while True:
            output = io.StringIO()
            writer, n_characters = csv.writer(output, delimiter=self.separator), 0
            while n_characters < size and (row := next(rows, None)):
                n_characters += writer.writerow(row)
            if not n_characters:
                return
            yield output.getvalue().encode()

    def _fix_uneven_row(self, record: Record, skipped: list[int]) -> list[list[str]]:
        """Return `record` padded, or no row if it is skipped."""
        width, cells = len(self.layout.names), list(record.cells)
        if self.uneven_rows == "skip":
            skipped.append(record.line)
            return []
        if self.uneven_rows == "pad" and not "".join(cells[width:]).strip():
            return [cells[:width] + [""] * (width - len(cells))]
        pad = " (or to 'pad' to end them with missing values)" * (len(cells) < width)
        raise InvalidInput(
            f"Line {record.line:,} has {len(cells)} fields, but the header has {width}. Fix the "
            f"line, set `separator` if it is not {self.separator!r}, or set `uneven_rows` to "
            f"'skip' to drop such rows{pad}."
        )


def _skip_lines(blocks: Iterator[bytes], n_lines: int) -> Iterator[bytes]:
    for block in blocks:
        ends = [end.end() for end in islice(re.finditer(rb"\r\n?|\n", block), n_lines)]
        n_lines -= len(ends)
        if remainder := block[ends[-1] :] if ends else block:
            yield remainder


def _prefetch[T](function: Callable[[bytes], T], blocks: Iterable[bytes]) -> Iterator[T]:
    """Yield `function` of each of `blocks` in order, computing the next few in threads.

    This overlaps the stages of reading, which release the GIL.
    """
    with ThreadPoolExecutor(2) as pool:
        pending: deque[Future[T]] = deque()
        for block in blocks:
            pending.append(pool.submit(function, block))
            if len(pending) > _PREFETCH_COUNT:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
