"""Keep ranks running between requests, and replace them when they are killed."""

import math
import os
import time
from contextlib import suppress
from typing import Self

from curvecast.core.deadline import Clock, Deadline
from curvecast.core.settings import Settings
from curvecast.runtime.launcher import RACE_LAYOUT, RankLayout, build_command, build_environment
from curvecast.runtime.messages import (
    Event,
    PreloadRequest,
    RankFailure,
)
from curvecast.runtime.process import RankProcess
from curvecast.runtime.staging_directory import StagingDirectory

POLL_SECONDS = 0.1

_idle_race_ranks: list[RankProcess] = []
"""Race ranks with their libraries imported, which exit when this process does."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle_race_ranks.clear)


class RankSupervisor:
    """Owns at most one launch of ranks on the rows in `stage`. `clients` send it their requests."""

    def __init__(self, stage: StagingDirectory, settings: Settings, deadline: Deadline) -> None:
        self.stage, self.settings, self.deadline = stage, settings, deadline
        self.startup_seconds = 0.0
        """Of the current ranks: their launch, and all their imports so far."""
        self.is_racing = False
        self._ranks: RankProcess | None = None
        self._layout: RankLayout | None = None
        self._keeps_ranks_idle = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._keeps_ranks_idle and self._ranks is not None and not self.is_racing:
            _idle_race_ranks.append(self._ranks)
        else:
            self.stop_ranks()

    def reuse_idle_race_rank(self) -> None:
        """Take over an idle race rank, if there is one. Leave ours idle on exit."""
        self._layout, self._keeps_ranks_idle = RACE_LAYOUT, True
        with suppress(IndexError):
            self._ranks = ranks if (ranks := _idle_race_ranks.pop()).is_alive else None

    def start_ranks(self, layout: RankLayout) -> RankProcess:
        """Return the running ranks if they have `layout`, or else launch new ones."""
        if self._ranks is None or layout != self._layout:
            self.stop_ranks()
            command = build_command(layout, self.stage.path, self.settings)
            environment = build_environment(layout, self.settings)
            self._ranks = RankProcess(command, environment, is_launcher=layout.ranks > 1)
            self._layout, self.startup_seconds = layout, 0.0
        return self._ranks

    def stop_ranks(self) -> None:
        if self._ranks is not None:
            self._ranks.terminate()
            self._ranks = None

    def preload(self, learners: list[str], layout: RankLayout) -> None:
        self.start_ranks(layout).send(PreloadRequest(learners=learners))

    def wait_for_event(
        self, until: float = math.inf, clock: Clock = time.monotonic, memory_mb: float = math.inf
    ) -> Event | None:
        """Return the next event, or None once `clock` reaches `until` or the deadline passes."""
        assert self._ranks is not None
        while True:
            self.deadline.raise_if_stopped()
            timeout = min(until - clock(), self.deadline.remaining_seconds)
            event = self._ranks.receive(min(timeout, POLL_SECONDS))
            if event is not None or timeout <= 0:
                return event
            if math.isfinite(memory_mb) and self._ranks.measure_memory_mb() > memory_mb:
                return RankFailure(cause="It exceeded the `memory` limit.", is_out_of_memory=True)
