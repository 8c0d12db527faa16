"""From a trial's result to the rows that the store keeps."""

from dataclasses import asdict, dataclass
from functools import cache
from importlib.metadata import version
from typing import Any

from curvecast.core.learner_specs import get_learner_spec
from curvecast.core.machine import compute_content_key, get_hardware_profile
from curvecast.core.settings import Settings
from curvecast.learners.curve import Curve, Scores, TrialStatus
from curvecast.learners.protocol import Learner
from curvecast.metastore.base import Document
from curvecast.metastore.models import (
    Candidate,
    Host,
    Run,
    RunOutcome,
    RunPoint,
    Timing,
    TimingBasis,
    TimingPoint,
)
from curvecast.metrics.loss_scale import count_decimals
from curvecast.metrics.metric import Metric
from curvecast.runtime.clients import TrialResult
from curvecast.services.calibration import get_calibrated_machine
from curvecast.tabular.encoder import ENCODER_VERSION
from curvecast.tabular.split import SPLIT_VERSION

# Far finer than the noise in any score or cost, and they halve the size of a snapshot.
_SCORE_DECIMALS, _COST_DIGITS = 5, 4
# The store's names for the statuses. Any other status leaves a censored curve, stored as cut off.
_OUTCOMES = {
    TrialStatus.COMPLETE: RunOutcome.FINISHED,
    TrialStatus.OUT_OF_MEMORY: RunOutcome.OUT_OF_MEMORY,
    TrialStatus.FAILED: RunOutcome.FAILED,
}


def make_candidate(learner_name: str, learner: Learner) -> Candidate:
    """Return the store's row for `learner`, which holds only the non-default parameters."""
    params = learner.model_dump(mode="json", exclude_defaults=True)
    return Candidate(
        id=compute_content_key(learner_name, params), learner=learner_name, params=params
    )


@dataclass(frozen=True)
class RunSpec:
    """One candidate on one split of one table."""

    table_id: str
    learner_name: str
    learner: Learner
    seed: int
    baseline: str | None = None

    @property
    def params(self) -> Document:
        return self.candidate.params

    @property
    def candidate(self) -> Candidate:
        return make_candidate(self.learner_name, self.learner)

    @property
    def run_id(self) -> str:
        versions = self.learner.version, ENCODER_VERSION, SPLIT_VERSION
        baseline = [self.baseline] if self.baseline else []
        return compute_content_key(self.table_id, self.candidate.id, self.seed, versions, *baseline)

    def get_timing_id(self, cores: int) -> str:
        return compute_content_key(
            self.run_id, get_hardware_profile().id, cores, self.learner.speed_version
        )

    def make_run_record(self, curve: Curve, n_train_rows: int) -> Run:
        points = [
            RunPoint(
                run_id=self.run_id,
                iteration=point.iteration,
                validation_scores=round_scores(point.scores["validation"]),
                test_scores=round_scores(point.scores["test"]),
            )
            for point in curve.points
            if point.scores
        ]
        return Run(
            id=self.run_id,
            table_id=self.table_id,
            candidate_id=self.candidate.id,
            seed=self.seed,
            baseline=self.baseline,
            learner_version=self.learner.version,
            encoder_version=ENCODER_VERSION,
            split_version=SPLIT_VERSION,
            libraries=_get_library_versions(self.learner_name),
            train_rows=n_train_rows,
            uses_validation=self.learner.uses_validation,
            iteration_param=self.learner.iteration_param,
            planned_iterations=self.learner.planned_iterations,
            outcome=_OUTCOMES.get(curve.status, RunOutcome.CUT_OFF),
            error=curve.error,
            points=points,
        )

    def make_timing_record(
        self, result: TrialResult, cores: int, basis: TimingBasis, setup_seconds: float
    ) -> Timing:
        """`setup_seconds` is the time to read and stage the table."""
        timing_id = self.get_timing_id(cores)
        costs = (point.model_dump(exclude={"scores", "loss"}) for point in result.curve.points)
        return Timing(
            id=timing_id,
            run_id=self.run_id,
            host_id=get_hardware_profile().id,
            cores=cores,
            speed_version=self.learner.speed_version,
            basis=basis,
            isolated=result.is_isolated,
            outcome=_OUTCOMES.get(result.curve.status, RunOutcome.CUT_OFF),
            limit_seconds=result.time_limit,
            seconds=result.curve.seconds,
            startup_seconds=setup_seconds + result.startup_seconds,
            points=[TimingPoint(timing_id=timing_id, **_round_costs(cost)) for cost in costs],
        )


def make_host_record(settings: Settings) -> Host:
    machine = get_calibrated_machine(settings)
    return Host(id=machine.id, pace=machine.calibration_ms, **asdict(get_hardware_profile()))


@cache
def _get_library_versions(learner_name: str) -> Document:
    distribution = get_learner_spec(learner_name).distribution or "curvecast"
    return {name: version(name) for name in ("curvecast", "numpy", distribution)}


def round_scores(scores: Scores) -> Document:
    def round_score(metric: Metric, score: float) -> float:
        return round(score, count_decimals(score if metric.is_error_size else 1, _SCORE_DECIMALS))

    return {str(metric): score and round_score(metric, score) for metric, score in scores.items()}


def _round_costs(costs: dict[str, Any]) -> dict[str, Any]:
    floats = {name: cost for name, cost in costs.items() if isinstance(cost, float)}
    return costs | {name: float(f"{cost:.{_COST_DIGITS}g}") for name, cost in floats.items()}
