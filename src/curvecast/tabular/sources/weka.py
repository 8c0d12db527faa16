"""Weka's ARFF, dense or sparse.

The tokens are those of Weka's ArffLoader. liac-arff and SciPy reject much that Weka reads and
writes: trailing comments, ranges, instance weights, and values separated by whitespace.
"""

import re
from collections.abc import Iterator, Set
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import batched

import polars as pl

from curvecast.core.errors import InvalidInput
from curvecast.tabular.names import deduplicate_names, format_samples
from curvecast.tabular.options import ReadOptions
from curvecast.tabular.parsing import clean_strings, get_numeric_na_values
from curvecast.tabular.sources.source import (
    LONG_INTEGER,
    Source,
    check_column_count,
    exceeds_exact_range,
    get_batch_size,
)
from curvecast.tabular.sources.text import TextFile

_TOKEN = re.compile(
    r"""
    %.* | [{}] | '(?:[^'\\]|\\.)*+' | "(?:[^"\\]|\\.)*+"
    | (?:[^\s,{}%] | %(?=[^\s,]{0,20}[,}]|\s*$))++  # The % of an unquoted 50% starts no comment.
    | (?:^|(?<=,))(?=\s*(?:,|$))  # An empty value.
    """,
    re.VERBOSE | re.ASCII,
)
_SYNTAX_CHARACTER = re.compile(r"""[\s'"{}%]""", re.ASCII)
_WEIGHT = re.compile(r"\{\s*[^\s,{}]+\s*\}")
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|[0-3][0-7]{2}|.)")
_CONTROL_CHARACTERS = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f"}
_DATE_FIELD = re.compile(r"'[^']*'|%|([A-Za-z])\1*")
_DATE_DIRECTIVES = {
    **{"y": "%Y", "yy": "%y", "M": "%m", "MMM": "%b", "MMMM": "%B", "d": "%d", "E": "%a"},
    **{"EEEE": "%A", "H": "%H", "h": "%I", "m": "%M", "s": "%S", "S": "%f", "a": "%p"},
    **{"Z": "%z", "X": "%z", "%": "%%"},
}
"""The strptime directive for each field of Java's SimpleDateFormat."""


@dataclass(frozen=True)
class _Attribute:
    name: str
    dtype: pl.DataType
    sparse_default: str = "?"
    """The token for a value that a sparse row omits."""
    date_format: str = ""
    """For strptime."""


_WEIGHT_ATTRIBUTE = _Attribute("{weight}", pl.Float64())


def open_arff(file: TextFile, options: ReadOptions) -> Source:
    """Open `file` with its declared column types. Instance weights become a last column."""
    attributes, data_line = _read_header(file)
    n_attributes = len(attributes)
    check_column_count(n_attributes, file.limits)
    defaults = [attribute.sparse_default for attribute in attributes]
    lines = (line for _, line in _iter_lines(file, data_line) if "}" in line)
    has_weights = any(_split_weight(_tokenize(line))[1] for line in filter(_WEIGHT.search, lines))
    attributes += [_WEIGHT_ATTRIBUTE] * has_weights
    na_values = ("?", *get_numeric_na_values(options))

    def iter_batches(text_columns: Set[int]) -> Iterator[pl.DataFrame]:
        batch_size = get_batch_size(n_attributes)
        for batch in batched(_iter_lines(file, data_line), batch_size, strict=False):
            line_numbers = [number for number, _ in batch]
            rows = [_split_row(number, line, defaults) for number, line in batch]
            columns = enumerate(zip(attributes, zip(*rows, strict=True), strict=False))
            yield pl.DataFrame(
                {
                    str(i): _parse_column(
                        attribute, tokens, line_numbers, na_values, i in text_columns
                    )
                    for i, (attribute, tokens) in columns
                }
            )

    return Source(
        deduplicate_names(attribute.name for attribute in attributes),
        iter_batches,
        is_typed=True,
        dtypes=tuple(attribute.dtype for attribute in attributes),
        weight_column=n_attributes if has_weights else None,
        warnings=file.warnings,
    )


def _iter_lines(file: TextFile, line_offset: int = 0) -> Iterator[tuple[int, str]]:
    """Yield the number and text of each line after `line_offset`, except blanks and comments."""
    for number, line in enumerate(map(str.strip, file.iter_lines()), start=1):
        if number > line_offset and line.strip(",") and not line.startswith("%"):
            yield number, line


def _tokenize(line: str) -> list[str]:
    """Return the tokens of `line`, with their quotes. An empty value is an empty token."""
    if not _SYNTAX_CHARACTER.search(line):
        return line.split(",")
    tokens = _TOKEN.findall(line)
    return tokens[:-1] if tokens[-1].startswith("%") else tokens


def _unquote(token: str) -> str:
    if len(token) < 2 or token[0] not in "'\"" or token[-1] != token[0]:
        return token
    return _ESCAPE.sub(_unescape, token[1:-1]).encode(errors="replace").decode()


def _unescape(match: re.Match[str]) -> str:
    if len(code := match[1]) > 1:
        return chr(int(code[1:], 16) if code[0] == "u" else int(code, 8))
    return _CONTROL_CHARACTERS.get(code, code)


def _read_header(file: TextFile) -> tuple[list[_Attribute], int]:
    """Return the attributes of `file`, and the number of its @data line."""
    attributes: list[_Attribute] = []
    depth = 0  # The attributes between a relational one and its @end are not columns.
    for number, line in _iter_lines(file):
        keyword, *tokens = filter(None, _tokenize(line))
        if keyword.lower() == "@data" and attributes:
            return attributes, number
        if keyword.lower() == "@end":
            depth -= 1
        elif keyword.lower() == "@attribute":
            attribute = _parse_attribute(tokens, number)
            attributes += [attribute] * (depth <= 0)
            if tokens[1].lower() == "relational":
                depth += 1
                file.warnings["relational"] = (
                    f"Relational attribute {attribute.name!r} was read as text. To learn from "
                    "its numbers, save one row per instance."
                )
    raise InvalidInput("The ARFF file has no @data line after its @attribute lines. Add one.")


def _parse_attribute(tokens: list[str], line_number: int) -> _Attribute:
    name, type_name, *arguments = *tokens, "", ""
    name, type_name = _unquote(name), type_name.lower().partition("[")[0]
    if type_name in ("numeric", "real", "integer"):
        return _Attribute(name, pl.Float64(), "0")
    if type_name == "{" and "}" in arguments:
        level_tokens = arguments[: arguments.index("}")]
        levels = list(dict.fromkeys(map(_unquote, level_tokens)))
        return _Attribute(name, pl.Enum(levels), next(iter(level_tokens), "?"))
    if type_name == "date" and (date_format := _translate_date_format(_unquote(arguments[0]))):
        return _Attribute(name, pl.Datetime("us"), date_format=date_format)
    if type_name in ("string", "relational", "date"):
        return _Attribute(name, pl.String())
    raise InvalidInput(
        f"ARFF line {line_number:,} declares {format_samples([name])} with no valid type. Use "
        "numeric, string, date or {a,b} on one line, and quote a name that has spaces."
    )


def _translate_date_format(pattern: str) -> str | None:
    """Return Java's date `pattern` for strptime, or None if the values must be parsed as text."""

    def translate_field(match: re.Match[str]) -> str:
        if (field := match[0]).startswith("'"):
            return field[1:-1].replace("%", "%%") or "'"
        return _DATE_DIRECTIVES.get(field) or _DATE_DIRECTIVES.get(field[0], "\0")

    date_format = _DATE_FIELD.sub(translate_field, pattern)
    if "%p" not in date_format:  # R declares hh for a 24-hour clock, which Java tolerates.
        date_format = date_format.replace("%I", "%H")
    directives = re.findall("%[A-Za-z]", date_format)
    has_month = bool({"%m", "%b", "%B"} & set(directives))  # yyyy-mm-dd declares minutes instead.
    is_valid = len(set(directives)) == len(directives) and (has_month or "%d" not in directives)
    return date_format if is_valid and "\0" not in date_format else None


def _split_weight(tokens: list[str]) -> tuple[list[str], str | None]:
    if len(tokens) > 3 and tokens[-3] == "{" and tokens[-1] == "}":
        return tokens[:-3], tokens[-2]
    return tokens, None


def _split_row(line_number: int, line: str, defaults: list[str]) -> list[str]:
    """Return a token for each attribute, and then the weight. `defaults` fill a sparse row."""
    tokens, weight = _split_weight(_tokenize(line))
    if tokens[0] == "{":
        row, pairs = defaults.copy(), list(filter(None, tokens))[1:]
        with suppress(ValueError, IndexError):
            indices = pairs[:-1:2]
            for index, token in zip(indices, pairs[1:-1:2], strict=True):
                row[int(index)] = token
            if pairs[-1] == "}" and all(map(str.isdecimal, indices)):
                return [*row, weight or "1"]
        raise InvalidInput(
            f"ARFF line {line_number:,} is not a sparse row such as {{0 1.5, 3 yes}} with indices "
            f"below {len(defaults):,}: {format_samples([line])}. Fix that line."
        )
    if len(tokens) == len(defaults) + 1 and not tokens[-1]:
        tokens.pop()
    if len(tokens) != len(defaults):
        raise InvalidInput(
            f"ARFF line {line_number:,} has {len(tokens)} values for {len(defaults)} attributes: "
            f"{format_samples([line])}. Fix that line, and quote each value that has spaces."
        )
    return [*tokens, weight or "1"]


def _parse_column(
    attribute: _Attribute,
    tokens: tuple[str, ...],
    line_numbers: list[int],
    na_values: tuple[str, ...],
    as_text: bool,
) -> pl.Series:
    """Return `tokens` as the type of `attribute`. With `as_text`, numbers stay as written."""
    texts = pl.Series(tokens, dtype=pl.String)
    if attribute.dtype == pl.Float64:
        values = texts.cast(pl.Float64, strict=False)
        if values.has_nulls():
            texts = clean_strings(texts.str.strip_chars("'\""), na_values)
            values = texts.cast(pl.Float64, strict=False)
        expected = "a number"
    else:
        unquoted = {token: _unquote(token) for token in set(tokens) - {"?", ""}}
        texts = values = pl.Series(map(unquoted.get, tokens), dtype=pl.String)
        if attribute.date_format:
            dates = {token: _parse_date(text, attribute) for token, text in unquoted.items()}
            values = pl.Series(map(dates.get, tokens), dtype=attribute.dtype)
        else:
            values = texts.cast(attribute.dtype, strict=False)
        expected = "a date in its format" if attribute.date_format else "one of its declared values"
    if values.null_count() > texts.null_count():
        index = (values.is_null() & texts.is_not_null()).arg_true()[0]
        raise InvalidInput(
            f"ARFF line {line_numbers[index]:,} has {format_samples([texts[index]])} for "
            f"{attribute.name!r}, which is not {expected}. Fix the value or its @attribute line."
        )
    if attribute.dtype == pl.Float64:
        is_inexact = exceeds_exact_range(values) and texts.str.contains(LONG_INTEGER).any()
        return texts if as_text or is_inexact else values
    return values.cast(pl.String) if as_text or not attribute.date_format else values


def _parse_date(text: str, attribute: _Attribute) -> datetime | None:
    """Return `text` as a naive datetime in UTC, or None if it does not have the declared format."""
    date_format = attribute.date_format
    if "%y" not in date_format.lower():  # Java's default year.
        text, date_format = f"1970 {text}", f"%Y {date_format}"
    if "%z" in date_format:  # Java also accepts these names, alone or before an offset.
        text = re.sub("(GMT|UTC)([-+])?", lambda match: match[2] or "Z", text)
    try:
        date = datetime.strptime(text.strip(), date_format)
        return date.astimezone(UTC).replace(tzinfo=None) if date.tzinfo else date
    except ValueError, OverflowError:
        return None
