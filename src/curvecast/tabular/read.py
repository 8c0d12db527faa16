"""Reading a labelled table: open the source, scan it, parse the columns and validate."""

from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from curvecast.core.arrays import FloatArray, Int32Array, IntArray
from curvecast.core.errors import InvalidInput
from curvecast.core.limits import Limits
from curvecast.tabular.columns import ColumnReader, ColumnValues, needs_float64, pack_cells
from curvecast.tabular.entities import has_entity_name, is_entity_column
from curvecast.tabular.file_format import capture_file_format
from curvecast.tabular.grouping import get_group_ids, group_duplicates, group_entities
from curvecast.tabular.leaks import find_leaks
from curvecast.tabular.names import format_samples
from curvecast.tabular.options import ORDERED_KINDS, ColumnKind, ReadOptions
from curvecast.tabular.positive_class import set_positive_class
from curvecast.tabular.roles import ColumnRoles, assign_roles
from curvecast.tabular.scan import ScanCounts, ScanResult, scan_source
from curvecast.tabular.sources.errors import name_sheet_in_errors
from curvecast.tabular.sources.formats import open_source
from curvecast.tabular.sources.source import Source
from curvecast.tabular.table import Cells, CodedColumn, Column, Table
from curvecast.tabular.target import TooManyClasses, bin_values, check_classes, get_label_warnings
from curvecast.tabular.task import Task
from curvecast.tabular.task_inference import TaskChoice, are_numbers, get_declared_task, infer_task

_ID_KINDS = (ColumnKind.NUMBER, ColumnKind.NOMINAL, ColumnKind.IDENTIFIER)
_MAX_PROBED_LABELS = 1_000


def read_table(
    source: object,
    options: ReadOptions = ReadOptions(),  # noqa: B008 - Immutable.
    *,
    limits: Limits = Limits(),  # noqa: B008
    sample: bool = False,
) -> Table:
    """Read `source`: a path, a pandas, Polars or Arrow table, a NumPy array or a list of dicts.

    With `sample`, memory use is constant: counts are exact, but only a bounded sample of rows is
    loaded. Raise `InvalidInput` for an unusable table, and `TooLarge` past `limits`.
    """
    opened = open_source(source, options, limits)
    with name_sheet_in_errors(opened):
        return _read_source(opened, options, limits, sample)


def _read_source(opened: Source, options: ReadOptions, limits: Limits, sample: bool) -> Table:
    roles = assign_roles(opened, options)
    choice, scanned = _choose_task(opened, roles, options, limits, sample)
    if scanned is None:
        roles = replace(roles, has_numeric_target=True)
        scanned = scan_source(opened, roles, limits, sample, options)
    _check_row_count(target := opened.names[roles.target], scanned.counts, options.total_rows)
    read_target = _read_values if roles.has_numeric_target else _read_classes
    reader, target_fields = read_target(ColumnReader(opened, scanned, roles, options))
    columns, cells = _read_columns(reader)
    order_name = None if roles.order is None else opened.names[roles.order]
    table = Table(
        columns=columns,
        cells=cells,
        target=target,
        target_guessed=options.target is None,
        positive_class_guessed=options.positive_class is None,
        **target_fields,
        task_reason=choice.reason,
        total_rows=options.total_rows or reader.scan.counts.n_rows,
        weights=None if roles.weight is None else _read_weights(reader, roles.weight),
        groups=None if roles.group is None else _read_groups(reader, roles.group),
        order=None if roles.order is None else _read_order(reader, roles.order),
        file_format=capture_file_format(opened, options, roles),
    )
    table = replace(table, warnings=_collect_warnings(table, reader, choice))
    table = group_duplicates(group_entities(table, _read_entity_columns(table, reader)), order_name)
    return set_positive_class(table, options.positive_class)


def _choose_task(
    source: Source, roles: ColumnRoles, options: ReadOptions, limits: Limits, sample: bool
) -> tuple[TaskChoice, ScanResult | None]:
    """Return the task and, for classification, the scan that read the target as labels."""
    choice = get_declared_task(options, roles.kinds.get(roles.target))
    if choice and choice.task is Task.REGRESSION:
        return choice, None
    if not choice and source.is_categorical(roles.target):
        choice = TaskChoice(Task.CLASSIFICATION, "The file declares the target as categorical.")
    try:
        scanned = scan_source(source, roles, limits, sample, options)
    except TooManyClasses as error:
        if choice or not are_numbers(error.labels, options):
            raise
        reason = f"The target has over {limits.max_classes:,} distinct numbers."
        return TaskChoice(Task.REGRESSION, reason), None
    is_text = source.dtypes is not None and source.dtypes[roles.target] == pl.String
    counts = scanned.counts.classes
    choice = choice or infer_task(scanned.rows, roles.target, counts, options, is_text)
    return choice, scanned if choice.task is Task.CLASSIFICATION else None


def _read_classes(reader: ColumnReader) -> tuple[ColumnReader, dict[str, Any]]:
    """Return `reader`, and the fields of `Table` that describe a target of classes."""
    index, counts = reader.roles.target, reader.scan.counts.classes
    check_classes(reader.source.names[index], counts, index in reader.roles.kinds)
    classes = tuple(sorted(counts))
    labels = reader.scan.rows.to_series(index).cast(pl.Enum(classes)).to_physical()
    return reader, {
        "classes": classes,
        "class_counts": tuple(counts[label] for label in classes),
        "labels": labels.to_numpy().astype(np.int32),
    }


def _read_values(reader: ColumnReader) -> tuple[ColumnReader, dict[str, Any]]:
    """Like `_read_classes`, for a number. The reader loses the rows that parse as missing."""
    name, cells = reader.source.names[reader.roles.target], reader.scan.rows[:, reader.roles.target]
    labels = cells.head(_MAX_PROBED_LABELS).unique().to_list() if cells.dtype == pl.String else []
    if cells.dtype == pl.Datetime or (labels and not _has_digits(labels)):
        examples = cells.unique(maintain_order=True).head(5).cast(pl.String).to_list()
        raise InvalidInput(
            f"Regression needs numbers, but target column {name!r} has "
            f"{format_samples(examples)}. "
            "Set `target` to another column, or `task` to classification."
        )
    column, values = reader.read_numeric_target()
    if (is_missing := np.isnan(values)).any():
        reader, values = (
            replace(reader, scan=reader.scan.drop_unlabelled(is_missing)),
            values[~is_missing],
        )
        _check_row_count(name, reader.scan.counts, None)
    bins = bin_values(name, values)
    file_ends = np.rint(np.bincount(bins).cumsum() * (reader.scan.counts.n_rows / len(bins)))
    return reader, {
        "classes": (),
        "class_counts": tuple(np.diff(file_ends, prepend=0).astype(int).tolist()),
        "labels": bins,
        "values": values,
        "target_column": column,
    }


def _has_digits(labels: list[str]) -> bool:
    return any(map(str.isdigit, "".join(labels)))


def _check_row_count(target: str, counts: ScanCounts, total_rows: int | None) -> None:
    n_rows = counts.n_rows
    if not n_rows and counts.n_unlabelled:
        raise InvalidInput(
            f"Target column {target!r} is empty in all {counts.n_unlabelled:,} rows. "
            "Set `target` to the column that contains the labels."
        )
    if not n_rows:
        raise InvalidInput("The table is empty: it has a header but no rows. Add some rows.")
    if total_rows and total_rows < n_rows:
        raise InvalidInput(
            f"`total_rows` is {total_rows:,}, but the file alone has {n_rows:,} rows. "
            "Give the size of the whole table that the file is a sample of."
        )


def _read_columns(reader: ColumnReader) -> tuple[tuple[Column, ...], Cells]:
    columns: list[Column] = []
    used: dict[str, ColumnValues] = {}
    for index in range(len(reader.source.names)):
        if index == reader.roles.target or reader.is_row_index_or_padding(index):
            continue
        column, values = reader.read(index)
        columns.append(column)
        if isinstance(values, pl.Series) and needs_float64(values):
            values = CodedColumn.from_numbers(values.to_numpy())
        if values is not None:
            used[column.name] = values
    if not used:
        kinds = format_samples([f"{column.name}: {column.kind}" for column in columns])
        raise InvalidInput(
            f"Every column but the target is constant, an identifier or ignored ({kinds}), so "
            "there is nothing to learn from. Add a column that varies, or correct one in `kinds`."
        )
    return tuple(columns), pack_cells(used, reader.scan.rows.height)


def _collect_warnings(table: Table, reader: ColumnReader, choice: TaskChoice) -> tuple[str, ...]:
    counts, names = reader.scan.counts, reader.source.names
    warnings = [*reader.source.warnings.values(), *get_label_warnings(table.target, counts.classes)]
    if choice.is_doubtful:
        warnings.append(
            f"The {table.n_classes:,} numbers in {table.target!r} were read as classes. To predict "
            "them as a quantity, set `task` to regression."
        )
    if counts.n_unlabelled:
        rows = "1 row was" if counts.n_unlabelled == 1 else f"{counts.n_unlabelled:,} rows were"
        warnings.append(f"{rows} dropped for having no label in column {table.target!r}.")
    if counts.infinite.any():
        affected = format_samples([names[index] for index in np.flatnonzero(counts.infinite)])
        warnings.append(f"Numbers that are infinite or beyond 3.4e38 count as missing: {affected}.")
    inferred = (column for column in table.columns if not column.declared)
    if identifiers := [column.name for column in inferred if column.kind is ColumnKind.IDENTIFIER]:
        warnings.append(
            f"Excluded as identifiers, since nearly all values are distinct: "
            f"{format_samples(identifiers)}. To use one, set its kind in `kinds`."
        )
    if leaks := find_leaks(table):
        warnings.append(
            f"Likely leak: {format_samples(leaks)} alone predicts the target almost perfectly. "
            "If it is unavailable at prediction time, add it to `ignore`."
        )
    return tuple(warnings)


def _read_entity_columns(table: Table, reader: ColumnReader) -> dict[str, CodedColumn]:
    """Return the columns that look like repeating ids, unless `group_by` or `kinds` settles it."""
    roles, candidates = reader.roles, {}
    indices = {name: index for index, name in enumerate(reader.source.names)}
    for column in table.columns if roles.group is None else ():
        index = indices[column.name]
        if column.declared or index in (roles.order, roles.weight):
            continue
        if column.kind is ColumnKind.NOMINAL and column.used:
            candidates[column.name] = table.cells.coded[column.name]
        elif column.kind in _ID_KINDS and has_entity_name(column.name):
            candidates[column.name] = _read_coded(reader, index, reader.infer_value_kind(index))
    return {name: values for name, values in candidates.items() if is_entity_column(name, values)}


def _read_weights(reader: ColumnReader, index: int) -> FloatArray:
    values, _ = reader.read_as(index, ColumnKind.NUMBER)
    numbers = values.to_numbers() if isinstance(values, CodedColumn) else values.to_numpy()
    weights = numbers.astype(float)
    invalid = weights[~(weights >= 0)]
    if len(invalid) or not weights.any():
        problem = "only zeros"
        if len(invalid):
            problem = "a missing value" if np.isnan(invalid[0]) else str(invalid[0])
        raise InvalidInput(
            f"The `weight` column {reader.source.names[index]!r} has {problem}. Every weight must "
            "be at least 0, and at least one must be positive."
        )
    return weights


def _read_groups(reader: ColumnReader, index: int) -> IntArray:
    """Return group ids from column `index`. Each row with a missing value is a separate group."""
    return get_group_ids(_read_coded(reader, index, ColumnKind.NOMINAL))


def _read_order(reader: ColumnReader, index: int) -> Int32Array:
    """Return ranks from column `index`. Missing values rank first, so they are never the latest."""
    kind = reader.roles.kinds.get(index) or reader.infer_value_kind(index)
    column = _read_coded(reader, index, kind)
    if kind not in ORDERED_KINDS and not _is_sortable_text(column.values.tolist()):
        raise InvalidInput(
            f"The `order_by` column {reader.source.names[index]!r} has text with no clear "
            f"order: {format_samples(column.values.tolist())}. Choose a column of numbers or dates."
        )
    return column.codes


def _read_coded(reader: ColumnReader, index: int, kind: ColumnKind) -> CodedColumn:
    values, _ = reader.read_as(index, kind)
    return CodedColumn.from_numbers(values.to_numpy()) if isinstance(values, pl.Series) else values


def _is_sortable_text(texts: list[str]) -> bool:
    """Return whether `texts` have one pattern, most significant field first, as 2024-Q1 has."""
    patterns = pl.Series(texts, dtype=pl.String).str.replace_all("[0-9]", "0").unique()
    return len(patterns) == 1 and patterns.str.contains(r"^\D*(0+\D*$|0000)").item()
