"""Validation of the target column, and matching of labels to classes."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import islice

import numpy as np
import polars as pl

from curvecast.core.arrays import FloatArray, Int32Array
from curvecast.core.errors import InvalidInput, TooLarge
from curvecast.core.limits import Limits
from curvecast.tabular.names import format_samples
from curvecast.tabular.options import ReadOptions
from curvecast.tabular.parsing import DECIMAL_MARKS, clean_strings, get_na_values, parse_numbers
from curvecast.tabular.transforms import OrdinalTransform

_MAX_PLAUSIBLE_CLASSES, _MAX_REPORTED_LABELS = 20, 2_000
_MAX_BINS, _MIN_BIN_ROWS = 10, 20


class TooManyClasses(TooLarge):
    """The scan stopped early. If `labels`, some of those so far, are numbers, it is regression."""

    labels: Sequence[str] = ()


def parse_numeric_labels(labels: Collection[str]) -> pl.Series | None:
    """Return `labels` as numbers, or None unless all parse with one decimal mark."""
    texts = pl.Series(list(labels), dtype=pl.String)
    parses = (parse_numbers(texts, mark) for mark in DECIMAL_MARKS)
    return next((numbers for numbers in parses if not numbers.has_nulls()), None)


def check_class_limit(name: str, counts: Mapping[str, int], limits: Limits) -> None:
    """Raise if the label `counts` of target `name` exceed `limits.max_classes`."""
    if len(counts) > limits.max_classes:
        error = TooManyClasses(
            f"Target column {name!r} has more than {limits.max_classes:,} classes. Set `target` to "
            "another column, merge rare classes, or raise `max_classes`."
        )
        error.labels = list(islice(counts, _MAX_REPORTED_LABELS))
        raise error


def check_classes(name: str, counts: Mapping[str, int], declared: bool) -> None:
    """Raise `InvalidInput` unless the label `counts` of target `name` suit classification.

    If the options have `declared` it to be classes, only a single class is rejected.
    """
    n_rows = sum(counts.values())
    if len(counts) == 1:
        raise InvalidInput(
            f"Target column {name!r} has one class, {format_samples(list(counts))}, in all "
            f"{n_rows:,} rows, so there is nothing to learn. Set `target` to another column, or "
            "add rows of a second class."
        )
    if declared:
        return
    if len(counts) > max(_MAX_PLAUSIBLE_CLASSES, 0.7 * n_rows):
        raise InvalidInput(
            f"Target column {name!r} has {len(counts):,} distinct values in {n_rows:,} rows, so "
            "it looks like an identifier or free text. Set `target` to the column to predict."
        )


def bin_values(name: str, values: FloatArray) -> Int32Array:
    """Return the quantile bin of each of the `values` of target `name`. No bin is empty."""
    if values.min() == values.max():
        raise InvalidInput(
            f"Target column {name!r} is {values[0]:g} in all {len(values):,} rows, so there is "
            "nothing to learn. Set `target` to another column, or add rows with other values."
        )
    n_bins = min(max(len(values) // _MIN_BIN_ROWS, 2), _MAX_BINS)
    edges = np.quantile(values, np.arange(1, n_bins) / n_bins, method="lower")
    # A bin ends at its edge. If nearly all rows have the maximum, the others still need a bin.
    edges = np.unique(np.minimum(edges, values[values < values.max()].max()))
    return np.searchsorted(edges, values).astype(np.int32)


def get_label_warnings(name: str, counts: Mapping[str, int]) -> list[str]:
    """Return warnings about suspicious labels in the `counts` of target `name`."""
    warnings = []
    variants: dict[str, dict[str, int]] = defaultdict(dict)
    for label in sorted(counts):
        variants[label.casefold()][label] = counts[label]
    # A typo is much rarer than the correct label; hAd and had, equally frequent, are two classes.
    typos = [group for group in variants.values() if 2 * min(group.values()) < max(group.values())]
    if similar := [label for labels in typos for label in labels]:
        warnings.append(
            f"The labels {format_samples(similar)} of column {name!r} differ only in case, and "
            "are separate classes. If they are one class, use one spelling."
        )
    if singletons := sorted(label for label, count in counts.items() if count == 1):
        warnings.append(f"Classes with one row cannot be scored: {format_samples(singletons)}.")
    return warnings


def match_labels(
    cells: pl.Series,
    classes: Sequence[str],
    options: ReadOptions = ReadOptions(),  # noqa: B008 - Immutable.
) -> tuple[Int32Array, list[str]]:
    """Return the index in `classes` of each of `cells`, and the sorted unknown labels.

    The index is -1 for a missing or unknown label.
    """
    cells = clean_strings(cells, tuple(v for v in get_na_values(options) if v not in classes))
    transform = OrdinalTransform(tuple(classes))
    codes = transform.level_codes
    indices = {cell: codes.get(transform.match_level(cell)) for cell in cells.drop_nulls().unique()}
    matched = {cell: index for cell, index in indices.items() if index is not None}
    labels = cells.replace_strict(matched, default=-1, return_dtype=pl.Int32).fill_null(-1)
    return labels.to_numpy(), sorted(indices.keys() - matched.keys())
