"""What a trial produces, whatever runs it: a learning curve, a status and checkpoints."""

import math
from enum import StrEnum
from pathlib import Path

from pydantic import BaseModel

from curvecast.metrics.metric import Metric

Scores = dict[Metric, float | None]


class TrialStatus(StrEnum):
    RUNNING = "running"
    COMPLETE = "complete"
    CONVERGED = "converged"
    """Stopped early, because its loss no longer improved."""
    PRUNED = "dropped"
    """Stopped early, because it could not come close to the best trial."""
    OUT_OF_TIME = "out_of_time"
    OUT_OF_MEMORY = "out_of_memory"
    FAILED = "failed"


class TrialPoint(BaseModel, frozen=True, ser_json_inf_nan="constants"):
    """One evaluation. The costs are running totals over all folds, and exclude scoring."""

    iteration: int
    seconds: float
    cpu_seconds: float
    """Summed over ranks, as are `bytes_sent` and `memory_mb`."""
    communication_seconds: float = 0
    """The mean over ranks."""
    bytes_sent: int = 0
    memory_mb: float = 0
    scores: dict[str, Scores] = {}
    """By subset of the rows: `validation` or `test`."""
    loss: float = math.inf
    """What early stopping and the choice of a checkpoint minimize."""
    predict_seconds_per_row: float | None = None


class Curve(BaseModel):
    """A trial's evaluations in the order of their iterations, and how it ended."""

    points: list[TrialPoint] = []
    status: TrialStatus = TrialStatus.RUNNING
    error: str | None = None
    seconds: float = 0
    """The time spent, which includes any after the last point."""

    @property
    def iterations(self) -> list[int]:
        return [point.iteration for point in self.points]

    @property
    def losses(self) -> list[float]:
        return [point.loss for point in self.points]

    def add_point(self, point: TrialPoint) -> None:
        """Append `point`, which replaces the last one if their iterations are equal."""
        if self.points and self.points[-1].iteration == point.iteration:
            self.points.pop()
        self.points.append(point)
        self.seconds = point.seconds


class Checkpoint(BaseModel, frozen=True):
    """A trial's models at `point`, saved as one model file for each fold."""

    point: TrialPoint
    paths: list[Path]
    iterations: list[int]
    """By fold. A fold that converged early has fewer than `point.iteration`."""
    seconds: float = 0
    """How long saving them took."""
