"""Resolution of column names in the options to column indices."""

from dataclasses import dataclass

import polars as pl

from curvecast.core.errors import InvalidInput
from curvecast.tabular.names import NameIndex, format_samples
from curvecast.tabular.options import ColumnKind, ReadOptions
from curvecast.tabular.parsing import clean_strings
from curvecast.tabular.sources.source import Source

_STRING_KINDS = (ColumnKind.NOMINAL, ColumnKind.BOOLEAN, ColumnKind.DATE, ColumnKind.TEXT)


@dataclass(frozen=True)
class ColumnRoles:
    """The indices of the columns that the options name."""

    target: int
    group: int | None
    order: int | None
    weight: int | None
    ignored: frozenset[int]
    kinds: dict[int, ColumnKind]
    has_numeric_target: bool = False

    @property
    def class_column(self) -> int | None:
        """The index of the target, unless that is read as a number."""
        return None if self.has_numeric_target else self.target

    @property
    def text_columns(self) -> frozenset[int]:
        """The indices of the columns to read as strings, exactly as written."""
        declared = {index for index, kind in self.kinds.items() if kind in _STRING_KINDS}
        return frozenset(i for i in (self.class_column, self.group, *declared) if i is not None)

    def is_feature(self, index: int) -> bool:
        return index not in self.ignored and index not in (self.group, self.weight)


def assign_roles(source: Source, options: ReadOptions) -> ColumnRoles:
    """Resolve the column names in `options` against `source`, and choose the target."""
    name_index = NameIndex(source.names)
    group, order, weight = (
        None if (name := getattr(options, option)) is None else name_index.find(name, option)
        for option in ("group_by", "order_by", "weight")
    )
    ignored = frozenset(name_index.find(name, "ignore") for name in options.ignore)
    kinds = {name_index.find(name, "kinds"): kind for name, kind in options.kinds.items()}
    if source.weight_column is not None:
        if weight is None and source.weight_column not in ignored:
            weight = source.weight_column
        ignored |= {source.weight_column}
    reserved = {group, order, weight, *ignored}
    if len(source.names) < 2:
        raise InvalidInput(
            f"The table needs a target and at least one other column, but it has only "
            f"{len(source.names)}: {format_samples(source.names)}. If it has more, set `separator`."
        )
    if options.target is None:
        target = _find_default_target(source, reserved)
    elif (target := name_index.find(options.target, "target")) in reserved:
        raise InvalidInput(
            f"Column {source.names[target]!r} is the target, so it cannot also be in `ignore`, "
            "`group_by`, `order_by` or `weight`."
        )
    return ColumnRoles(target, group, order, weight, ignored, kinds)


def is_unnamed(source: Source, index: int) -> bool:
    """Return whether column `index` of `source` has an empty or generated name."""
    return source.names[index] in ("", f"column_{index + 1}", f"Unnamed: {index}")


def _find_default_target(source: Source, reserved: set[int | None]) -> int:
    """Return the last column that is not `reserved` and is not both unnamed and empty."""
    candidates = [index for index in range(len(source.names)) if index not in reserved]
    if not candidates:
        raise InvalidInput("Every column has another role, so none is left to be the `target`.")
    if is_unnamed(source, candidates[-1]):
        batch = next(source.iter_batches(frozenset()), pl.DataFrame())
        while len(candidates) > 1 and batch.height and is_unnamed(source, candidates[-1]):
            column = batch.to_series(candidates[-1])
            if (clean_strings(column) if column.dtype == pl.String else column).count():
                break
            candidates.pop()
    return candidates[-1]
