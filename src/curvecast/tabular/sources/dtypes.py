"""Conversion of Arrow, pandas, NumPy, Polars and Python columns to a few Polars types."""

import datetime as dt
import zoneinfo
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from functools import cache
from numbers import Real
from typing import Any
from uuid import UUID

import numpy as np
import polars as pl

from curvecast.core.arrays import Array
from curvecast.core.errors import InvalidInput
from curvecast.tabular.parsing import format_exact_number, restore_decimal_points

_MIXED_FIELD = "curvecast.mixed"
_MIXED = pl.Struct({_MIXED_FIELD: pl.String})
"""Cells of several types as text, with numbers from `format_exact_number`. Parquet can store it."""
_MAX_EXACT_INTEGER = 2**53
_MAX_DECIMAL_DIGITS = 38
_UNITS_PER_DAY = {"ms": 86_400 * 10**3, "us": 86_400 * 10**6, "ns": 86_400 * 10**9}
_MIN_EPOCH_DAY, _MAX_EPOCH_DAY = -719_162, 2_932_896
_PLAIN_TYPES = {str, int, float, bool, type(None)}
_NULL_TYPE_NAMES = ("NoneType", "NAType", "NaTType", "MaskedConstant")


@dataclass(frozen=True)
class Categories:
    """The declaration of a categorical column, whose converted values are text."""

    dtype: pl.DataType
    levels: tuple[str, ...]
    is_ordered: bool


def get_categories(column: Any) -> Categories | None:
    """Return the categories of a `column` that is not yet converted, if it is categorical."""
    if isinstance(column, pl.Series):
        if isinstance(column.dtype, pl.Enum):
            return Categories(pl.String(), tuple(column.dtype.categories), True)
        return Categories(pl.String(), (), False) if column.dtype == pl.Categorical else None
    dtype: Any = getattr(column, "dtype", None)
    if hasattr(dtype, "categories"):
        levels, is_ordered = _convert_pandas(column.cat.categories.to_series()), dtype.ordered
    elif hasattr(getattr(column, "type", None), "index_type"):
        array = column.combine_chunks() if hasattr(column, "chunks") else column
        levels, is_ordered = _convert_arrow(array.dictionary), column.type.ordered
    else:
        return None
    texts = coerce_column(levels, as_text=True).drop_nulls().unique(maintain_order=True)
    return Categories(get_declared_dtype(levels), tuple(texts), bool(is_ordered))


def get_declared_dtype(column: pl.Series) -> pl.DataType:
    """Return the type of a converted `column`; `pl.Object` if its cells have several types."""
    return pl.Object() if column.dtype == _MIXED else column.dtype


def coerce_column(column: pl.Series, as_text: bool) -> pl.Series:
    """Return a converted `column` as float, datetime or string; always as string if `as_text`."""
    dtype = column.dtype
    if dtype in (pl.Float32, pl.Float64):
        return column.fill_nan(None).cast(pl.String) if as_text else column
    if dtype == _MIXED:
        texts = column.struct.field(_MIXED_FIELD).alias(column.name)
        return restore_decimal_points(texts) if as_text else texts
    if dtype == pl.Duration:
        return coerce_column(column.dt.total_seconds(fractional=True), as_text)
    if dtype == pl.Time:
        return column.dt.to_string("%H:%M:%S%.f")
    if dtype.is_numeric():
        numbers = column.cast(pl.Float64)
        if numbers.abs().ge(_MAX_EXACT_INTEGER).any():  # As text, long codes stay distinct.
            return column.cast(pl.String).str.replace(r"\.0+$", "")
        return column.cast(pl.String) if as_text else numbers
    if dtype.is_temporal():
        column = _clear_infinite_dates(column)
    if as_text or not dtype.is_temporal():
        return column.cast(pl.String)
    return column.cast(pl.Datetime) if dtype == pl.Date else column


def _clear_infinite_dates(column: pl.Series) -> pl.Series:
    """Return `column` with null outside the years 1 to 9999, as for `infinity` in PostgreSQL."""
    dtype = column.dtype
    units_per_day = _UNITS_PER_DAY[dtype.time_unit] if isinstance(dtype, pl.Datetime) else 1
    days = column.to_physical() // units_per_day
    is_infinite = days.is_between(_MIN_EPOCH_DAY, _MAX_EPOCH_DAY).not_().fill_null(False)
    return column.set(is_infinite, None) if is_infinite.any() else column


def convert_column(column: Any, name: str) -> pl.Series:
    """Convert a `column` of any of the libraries, or a list, to a type that Parquet stores."""
    try:
        if isinstance(column, pl.Series):
            return _convert_polars(column)
        if isinstance(column, np.ndarray):
            return _convert_array(column)
        if isinstance(column, list):
            return _convert_objects(column)
        return _convert_pandas(column) if hasattr(column, "iloc") else _convert_arrow(column)
    except (ValueError, OverflowError, pl.exceptions.PolarsError) as error:
        reason = str(error).partition("\n")[0]
        raise InvalidInput(
            f"Column {name!r} has a value that cannot be read ({reason}). Fix that value, or "
            "remove the column."
        ) from error


def _convert_polars(column: pl.Series) -> pl.Series:
    dtype = column.dtype
    if isinstance(dtype, pl.BaseExtension):
        return _convert_arrow(column.to_arrow())
    if dtype == pl.Float16:
        return column.cast(pl.Float32)
    if dtype in (pl.Int128, pl.UInt128, pl.Binary, pl.Object) or dtype.is_nested():
        return column if dtype == _MIXED else _convert_objects(column.to_list())
    return column


def _convert_arrow(column: Any) -> pl.Series:
    """Convert an Arrow array or chunked array."""
    import pyarrow as pa
    from pyarrow import types

    dtype = column.type
    if isinstance(dtype, pa.BaseExtensionType):
        if dtype.extension_name.startswith("pandas."):
            return _convert_pandas(column.to_pandas())
        if dtype == pa.bool8():
            return pl.Series(column.to_pylist(), dtype=pl.Boolean)
    elif types.is_dictionary(dtype):
        chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
        parts = (_decode_levels(_convert_arrow(c.dictionary), pl.Series(c.indices)) for c in chunks)
        return pl.concat([pl.Series(dtype=pl.String), *parts])
    elif types.is_run_end_encoded(dtype):
        import pyarrow.compute as pc

        return _convert_arrow(pc.run_end_decode(column))
    elif types.is_timestamp(dtype):
        return pl.Series(column.cast(pa.timestamp(dtype.unit, dtype.tz and _get_zone(dtype.tz))))
    elif types.is_decimal(dtype):
        if dtype.precision <= _MAX_DECIMAL_DIGITS and 0 <= dtype.scale <= dtype.precision:
            return pl.Series(column.cast(pa.decimal128(dtype.precision, dtype.scale)))
        return _convert_objects(column.to_pylist(), _MIXED)
    elif dtype in (pa.string(), pa.large_string(), pa.string_view()):
        column.validate(full=True)  # Polars assumes valid UTF-8.
        return pl.Series(column)
    elif types.is_primitive(dtype) and not types.is_interval(dtype):
        return _convert_polars(pl.Series(column))
    elif types.is_struct(dtype) and dtype.names == [_MIXED_FIELD]:
        return pl.Series(column)
    return _convert_objects(column.to_pylist(), pl.String())


def _convert_pandas(column: Any) -> pl.Series:
    """Convert a pandas series."""
    import pandas as pd
    import pyarrow as pa

    dtype = column.dtype
    if isinstance(dtype, pd.SparseDtype):
        return _convert_pandas(column.sparse.to_dense())
    if isinstance(dtype, np.dtype):
        return _convert_array(column.to_numpy())
    if isinstance(dtype, pd.CategoricalDtype):
        codes = pl.Series(column.cat.codes.to_numpy()).replace(-1, None)
        return _decode_levels(_convert_pandas(dtype.categories.to_series()), codes)
    if isinstance(dtype, pd.DatetimeTZDtype):
        return _convert_arrow(pa.array(column.dt.tz_convert(_get_zone(str(dtype.tz)))))
    if isinstance(dtype, pd.PeriodDtype | pd.IntervalDtype) or not hasattr(
        column.array, "__arrow_array__"
    ):
        return _convert_objects(column, _MIXED)
    return _convert_arrow(pa.array(column))


def _convert_array(column: Array) -> pl.Series:
    """Convert a one-dimensional NumPy array, which may be masked."""
    if np.ma.is_masked(column):
        series = _convert_array(np.ma.getdata(column))
        return series[
            pl.Series(np.arange(len(series))).set(pl.Series(np.ma.getmaskarray(column)), None)
        ]
    kind, size = column.dtype.kind, column.dtype.itemsize
    if kind in "biufmM" and column.ndim == 1:
        suffix = {"f": 4 if size <= 4 else 8, "m": "8[us]", "M": "8[us]"}.get(kind, size)
        return pl.Series(np.ascontiguousarray(column, f"={kind}{suffix}"))
    series = _convert_objects(column.tolist())
    # NumPy turns numbers into strings when an array also has strings.
    return _mark_mixed(series.cast(pl.String)) if kind in "SUT" else series


def _convert_objects(objects: Iterable[Any], null_dtype: pl.DataType | None = None) -> pl.Series:
    """Convert Python `objects`, in which None, NaN and the nulls of pandas are missing.

    The result has `null_dtype` if all of them are missing.
    """
    cells = [cell if type(cell) in _PLAIN_TYPES else _normalize_cell(cell) for cell in objects]
    cells = [None if type(cell) in (float, complex) and cell != cell else cell for cell in cells]
    present = [cell for cell in cells if cell is not None]
    types = set(map(type, present))
    if types == {str}:
        return _make_strings(cells)
    if not types:
        return pl.Series(cells, dtype=null_dtype)
    if types in ({bool}, {float}, {dt.date}, {dt.timedelta}):
        return pl.Series(cells)
    if types == {int} and min(present) >= -(2**63) and max(present) < 2**63:
        return pl.Series(cells, dtype=pl.Int64)
    if types == {Decimal}:
        scale = max(0, *(-cell.as_tuple().exponent for cell in present))
        if scale + max(0, *map(Decimal.adjusted, present)) < _MAX_DECIMAL_DIGITS:
            return pl.Series(cells, dtype=pl.Decimal(_MAX_DECIMAL_DIGITS, scale))
    if types <= {int, float, Decimal} and all(
        type(cell) is float or abs(cell) < _MAX_EXACT_INTEGER for cell in present
    ):
        return pl.Series([cell if cell is None else float(cell) for cell in cells])
    texts = [format_exact_number(c) if type(c) in (float, Decimal) else c for c in cells]
    return _mark_mixed(_make_strings([text if text is None else str(text) for text in texts]))


def _mark_mixed(strings: pl.Series) -> pl.Series:
    return strings.alias(_MIXED_FIELD).to_frame().to_struct()


def _normalize_cell(cell: Any) -> Any:
    """Return `cell` as a built-in scalar where it has one, and None if it is a null."""
    if type(cell).__name__ in _NULL_TYPE_NAMES:
        return None
    if isinstance(cell, np.datetime64 | np.timedelta64):
        return cell.astype(f"{cell.dtype.kind}8[us]").item()
    if isinstance(cell, np.generic | np.ndarray):
        cell = cell.tolist()
    match cell:
        case bool():
            return cell
        case int():
            return int(cell)
        case Decimal() if cell.is_finite():
            return cell
        case float() | Decimal() | Real():
            return float(cell)
        case dt.timedelta():
            return dt.timedelta(cell.days, cell.seconds, cell.microseconds)
        case bytes() | bytearray():
            return cell.decode(errors="backslashreplace")
        case list() | tuple() | dict() | str() | UUID():
            return str(cell)
    return cell


@cache
def _get_zone(name: str) -> str:
    """Return the time zone `name`, or UTC in place of one that Polars rejects, such as +05:30."""
    return name if "/" in name and name in zoneinfo.available_timezones() else "UTC"


def _make_strings(texts: list[Any]) -> pl.Series:
    try:
        return pl.Series(texts, dtype=pl.String)
    except UnicodeEncodeError:  # A lone surrogate, which JSON and `surrogateescape` allow.
        escaped = [text and text.encode(errors="backslashreplace").decode() for text in texts]
        return pl.Series(escaped, dtype=pl.String)


def _decode_levels(levels: pl.Series, codes: pl.Series) -> pl.Series:
    """Return the `levels` at `codes`, as text even if they are numbers."""
    return coerce_column(levels, as_text=True).gather(codes)
