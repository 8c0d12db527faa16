"""One pass over a source: cleaning, exact counts, and all rows or a bounded sample."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass

import numpy as np
import polars as pl

from curvecast.core.arrays import BoolArray, IntArray
from curvecast.core.limits import Limits
from curvecast.tabular import parsing
from curvecast.tabular.names import format_samples
from curvecast.tabular.options import ColumnKind, ReadOptions
from curvecast.tabular.parsing import FLOAT32_MAX, NA_VALUES, PLACEHOLDERS
from curvecast.tabular.roles import ColumnRoles
from curvecast.tabular.sampling import RowSampler
from curvecast.tabular.sources.source import Source, make_cell_length_error
from curvecast.tabular.spellings import find_spelling_variants
from curvecast.tabular.target import check_class_limit, parse_numeric_labels

_MAX_RESTARTS = 3
_DEFAULT_OPTIONS = ReadOptions()


@dataclass(frozen=True)
class ScanResult:
    """The rows and the statistics from one pass over a source."""

    rows: pl.DataFrame
    """Labelled rows in file order, with null for missing cells."""
    counts: ScanCounts

    def drop_unlabelled(self, is_unlabelled: BoolArray) -> ScanResult:
        """Drop the rows whose target proved to be missing. In a sample, their count is scaled."""
        factor, counts = self.counts.n_rows / self.rows.height, self.counts
        dropped = self.rows.filter(is_unlabelled)
        counts.n_rows -= round(factor * dropped.height)
        counts.n_unlabelled += round(factor * dropped.height)
        n_nulls = np.rint(factor * np.array(dropped.null_count().row(0))).astype(np.int64)
        counts.missing = np.clip(counts.missing - n_nulls, 0, counts.n_rows)
        return ScanResult(self.rows.filter(~is_unlabelled), counts)


class ScanCounts:
    """Exact statistics of the labelled rows, accumulated by batch. Arrays are (n_columns,)."""

    def __init__(self, n_columns: int, placeholders: tuple[str, ...]) -> None:
        self.classes: Counter[str] = Counter()
        self.n_rows = self.n_unlabelled = 0
        self.missing = np.zeros(n_columns, np.int64)
        self.infinite = np.zeros(n_columns, np.int64)
        self.placeholders = np.zeros(n_columns, np.int64)
        self.is_varying = np.zeros(n_columns, np.bool_)
        self._placeholders = placeholders
        self._first_values: list[object] = [None] * n_columns

    def add(self, batch: pl.DataFrame, target: int | None, infinite: IntArray) -> None:
        """Count `batch`, with any classes in column `target`, and `infinite` values per column."""
        self.n_rows += batch.height
        if target is not None:
            self.classes.update(dict(batch.to_series(target).value_counts().iter_rows()))
        self.infinite += infinite
        for count in batch.select(pl.col(pl.String).is_in(self._placeholders).sum()):
            self.placeholders[int(count.name)] += count.item()
        for index, column in enumerate(batch):
            self.missing[index] += column.null_count()
            if not self.is_varying[index]:
                self._update_is_varying(index, column.to_physical())

    def _update_is_varying(self, index: int, column: pl.Series) -> None:
        minimum = column.min()
        if minimum is not None:
            if self._first_values[index] is None:
                self._first_values[index] = minimum
            self.is_varying[index] = not self._first_values[index] == minimum == column.max()


def scan_source(
    source: Source,
    roles: ColumnRoles,
    limits: Limits,
    sample: bool,
    options: ReadOptions = _DEFAULT_OPTIONS,
) -> ScanResult:
    """Return the counts and rows of `source`; with `sample`, only a bounded sample of rows.

    The scan restarts in the rare case that a late row changes how a column must be read.
    """
    text_columns, restarts = roles.text_columns, 0
    declared = dict.fromkeys(filter(source.is_categorical, range(len(source.names))), NA_VALUES)
    is_verbatim = source.is_typed and roles.kinds.get(roles.target) is ColumnKind.NOMINAL
    if is_verbatim:
        declared[roles.target] = NA_VALUES
    is_na_ambiguous = options.missing_values is None and roles.target not in declared
    if roles.has_numeric_target:
        declared.pop(roles.target, None)
        is_na_ambiguous = False
    while True:
        levels = declared | ({roles.target: ("NA",)} if is_na_ambiguous else {})
        result = _scan_once(source, roles, text_columns, options, levels, limits, sample)
        if not isinstance(result, ScanResult):
            restarts += 1
            text_columns |= result if restarts < _MAX_RESTARTS else set(range(len(source.names)))
        elif is_na_ambiguous and _is_na_missing(result.counts.classes):
            is_na_ambiguous = False
        else:
            break
    if is_na_ambiguous and (n_rows := result.counts.classes["NA"]):
        source.warnings["na_label"] = (
            f"'NA' in target column {source.names[roles.target]!r} was read as a label, in "
            f"{n_rows:,} rows. If it means missing, name it in `missing_values`."
        )
    return result if is_verbatim else _merge_label_spellings(result, source, roles.target)


def _scan_once(
    source: Source,
    roles: ColumnRoles,
    text_columns: Set[int],
    options: ReadOptions,
    levels: Mapping[int, Collection[str]],
    limits: Limits,
    sample: bool,
) -> ScanResult | set[int]:
    """Return the result, or the indices of the columns that changed from numbers to strings."""
    counts = ScanCounts(len(source.names), PLACEHOLDERS if options.missing_values is None else ())
    sampler = RowSampler(len(source.names), roles.class_column, is_bounded=sample)
    target, first_strings = roles.target, None
    for raw in source.iter_batches(text_columns):
        strings = {index for index, dtype in enumerate(raw.dtypes) if dtype == pl.String}
        first_strings = strings if first_strings is None else first_strings
        if changed := first_strings ^ strings:
            return changed
        batch, infinite = clean_batch(raw, source.names, limits, options, levels)
        if (labels := batch.to_series(target)).has_nulls():
            is_nonblank = pl.any_horizontal(pl.all().is_not_null())
            counts.n_unlabelled += batch.filter(labels.is_null()).select(is_nonblank.sum()).item()
            batch = batch.filter(labels.is_not_null())
        counts.add(batch, roles.class_column, infinite)
        check_class_limit(source.names[target], counts.classes, limits)
        sampler.add(batch)
    return ScanResult(sampler.collect_rows(), counts)


def _is_na_missing(classes: Counter[str]) -> bool:
    """Return whether NA is missing: among numbers or R's TRUE and FALSE, but not beside EU."""
    others = classes.keys() - {"NA"}
    is_logical = {label.lower() for label in others} == {"true", "false"}
    return "NA" in classes and (is_logical or parse_numeric_labels(others) is not None)


def _merge_label_spellings(result: ScanResult, source: Source, target: int) -> ScanResult:
    """Return `result` with one spelling of each class in column `target` of `source`."""
    classes = result.counts.classes
    if not (variants := find_spelling_variants(classes)):
        return result
    for variant, label in variants.items():
        classes[label] += classes.pop(variant)
    source.warnings["label_spellings"] = (
        f"The labels {format_samples(sorted(variants))} were read as other spellings of "
        f"{format_samples(sorted(set(variants.values())))}."
    )
    labels = result.rows.to_series(target).replace(variants)
    return ScanResult(result.rows.with_columns(labels), result.counts)


def clean_batch(
    batch: pl.DataFrame,
    names: Sequence[str],
    limits: Limits,
    options: ReadOptions = _DEFAULT_OPTIONS,
    levels: Mapping[int, Collection[str]] | None = None,
) -> tuple[pl.DataFrame, IntArray]:
    """Return `batch` with null for missing cells, and the count of infinite values per column.

    A number beyond the float32 range counts as infinite, and infinite values become null. `names`
    are the column names for error messages. `levels` has, by column index, the cells that are not
    missing although they are default spellings of missing, such as the category NA.
    """
    _check_cell_lengths(batch, names, limits)
    infinite = np.zeros(batch.width, np.int64)
    columns = batch.get_columns()
    if options.missing_values:
        columns = [_clear_missing_codes(column, options.missing_values) for column in columns]
    na_values = parsing.get_na_values(options)
    names_by_na_values: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for index, column in enumerate(columns):
        if column.dtype == pl.String:
            kept = (levels or {}).get(int(column.name)) if options.missing_values is None else None
            missing = tuple(sorted({*na_values}.difference(kept) | {""})) if kept else na_values
            names_by_na_values[missing].append(column.name)
        elif column.dtype.is_float() and not _is_surely_finite(column):
            magnitude = column.fill_nan(None).abs()
            infinite[index] = (magnitude > FLOAT32_MAX).sum()
            columns[index] = column.set((magnitude <= FLOAT32_MAX).fill_null(False).not_(), None)
    cleaned = (parsing.clean_expr(pl.col(keys), na) for na, keys in names_by_na_values.items())
    return pl.DataFrame(columns).with_columns(cleaned), infinite


def _clear_missing_codes(column: pl.Series, missing_values: tuple[str, ...]) -> pl.Series:
    """Return a float or datetime `column` with null where it equals one of `missing_values`."""
    if column.dtype == pl.String:
        return column
    is_date = column.dtype == pl.Datetime
    values = column.dt.epoch("us") / 1e6 if is_date else column
    codes = pl.Series(parsing.parse_missing_codes(missing_values, is_date), dtype=pl.Float64)
    return column.set(values.is_in(codes.cast(values.dtype).to_list()).fill_null(False), None)


def _is_surely_finite(column: pl.Series) -> bool:
    """Check `column` in one fast pass: a sum of squares is NaN or huge if any term is."""
    return bool((column.dot(column) or 0) <= FLOAT32_MAX**2)


def _check_cell_lengths(batch: pl.DataFrame, names: Sequence[str], limits: Limits) -> None:
    for column in batch:
        # The size costs O(1), and is usually too small for any cell to exceed the limit.
        is_large = column.dtype == pl.String and column.estimated_size() > limits.max_cell_length
        if is_large and column.str.len_chars().gt(limits.max_cell_length).any():
            raise make_cell_length_error(f"Column {names[int(column.name)]!r}", limits)
