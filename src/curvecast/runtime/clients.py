"""The supervisor's side of each kind of request: a trial, a search and a race."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from curvecast.automl.race.records import TrialRecord
from curvecast.core.deadline import Clock
from curvecast.core.errors import StopRequested, TrainingFailed
from curvecast.core.processes import CAN_FORK
from curvecast.learners.curve import Checkpoint, Curve, TrialStatus
from curvecast.runtime.launcher import RACE_LAYOUT, RankLayout
from curvecast.runtime.messages import (
    Event,
    RaceRequest,
    RaceResult,
    RankFailure,
    SearchProgress,
    SearchRequest,
    StopRequest,
    TrialEnded,
    TrialPaused,
    TrialProgress,
    TrialRequest,
    TrialStarted,
    TrialUpdate,
)
from curvecast.runtime.supervisor import POLL_SECONDS, RankSupervisor

# A model that is a little late is still better than none.
_RACE_GRACE_SECONDS = 30


@dataclass
class TrialResult:
    """All that the ranks reported of one trial, even if they were killed."""

    time_limit: float
    curve: Curve = field(default_factory=lambda: Curve(status=TrialStatus.OUT_OF_TIME))
    """Its last point has no scores if the ranks were killed while scoring."""
    checkpoint: Checkpoint | None = None
    has_started: bool = False
    is_isolated: bool = False
    was_stopped: bool = False
    startup_seconds: float = 0.0
    end: TrialEnded | None = None
    failure: RankFailure | None = None


def run_trial_on_ranks(
    supervisor: RankSupervisor,
    request: TrialRequest,
    layout: RankLayout,
    memory_mb: float | None = None,
    keep_on_stop: bool = False,
) -> TrialResult:
    """Run `request` within its time limit, the deadline and `memory_mb`, whatever the ranks do.

    With `keep_on_stop`, a stop or Ctrl-C ends the trial at its last point and raises nothing.
    """
    sent_at, deadline = time.monotonic(), supervisor.deadline
    result = TrialResult(time_limit=min(request.seconds or math.inf, deadline.remaining_seconds))
    if result.time_limit <= 0:
        return result
    ranks = supervisor.start_ranks(layout)
    # A rank with MPI peers cannot fork.
    result.is_isolated = request.isolated and layout.ranks == 1 and CAN_FORK
    epoch_deadline = get_epoch_deadline(deadline.remaining_seconds)
    ranks.send(
        request.model_copy(update={"deadline": epoch_deadline, "isolated": result.is_isolated})
    )
    if isinstance(event := supervisor.wait_for_event(), TrialStarted):
        supervisor.startup_seconds += time.monotonic() - sent_at
        result.has_started, result.startup_seconds = True, supervisor.startup_seconds
        result.time_limit = min(result.time_limit, deadline.remaining_seconds)
        clock = (
            partial(ranks.read_cpu_seconds, event.pid) if request.by_cpu_time else time.monotonic
        )
        max_memory_mb = ranks.measure_memory_mb() + memory_mb if memory_mb else math.inf
        try:
            event = _collect_trial_events(supervisor, result, clock, max_memory_mb)
            if isinstance(event, RankFailure):
                # If a whole job is signalled, the ranks may die before this process is notified.
                supervisor.stop_ranks()
                deadline.raise_if_stopped()
        except StopRequested, KeyboardInterrupt:
            if not keep_on_stop:
                raise
            event, result.was_stopped = None, True
    if isinstance(event, TrialEnded):
        result.end, result.curve.status = event, event.status
        return result
    supervisor.stop_ranks()
    if isinstance(event, RankFailure):
        status = TrialStatus.OUT_OF_MEMORY if event.is_out_of_memory else TrialStatus.FAILED
        result.failure, result.curve.status, result.curve.error = event, status, event.cause
    return result


def _collect_trial_events(
    supervisor: RankSupervisor, result: TrialResult, clock: Clock, memory_mb: float
) -> Event | None:
    """Fill in `result`. Return the trial's last event, or None if it overran."""
    training_since: float | None = clock()
    # The ranks stop themselves in time if they can. The margin avoids a relaunch for a near miss.
    kill_at = clock() + 1.25 * result.time_limit + 0.5
    wait_for_event = partial(supervisor.wait_for_event, kill_at, clock, memory_mb)
    while isinstance(event := wait_for_event(), TrialPaused | TrialProgress):
        value = event.point if isinstance(event, TrialPaused) else event.value
        training_since = None if isinstance(event, TrialPaused) else clock()
        if isinstance(value, Checkpoint):
            result.checkpoint = value
        else:
            result.curve.add_point(value)
    if training_since is not None and not isinstance(event, TrialEnded):
        result.curve.seconds += clock() - training_since  # The step that is about to be killed.
    return event


def run_search_on_ranks(
    supervisor: RankSupervisor, request: SearchRequest, layout: RankLayout
) -> Iterator[SearchProgress]:
    """Yield the search's progress until it concludes or the deadline passes."""
    supervisor.start_ranks(layout).send(request)
    while isinstance(event := supervisor.wait_for_event(), SearchProgress):
        yield event
        if event.is_final:
            break
    supervisor.stop_ranks()
    if isinstance(event, RankFailure):
        raise event.to_exception("The search")


def run_race_on_rank(
    supervisor: RankSupervisor, request: RaceRequest, on_update: Callable[[TrialRecord], None]
) -> tuple[RaceResult, bool]:
    """Return the result, and whether a stop or Ctrl-C ended the race. A second Ctrl-C aborts it."""
    rank, deadline, was_stopped = supervisor.start_ranks(RACE_LAYOUT), supervisor.deadline, False
    supervisor.is_racing = True
    rank.send(request)
    while deadline.remaining_seconds > (0 if request.recipe else -_RACE_GRACE_SECONDS):
        event = None
        try:
            if isinstance(event := rank.receive(POLL_SECONDS), TrialUpdate):
                on_update(event.trial)
            should_stop = deadline.is_stopped
        except KeyboardInterrupt:
            if was_stopped:
                raise
            should_stop = True
        if isinstance(event, RankFailure):
            raise StopRequested if should_stop else event.to_exception("Training")
        if isinstance(event, RaceResult):
            supervisor.is_racing = False
            return event, was_stopped
        if should_stop and not was_stopped:
            if request.recipe is not None:  # Part of a recipe is no model.
                raise StopRequested
            was_stopped = True
            rank.send(StopRequest())
    raise TrainingFailed("The model was not ready in time. Allow more time.")


def get_epoch_deadline(seconds: float) -> float | None:
    """Return the reading of `time.time` in `seconds`, which other hosts can compare with theirs."""
    return None if math.isinf(seconds) else time.time() + seconds
