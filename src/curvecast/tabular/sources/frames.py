"""Typed formats: Parquet, Feather, and in-memory data frames, arrays and records."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from pydantic import TypeAdapter, ValidationError

from curvecast.core.errors import InvalidInput
from curvecast.core.limits import Limits
from curvecast.tabular.names import deduplicate_names, make_default_names
from curvecast.tabular.sources.dtypes import (
    Categories,
    coerce_column,
    convert_column,
    get_categories,
    get_declared_dtype,
)
from curvecast.tabular.sources.pandas_extensions import (
    apply_pandas_extension,
    unregister_pandas_extensions,
)
from curvecast.tabular.sources.source import (
    Source,
    check_byte_count,
    check_column_count,
    get_batch_size,
)

_MAX_CELLS_PER_VALUE = 100
_CATEGORIES_KEY = "curvecast.categories"
_StoredCategories = list[tuple[int, str, tuple[str, ...], bool]]
"""For each categorical column: its index, the name of its type, its levels, and if ordered."""
_DTYPES_BY_NAME = {
    str(dtype): dtype()
    for dtype in (
        pl.Boolean,
        pl.Date,
        pl.Float32,
        pl.Float64,
        pl.Int8,
        pl.Int16,
        pl.Int32,
        pl.Int64,
    )
}


def open_parquet(path: Path, limits: Limits) -> Source:
    import pyarrow.parquet as pq

    def iter_record_batches() -> Iterator[Any]:
        # The default unit for INT96 is the nanosecond, which overflows after the year 2262.
        with pq.ParquetFile(
            path, buffer_size=2**16, pre_buffer=False, coerce_int96_timestamp_unit="us"
        ) as file:
            yield file.schema_arrow.with_metadata(file.metadata.metadata or {})
            yield from file.iter_batches(get_batch_size(len(file.schema_arrow)))

    return _open_arrow_file("Parquet", iter_record_batches, limits)


def open_feather(path: Path, limits: Limits) -> Source:
    import pyarrow as pa

    def iter_record_batches() -> Iterator[Any]:
        with pa.OSFile(str(path)) as stream:
            with unregister_pandas_extensions():
                file = pa.ipc.open_file(stream)
            yield file.schema
            yield from map(file.get_batch, range(file.num_record_batches))

    return _open_arrow_file("Feather", iter_record_batches, limits)


def write_parquet(table: Any, path: Path) -> None:
    """Write the in-memory `table` to `path`, so that reading either gives the same result."""
    names, columns = _split_columns(table)
    frame, categories = _convert_columns(columns, names)
    stored = [
        (index, str(declared.dtype.base_type()), declared.levels, declared.is_ordered)
        for index, declared in categories.items()
    ]
    frame.columns = list(deduplicate_names(names))
    frame.write_parquet(path, metadata={_CATEGORIES_KEY: json.dumps(stored)})


def open_in_memory(table: Any, limits: Limits) -> Source:
    """Open a pandas, Polars or Arrow `table`, a dense or sparse array, or a list of records."""
    if _is_sparse_matrix(table):
        check_byte_count(math.prod(table.shape) * table.dtype.itemsize, limits)
    names, columns = _split_columns(table)
    check_column_count(len(names), limits)
    frame, categories = _convert_columns(columns, names)
    source = make_typed_source(names, lambda: frame.iter_slices(get_batch_size(frame.width)))
    is_matrix = _is_sparse_matrix(table) or (isinstance(table, np.ndarray) and table.ndim == 2)
    source = replace(source, has_header=not is_matrix)
    return _add_declarations(source, map(get_declared_dtype, frame), categories)


def make_typed_source(
    names: Sequence[str], iter_frames: Callable[[], Iterable[pl.DataFrame]], is_sparse: bool = False
) -> Source:
    """Return a source over `iter_frames`, whose columns are named by index."""

    def iter_batches(text_columns: Set[int]) -> Iterator[pl.DataFrame]:
        for frame in iter_frames():
            yield pl.DataFrame([coerce_column(c, i in text_columns) for i, c in enumerate(frame)])

    return Source(deduplicate_names(names), iter_batches, is_typed=True, is_sparse=is_sparse)


def _convert_columns(
    columns: Iterable[Any], names: Sequence[str]
) -> tuple[pl.DataFrame, dict[int, Categories]]:
    """Return a frame of `columns`, named by index, and the categories of those that have any."""
    converted, categories = {}, {}
    for index, column in enumerate(columns):
        converted[str(index)] = convert_column(column, names[index])
        if declared := get_categories(column):
            categories[index] = declared
    return pl.DataFrame(converted), categories


def _add_declarations(
    source: Source, dtypes: Iterable[pl.DataType], categories: Mapping[int, Categories]
) -> Source:
    """Return `source` with `categories`, and with `dtypes` for the other columns."""
    dtypes = (categories[i].dtype if i in categories else dtype for i, dtype in enumerate(dtypes))
    levels = {index: (c.levels, c.is_ordered) for index, c in categories.items()}
    return replace(source, dtypes=tuple(dtypes), categories=levels)


def _open_arrow_file(format_name: str, read: Callable[[], Iterator[Any]], limits: Limits) -> Source:
    """Return a source over `read`, which yields the schema and then the record batches."""
    import pyarrow as pa

    @contextmanager
    def translate_errors() -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, json.JSONDecodeError, ValidationError) as error:
            raise InvalidInput(
                f"The {format_name} file is damaged ({error}). Save it again."
            ) from error

    def select_arrays(arrays: Sequence[Any]) -> Iterator[Any]:
        return (apply_pandas_extension(arrays[index], schema.field(index)) for index in selected)

    with translate_errors():
        schema = next(read())
        names = schema.names
        check_column_count(len(names), limits)
        # pandas stores its index after the other columns, where it would be the default target.
        pandas_index = (schema.pandas_metadata or {}).get("index_columns", [])
        selected = [i for i, name in enumerate(names) if not name.startswith("__index_level_")]
        selected.sort(key=lambda index: names[index] not in pandas_index)
        has_dictionaries = any(map(pa.types.is_dictionary, schema.types))
        first_batch = next(islice(read(), 1, None), None) if has_dictionaries else None
        arrays = first_batch.columns if first_batch else [pa.nulls(0, t) for t in schema.types]
        selected_names = [names[index] for index in selected]
        dtypes, categories = _read_declarations(select_arrays(arrays), selected_names)
        categories = _read_stored_categories(schema, selected_names, dtypes) | categories

    def iter_frames() -> Iterator[pl.DataFrame]:
        n_bytes = 0
        with translate_errors():
            for batch in islice(read(), 1, None):
                n_bytes += batch.get_total_buffer_size()
                check_byte_count(n_bytes, limits)
                columns = map(
                    convert_column, select_arrays(batch.columns), selected_names, strict=True
                )
                yield pl.DataFrame(
                    {
                        str(index): coerce_column(column, True) if index in categories else column
                        for index, column in enumerate(columns)
                    }
                )

    return _add_declarations(make_typed_source(selected_names, iter_frames), dtypes, categories)


def _read_declarations(
    arrays: Iterable[Any], names: Sequence[str]
) -> tuple[list[pl.DataType], dict[int, Categories]]:
    """Return the type of each of the Arrow `arrays`, and the categories of those that have any."""
    dtypes, categories, dtypes_by_name = [], {}, {}
    for index, array in enumerate(arrays):
        if (type_name := str(array.type)) not in dtypes_by_name:  # A wide table has few types.
            dtypes_by_name[type_name] = get_declared_dtype(convert_column(array[:0], names[index]))
        dtypes.append(dtypes_by_name[type_name])
        if declared := get_categories(array):
            categories[index] = declared
    return dtypes, categories


def _read_stored_categories(
    schema: Any, names: Sequence[str], dtypes: Sequence[pl.DataType]
) -> dict[int, Categories]:
    """Return the categories in the metadata of `schema`, by index into `names` and `dtypes`.

    Parquet itself restores only the categoricals whose categories are strings.
    """
    pandas_columns = (schema.pandas_metadata or {}).get("columns", [])
    is_ordered = {
        column.get("field_name"): bool((column.get("metadata") or {}).get("ordered"))
        for column in pandas_columns
        if column.get("pandas_type") == "categorical"
    }
    categories = {
        index: Categories(dtypes[index], (), is_ordered[name])
        for index, name in enumerate(names)
        if name in is_ordered
    }
    if stored := (schema.metadata or {}).get(_CATEGORIES_KEY.encode()):
        for index, name, levels, ordered in TypeAdapter(_StoredCategories).validate_json(stored):
            categories[index] = Categories(_DTYPES_BY_NAME.get(name, pl.String()), levels, ordered)
    return categories


def _is_sparse_matrix(table: Any) -> bool:
    return hasattr(table, "tocsc") and table.ndim == 2


def _split_columns(table: Any) -> tuple[Sequence[str], Iterable[Any]]:
    """Return the column names of `table`, and its columns as its own library stores them."""
    if isinstance(table, pl.LazyFrame):
        table = table.collect()
    if isinstance(table, pl.DataFrame):
        return table.columns, table
    if isinstance(table, list) and table and all(isinstance(row, Mapping) for row in table):
        return _split_records(table)
    if isinstance(table, np.ndarray) and table.dtype.names and table.ndim == 1:
        return table.dtype.names, (table[name] for name in table.dtype.names)
    if isinstance(table, np.ndarray) and table.ndim == 2:
        array = np.asarray(table) if isinstance(table, np.matrix) else table
        return make_default_names(table.shape[1]), array.T
    if _is_sparse_matrix(table):
        matrix, n_columns = table.tocsc(), table.shape[1]
        columns = (matrix[:, index : index + 1].toarray().ravel() for index in range(n_columns))
        return make_default_names(n_columns), columns
    if hasattr(table, "iloc") and table.ndim == 2:
        return list(map(str, table.columns)), (column for _, column in table.items())
    if hasattr(table, "column_names") and hasattr(table, "columns"):  # Arrow.
        return table.column_names, table.columns
    shape = f" of shape {table.shape}" if hasattr(table, "shape") else ""
    raise InvalidInput(
        f"A {type(table).__name__}{shape} is not a table. Give a path, a pandas, Polars or Arrow "
        "table, a NumPy array with two dimensions, or a list of dictionaries."
    )


def _split_records(rows: list[Mapping[Any, Any]]) -> tuple[Sequence[str], Iterable[list[Any]]]:
    aliases = _find_key_aliases(rows)
    if any(key != alias for key, alias in aliases.items()):
        rows = [{aliases[key]: cell for key, cell in row.items()} for row in rows]
    keys = list(dict.fromkeys(aliases.values()))
    if len(keys) * len(rows) > _MAX_CELLS_PER_VALUE * sum(map(len, rows)):
        raise InvalidInput("The rows have few keys in common. Give each row the same columns.")
    return list(map(str, keys)), ([row.get(key) for row in rows] for key in keys)


def _find_key_aliases(rows: list[Mapping[Any, Any]]) -> dict[Any, Any]:
    """Map each key to its first spelling, such as Age to age, unless one of `rows` has both."""
    key_lists = dict.fromkeys(map(tuple, rows))
    keys = dict.fromkeys(key for key_list in key_lists for key in key_list)
    normalized = {key: str(key).strip().casefold() for key in keys}
    conflicts: set[str] = set()
    for key_list in key_lists:
        counts = Counter(normalized[key] for key in key_list)
        conflicts.update(name for name, count in counts.items() if count > 1)
    first_keys: dict[str, Any] = {}
    return {
        key: key if name in conflicts else first_keys.setdefault(name, key)
        for key, name in normalized.items()
    }
