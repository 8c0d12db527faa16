"""The protocol of the local and HTTP backends, and helpers that build its arguments."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from pydantic import ValidationError

from curvecast.core.errors import InvalidInput
from curvecast.core.validation import format_validation_errors
from curvecast.tabular.options import ReadOptions

if TYPE_CHECKING:
    from curvecast.schemas.forecasts import Plan, Recommendation
    from curvecast.schemas.reports import SearchReport, TrainingReport
    from curvecast.schemas.requests import Budget, PlanBudget, SearchSpec, TrainSpec
    from curvecast.schemas.tables import Description

OnStatus = Callable[[str], None]
"""A callback that receives a one-line progress message."""


@dataclass(frozen=True)
class TableInput:
    """A `table`, as a path or a data frame, with the `options` for reading it."""

    table: Any
    options: ReadOptions

    @property
    def file_name(self) -> str:
        return str(self.table) if isinstance(self.table, Path) else "table.parquet"


class Backend(Protocol):
    """The operations that run either on this machine or on a server."""

    def describe(self, source: TableInput) -> Description: ...

    def recommend(self, source: TableInput, budget: Budget) -> Recommendation: ...

    def plan(self, source: TableInput, budget: PlanBudget) -> Plan: ...

    def search(self, source: TableInput, spec: SearchSpec, on_status: OnStatus) -> SearchReport:
        """Run the search in `spec`. On an interrupt, return the best candidate so far."""

    def train(
        self, source: TableInput, spec: TrainSpec, model_path: Path, on_status: OnStatus
    ) -> TrainingReport:
        """Train a model and write it to `model_path`. On an interrupt, write the best so far."""


def make_source(table: Any, target: str | None, read_options: dict[str, Any]) -> TableInput:
    """Build a `TableInput` from the arguments of a Python call."""
    if isinstance(table, str | os.PathLike):
        table = Path(table).expanduser()
    return TableInput(table, ReadOptions(**drop_none(target=target, **read_options)))


def drop_none(**arguments: Any) -> dict[str, Any]:
    """Return the `arguments` that are not None, so that a schema applies its defaults."""
    return {name: value for name, value in arguments.items() if value is not None}


@contextmanager
def translate_argument_errors() -> Iterator[None]:
    """Raise `InvalidInput` for an invalid argument, under its name in the Python interface."""
    try:
        yield
    except ValidationError as error:
        message = format_validation_errors(error.errors())
        raise InvalidInput(message.replace("`time_limit`", "`time`")) from None
    except InvalidInput as error:
        error.args = (str(error).replace("`time_limit`", "`time`"),)
        raise


def format_search_status(report: SearchReport) -> str:
    """Return the progress message for an intermediate `report`."""
    best = f"{report.learner}, {report.metric} {report.search_score:.4g}"
    return f"{report.evaluated:,} candidates. Best: {best}"


@contextmanager
def show_progress(total_seconds: float | None) -> Iterator[OnStatus]:
    """Yield a callback that updates a progress bar of `total_seconds` on standard error.

    The bar is shown only in a terminal or a notebook.
    """
    if not (sys.stderr.isatty() or "ipykernel" in sys.modules):
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = BarColumn(20), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    console = Console(stderr=True, force_jupyter=False, force_terminal=True)
    start_time = time.monotonic()
    with Progress(*columns, console=console, transient=True, refresh_per_second=2) as bar:
        task = bar.add_task("Starting", total=total_seconds)

        def update_bar(status: str) -> None:
            # A full bar stops its timer, and a job that was queued can exceed `total_seconds`.
            elapsed = min(time.monotonic() - start_time, 0.99 * (total_seconds or 0))
            bar.update(task, description=status, completed=elapsed)

        yield update_bar
