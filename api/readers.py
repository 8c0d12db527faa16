"""A bounded pool of warm processes that describe uploads, apply models and render reports.

These tasks are CPU- and memory-intensive, so they run outside the server process. This is not a
ProcessPoolExecutor, in which the death of one process fails every pending request.
"""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from importlib.resources import files
from multiprocessing.connection import Connection
from pathlib import Path
from queue import LifoQueue
from threading import BoundedSemaphore, Thread
from typing import Any

import polars as pl

from curvecast.core.errors import InvalidInput
from curvecast.core.limits import Limits
from curvecast.core.logs import configure_logging
from curvecast.core.processes import ChildProcess, configure_garbage_collector
from curvecast.models.predictor import PredictionBatch, Predictor, write_predictions_csv
from curvecast.schemas.reports import TrainingReport
from curvecast.schemas.tables import Description
from curvecast.services.description import describe_source
from curvecast.tabular.options import ReadOptions

_MAX_PENDING_PER_PROCESS = 32
_WARM_UP_WORK = 0.1
_load_predictor = lru_cache(maxsize=4)(Predictor.load)


class ServiceUnavailableError(Exception):
    """The request is valid, but cannot be served now. It is rendered as HTTP 503."""


@dataclass(frozen=True)
class PredictionResult:
    json_body: str | None
    """The whole reply. None if the predictions were written as CSV."""
    warnings: list[str]


class ReaderPool:
    """Runs tasks in `process_count` child processes, which read tables within `limits`.

    At most `capacity` tasks are running or waiting. `is_ready` once one process has warmed up.
    """

    def __init__(self, process_count: int, limits: Limits) -> None:
        self.capacity = process_count * _MAX_PENDING_PER_PROCESS
        self.is_ready = False
        self._limits = limits
        self._slots = BoundedSemaphore(self.capacity)
        # LIFO, since the most recently used process may have the model cached.
        self._idle_readers: LifoQueue[ChildProcess] = LifoQueue()
        first_reader = ChildProcess(_serve_tasks)
        Thread(target=self._warm_up, args=(first_reader, process_count), daemon=True).start()

    def describe(self, path: Path, options: ReadOptions, pilot_work: float | None) -> Description:
        """Read the table at `path` with `options`, compute its meta-features and run its pilots."""
        return self._run_task(describe_source, path, options, self._limits, pilot_work)

    def predict(
        self,
        model_path: Path,
        rows: Any,
        options: ReadOptions,
        keep: list[str],
        interval: float | None,
        csv: Path | None,
    ) -> PredictionResult:
        """Predict `rows`, a path or a list of records, and copy the `keep` columns to the output.

        Write the predictions to the file `csv` or, if it is None, return them as JSON.
        """
        return self._run_task(
            _predict, model_path, self._limits, rows, options, keep, interval, csv
        )

    def render_report(self, report: dict[str, Any]) -> str:
        """Render `report`, a serialized `TrainingReport`, as HTML."""
        return self._run_task(_render_report, report)

    def _run_task[Result](self, function: Callable[..., Result], *args: object) -> Result:
        if not self._slots.acquire(blocking=False):
            raise ServiceUnavailableError("The queue of the reader processes is full. Retry later.")
        reader = self._idle_readers.get()
        try:
            result, error = _call_in_reader(reader, function, *args)
        except EOFError, OSError:
            reader = ChildProcess(_serve_tasks)
            message = "A reader process died, possibly out of memory. Retry the request."
            raise ServiceUnavailableError(message) from None
        finally:
            self._idle_readers.put(reader)
            self._slots.release()
        if error is not None:
            raise error
        return result

    def _warm_up(self, first_reader: ChildProcess, process_count: int) -> None:
        """Start the processes sequentially: the first fills the JIT cache for the others."""
        for index in range(process_count):
            reader = ChildProcess(_serve_tasks) if index else first_reader
            with suppress(EOFError, OSError):
                _call_in_reader(reader, int)  # A no-op, which returns once the reader is warm.
            self._idle_readers.put(reader)
            self.is_ready = True


def _call_in_reader(reader: ChildProcess, function: Callable[..., Any], *args: object) -> Any:
    reader.connection.send((function, args))
    return reader.connection.recv()


def _serve_tasks(connection: Connection) -> None:
    """In a reader: warm up, then answer each `(function, args)` with `(result, error)`."""
    configure_garbage_collector()
    configure_logging()
    describe_source(files("curvecast") / "example.csv", ReadOptions(), Limits(), _WARM_UP_WORK)
    with suppress(EOFError, BrokenPipeError):
        while True:
            function, args = connection.recv()
            try:
                response: tuple[Any, Any] = function(*args), None
            except (InvalidInput, OSError, MemoryError) as error:
                response = None, error
            except (Exception, pl.exceptions.PanicException) as error:
                logging.getLogger(__name__).exception("A reader task failed.")
                response = None, RuntimeError(type(error).__name__)
            connection.send(response)


def _predict(
    model: Path,
    limits: Limits,
    rows: Any,
    options: ReadOptions,
    keep: list[str],
    interval: float | None,
    csv: Path | None,
) -> PredictionResult:
    predictor, warnings = _load_predictor(model, limits).with_interval(interval), list[str]()
    batches = predictor.iter_batches(rows, options, 1, keep, warnings.append)
    if csv is not None:
        write_predictions_csv(map(predictor.to_frame, batches), csv)
        return PredictionResult(None, warnings)
    records = [record for batch in batches for record in _to_records(predictor, batch)]
    return PredictionResult(json.dumps({"predictions": records, "warnings": warnings}), warnings)


def _to_records(predictor: Predictor, batch: PredictionBatch) -> list[dict[str, Any]]:
    """Return the rows of `batch`, with each number and boolean in its JSON type."""
    frame = predictor.to_frame(batch)
    for name, value_type in predictor.get_value_types(batch).items():
        values = value_type.restore(frame[name])
        if values.dtype.is_float():  # JSON has no NaN or infinity.
            values = frame[name].cast(pl.Float64)
            frame = frame.with_columns(pl.when(values.is_finite()).then(values))
        elif values.dtype.is_integer() or values.dtype == pl.Boolean:
            frame = frame.with_columns(values)
    return frame.to_dicts()


def _render_report(report: dict[str, Any]) -> str:
    from curvecast.reporting.html import render_report  # Slow to import, and rarely needed.

    return render_report(TrainingReport.model_validate(report))
