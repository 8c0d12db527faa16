"""The LIBSVM format: a label, then index:value for each non-zero value."""

import io
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import polars as pl
from sklearn.datasets import load_svmlight_file

from curvecast.core.errors import InvalidInput
from curvecast.tabular.sources.frames import make_typed_source
from curvecast.tabular.sources.source import Source, check_column_count, get_batch_size
from curvecast.tabular.sources.text import TextFile


def open_libsvm(file: TextFile) -> Source:
    """Open `file` as dense columns named by their indices, followed by `label`."""
    first, stop = 1, 1
    for matrix, _ in _iter_matrices(file):  # The column count requires a full pass.
        first, stop = matrix.indices.min(initial=first), max(stop, matrix.shape[1])
        check_column_count(stop - first + 1, file.limits)
    names = [*(f"column_{index}" for index in range(first, stop)), "label"]
    keys = [str(index) for index in range(len(names))]
    step = get_batch_size(len(names))

    def iter_frames() -> Iterator[pl.DataFrame]:
        for matrix, labels in _iter_matrices(file):
            matrix.resize(len(labels), stop)
            for start in range(0, len(labels), step):
                values = matrix[start : start + step, first:].toarray(order="F")
                frame = pl.DataFrame(values, keys[:-1], orient="row")
                yield frame.with_columns(pl.Series(keys[-1], labels[start : start + step]))

    return replace(make_typed_source(names, iter_frames, is_sparse=True), has_header=False)


def _iter_matrices(file: TextFile) -> Iterator[tuple[Any, list[str]]]:
    """Yield sparse matrices with their verbatim labels, which scikit-learn would convert."""
    for block in file.iter_blocks(2**22):
        rows = [line.partition(b"#")[0].split(maxsplit=1) for line in block.splitlines()]
        rows = [[b"", b" ".join(row)] if b":" in row[0] else row for row in rows if row]
        unlabelled = b"".join(b"0 " + b"".join(row[1:]) + b"\n" for row in rows)
        try:
            matrix, _ = load_svmlight_file(io.BytesIO(unlabelled), zero_based=True)
        except (ValueError, OverflowError) as error:
            raise InvalidInput(
                f"The LIBSVM file cannot be read ({error}). Each line must be a label and then "
                "index:value pairs in ascending order."
            ) from error
        yield matrix, [row[0].decode() for row in rows]
