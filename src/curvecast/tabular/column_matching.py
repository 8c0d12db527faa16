"""Finding a model's columns in a table to predict: by name, or by position if it has no header."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import polars as pl

from curvecast.core.errors import InvalidInput
from curvecast.core.limits import Limits
from curvecast.tabular.encoder import Encoder
from curvecast.tabular.file_format import get_data_column_names
from curvecast.tabular.names import NameIndex, format_samples
from curvecast.tabular.options import ColumnKind, ReadOptions
from curvecast.tabular.parsing import DURATION_UNIT
from curvecast.tabular.sources.formats import open_source
from curvecast.tabular.sources.source import FormatDefaults, Source
from curvecast.tabular.target import match_labels
from curvecast.tabular.transforms import OrdinalTransform


def open_matching_source(
    table: object, encoder: Encoder, options: ReadOptions, limits: Limits, keep: Sequence[str]
) -> tuple[Source, dict[str, int]]:
    """Open `table` as the training table was, and return the index of each column of `encoder`.

    A sparse source may omit columns. `keep` names the further columns that records must retain.
    """
    trained = encoder.file_format
    if isinstance(table, list) and is_record_list(table):
        table = _unify_record_keys(table, encoder, keep)
    defaults = FormatDefaults(
        trained.column_names, trained.has_header, trained.encoding, trained.separator
    )

    def open_with(options: ReadOptions) -> tuple[Source, dict[str, int]]:
        source = open_source(table, options, limits, defaults)
        is_path = isinstance(table, str | os.PathLike)
        # A header that is only inferred to be absent may hold other names.
        is_unnamed = options.header_row == 0 or not (is_path and trained.has_header)
        if trained.column_names and is_unnamed and _lacks_names(source, encoder):
            source = _name_by_position(source, encoder)
            _check_positions(source, encoder, options)
        indices = _match_names(source, encoder)
        _check_durations(source, indices, encoder)
        return source, indices

    if trained.sheet and not options.sheet:
        with suppress(InvalidInput):  # The workbook may lack that sheet, or use it for other data.
            source, indices = open_with(options.model_copy(update={"sheet": trained.sheet}))
            if source.sheet in (None, trained.sheet):
                return source, indices
    return open_with(options)


def is_record_list(table: object) -> bool:
    """Return whether `table` is a non-empty list of dictionaries."""
    return (
        isinstance(table, list) and bool(table) and all(isinstance(row, Mapping) for row in table)
    )


def _lacks_names(source: Source, encoder: Encoder) -> bool:
    """Return whether the names of `source` were generated, here or by `pandas.read_csv`."""
    trained_names = encoder.file_format.column_names
    if source.is_sparse and trained_names[-1] == encoder.target:
        return False  # A sparse file's indices are its names, and its label follows them.
    is_numbered = all(map(str.isdecimal, source.names)) and trained_names[0] == "column_1"
    return not source.has_header or (
        is_numbered and list(source.names) == sorted(source.names, key=int)
    )


def _name_by_position(source: Source, encoder: Encoder) -> Source:
    """Return `source` with the training table's names, with or without that of the target."""
    trained_names, width = encoder.file_format.column_names, len(get_data_column_names(source))
    names = trained_names
    if source.is_sparse:  # Its last column is the label.
        width -= 1
    if width == len(names) - 1 or source.is_sparse:
        names = tuple(name for name in names if name != encoder.target)
    if width != len(names):
        raise InvalidInput(
            f"The table has no header and {width:,} columns, but the training table had "
            f"{len(trained_names):,}, including its target {encoder.target!r}. Give the same "
            f"columns in the same order, or add a header: {format_samples(trained_names, 12)}."
        )
    return replace(source, names=names + source.names[width:])


def _check_positions(source: Source, encoder: Encoder, options: ReadOptions) -> None:
    """Raise `InvalidInput` if the first rows of `source` contradict the names given by position."""
    batch = next(source.iter_batches(set(range(len(source.names)))), pl.DataFrame()).head(200)
    cells = dict(zip(source.names, batch, strict=False))
    if encoder.target in cells:
        labels, unknown = match_labels(cells[encoder.target], encoder.classes, options)
        if len(unknown) > max(len(set(labels.tolist()) - {-1}), 1):
            raise InvalidInput(
                f"The table has no header, and column {source.names.index(encoder.target) + 1}, "
                f"which was the target in training, has {format_samples(unknown)}. Give the "
                "same columns in the same order, with or without the target, or add a header."
            )
    # Above numbers, a header is detected when the file is opened. Above levels, it is not.
    if source.is_typed or options.header_row is not None or batch.height < 2:
        return
    is_known = [
        [
            transform.match_level((cell or "").strip()) in transform.level_codes
            for cell in cells[name][:2]
        ]
        for name, transform in encoder.transforms.items()
        if isinstance(transform, OrdinalTransform) and cells[name][0]
    ]
    if is_known == [[False, True]] * len(encoder.columns):
        raise InvalidInput(
            f"The model was trained without a header, but the first row has no known level: "
            f"{format_samples([cell or '' for cell in batch.row(0)])}. If it is a header, remove "
            "it. If it is data, set `header_row` to 0."
        )


def _match_names(source: Source, encoder: Encoder) -> dict[str, int]:
    expected = [column.name for column in encoder.columns]
    indices = _find_indices(source.names, expected, encoder)
    missing = [name for name in expected if name not in indices]
    if missing and not (source.is_sparse and all(name.startswith("column_") for name in missing)):
        holder = "The table" if source.sheet is None else f"Sheet {source.sheet!r}"
        hint = " If its first row is data, in training's column order, set `header_row` to 0."
        is_hinted = not indices and not source.is_typed and encoder.file_format.column_names
        raise InvalidInput(
            f"The model needs columns that are missing here: {format_samples(missing, 20)}. "
            f"{holder} has {format_samples(source.names, 12)}.{hint if is_hinted else ''}"
        )
    return indices


def _check_durations(source: Source, indices: dict[str, int], encoder: Encoder) -> None:
    """Raise `InvalidInput` if `source` has durations where training had numbers of some unit."""
    if not (source.dtypes and encoder.file_format.column_names):
        return  # A model file without a format does not record that a column held durations.
    for column in encoder.columns:
        is_duration = column.name in indices and source.dtypes[indices[column.name]] == pl.Duration
        if is_duration and column.kind is ColumnKind.NUMBER and column.unit != DURATION_UNIT:
            raise InvalidInput(
                f"Column {column.name!r} holds numbers in the training table, but here it has "
                "durations. Convert them to numbers in training's unit."
            )


def _find_indices(
    names: Sequence[str], expected: Sequence[str], encoder: Encoder
) -> dict[str, int]:
    """Return the index in `names` of each of `expected` that has one match. None is used twice."""
    name_index = NameIndex(names)
    exact_names = {*expected, encoder.target, *encoder.file_format.column_names}
    names_by_index: dict[int, str] = {}
    for name in expected:
        matches = name_index.find_all(name)
        if len(matches) == 1 and (
            names[matches[0]] == name or names[matches[0]] not in exact_names
        ):
            names_by_index.setdefault(matches[0], name)
    return {name: index for index, name in names_by_index.items()}


def _unify_record_keys(
    rows: list[Mapping[Any, Any]], encoder: Encoder, keep: Sequence[str]
) -> list[Mapping[Any, Any]]:
    """Return `rows` with one spelling of each key. Each row's keys are matched separately.

    A row may omit a key only if training had missing values there and it has no key in its place.
    """
    key_tuples = dict.fromkeys(map(tuple, rows))
    if len(key_tuples) == 1:
        return rows
    features = [column.name for column in encoder.columns]
    required = {column.name for column in encoder.columns if not column.missing}
    feature_index = NameIndex(features)
    expected = [*features, *(name for name in keep if not feature_index.find_all(name))]
    known = NameIndex([*expected, encoder.target, *encoder.file_format.column_names])
    common_keys = set.intersection(*map(set, key_tuples))
    renames: dict[tuple[Any, ...], dict[str, Any]] = {}
    unified: list[Mapping[Any, Any]] = []
    for number, row in enumerate(rows, start=1):
        if (keys := tuple(row)) not in renames:
            names = list(map(str, keys))
            indices = _find_indices(names, expected, encoder)
            renames[keys] = {name: keys[index] for name, index in indices.items()}
            has_unknown_key = any(not known.find_all(str(k)) for k in row.keys() - common_keys)
            missing = [name for name in features if name not in indices]
            if missing := [name for name in missing if has_unknown_key or name in required]:
                raise InvalidInput(
                    f"The model needs columns that are missing in row {number:,}: "
                    f"{format_samples(missing, 20)}. It has {format_samples(names, 12)}. "
                    "Correct its keys, and give null for a missing value."
                )
        unified.append({name: row[key] for name, key in renames[keys].items()})
    return unified
