"""The requests that a supervisor sends to its ranks and their events, one line of JSON each."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter

from curvecast.automl.race.records import CandidateForecast, TrialRecord
from curvecast.automl.search.types import Evaluation, LearnerSpace
from curvecast.core.errors import RanksKilled, TrainingFailed
from curvecast.learners.curve import Checkpoint, TrialPoint, TrialStatus
from curvecast.metrics.assessment import Assessment
from curvecast.metrics.metric import Metric
from curvecast.models.blend import BlendSpec, ValidationSpec
from curvecast.schemas.reports import Factor


class _Message(BaseModel, frozen=True, extra="forbid", ser_json_inf_nan="constants"):
    """A loss may be infinite, which JSON's `null` would not preserve."""


class _TimedRequest(_Message, frozen=True):
    seconds: float | None = None
    """The time limit of this request, from the start of training."""
    deadline: float | None = None
    """The deadline of the whole job, as a reading of `time.time`."""

    def get_remaining_seconds(self) -> float:
        job_seconds = math.inf if self.deadline is None else self.deadline - time.time()
        return min(self.seconds or math.inf, job_seconds)


class TrialRequest(_TimedRequest, frozen=True):
    """Run one learner on all the ranks. See `Schedule` for when it is evaluated."""

    kind: Literal["trial"] = "trial"
    learner: str
    params: dict[str, Any]
    seed: int
    evaluation_ratio: float | None
    evaluation_seconds: float | None = None
    last_iteration: int | None = None
    by_cpu_time: bool = False
    """`seconds` counts the CPU time of the only rank."""
    isolated: bool = False
    """Fork a process for the trial, if the ranks can. They must never have trained otherwise."""
    scored_subsets: tuple[str, ...] = ()
    max_scored_rows: int | None = None
    metric: Metric | None = None
    """The only score to compute. None computes all."""
    checkpoint_directory: Path | None = None
    resume_from: Path | None = None
    predictions_path: Path | None = None
    """Receives the first outputs of each scored subset, at the best validation score."""
    assess: bool = False
    """Assess the last model on the test rows, as far as there is time."""
    reserved_time_ratio: float = 0
    """Column importances leave this multiple of the training time for a refit."""
    staging_path: Path | None = None
    """Replaces the staging directory that the ranks were started with."""


class SearchRequest(_TimedRequest, frozen=True):
    """Run a search. It is the last request that its ranks accept."""

    kind: Literal["search"] = "search"
    method: str
    spaces: list[LearnerSpace]
    metric: Metric
    score_unit: float = 1
    """Scores are divided by it, so that the search's margins suit any regression target."""
    seed: int
    n_folds: int
    fit_time_limit: float
    as_published: bool


class RaceRequest(_TimedRequest, frozen=True):
    """Race the `candidates` and save their blend or, given a `recipe`, rebuild that."""

    kind: Literal["race"] = "race"
    staging_path: Path
    """One process may run many races, each with its own staging directory."""
    cores: int
    memory_mb: float | None
    validation: ValidationSpec
    seed: int
    metric: Metric
    curve_metrics: list[Metric] = []
    candidates: list[CandidateForecast] = []
    max_trials: int | None = None
    refit_fraction: float = 0
    checkpoint_directory: Path | None = None
    """Receives the finished trials, and may hold those of an earlier attempt."""
    recipe: BlendSpec | None = None


class StopRequest(_TimedRequest, frozen=True):
    """End the race now, with the best blend so far."""

    kind: Literal["stop"] = "stop"


class PreloadRequest(_TimedRequest, frozen=True):
    """Import `learners` while the supervisor's process is still busy. There is no reply."""

    kind: Literal["preload"] = "preload"
    learners: list[str]


class TrialStarted(_Message, frozen=True):
    """The learner is imported and the rows are mapped, so the training clock starts."""

    event: Literal["started"] = "started"
    pid: int


class TrialPaused(_Message, frozen=True):
    """The training clock is paused for scoring. `point` has the costs, and no scores yet."""

    event: Literal["paused"] = "paused"
    point: TrialPoint


class TrialProgress(_Message, frozen=True):
    """A model was scored or saved, and the training clock runs again."""

    event: Literal["progress"] = "progress"
    value: TrialPoint | Checkpoint


class TrialEnded(_Message, frozen=True):
    event: Literal["ended"] = "ended"
    status: TrialStatus
    assessment: Assessment | None = None
    importances: dict[int, float] = {}


class RankFailure(_Message, frozen=True):
    event: Literal["failure"] = "failure"
    cause: str
    is_out_of_memory: bool = False
    is_retryable: bool = False
    """The ranks were killed or the disk was full, so another attempt may succeed."""

    def to_exception(self, subject: str) -> TrainingFailed:
        error_class = RanksKilled if self.is_retryable else TrainingFailed
        return error_class(f"{subject} failed. {self.cause}")


class SearchProgress(_Message, frozen=True):
    """The state of a search, which is also its result if it is stopped."""

    event: Literal["search"] = "search"
    best: Evaluation | None = None
    n_evaluated: int = 0
    factors: list[Factor] = []
    is_final: bool = False
    """Only then are the fields below set."""
    test_loss: float | None = None
    converged: bool = False
    top_evaluations: list[Evaluation] = []
    errors: list[str] = []


class TrialUpdate(_Message, frozen=True):
    """One of a race's trials has changed."""

    event: Literal["update"] = "update"
    trial: TrialRecord


class RaceResult(_Message, frozen=True):
    event: Literal["result"] = "result"
    recipe: BlendSpec | None = None
    """None if no trial produced a model. Otherwise the staging directory holds the model file."""
    assessment: Assessment | None = None
    importances: dict[int, float] = {}
    trials: list[TrialRecord] = []
    has_converged: bool = False
    memory_mb: float = 0


_TrialEvent = TrialStarted | TrialPaused | TrialProgress | TrialEnded
Event = _TrialEvent | RankFailure | SearchProgress | TrialUpdate | RaceResult
EventSink = Callable[[Event], None]
Request = TrialRequest | SearchRequest | RaceRequest | StopRequest | PreloadRequest
REQUEST: TypeAdapter[Request] = TypeAdapter(Annotated[Request, Field(discriminator="kind")])
EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="event")])
