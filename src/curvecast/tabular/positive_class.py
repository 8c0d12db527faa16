"""Which of two classes is positive. It is always the second of `Table.classes`."""

from dataclasses import replace

import polars as pl

from curvecast.core.errors import InvalidInput
from curvecast.tabular.names import format_samples
from curvecast.tabular.table import Table
from curvecast.tabular.target import match_labels, parse_numeric_labels

_POSITIVE_WORDS = {"true": "false", "yes": "no", "t": "f", "y": "n"}
"""Each with the negative that it must be paired with."""


def choose_positive_class(table: Table) -> str:
    """Return 1, true or yes if the two classes of `table` are such a pair, or else the rarer."""
    numbers = parse_numeric_labels(table.classes)
    for index, label in enumerate(table.classes):
        other = table.classes[1 - index]
        if numbers is not None and numbers[index] == 1 and numbers[1 - index] in (0, -1):
            return label
        if _POSITIVE_WORDS.get(label.casefold()) == other.casefold():
            return label
    first_count, second_count = table.class_counts
    return table.classes[first_count >= second_count]


def set_positive_class(table: Table, label: str | None) -> Table:
    """Return `table` with the class `label` second. With None, choose among two classes."""
    if len(table.classes) != 2:
        if label is None:
            return table
        if table.values is not None:
            raise InvalidInput(
                f"`positive_class` needs two classes, but {table.target!r} is a number to predict."
            )
        raise InvalidInput(
            f"`positive_class` needs two classes, but {table.target!r} has {len(table.classes):,}. "
            "With more, every score is an average over the classes."
        )
    [index], _ = match_labels(pl.Series([label or choose_positive_class(table)]), table.classes)
    if index < 0:
        raise InvalidInput(
            f"`positive_class` is {label!r}, but the classes of {table.target!r} are "
            f"{format_samples(table.classes)}."
        )
    if index == 1:
        return table
    classes, counts = table.classes[::-1], table.class_counts[::-1]
    return replace(table, classes=classes, class_counts=counts, labels=1 - table.labels)
