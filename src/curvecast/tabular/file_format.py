"""How the training table was saved, which a model carries so that prediction reads alike."""

import codecs
from dataclasses import dataclass

from curvecast.tabular.options import DateOrder, DecimalMark, ReadOptions
from curvecast.tabular.roles import ColumnRoles
from curvecast.tabular.sources.source import Source
from curvecast.tabular.value_type import ValueType, get_value_type


@dataclass(frozen=True)
class FileFormat:
    """It is stored in encoder.json. The defaults apply to a model file that predates it."""

    column_names: tuple[str, ...] = ()
    """Of every column, in the file's order."""
    has_header: bool = True
    encoding: str | None = None
    """None for Unicode, which a file proves by itself."""
    sheet: str | None = None
    separator: str | None = None
    """None unless the table was delimited text."""
    decimal: DecimalMark | None = None
    date_order: DateOrder | None = None
    """With `decimal`, the default for a column whose own values settled no notation."""
    missing_values: tuple[str, ...] | None = None
    label_type: ValueType = ValueType()  # noqa: RUF009 - Immutable.


def capture_file_format(source: Source, options: ReadOptions, roles: ColumnRoles) -> FileFormat:
    """Return the format of `source`, which must already have been scanned."""
    encoding = codecs.lookup(source.encoding or "utf-8").name
    return FileFormat(
        column_names=get_data_column_names(source),
        has_header=source.has_header,
        encoding=None if encoding.startswith(("utf", "ascii")) else encoding,
        sheet=source.sheet,
        separator=source.separator if is_delimited(source) else None,
        decimal=options.decimal or source.decimal,
        date_order=options.date_order,
        missing_values=options.missing_values,
        label_type=get_value_type(source, roles.target),
    )


def get_data_column_names(source: Source) -> tuple[str, ...]:
    """Return the column names of `source`, without that of ARFF's instance weights."""
    return source.names[: source.weight_column]


def is_delimited(source: Source) -> bool:
    """Return whether `source` is delimited text, in which no value has a type."""
    return not source.is_typed and source.sheet is None
