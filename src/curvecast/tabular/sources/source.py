"""The interface common to all file formats, and the size checks that they use."""

from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass, field

import polars as pl

from curvecast.core.errors import TooLarge
from curvecast.core.limits import Limits
from curvecast.tabular.options import DecimalMark

LONG_INTEGER = r"^[-+]?[0-9]{16,}$"
"""An integer that float64 may not represent exactly."""


@dataclass(frozen=True)
class Source:
    """An opened table: its column names and a way to iterate over its raw rows."""

    names: tuple[str, ...]
    """Distinct. Within a batch each column is named by its index, so any name is safe."""
    iter_batches: Callable[[Set[int]], Iterator[pl.DataFrame]]
    """Starts a pass over the rows, with the columns at the given indices as verbatim strings.

    Any other column is float, datetime or string, and may change to string in a later batch.
    """
    is_typed: bool = False
    """Whether the format declares types, so that a string column of digits is nominal."""
    is_sparse: bool = False
    """Whether an omitted column is all zeros."""
    separator: str = ","
    decimal: DecimalMark | None = None
    """The decimal mark, from the options or inferred from the first rows."""
    encoding: str | None = None
    """From the options or detected in the first rows. None if they are ASCII, or not text."""
    has_header: bool = True
    """False if the file names no columns, so that `names` were generated."""
    sheet: str | None = None
    """The name of the sheet that is read, for a workbook."""
    dtypes: tuple[pl.DataType, ...] | None = None
    """The type that the format declares for each column's values. None for a text file."""
    categories: dict[int, tuple[tuple[str, ...], bool]] = field(default_factory=dict)
    """By index of a categorical column: any known categories as text, and if they are ordered."""
    weight_column: int | None = None
    """The index of the column that has the sample weights that the format itself stores."""
    warnings: dict[str, str] = field(default_factory=dict)
    """Warnings about how the file was read, by topic. A pass may add more."""

    def is_categorical(self, index: int) -> bool:
        """Return whether the format declares that the values of column `index` are levels."""
        dtype = self.dtypes and self.dtypes[index]
        return index in self.categories or isinstance(dtype, pl.Categorical | pl.Enum)


@dataclass(frozen=True)
class FormatDefaults:
    """The format of the training file, which applies unless a file proves that it differs."""

    names: tuple[str, ...] = ()
    """A row that has these column names is the header."""
    has_header: bool = True
    encoding: str | None = None
    """For text that is not valid Unicode."""
    separator: str | None = None
    """For a file that has one column, or that several separators split equally well."""


def get_batch_size(n_columns: int) -> int:
    """Return the number of rows per batch for a table of `n_columns`."""
    return max(2**21 // max(n_columns, 1), 256)


def exceeds_exact_range(column: pl.Series) -> bool:
    """Return whether `column` has floats so large that distinct integers would have merged."""
    if column.dtype != pl.Float64:
        return False
    bounds = column.min(), column.max()
    return any(isinstance(bound, float) and abs(bound) >= 2**53 for bound in bounds)


def check_column_count(n_columns: int, limits: Limits) -> None:
    """Raise `TooLarge` if `n_columns` exceeds `limits.max_columns`."""
    if n_columns > limits.max_columns:
        raise TooLarge(
            f"The table has {n_columns:,} columns, and the limit is {limits.max_columns:,}. "
            "Remove columns, or raise `max_columns`."
        )


def check_byte_count(n_bytes: int, limits: Limits) -> None:
    """Raise `TooLarge` if `n_bytes` exceeds `limits.max_decompressed_bytes`."""
    if n_bytes > limits.max_decompressed_bytes:
        raise TooLarge(
            f"The file exceeds {limits.max_decompressed_bytes:,} bytes when decompressed. "
            "Send a sample with `total_rows`, or raise `max_decompressed_bytes`."
        )


def make_cell_length_error(location: str, limits: Limits) -> TooLarge:
    """Return the error for a cell at `location` that exceeds `limits.max_cell_length`."""
    return TooLarge(
        f"{location} has a cell of more than {limits.max_cell_length:,} characters. "
        "Look for a quote that is never closed, or raise `max_cell_length`."
    )
