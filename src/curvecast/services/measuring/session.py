"""Measure runs on one staged split, reusing those that the store holds."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from sqlalchemy import select
from sqlalchemy.orm import Session

from curvecast.core.learner_specs import get_learner_spec
from curvecast.learners.curve import Curve
from curvecast.metastore import measurements
from curvecast.metastore.models import Predictions, Run, RunOutcome, Timing, TimingBasis
from curvecast.metastore.predictions import pack_predictions
from curvecast.metastore.store import Store
from curvecast.runtime.clients import TrialResult, run_trial_on_ranks
from curvecast.runtime.launcher import RankLayout, plan_layout
from curvecast.runtime.messages import TrialRequest
from curvecast.runtime.supervisor import RankSupervisor
from curvecast.schemas.requests import MeasureSpec
from curvecast.services.measuring.replay import can_estimate_costs, estimate_costs
from curvecast.services.run_records import RunSpec

EVALUATION_RATIO = 1.5
MAX_SCORED_ROWS = 10_000
# A rank never sleeps, so one that got less of a core than this was competing for it. Shorter runs
# than the minimum are too noisy to tell.
_MIN_CPU_FRACTION, _MIN_CONTENDED_SECONDS = 0.8, 0.05


@dataclass(frozen=True)
class RunSummary:
    run_id: str
    learner: str
    outcome: RunOutcome
    reused: bool
    error: str | None = None


@dataclass
class MeasuringSession:
    supervisor: RankSupervisor
    store: Store
    spec: MeasureSpec
    run_limit: float
    setup_seconds: float
    _replayable: dict[str, tuple[TrialRequest, Curve]] = field(default_factory=dict)

    def measure_run(self, run: RunSpec, cores: int) -> RunSummary | None:
        """Store `run` and its timing on `cores`. Return None if there was no time to start it."""
        with self.store.read() as session:
            if (timing := self._find_reusable_timing(session, run, cores)) is not None:
                return RunSummary(run.run_id, run.learner_name, timing.outcome, reused=True)
        is_scored, settings = cores == self.spec.cores, self.supervisor.settings
        layout = plan_layout(run.learner_name, cores, settings)
        for _ in range(settings.max_attempts):  # Being killed is a result only if it repeats.
            result, basis = (self._run_scored if is_scored else self._run_unscored)(run, layout)
            if not (result.failure and result.failure.is_retryable):
                break
        if not result.has_started and result.curve.error is None:
            return None
        timing = run.make_timing_record(result, cores, basis, self.setup_seconds)
        with self.store.write() as session:
            if is_scored:
                record = run.make_run_record(
                    result.curve, self.supervisor.stage.load_rows("train").n_rows
                )
                measurements.save_run(session, run.candidate, record, self._load_predictions(run))
            measurements.save_timing(session, timing)
        return RunSummary(run.run_id, run.learner_name, timing.outcome, False, result.curve.error)

    def _find_reusable_timing(self, session: Session, run: RunSpec, cores: int) -> Timing | None:
        if self.spec.again:
            return None
        if self.spec.keep_predictions and cores == self.spec.cores:
            stored = session.get(Run, run.run_id)
            # A repeat of a censored run may end earlier, and would then not be stored.
            is_finished = stored and stored.outcome is RunOutcome.FINISHED
            if is_finished and not session.get(Predictions, run.run_id):
                return None
        if not self.spec.beside_other_work:
            timing = session.get(Timing, run.get_timing_id(cores))
            return timing if timing is not None and self._is_reusable(timing) else None
        # Only the scores are needed, and they are the same on any host and core count.
        for timing in session.scalars(select(Timing).filter_by(run_id=run.run_id)):
            had_enough_time = timing.limit_seconds * timing.cores >= self.run_limit
            if timing.run.outcome is RunOutcome.FINISHED or had_enough_time:
                return timing
        return None

    def _is_reusable(self, timing: Timing) -> bool:
        if (
            timing.basis in (TimingBasis.CONTENDED, TimingBasis.CPU_TIME)
            or timing.outcome is RunOutcome.FAILED
        ):
            return False
        if timing.basis is TimingBasis.ESTIMATED and not self.spec.from_checkpoints:
            return False
        had_enough_time = timing.limit_seconds >= self.run_limit
        if timing.cores == self.spec.cores and timing.outcome != timing.run.outcome:
            # Only a scored run can have completed the stored curve.
            return timing.run.outcome is RunOutcome.FINISHED and had_enough_time
        return timing.outcome is not RunOutcome.CUT_OFF or had_enough_time

    def _run_scored(self, run: RunSpec, layout: RankLayout) -> tuple[TrialResult, TimingBasis]:
        directory = None
        if self.spec.from_checkpoints and not get_learner_spec(run.learner_name).is_threaded:
            (directory := self.supervisor.stage.path / run.run_id).mkdir(exist_ok=True)
        outputs = {"scored_subsets": ("validation", "test"), "checkpoint_directory": directory}
        if self.spec.keep_predictions:
            outputs["predictions_path"] = self._get_predictions_path(run)
        request = self._make_request(run).model_copy(update=outputs)
        result = run_trial_on_ranks(self.supervisor, request, layout)
        if self.spec.beside_other_work:
            points = result.curve.points
            points[:] = (
                point.model_copy(update={"seconds": point.cpu_seconds}) for point in points
            )
            return result, TimingBasis.CPU_TIME
        basis = self._determine_basis(result.curve, layout, TimingBasis.MEASURED)
        if directory and basis is TimingBasis.MEASURED and can_estimate_costs(result.curve):
            self._replayable[run.run_id] = request, result.curve
        return result, basis

    def _run_unscored(self, run: RunSpec, layout: RankLayout) -> tuple[TrialResult, TimingBasis]:
        original = self._replayable.get(run.run_id)
        if original and (result := estimate_costs(self.supervisor, *original, layout)):
            return result, self._determine_basis(result.curve, layout, TimingBasis.ESTIMATED)
        result = run_trial_on_ranks(self.supervisor, self._make_request(run), layout)
        return result, self._determine_basis(result.curve, layout, TimingBasis.MEASURED)

    def _get_predictions_path(self, run: RunSpec) -> Path:
        return self.supervisor.stage.path / f"{run.run_id}.npz"

    def _load_predictions(self, run: RunSpec) -> Predictions | None:
        if not (path := self._get_predictions_path(run)).exists():
            return None
        with np.load(path) as arrays:
            iteration = int(arrays["iteration"])
            return pack_predictions(run.run_id, iteration, arrays["validation"], arrays["test"])

    def _make_request(self, run: RunSpec) -> TrialRequest:
        return TrialRequest(
            learner=run.learner_name,
            params=run.params,
            seed=run.seed,
            evaluation_ratio=EVALUATION_RATIO,
            max_scored_rows=MAX_SCORED_ROWS,
            seconds=self.run_limit,
            by_cpu_time=self.spec.beside_other_work,
            isolated=True,
        )

    def _determine_basis(
        self, curve: Curve, layout: RankLayout, uncontended: TimingBasis
    ) -> TimingBasis:
        if not curve.points:
            return uncontended
        encoding_seconds = self.supervisor.stage.encoding_seconds  # Not the ranks' work.
        last = curve.points[-1]
        wall, cpu = last.seconds - encoding_seconds, last.cpu_seconds - encoding_seconds
        is_contended = (
            wall > _MIN_CONTENDED_SECONDS and cpu < _MIN_CPU_FRACTION * layout.ranks * wall
        )
        return TimingBasis.CONTENDED if is_contended else uncontended
