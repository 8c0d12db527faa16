"""Conversion of the cells of rows to predict to the kind that each column had in training."""

import re
from collections.abc import Callable, Iterator, Mapping
from itertools import compress

import numpy as np
import polars as pl

from curvecast.core.arrays import BoolArray, FloatArray
from curvecast.core.errors import InvalidInput
from curvecast.tabular.columns import ColumnValues, convert_typed_column
from curvecast.tabular.encoder import Encoder
from curvecast.tabular.names import NameIndex, format_samples
from curvecast.tabular.notation import NotationResolver
from curvecast.tabular.options import ORDERED_KINDS, ColumnKind, ReadOptions
from curvecast.tabular.parsing import FLOAT32_MAX, parse_missing_codes
from curvecast.tabular.sources.source import Source
from curvecast.tabular.table import CodedColumn, Column
from curvecast.tabular.text_column import TextColumn
from curvecast.tabular.transforms import OrdinalTransform

_TIME_SUFFIX = r"[0-9]{1,2}:[0-9].*$"
_MIDNIGHT = re.compile(r"[ T]00:00:00(\.0+)?$")
_CENTURY_MARGIN_SECONDS = 10 * 365 * 86_400


class ColumnConverter:
    """Converts the batches of one `source` for `encoder`.

    `iter_cells` starts another pass over the batches, for a number or date that is ambiguous.
    """

    def __init__(
        self,
        source: Source,
        encoder: Encoder,
        options: ReadOptions,
        iter_cells: Callable[[], Iterator[Mapping[str, pl.Series]]],
        is_records: bool,
    ) -> None:
        self._encoder, self._options = encoder, options
        self._iter_cells = iter_cells
        self.notations = NotationResolver(
            source, encoder, options, is_records, self._scan_notations
        )
        names = NameIndex([column.name for column in encoder.columns])
        declared = [encoder.columns[i] for name in options.kinds for i in names.find_all(name)]
        declared += [column for column in encoder.columns if column.declared]
        self._coerced_names = {column.name for column in declared}

    def convert(self, column: Column, cells: pl.Series) -> ColumnValues:
        """Return the cleaned `cells` of `column` as the values that its transform takes."""
        transform = self._encoder.transforms.get(column.name)
        if column.kind is ColumnKind.BOOLEAN:
            return self._convert_booleans(column, cells)
        if column.kind not in ORDERED_KINDS:
            coded = TextColumn(column.name, cells.cast(pl.String), self._options).to_coded()
            if isinstance(transform, OrdinalTransform):
                levels = [_match_level(transform, value) for value in coded.values]
                return CodedColumn(coded.codes, np.array(levels, object))
            return coded
        if cells.dtype == pl.Datetime and column.kind is ColumnKind.DATE:
            return convert_typed_column(cells, column.kind)
        if not (cells.dtype.is_float() and column.kind is ColumnKind.NUMBER):
            cells = pl.Series(self._parse(column, cells), nan_to_null=True)
        if transform is None:
            return cells
        return CodedColumn.from_numbers(cells.to_numpy().astype(float))

    def _convert_booleans(self, column: Column, cells: pl.Series) -> CodedColumn:
        cells = cells.cast(pl.String).str.replace(r"^([01])[.,]0+$", "${1}")
        texts = TextColumn(column.name, cells, self._options)
        coded = texts.parse_booleans(coerce=True)
        is_invalid = np.zeros(len(texts.strings) + 1, np.bool_)
        is_invalid[texts.codes] = coded.codes == 0
        if column.name not in self._coerced_names:
            _check_converted(column, texts, is_invalid[1:])
        return coded

    def _parse(self, column: Column, cells: pl.Series) -> FloatArray:
        """Return `cells` as (n_rows,) numbers or Unix seconds, with NaN where missing."""
        texts = self._make_text_column(column, cells)
        if not texts.strings:
            return np.full(len(cells), np.nan)
        coerce = column.name in self._coerced_names
        values = self.notations.select_values(column, texts, coerce)
        # A number in a date column, or the reverse, is another export and not a stray cell.
        if not coerce or cells.dtype != pl.String:
            _check_converted(column, texts, np.isnan(values))
        is_present = np.abs(values) <= FLOAT32_MAX
        if missing_values := self._options.missing_values:
            codes = parse_missing_codes(missing_values, column.kind is ColumnKind.DATE)
            is_present &= ~np.isin(values, codes)
        if column.kind is ColumnKind.DATE:
            values = self._correct_centuries(column, texts, values)
        return np.append(np.nan, np.where(is_present, values, np.nan))[texts.codes]

    def _make_text_column(self, column: Column, cells: pl.Series) -> TextColumn:
        options, strings = self._options, cells.cast(pl.String)
        if column.kind is ColumnKind.NUMBER:  # 0 and 1 may be exported as False and True.
            strings = strings.str.replace("^(?i)false$", "0").str.replace("^(?i)true$", "1")
        else:  # 20240304 may be exported as a number.
            strings = strings.str.replace(r"^([0-9]+)\.0$", "${1}")
            if self.notations.get_trained(column) == "ymd" and not options.date_order:
                options = options.model_copy(update={"date_order": "ymd"})
        return TextColumn(column.name, strings, options, column.unit)

    def _scan_notations(self) -> Iterator[tuple[Column, TextColumn]]:
        for cells in self._iter_cells():
            for column in self._encoder.columns:
                strings = cells.get(column.name)
                if (
                    column.kind in ORDERED_KINDS
                    and strings is not None
                    and strings.dtype == pl.String
                ):
                    yield column, self._make_text_column(column, strings)

    def _correct_centuries(
        self, column: Column, texts: TextColumn, seconds: FloatArray
    ) -> FloatArray:
        """Move each date with a two-digit year to the century of the training range."""
        profile = self._encoder.profiles.get(column.name)
        if profile is None or profile.minimum is None or profile.maximum is None:
            return seconds
        lower = profile.minimum - _CENTURY_MARGIN_SECONDS
        upper = profile.maximum + _CENTURY_MARGIN_SECONDS
        is_outside = (seconds < lower) | (seconds > upper)
        if not is_outside.any():
            return seconds
        days = texts.distinct.str.replace(_TIME_SUFFIX, "")
        is_short = (days.str.contains("[0-9]") & ~days.str.contains("[0-9]{4}")).to_numpy()
        dates = (pl.Series(seconds, nan_to_null=True) * 1e3).cast(pl.Int64).cast(pl.Datetime("ms"))
        for offset in ("-100y", "100y"):
            moved = dates.dt.offset_by(offset).dt.epoch("ms").to_numpy() / 1e3
            is_inside = (lower <= moved) & (moved <= upper)
            seconds = np.where(is_outside & is_short & is_inside, moved, seconds)
        return seconds


def _match_level(transform: OrdinalTransform, value: str) -> str:
    """Like `transform.match_level`, and also match a timestamp at midnight with its date."""
    level = transform.match_level(value)
    return level if level in transform.level_codes else _MIDNIGHT.sub("", level)


def _check_converted(column: Column, texts: TextColumn, is_unparsed: BoolArray) -> None:
    """Raise `InvalidInput` if any distinct value of `texts` is unparsed and no placeholder."""
    if invalid := list(compress(texts.strings, is_unparsed & texts.is_informative)):
        unit = f" in {column.unit}" if column.unit else ""
        raise InvalidInput(
            f"Column {column.name!r} holds {column.kind}s{unit} in the training table, but here "
            f"it has {format_samples(invalid)}. Write those cells as in training or, if they "
            "mean missing, leave them empty or list them in `missing_values`."
        )
