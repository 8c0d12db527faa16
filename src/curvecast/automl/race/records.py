"""What a race takes and reports, as values that can be sent between processes."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, Field

from curvecast.learners.curve import Curve, TrialStatus


class CandidateForecast(BaseModel, frozen=True):
    """A candidate and its forecast. Each list has one entry per operating point."""

    learner: str
    params: dict[str, Any]
    threads: int
    iterations: list[int]
    log_scale_losses: list[float]
    seconds: list[float]
    """For all the folds together."""
    memory_mb: float


class TrialRecord(BaseModel):
    """One trial of a race. Its curve has the `validation` scores on the holdout rows."""

    number: int
    learner: str
    params: dict[str, Any]
    seed: int
    threads: int
    candidate_index: int | None
    """Among the race's forecasts. None for a tuned variation of an earlier trial."""
    started_at: float
    """Seconds since the start of the race."""
    max_iteration: int | None = None
    """Bounds the work of a trial that has no time limit."""
    curve: Curve = Field(default_factory=Curve)
    best_params: dict[str, int] = {}
    """The hyper-parameter that ends training at the best iteration."""
    weight: float = 0
    """In the blend."""


@dataclass(frozen=True)
class TaskEnd:
    """The last message from a task in the pool."""

    status: TrialStatus
    error: str | None = None
