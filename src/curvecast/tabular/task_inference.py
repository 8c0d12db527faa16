"""Whether a target holds classes or a quantity, and the reason that the reply gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from curvecast.core.arrays import FloatArray
from curvecast.core.errors import InvalidInput
from curvecast.tabular.kinds import infer_text_kind
from curvecast.tabular.options import ColumnKind, ReadOptions
from curvecast.tabular.task import Task
from curvecast.tabular.text_column import TextColumn

# Up to the first count, numbers are classes. Between the two, only evidence of order changes that.
_FEW_VALUES, _MANY_VALUES = 10, 20
# More classes than this come only from a designed sample, where they are about equally frequent.
_MAX_UNEVEN_CODES = 100
_MIN_VALUE_ROWS, _MAX_PROBE_ROWS, _MAX_PROBE_COLUMNS = 5, 50_000, 50
_MIN_SERIAL_CORRELATION = 0.45


@dataclass(frozen=True)
class TaskChoice:
    task: Task
    reason: str
    is_doubtful: bool = False
    """The classes are numbers, so the user may have meant regression."""


def get_declared_task(options: ReadOptions, kind: ColumnKind | None) -> TaskChoice | None:
    """Return the task that `options`, or the target's `kind` in them, settles."""
    by_kind = Task.REGRESSION if kind is ColumnKind.NUMBER else Task.CLASSIFICATION
    if options.task is Task.REGRESSION and kind and by_kind is Task.CLASSIFICATION:
        raise InvalidInput(f"`task` is regression, but `kinds` makes the target {kind}. Drop one.")
    if options.task:
        return TaskChoice(options.task, "It was requested.")
    return TaskChoice(by_kind, f"The target was declared as {kind}.") if kind else None


def are_numbers(labels: Sequence[str], options: ReadOptions) -> bool:
    """Return whether a column of the distinct `labels` would be read as numbers."""
    column = TextColumn("", pl.Series([x for x in labels if x != "NA"], dtype=pl.String), options)
    return infer_text_kind(column, None, sample_fraction=1) is ColumnKind.NUMBER


def infer_task(
    rows: pl.DataFrame, target: int, counts: Mapping[str, int], options: ReadOptions, is_text: bool
) -> TaskChoice:
    """Infer the task from the label `counts`, and from `rows`, whose column `target` has labels.

    `is_text` says that the file's format declares the labels to be strings.
    """
    if len(counts) <= 2:
        return TaskChoice(Task.CLASSIFICATION, "The target has two values.")
    numbers = _parse_labels(list(counts), options)
    n_values, is_integer = len(numbers), all(x.is_integer() for x in numbers.values())
    if not are_numbers(list(counts), options) or n_values < min(len(counts), _MANY_VALUES):
        return TaskChoice(Task.CLASSIFICATION, "The target's values are not numbers.")
    facts = f"The target has {n_values:,} distinct numbers"
    rarely_repeats = sum(count == 1 for count in counts.values()) > len(counts) / 3
    if (rarely_repeats or n_values > _MANY_VALUES) and not is_integer:
        return TaskChoice(Task.REGRESSION, f"{facts}, with fractions.")
    if n_values <= _FEW_VALUES:
        return TaskChoice(Task.CLASSIFICATION, f"{facts}, which is few.", is_doubtful=True)
    if rarely_repeats:
        return TaskChoice(Task.REGRESSION, f"{facts}, many of them in only one row.")
    if is_text:
        return TaskChoice(Task.CLASSIFICATION, f"{facts}, stored as text.", is_doubtful=True)
    if n_values > _MAX_UNEVEN_CODES and max(counts.values()) > 10 * min(counts.values()):
        return TaskChoice(Task.REGRESSION, f"{facts}, which is many.")
    labels = sorted(numbers, key=numbers.__getitem__)
    is_ordered = _test_feature_order(rows, target, labels)
    if is_ordered is None:
        log_counts = np.log([[counts[label]] for label in labels])
        is_smooth = _sum_serial_covariances(log_counts) > 0.6 * log_counts.var() > 0.1
        is_ordered = n_values > _MANY_VALUES or bool(is_smooth)
    if is_ordered:
        return TaskChoice(Task.REGRESSION, f"{facts}, which behave as a quantity.")
    return TaskChoice(Task.CLASSIFICATION, f"{facts}, which behave as codes.", is_doubtful=True)


def _parse_labels(labels: list[str], options: ReadOptions) -> dict[str, float]:
    """Return the number of each of `labels` that has one, in the notation that parses the most."""
    column = TextColumn("", pl.Series(labels, dtype=pl.String), options)
    best = min(column.get_parses(ColumnKind.NUMBER).values(), key=lambda x: np.isnan(x).sum())
    pairs = zip(column.strings, best.tolist(), strict=True)
    return {label: number for label, number in pairs if np.isfinite(number)}


def _test_feature_order(rows: pl.DataFrame, target: int, labels: list[str]) -> bool | None:
    """Return whether adjacent `labels` have similar rows, or None if the numbers cannot tell.

    The mean row of each age is near that of the next age. That of each product code is not.
    """
    rows = rows.gather_every(rows.height // _MAX_PROBE_ROWS + 1)
    names = [name for name, dtype in rows.schema.items() if dtype.is_float()][:_MAX_PROBE_COLUMNS]
    codes = rows.to_series(target).cast(pl.Enum(labels), strict=False).to_physical()
    ranks = pl.col(names).rank() / pl.col(names).count()
    groups = rows.select(ranks.fill_null(0.5), code=codes).drop_nulls("code").group_by("code")
    moments = groups.agg(
        pl.len(), pl.col(names).mean(), (pl.col(names).var() / pl.len()).name.suffix("_noise")
    )
    moments = moments.filter(pl.col("len") >= _MIN_VALUE_ROWS).sort("code").drop("code", "len")
    if not names or moments.height < _FEW_VALUES / 2:
        return None
    means, noise = np.hsplit(moments.to_numpy(), 2)
    # Columns that say nothing about the target would hide those that do.
    signals = means.var(axis=0) - noise.mean(axis=0)
    if not (is_informative := signals > 3 * noise.mean(axis=0) + 1e-9).any():
        return None
    covariance = _sum_serial_covariances(means[:, is_informative])
    return bool(covariance > _MIN_SERIAL_CORRELATION * signals[is_informative].sum())


def _sum_serial_covariances(series: FloatArray) -> float:
    """Return the lag-1 autocovariance of each column of `series`, summed."""
    return float((series.var(axis=0) - (np.diff(series, axis=0) ** 2).mean(axis=0) / 2).sum())
