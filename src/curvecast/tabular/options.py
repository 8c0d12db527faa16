"""The options for reading a table."""

import csv
import io
from collections.abc import Iterable, Mapping
from enum import StrEnum
from numbers import Number
from typing import Annotated, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, field_validator

from curvecast.tabular.task import Task

DecimalMark = Literal[".", ","]
DateOrder = Literal["dmy", "mdy", "ymd"]


class ColumnKind(StrEnum):
    NUMBER = "number"
    NOMINAL = "nominal"
    BOOLEAN = "boolean"
    DATE = "date"
    TEXT = "text"
    IDENTIFIER = "identifier"
    CONSTANT = "constant"


ORDERED_KINDS = (ColumnKind.NUMBER, ColumnKind.DATE)


def _format_scalar(value: object) -> object:
    """Return a boolean or a number, from Python or NumPy, as a typed cell is written."""
    if type(value).__name__ == "bool":
        return str(value).lower()
    return str(value) if isinstance(value, Number) else value


def _format_name(name: object) -> object:
    """Return a pandas column label that is an integer or a tuple as the column is named."""
    is_label = isinstance(name, tuple | Number) and not isinstance(name, bool | float)
    return str(name) if is_label else name


_Cell = Annotated[str, BeforeValidator(_format_scalar)]
_Name = Annotated[str, BeforeValidator(_format_name)]


class ReadOptions(BaseModel):
    """Options for reading a table. Unset options are inferred from the file."""

    # The docstring of each field is its description in `--help` and in OpenAPI.
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)
    FORMAT_OPTIONS: ClassVar = (
        *("sheet", "separator", "encoding", "decimal", "date_order", "header_row", "uneven_rows"),
        "missing_values",
    )
    """The file format options, which also apply to rows to predict."""

    target: _Name | None = None
    """The column to predict. Default: the last one."""
    task: Task | None = None
    """classification or regression. Default: inferred from the target's values."""
    positive_class: _Cell | None = None
    """Of two classes. Default: 1, +1, true or yes if the labels are such a pair, else the rarer."""
    sheet: _Name | None = None
    """The sheet of a workbook, by name or by number from 1."""
    separator: str | None = None
    """The character between fields, or 'tab' or 'space'."""
    encoding: str | None = None
    """The text encoding, such as utf-8 or cp1251."""
    decimal: DecimalMark | None = None
    """The decimal mark, for an ambiguous number such as 1,234."""
    date_order: DateOrder | None = None
    """The order of day, month and year in a date such as 1/2/2024."""
    header_row: int | None = Field(default=None, ge=0)
    """The line number of the header, from 1; 0 if there is none."""
    uneven_rows: Literal["pad", "skip"] | None = None
    """For a row with the wrong field count: 'pad' it if short, or 'skip' it. Default: an error."""
    missing_values: tuple[_Cell, ...] | None = None
    """Comma-separated cells that mean missing, such as -999,n/a, instead of NA, ? and the like."""
    kinds: dict[_Name, ColumnKind] = Field(default_factory=dict)
    """Overrides of the inferred kinds, by column name."""
    ignore: tuple[_Name, ...] = ()
    """Columns to exclude."""
    group_by: _Name | None = None
    """Rows with equal values in this column stay on one side of a split."""
    order_by: _Name | None = None
    """Validate on the rows that are latest by this column."""
    weight: _Name | None = None
    """The column of sample weights."""
    total_rows: PositiveInt | None = Field(default=None, le=10**12)
    """Rows in the whole table, when the file is a sample of it."""

    @field_validator("missing_values", mode="before", json_schema_input_type=str | list[str] | None)
    @classmethod
    def _split_missing_values(cls, values: object) -> object:
        """Accept one CSV record or a collection, and drop empty cells, which are always missing."""
        if isinstance(values, str):
            try:
                values = next(csv.reader([values], skipinitialspace=True))
            except csv.Error as error:
                raise ValueError("expected one line of comma-separated values") from error
        elif isinstance(values, Number):
            values = [values]
        if not isinstance(values, Iterable) or isinstance(values, Mapping):
            return values
        cells = (value.strip() if isinstance(value, str) else value for value in values)
        return [cell for cell in cells if cell not in ("", None)]

    def format_missing_values(self) -> str:
        """Return `missing_values` as one string, which is never empty."""
        record = io.StringIO()
        csv.writer(record).writerow(self.missing_values or ("", ""))
        return record.getvalue().rstrip()
