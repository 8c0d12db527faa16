"""Column transforms. Their fields are stored in encoder.json.

`fit` learns from the training rows of a column. `apply` maps (n_values,) distinct values to
(n_values, n_features) features, so its cost does not grow with repeats.
"""

import operator
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal

import numpy as np
import polars as pl
from pydantic import Field

from curvecast.core.arrays import Array, FloatArray, Int32Array
from curvecast.tabular.parsing import FLOAT32_MAX
from curvecast.tabular.spellings import parse_booleans
from curvecast.tabular.table import CodedColumn

MAX_LEVELS = 30_000
_MAX_WORDS = 100
_MAX_VOCABULARY_ROWS = 50_000
_WORD = r"[\p{Han}\p{Hiragana}\p{Katakana}]|[\w--\p{Han}\p{Hiragana}\p{Katakana}]+"
_DAY_SECONDS = 86_400
_MIN_RELATIVE_GAP = 2**-21
"""At least four steps of float32."""
_MAX_KNOTS = 100_000
"""Bounds the size of encoder.json. No learner has a split for each of so many values."""
_DECIMAL_COMMA = re.compile(r"^([+-]?[0-9]+),([0-9]{1,2}|[0-9]{4,})$")
_BYTES_LITERAL = re.compile(r"^b'(.*)'$")
"""How an encoder of release 0.1.0 stores a level of a binary column."""

_OptionalNumbers = Annotated[tuple[float, ...], Field(exclude_if=operator.not_)]


@dataclass(frozen=True)
class OffsetTransform:
    """Subtracts `origin` from numbers too large for float32 to distinguish.

    If that is not enough, as for two distant clusters of ids, it also widens the gaps that float32
    would close, by adding the linear interpolation of `shifts` at `knots`. Order is preserved.
    """

    origin: float
    knots: _OptionalNumbers = ()
    shifts: _OptionalNumbers = ()
    tag: Literal["shifted"] = "shifted"

    @classmethod
    def fit(cls, column: CodedColumn) -> OffsetTransform:
        observed = _get_observed_values(column)
        origin = _get_origin(observed)
        centered = observed - origin
        if np.diff(centered.astype(np.float32)).all():
            return cls(origin)
        min_gaps = np.maximum(np.abs(centered[:-1]), np.abs(centered[1:])) * _MIN_RELATIVE_GAP
        padding = np.maximum(min_gaps - np.diff(centered), 0)
        shifts = np.append(0, padding.cumsum())
        is_knot = np.append(0, padding) + np.append(padding, 0) > 0
        if is_knot.sum() > _MAX_KNOTS:
            return cls(origin)
        shifts -= shifts[len(observed) // 2]
        return cls(origin, tuple(observed[is_knot].tolist()), tuple(shifts[is_knot].tolist()))

    def get_feature_names(self, column: str) -> list[str]:
        return [column]

    def apply(self, values: FloatArray) -> Array:
        shifts = np.interp(values, self.knots, self.shifts) if self.knots else 0
        return np.clip(values - self.origin + shifts, -FLOAT32_MAX, FLOAT32_MAX)[:, None]


@dataclass(frozen=True)
class OrdinalTransform:
    """Encodes a nominal column as indices into `levels`, most frequent first."""

    levels: tuple[str, ...]
    tag: Literal["levels"] = "levels"

    @classmethod
    def fit(cls, column: CodedColumn, keep_unseen: bool) -> OrdinalTransform:
        """Order the levels of `column` by frequency; `keep_unseen` retains those with no row."""
        counts = np.bincount(column.codes, minlength=len(column.values) + 1)[1:]
        order = np.argsort(-counts, kind="stable")
        if keep_unseen:
            return cls(tuple(column.values[order]))
        order = order[: min(np.count_nonzero(counts), MAX_LEVELS)]
        return cls(tuple(_drop_case_variants(column.values[order], counts[order].tolist())))

    def get_feature_names(self, column: str) -> list[str]:
        return [column]

    def apply(self, values: Array) -> Array:
        codes, by_key = self.level_codes, self._levels_by_key
        levels = (raw if raw in codes else by_key.get(_fold_case(raw)) or raw for raw in values)
        return np.array([codes.get(level, np.nan) for level in levels])[:, None]

    def match_level(self, value: str) -> str:
        """Return the only level equivalent to `value`, as 1 is to 1.0, or else `value`."""
        if value in self.level_codes:
            return value
        level = self._levels_by_key.get(_get_match_key(value))
        if not level and self._levels_by_bit:
            bits = parse_booleans([value, *self.levels])
            level = self._levels_by_bit.get(bits[value]) if bits else None
        return level or value

    @cached_property
    def level_codes(self) -> dict[str, int]:
        return {level: code for code, level in enumerate(self.levels)}

    @cached_property
    def _levels_by_key(self) -> dict[str | float, str | None]:
        levels: dict[str | float, str | None] = {}
        for level in self.levels:
            key = _get_match_key(level)
            levels[key] = None if key in levels else level
        return levels

    @cached_property
    def _levels_by_bit(self) -> dict[bool, str]:
        bits = parse_booleans(self.levels) if len(self.levels) == 2 else {}
        return {bit: level for level, bit in bits.items()}


@dataclass(frozen=True)
class CalendarTransform:
    """Encodes a date as days since `origin` and the calendar `parts` that vary in training."""

    origin: float
    parts: tuple[str, ...]
    tag: Literal["calendar"] = "calendar"

    @classmethod
    def fit(cls, column: CodedColumn) -> CalendarTransform:
        observed = _get_observed_values(column)
        parts = _extract_calendar_parts(observed)
        varying = tuple(name for name, part in parts.items() if (part != part[:1]).any())
        return cls(_get_origin(observed), varying)

    def get_feature_names(self, column: str) -> list[str]:
        return [f"{column} ({part})" for part in ("days", *self.parts)]

    def apply(self, values: FloatArray) -> Array:
        parts = _extract_calendar_parts(values)
        days = (values - self.origin) / _DAY_SECONDS
        return np.column_stack([days, *(parts[name] for name in self.parts)])


@dataclass(frozen=True)
class TextTransform:
    """Encodes free text as its length and an indicator for each of `words`."""

    words: tuple[str, ...]
    tag: Literal["words"] = "words"

    @classmethod
    def fit(cls, column: CodedColumn, labels: Int32Array) -> TextTransform:
        """Select the words of `column` with the highest chi-squared score against `labels`."""
        rows = np.flatnonzero(column.codes)[:_MAX_VOCABULARY_ROWS]
        labels = labels[rows]
        tokens = _tokenize(column.values[column.codes[rows] - 1])
        tokens = tokens.with_columns(label=labels[tokens["text"].to_numpy()])
        counts = tokens.group_by("word", "label").len().cast({"len": pl.Float64})
        priors = np.bincount(labels)[counts["label"].to_numpy()] / max(len(labels), 1)
        total = pl.col("len").sum()
        chi_squared = (pl.col("len") ** 2 / pl.col("prior")).sum() / total - total
        scores = (
            counts.with_columns(prior=priors)
            .group_by("word")
            .agg(total=total, score=chi_squared.round(6))  # Sums vary with thread order.
            .filter(pl.col("total") > 2)
            .sort("score", "word", descending=[True, False])
        )
        return cls(tuple(scores["word"].head(_MAX_WORDS)))

    def get_feature_names(self, column: str) -> list[str]:
        return [f"{column} (length)", *(f"{column} (has {word})" for word in self.words)]

    def apply(self, values: Array) -> Array:
        features = np.zeros((len(values), 1 + len(self.words)), np.float32)
        features[:, 0] = [len(text) for text in values]
        vocabulary = pl.DataFrame({"word": self.words}, {"word": pl.String})
        tokens = _tokenize(values).join(vocabulary.with_row_index(offset=1), on="word")
        features[tokens["text"].to_numpy(), tokens["index"].to_numpy()] = 1
        return features


ColumnTransform = OffsetTransform | OrdinalTransform | CalendarTransform | TextTransform


def _get_observed_values(column: CodedColumn) -> Array:
    return column.values[np.flatnonzero(np.bincount(column.codes)[1:])]


def _get_origin(observed: FloatArray) -> float:
    """Return the median of the sorted, distinct `observed` values."""
    return float(observed[len(observed) // 2]) if len(observed) else 0.0


def _get_match_key(text: str) -> str | float:
    """Return a key that is equal for 1, 1.0, 1,0 and 01, or for True and true."""
    text = _BYTES_LITERAL.sub(r"\1", text)
    with suppress(ValueError):
        number = float(_DECIMAL_COMMA.sub(r"\1.\2", text))
        if abs(number) < 2**53:  # Longer codes would collide as floats.
            return number
    return _fold_case(text)


def _fold_case(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _drop_case_variants(levels: Iterable[str], descending_counts: Iterable[int]) -> Iterator[str]:
    """Yield `levels` without rare case variants, which are encoded as the frequent variant.

    Short codes are case-sensitive, such as the genotypes Aa and AA.
    """
    max_counts: dict[str, int] = {}
    for level, count in zip(levels, descending_counts, strict=True):
        if 2 * count >= max_counts.setdefault(_fold_case(level), count) or len(level) < 3:
            yield level


def _extract_calendar_parts(seconds: FloatArray) -> dict[str, Array]:
    days = (seconds // _DAY_SECONDS).astype(np.int64).astype("datetime64[D]")
    months = days.astype("datetime64[M]")
    return {
        "month": months.astype(np.int64) % 12 + 1,
        "day": (days - months).astype(np.int64) + 1,
        "weekday": (days.astype(np.int64) + 3) % 7,  # 1970 began on a Thursday; Monday is 0.
        "hour": seconds % _DAY_SECONDS / 3600,
    }


def _tokenize(texts: Array) -> pl.DataFrame:
    """Return a frame with a row for each distinct `word` of each `text`, an index into `texts`."""
    words = pl.Series("word", texts.tolist(), pl.String).str.to_lowercase().str.extract_all(_WORD)
    return words.list.unique().to_frame().with_row_index("text").explode("word").drop_nulls()
