"""Groups of rows that no split may divide, because a model would recognize them and not predict."""

from dataclasses import replace

import numpy as np

from curvecast.core.arrays import IntArray
from curvecast.tabular.duplicates import factorize, find_duplicate_groups, merge_groups
from curvecast.tabular.entities import MIN_ENTITIES, measure_entity_leak
from curvecast.tabular.table import CodedColumn, Table, select_columns

_MAX_GROUP_FRACTION = 0.5


def get_group_ids(column: CodedColumn) -> IntArray:
    """Return a group id for each row of `column`. Each missing value is a separate group."""
    return factorize(np.where(column.codes > 0, column.codes, -np.arange(len(column.codes))))


def group_entities(table: Table, columns: dict[str, CodedColumn]) -> Table:
    """Treat each of the id `columns` as `group_by`, if holding out its ids lowers the score."""
    entities = {name: get_group_ids(column) for name, column in columns.items()}
    leaks = {name: measure_entity_leak(table, name, ids) for name, ids in entities.items()}
    for name in sorted(filter(leaks.get, leaks), key=lambda name: -leaks[name]):
        groups = _add_groups(table, entities[name])
        sizes = np.bincount(groups)
        # Crossed ids, such as users and items, connect nearly all rows.
        if len(sizes) < MIN_ENTITIES or sizes.max() > _MAX_GROUP_FRACTION * table.n_rows:
            continue
        warning = (
            f"The ids in {name!r} repeat, and a model scores clearly worse on ids that it has not "
            "seen. So whole ids are held out, as with `group_by`, and the score is for new ids. If "
            "new rows will have the same ids, set this column to nominal in `kinds`."
        )
        table = replace(
            _exclude_column(table, name), groups=groups, warnings=(*table.warnings, warning)
        )
    return table


def group_duplicates(table: Table, order_name: str | None) -> Table:
    """Group the rows that are copies of one another, apart from the column `order_name`."""
    duplicates = find_duplicate_groups(_exclude_column(table, order_name).cells, table.labels)
    if duplicates is None:
        return table
    at_least = "At least " if table.n_rows < table.file_rows else ""
    warning = (
        f"{at_least}{table.n_rows - duplicates.max() - 1:,} of the rows duplicate an earlier row's "
        "values. Duplicates stay on one side of every split, so they do not inflate the score."
    )
    return replace(
        table, groups=_add_groups(table, duplicates), warnings=(*table.warnings, warning)
    )


def _add_groups(table: Table, groups: IntArray) -> IntArray:
    return groups if table.groups is None else merge_groups(table.groups, groups)


def _exclude_column(table: Table, name: str | None) -> Table:
    """Return `table` without the feature `name`, unless that is not one or is the only one."""
    others = [other for other in table.used_column_names if other != name]
    return select_columns(table, others) if 0 < len(others) < len(table.used_columns) else table
