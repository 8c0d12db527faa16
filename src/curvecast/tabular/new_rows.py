"""Reading rows to predict, with each column parsed as it was in training."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from curvecast.core.arrays import Float32Array, FloatArray
from curvecast.core.errors import InvalidInput
from curvecast.core.limits import Limits
from curvecast.tabular.column_matching import is_record_list, open_matching_source
from curvecast.tabular.columns import pack_cells
from curvecast.tabular.conversion import ColumnConverter
from curvecast.tabular.drift import DriftMonitor
from curvecast.tabular.encoder import Encoder
from curvecast.tabular.file_format import is_delimited
from curvecast.tabular.names import NameIndex
from curvecast.tabular.options import ORDERED_KINDS, ColumnKind, ReadOptions
from curvecast.tabular.scan import clean_batch
from curvecast.tabular.sources.errors import name_sheet_in_errors
from curvecast.tabular.table import Cells, Column
from curvecast.tabular.transforms import OffsetTransform, OrdinalTransform
from curvecast.tabular.value_type import ValueType, get_value_type

OnWarning = Callable[[str], None]


@dataclass(frozen=True)
class KeptColumn:
    """One batch of a column named in `keep`."""

    index: int
    """In the source."""
    cells: pl.Series
    """Strings, as written. The series has the column's name."""
    value_type: ValueType


@dataclass(frozen=True)
class NewRows:
    """One batch of rows to predict."""

    features: Float32Array
    """(n_rows, n_features)."""
    kept: list[KeptColumn]


def read_new_rows(
    table: object,
    encoder: Encoder,
    options: ReadOptions = ReadOptions(),  # noqa: B008
    *,
    limits: Limits = Limits(),  # noqa: B008
    keep: Sequence[str] = (),
    on_warning: OnWarning = lambda _: None,
) -> Iterator[NewRows]:
    """Yield the rows of `table` in one or more batches, encoded by `encoder`.

    The columns in `keep`, such as identifiers or labels, are passed through. After the last batch,
    `on_warning` is called with each warning about the whole table.
    """
    if options.uneven_rows == "skip":
        raise InvalidInput("`uneven_rows` cannot be 'skip' here: every row gets a prediction.")
    reader = _RowReader(table, encoder, apply_trained_options(options, encoder), limits, keep)
    monitor = DriftMonitor(encoder.columns, encoder.transforms, encoder.profiles)
    with name_sheet_in_errors(reader.source):
        for cells, kept in reader.iter_batches():
            monitor.add(cells)
            yield NewRows(encoder.encode(cells, np.arange(len(cells.numbers))), kept)
    # The header was found by its names, so the layout is not in doubt.
    notes = reader.source.warnings.items()
    for warning in [text for topic, text in notes if topic not in ("header", "titles")]:
        on_warning(warning)
    for warning in monitor.get_warnings():
        on_warning(warning)


def read_target_values(
    table: object, encoder: Encoder, name: str, options: ReadOptions, limits: Limits
) -> FloatArray:
    """Return column `name` of `table`, parsed as the regression target of `encoder` was."""
    assert encoder.target_column is not None
    columns = *encoder.columns, replace(encoder.target_column, name=name)
    # A column with a transform is parsed in double precision.
    transforms = encoder.transforms | {name: OffsetTransform(0)}
    options = apply_trained_options(options, encoder)
    reader = _RowReader(
        table, replace(encoder, columns=columns, transforms=transforms), options, limits, ()
    )
    return np.concatenate([cells.coded[name].to_numbers() for cells, _ in reader.iter_batches()])


def apply_trained_options(options: ReadOptions, encoder: Encoder) -> ReadOptions:
    """Return `options` with training's `missing_values` added to their own."""
    if (trained := encoder.file_format.missing_values) is None:
        return options
    return options.model_copy(update={"missing_values": trained + (options.missing_values or ())})


class _RowReader:
    """Reads the columns of `encoder`, and those in `keep`, from one `table`."""

    def __init__(
        self,
        table: object,
        encoder: Encoder,
        options: ReadOptions,
        limits: Limits,
        keep: Sequence[str],
    ) -> None:
        self._encoder, self._options, self._limits = encoder, options, limits
        self.source, self._indices = open_matching_source(table, encoder, options, limits, keep)
        name_index = NameIndex(self.source.names)
        self._kept_indices = list(dict.fromkeys(name_index.find(name, "keep") for name in keep))
        self._converter = ColumnConverter(
            self.source, encoder, options, self._iter_cleaned, is_record_list(table)
        )
        present = [column for column in encoder.columns if column.name in self._indices]
        self._text_indices = {self._indices[c.name] for c in present if self._needs_strings(c)}
        self._levels = {
            self._indices[name]: transform.levels
            for name, transform in encoder.transforms.items()
            if isinstance(transform, OrdinalTransform) and name in self._indices
        }

    def iter_batches(self) -> Iterator[tuple[Cells, list[KeptColumn]]]:
        """Yield the converted cells and the kept columns of each batch, at least once."""
        is_empty = True
        for raw, verbatim in self._iter_raw():
            is_empty = False
            yield self._convert(raw), self._select_kept(verbatim)
        if is_empty:
            raw = pl.DataFrame(schema={str(i): pl.String for i in range(len(self.source.names))})
            yield self._convert(raw), self._select_kept(raw)

    def _needs_strings(self, column: Column) -> bool:
        if column.kind is ColumnKind.NUMBER:
            return self._converter.notations.needs_strings(column)
        return column.kind not in ORDERED_KINDS or is_delimited(self.source)

    def _iter_raw(self) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
        """Yield each batch for the features, and for the kept columns as strings."""
        kept, typed = set(self._kept_indices), set(self._indices.values()) - self._text_indices
        if kept & typed and not is_delimited(self.source):  # A typed feature must not become text.
            batches = self.source.iter_batches(self._text_indices)
            return zip(batches, self.source.iter_batches(kept), strict=True)
        return ((raw, raw) for raw in self.source.iter_batches(self._text_indices | kept))

    def _iter_cleaned(self) -> Iterator[dict[str, pl.Series]]:
        return (self._clean(raw) for raw, _ in self._iter_raw())

    def _clean(self, raw: pl.DataFrame) -> dict[str, pl.Series]:
        """Return the model's columns of `raw` by name, with null for missing cells."""
        selected = pl.DataFrame([raw.to_series(index) for index in self._indices.values()])
        names = self.source.names
        cleaned, _ = clean_batch(selected, names, self._limits, self._options, self._levels)
        return dict(zip(self._indices, cleaned, strict=True))

    def _convert(self, raw: pl.DataFrame) -> Cells:
        cleaned = self._clean(raw)
        zeros = pl.zeros(raw.height, eager=True)  # For a column that a sparse source omits.
        values = {
            column.name: self._converter.convert(column, cleaned.get(column.name, zeros))
            for column in self._encoder.columns
        }
        return pack_cells(values, raw.height)

    def _select_kept(self, raw: pl.DataFrame) -> list[KeptColumn]:
        source = self.source
        return [
            KeptColumn(i, raw.to_series(i).alias(source.names[i]), get_value_type(source, i))
            for i in self._kept_indices
        ]
