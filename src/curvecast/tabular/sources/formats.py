"""File format detection by content. Each format's library is imported only when needed."""

import os
import re
from dataclasses import replace
from itertools import islice
from pathlib import Path

from curvecast.core.errors import InvalidInput, TooLarge
from curvecast.core.limits import Limits
from curvecast.tabular.options import ReadOptions
from curvecast.tabular.sources.delimited import open_delimited
from curvecast.tabular.sources.frames import open_feather, open_in_memory, open_parquet
from curvecast.tabular.sources.source import FormatDefaults, Source
from curvecast.tabular.sources.text import TextFile

_WORKBOOK_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_ARFF = re.compile(r"@(relation|attribute)([\s'\"]|$)", re.IGNORECASE)
_LIBSVM = re.compile(r"([^\s:,;]+|[0-9]+:[-+.\w]+)([ \t]+(qid|[0-9]+):[-+.\w]+)*\s*(#.*)?", re.S)
_MARKUP = re.compile(r'\s*(\[\s*(\{|$)|\{\s*("|$)|<[?!]|<html)', re.IGNORECASE)


def open_source(
    table: object,
    options: ReadOptions,
    limits: Limits,
    defaults: FormatDefaults = FormatDefaults(),  # noqa: B008 - Immutable.
) -> Source:
    """Open `table`, which is a path or an in-memory table. `options` override `defaults`."""
    if not isinstance(table, str | os.PathLike):
        return open_in_memory(table, limits)
    path = Path(table)
    magic = _read_magic(path, limits)
    if magic.startswith(b"PAR1\x15"):
        return open_parquet(path, limits)
    if magic.startswith(b"ARROW1\0"):
        return open_feather(path, limits)
    if magic.startswith(_WORKBOOK_MAGIC):
        from curvecast.tabular.sources.workbook import open_workbook

        return open_workbook(path, options, limits, defaults)
    file = TextFile(path, _validate_encoding(options.encoding), limits, defaults.encoding)
    return replace(_open_text(file, options, defaults), encoding=file.get_encoding())


def _read_magic(path: Path, limits: Limits) -> bytes:
    if not path.is_file():
        problem = "is not a regular file" if path.exists() else "does not exist"
        raise InvalidInput(f"{str(path)!r} {problem}. Give the path of a table.")
    if (size := path.stat().st_size) > limits.max_bytes:
        raise TooLarge(
            f"The file has {size:,} bytes, and the limit is {limits.max_bytes:,}. "
            "Send a sample with `total_rows`, or raise `max_bytes`."
        )
    try:
        with path.open("rb") as file:
            return file.read(8)
    except OSError as error:
        raise InvalidInput(f"{str(path)!r} cannot be read: {error.strerror}.") from error


def _validate_encoding(encoding: str | None) -> str | None:
    try:
        "a".encode(encoding or "utf-8")
    except (LookupError, ValueError) as error:
        raise InvalidInput(
            f"`encoding` is {encoding!r}, which is unknown. Try utf-8, utf-16 or cp1252."
        ) from error
    return encoding


def _open_text(file: TextFile, options: ReadOptions, defaults: FormatDefaults) -> Source:
    stripped = islice(map(str.strip, file.iter_lines()), 100_000)
    lines = list(islice((line for line in stripped if line and line[0] not in "%#"), 20))
    if lines and _ARFF.match(lines[0]):
        from curvecast.tabular.sources.weka import open_arff

        return open_arff(file, options)
    if _is_libsvm(lines) and not options.separator:
        from curvecast.tabular.sources.libsvm import open_libsvm

        return open_libsvm(file)
    if lines and _MARKUP.match(lines[0]):
        raise InvalidInput("The file looks like JSON, XML or HTML. Save it as CSV or Parquet.")
    return open_delimited(file, options, defaults)


def _is_libsvm(lines: list[str]) -> bool:
    """Check `lines` for LIBSVM syntax. Bare labels alone are a one-column CSV file instead."""
    if not lines or not all(map(_LIBSVM.fullmatch, lines)):
        return False
    return ":" in lines[0] or any(re.search(r"\s[0-9]+:", line) for line in lines)
