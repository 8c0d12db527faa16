"""Runs' predictions, compressed to about one byte each, and their export to Parquet."""

import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from sqlalchemy import select
from sqlalchemy.orm import Session

from curvecast.core.arrays import Array, FloatArray
from curvecast.metastore.models import Predictions, Run
from curvecast.tabular.task import Task

_STEPS_PER_LOG_UNIT, _STEPS_PER_Z_SCORE = 32, 256
_MIN_PROBABILITY = 1e-9


def pack_predictions(run_id: str, iteration: int, validation: Array, test: Array) -> Predictions:
    """Quantize and compress `validation` and `test` outputs, each (n_rows, n_outputs)."""
    if (outputs := np.vstack([validation, test])).shape[1] == 1:
        steps = np.clip(_STEPS_PER_Z_SCORE * outputs, -(2**15), 2**15 - 1)
    else:
        logs = np.log(np.maximum(outputs, _MIN_PROBABILITY))
        steps = _STEPS_PER_LOG_UNIT * (logs[:, 1:] - logs[:, :1])
    quantized = np.rint(steps).astype("<i2", order="C")
    # The high bytes hardly vary, and compress far better separately.
    byte_planes = quantized.view(np.uint8).reshape(-1, 2).T.tobytes()
    return Predictions(
        run_id=run_id,
        iteration=iteration,
        validation_rows=len(validation),
        test_rows=len(test),
        log_odds=zlib.compress(byte_planes),
    )


def unpack_predictions(
    packed: Predictions, task: Task = Task.CLASSIFICATION
) -> tuple[FloatArray, FloatArray]:
    """Return the validation and test outputs in `packed`, each (n_rows, n_outputs)."""
    byte_planes = np.frombuffer(zlib.decompress(packed.log_odds), np.uint8).reshape(2, -1)
    row_count = packed.validation_rows + packed.test_rows
    quantized = byte_planes.T.copy().view("<i2").reshape(row_count, -1)
    if task is Task.REGRESSION:
        outputs = quantized / _STEPS_PER_Z_SCORE
    else:
        odds = np.exp(np.pad(quantized, ((0, 0), (1, 0))) / _STEPS_PER_LOG_UNIT)
        outputs = odds / odds.sum(axis=1, keepdims=True)
    return outputs[: packed.validation_rows], outputs[packed.validation_rows :]


def export_predictions(session: Session, directory: Path) -> None:
    """Write all stored predictions to `directory`, in one Parquet file per table."""
    directory.mkdir(parents=True, exist_ok=True)
    for table_id in session.scalars(select(Run.table_id).join(Predictions).distinct()):
        query = select(Predictions.__table__).join(Run).where(Run.table_id == table_id)
        rows = session.execute(query.order_by(Run.id)).mappings()
        arrow_table = pa.Table.from_pylist(list(map(dict, rows)))
        pq.write_table(arrow_table, _get_table_path(directory, table_id))


def read_predictions(directory: Path, table_id: str) -> list[Predictions]:
    """Return the predictions for `table_id` that were exported to `directory`, if any."""
    path = _get_table_path(directory, table_id)
    return [Predictions(**row) for row in pq.read_table(path).to_pylist()] if path.exists() else []


def _get_table_path(directory: Path, table_id: str) -> Path:
    return directory / f"{table_id[:16]}.parquet"
