"""Warnings for columns whose new values are mostly unlike those of training."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from curvecast.core.arrays import Array, BoolArray, FloatArray
from curvecast.tabular.names import format_samples
from curvecast.tabular.options import ORDERED_KINDS, ColumnKind
from curvecast.tabular.table import Cells, CodedColumn, Column
from curvecast.tabular.transforms import ColumnTransform, OrdinalTransform

_MAX_PROFILED_CELLS = 2**21
_MIN_PROFILED_ROWS = 2000
_MIN_DATE_MARGIN_SECONDS = 5 * 365 * 86_400
"""New rows are expected to be later than the training rows."""
_MIN_MISSING_RATE = 0.02
"""One row with a missing value is ordinary, even if training had none."""
_MIN_RATE_INCREASE = 0.25
_SIGNIFICANCE = 0.01
_MAX_WARNINGS = 10


@dataclass(frozen=True)
class ColumnProfile:
    """The statistics of one column over the training rows. It is stored in encoder.json."""

    missing_rate: float
    unseen_rate: float = 0
    """The expected fraction of a nominal column's new values that are unseen levels."""
    minimum: float | None = None
    maximum: float | None = None
    """Of numbers, or of dates in Unix seconds."""


def fit_profiles(columns: Sequence[Column], cells: Cells, rows: Array) -> dict[str, ColumnProfile]:
    """Return the profile of each of `columns` over an evenly spaced sample of `rows`."""
    n_sampled = max(_MAX_PROFILED_CELLS // len(columns), _MIN_PROFILED_ROWS)
    rows = rows[:: len(rows) // n_sampled + 1]
    numbers = cells.numbers.take(rows, axis=0)
    numeric_profiles = _profile_numbers(numbers)
    return {
        column.name: _profile_coded(column.kind, cells.coded[column.name].take(rows))
        if column.name in cells.coded
        else next(numeric_profiles)
        for column in columns
    }


def _profile_numbers(numbers: Array) -> Iterator[ColumnProfile]:
    """Yield the profile of each column of the matrix `numbers`, in which NaN is missing."""
    missing_rates = (np.isnan(numbers).sum(axis=0) / max(len(numbers), 1)).round(4).tolist()
    minima = np.fmin.reduce(numbers, axis=0, initial=np.inf).tolist()
    maxima = np.fmax.reduce(numbers, axis=0, initial=-np.inf).tolist()
    for rate, minimum, maximum in zip(missing_rates, minima, maxima, strict=True):
        yield ColumnProfile(rate, 0, minimum, maximum) if minimum < maximum else ColumnProfile(rate)


def _profile_coded(kind: ColumnKind, column: CodedColumn) -> ColumnProfile:
    if kind in ORDERED_KINDS:
        return next(_profile_numbers(column.to_numbers()[:, None]))
    counts = np.bincount(column.codes, minlength=1)
    # The Good-Turing estimate: a new level is as likely as one that has occurred once.
    unseen_rate = (np.count_nonzero(counts[1:] == 1) + 1) / (counts[1:].sum() + 1)
    missing_rate = counts[0] / max(len(column.codes), 1)
    return ColumnProfile(round(float(missing_rate), 4), round(float(unseen_rate), 4))


class DriftMonitor:
    """Counts missing, unseen and out-of-range values of `columns` over all batches of an input."""

    def __init__(
        self,
        columns: Sequence[Column],
        transforms: Mapping[str, ColumnTransform],
        profiles: Mapping[str, ColumnProfile],
    ) -> None:
        self._columns, self._transforms = columns, transforms
        self._profiles = [
            profiles.get(column.name) or _make_default_profile(column, transforms.get(column.name))
            for column in columns
        ]
        self._bounds = np.array(
            list(map(get_plausible_range, columns, self._profiles, strict=True))
        ).T
        self._n_rows = 0
        self._n_missing, self._n_unexpected = np.zeros((2, len(columns)), np.int64)
        self._examples: dict[int, str] = {}

    def add(self, cells: Cells) -> None:
        """Count one batch of `cells`."""
        self._n_rows += len(cells.numbers)
        is_coded = np.array([column.name in cells.coded for column in self._columns])
        self._add_numbers(np.flatnonzero(~is_coded), cells.numbers)
        for index in np.flatnonzero(is_coded).tolist():
            column = self._columns[index]
            coded, transform = cells.coded[column.name], self._transforms[column.name]
            if column.kind in ORDERED_KINDS:
                self._add_numbers(np.array([index]), coded.to_numbers()[:, None])
                continue
            counts = np.bincount(coded.codes, minlength=len(coded.values) + 1)
            self._n_missing[index] += counts[0]
            if isinstance(transform, OrdinalTransform):
                unseen_counts = counts[1:] * np.isnan(transform.apply(coded.values)[:, 0])
                self._n_unexpected[index] += unseen_counts.sum()
                if unseen_counts.any():
                    example = format_samples([coded.values[unseen_counts.argmax()]])
                    self._examples.setdefault(index, example)

    def get_warnings(self) -> list[str]:
        """Return a warning for each column whose values so far are mostly unlike training's."""
        suspects = np.flatnonzero(self._n_missing + self._n_unexpected)
        warnings = {self._columns[i].name: self._get_warning(i) for i in suspects.tolist()}
        names = [name for name, warning in warnings.items() if warning]
        listed = [warnings[name] for name in names[:_MAX_WARNINGS]]
        if others := names[_MAX_WARNINGS:]:
            listed.append(f"More columns differ from training: {format_samples(others)}.")
        return listed

    def _add_numbers(self, indices: Array, numbers: FloatArray | Array) -> None:
        lower, upper = self._bounds[:, indices]
        is_far: BoolArray = (numbers < lower) | (numbers > upper)
        self._n_missing[indices] += np.isnan(numbers).sum(axis=0)
        self._n_unexpected[indices] += is_far.sum(axis=0)
        for position in np.flatnonzero(is_far.any(axis=0)):
            index, value = int(indices[position]), numbers[is_far[:, position].argmax(), position]
            self._examples.setdefault(index, _format_value(self._columns[index], value))

    def _get_warning(self, index: int) -> str:
        column, profile = self._columns[index], self._profiles[index]
        n_missing, n_unexpected = int(self._n_missing[index]), int(self._n_unexpected[index])
        n_present = self._n_rows - n_missing
        if _is_surprising(n_missing, self._n_rows, max(profile.missing_rate, _MIN_MISSING_RATE)):
            return (
                f"Column {column.name!r} is missing in {n_missing:,} of {self._n_rows:,} rows, "
                f"against {profile.missing_rate:.0%} in training. Check that it was exported."
            )
        if not _is_surprising(n_unexpected, n_present, profile.unseen_rate):
            return ""
        counts = f"{n_unexpected:,} of {n_present:,} values, such as {self._examples[index]}"
        if isinstance(transform := self._transforms.get(column.name), OrdinalTransform):
            return (
                f"Column {column.name!r} has levels that training never saw in {counts}. They "
                f"count as missing. Its levels are {format_samples(transform.levels)}."
            )
        minimum, maximum = (_format_value(column, x) for x in (profile.minimum, profile.maximum))
        return (
            f"Column {column.name!r} is far outside its training range, {minimum} to {maximum}, "
            f"in {counts}. Check its unit and notation."
        )


def _make_default_profile(column: Column, transform: ColumnTransform | None) -> ColumnProfile:
    """Return conservative rates for a model file that predates profiles."""
    n_levels = len(transform.levels) if isinstance(transform, OrdinalTransform) else 0
    return ColumnProfile(missing_rate=min(column.missing, 1), unseen_rate=min(n_levels / 100, 1))


def get_plausible_range(column: Column, profile: ColumnProfile) -> tuple[float, float]:
    """Return the training range, extended on each side by its own width."""
    if profile.minimum is None or profile.maximum is None:
        return -math.inf, math.inf
    margin = profile.maximum - profile.minimum
    if column.kind is ColumnKind.DATE:
        margin = max(margin, _MIN_DATE_MARGIN_SECONDS)
    lower = profile.minimum - margin
    if column.kind is ColumnKind.NUMBER and profile.minimum > margin / 10:
        lower = max(lower, profile.minimum / 10)  # Such as tonnes in a column of kilograms.
    return lower, profile.maximum + margin


def _is_surprising(count: int, total: int, expected_rate: float) -> bool:
    """Return whether `count` is most of `total`, and too many for chance at `expected_rate`."""
    rate = count / max(total, 1)
    if not expected_rate <= 0.5 < rate or rate < expected_rate + _MIN_RATE_INCREASE:
        return False
    # The Chernoff bound on the upper tail of the binomial distribution.
    log_bound = count * math.log(max(expected_rate, 1e-9) / rate)
    if count < total:
        log_bound += (total - count) * math.log((1 - expected_rate) / (1 - rate))
    return log_bound < math.log(_SIGNIFICANCE)


def _format_value(column: Column, value: float | None) -> str:
    if column.kind is ColumnKind.DATE:
        return str(np.datetime64(int(value or 0), "s").astype("datetime64[D]"))
    return f"{value:.8g}" if abs(value or 0) >= 1e6 else f"{value:.6g}"
