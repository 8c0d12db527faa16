"""Excel workbooks. Like a CSV file, a sheet may have title rows and numbers stored as text."""

import datetime as dt
import re
from collections.abc import Iterator, Sequence, Set
from functools import partial
from itertools import islice
from pathlib import Path
from zipfile import BadZipFile, ZipFile, is_zipfile

import polars as pl
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from curvecast.core.errors import InvalidInput, TooLarge
from curvecast.core.limits import Limits
from curvecast.tabular.names import NameIndex, format_samples
from curvecast.tabular.options import ReadOptions
from curvecast.tabular.parsing import format_exact_number
from curvecast.tabular.sources.errors import name_sheet_in_errors
from curvecast.tabular.sources.layout import Record, detect_layout, read_head
from curvecast.tabular.sources.source import (
    FormatDefaults,
    Source,
    check_byte_count,
    get_batch_size,
)

MAX_SPARSE_CELLS = 20_000_000
_MIN_DENSITY = 0.01
_DIMENSION = re.compile(rb'<(?:\w+:)?dimension ref="\w+:([A-Z]+)(\d+)"')
_NONEMPTY_CELL = re.compile(rb'<(?:\w+:)?c\b[^>]*? r="([A-Z]+)(\d+)"[^>]*(?<!/)>')


def open_workbook(
    path: Path, options: ReadOptions, limits: Limits, defaults: FormatDefaults
) -> Source:
    """Open `options.sheet` of the workbook at `path`, or its largest visible sheet."""
    try:
        if is_zipfile(path):
            with ZipFile(path) as archive:
                n_bytes = sum(member.file_size for member in archive.infolist())
                check_byte_count(n_bytes, limits)
                _check_extents(archive)
        with path.open("rb") as file:
            sheet, warnings = _choose_sheet(CalamineWorkbook.from_filelike(file), options.sheet)
    except (CalamineError, BadZipFile) as error:
        raise InvalidInput(
            f"The file is not a workbook, or is corrupt ({error}). If it is an archive, send "
            "the table inside it; if it has a password, save it without one."
        ) from error
    rows = enumerate(_iter_rows(sheet), start=1)
    records = (Record(line, [_format_cell(cell) for cell in row]) for line, row in rows)
    with name_sheet_in_errors(sheet.name):
        layout = detect_layout(read_head(records, options.header_row), options, limits, defaults)

    def iter_batches(text_columns: Set[int]) -> Iterator[pl.DataFrame]:
        rows = islice(_iter_rows(sheet), layout.n_header_lines, None)
        while batch := list(islice(rows, get_batch_size(len(layout.names)))):
            columns = enumerate(zip(*batch, strict=True))
            series = {str(i): _to_series(cells, i in text_columns) for i, cells in columns}
            yield layout.drop_repeated_headers(pl.DataFrame(series))

    warnings |= layout.warnings
    return Source(
        layout.names,
        iter_batches,
        has_header=layout.has_header,
        sheet=sheet.name,
        warnings=warnings,
    )


def _choose_sheet(
    workbook: CalamineWorkbook, name: str | None
) -> tuple[CalamineSheet, dict[str, str]]:
    """Return the sheet with `name` or number, or else the largest visible one, and any warning."""
    names = workbook.sheet_names
    load = partial(workbook.get_sheet_by_name, load_merged_cells=False)
    if name is not None:
        numbered = name not in names and name.isdecimal() and 1 <= int(name) <= len(names)
        index = int(name) - 1 if numbered else NameIndex(names).find(name, "sheet", "sheet")
        return load(names[index]), {}
    metadata = workbook.sheets_metadata
    visible = [sheet.name for sheet in metadata if sheet.visible == SheetVisibleEnum.Visible]
    sheets = [sheet for sheet in map(load, visible) if sheet.height]
    if not sheets:
        raise InvalidInput("The workbook is empty. Send a table with a header and some rows.")
    largest = max(sheets, key=lambda sheet: sheet.height * sheet.width)
    others = [sheet.name for sheet in sheets if sheet is not largest]
    warning = (
        f"Sheet {largest.name!r} was read, not {format_samples(others)}. Set `sheet` to choose."
    )
    return largest, {"sheet": warning} if others else {}


def _iter_rows(sheet: CalamineSheet) -> Iterator[Sequence[object]]:
    try:
        yield from sheet.iter_rows() if sheet.height else ()
    except OverflowError as error:
        raise InvalidInput(
            f"A cell has a date or duration format, but its value is out of range ({error}). "
            "Format it as a number."
        ) from error


def _to_series(cells: Sequence[object], as_text: bool) -> pl.Series:
    """Convert `cells`. Numbers stay numeric unless `as_text`, since the text 1.234 is ambiguous."""
    if not as_text and all(type(cell) in (int, float) or cell == "" for cell in cells):
        return pl.Series([None if cell == "" else cell for cell in cells], dtype=pl.Float64)
    if any(type(cell) is dt.time for cell in cells):
        cells = list(map(_restore_duration, cells))
    format_cell = _format_cell if as_text else _format_unambiguously
    return pl.Series(list(map(format_cell, cells)), dtype=pl.String)


def _restore_duration(cell: object) -> object:
    """Return `cell` as a duration if it is a time of over 24 hours, which reads as a 1900 date."""
    if not isinstance(cell, dt.date) or cell.year != 1900:
        return cell
    return dt.datetime.fromisoformat(str(cell)) - dt.datetime(1899, 12, 31)


def _format_unambiguously(cell: object) -> str:
    return format_exact_number(cell) if isinstance(cell, float) else _format_cell(cell)


def _format_cell(cell: object) -> str:
    if isinstance(cell, dt.timedelta) and not cell.days:
        return f"0 days, {cell}"  # Without the days it would be a time of day.
    if isinstance(cell, bool):
        return "TRUE" if cell else "FALSE"
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() and abs(cell) < 1e15 else repr(cell)
    return str(cell)


def _check_extents(archive: ZipFile) -> None:
    """Raise `TooLarge` if a sheet in `archive` is huge and nearly empty.

    Calamine allocates the bounding rectangle of a sheet's values, so one cell in a far corner makes
    a file of a few kilobytes request hundreds of gigabytes.
    """
    for name in archive.namelist():
        if name.startswith("xl/worksheets/") and name.endswith(".xml"):
            _check_sheet(archive, name)


def _check_sheet(archive: ZipFile, name: str) -> None:
    with archive.open(name) as sheet:
        declared = _DIMENSION.search(sheet.read(4096))
    if declared and _parse_column(declared[1]) * int(declared[2]) <= MAX_SPARSE_CELLS:
        return
    # The declared size also covers cells that are only formatted, so count the values.
    letters, last_row, n_nonempty = {b"A"}, 0, 0
    for column, row in _iter_cells(archive, name):
        letters.add(column)
        last_row, n_nonempty = max(last_row, int(row)), n_nonempty + 1
    last_column = max(letters, key=_parse_column)
    n_cells = _parse_column(last_column) * last_row
    if n_cells > MAX_SPARSE_CELLS and n_nonempty < _MIN_DENSITY * n_cells:
        raise TooLarge(
            f"A sheet has values as far as column {last_column.decode()} and row "
            f"{last_row:,}, but only {n_nonempty:,} in total. Delete those cells, or save the "
            "table as CSV."
        )


def _iter_cells(archive: ZipFile, name: str) -> Iterator[tuple[bytes, bytes]]:
    remainder = b""
    with archive.open(name) as sheet:
        while block := sheet.read(1 << 22):
            tags, _, remainder = (remainder[-4096:] + block).rpartition(b">")
            yield from _NONEMPTY_CELL.findall(tags + b">")


def _parse_column(letters: bytes) -> int:
    return sum((letter - 64) * 26**power for power, letter in enumerate(reversed(letters)))
