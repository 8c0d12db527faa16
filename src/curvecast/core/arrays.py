"""Short names for NumPy array types, whose shapes are given in docstrings, and row blocks."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
BoolArray = NDArray[np.bool_]
FloatArray = NDArray[np.float64]
Float32Array = NDArray[np.float32]
IntArray = NDArray[np.int64]
Int32Array = NDArray[np.int32]
UInt8Array = NDArray[np.uint8]
RecordArray = NDArray[np.void]

BLOCK_CELLS = 2**20


def iter_row_blocks(
    n_rows: int, cells_per_row: int, block_cells: int | None = None, min_rows: int = 1
) -> Iterator[slice]:
    """Split `n_rows` into slices of about `block_cells` cells, to bound temporary arrays."""
    size = max(min_rows, (block_cells or BLOCK_CELLS) // max(1, cells_per_row))
    return (slice(start, start + size) for start in range(0, n_rows, size))
