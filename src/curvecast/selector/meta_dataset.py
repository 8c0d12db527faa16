"""The selector's training data: measured score and cost curves, grouped by split."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from curvecast.core.arrays import FloatArray, IntArray
from curvecast.metrics.loss_scale import to_log_scale_loss
from curvecast.metrics.metric import Metric, get_default_metric
from curvecast.tabular.dataset import TEST_FRACTION, VALIDATION_FRACTION
from curvecast.tabular.task import Task

MetaFeatures = Mapping[str, float | None]
MEASURED_TRAIN_FRACTION = 1 - TEST_FRACTION - VALIDATION_FRACTION
"""Of a table's rows, those that its stored runs were trained on."""


def count_outputs(meta_features: MetaFeatures) -> int:
    """Return the number of classes, or 1 in regression, which has none."""
    return int(meta_features["classes"] or 1)


def get_score_unit(meta_features: MetaFeatures, metric: Metric) -> float:
    """Return the `unit` with which `to_log_scale_loss` converts a score by `metric`."""
    return meta_features.get(f"baseline_{metric}") or 1


@dataclass(frozen=True)
class Candidate:
    """A learner with fixed hyper-parameters. The field names are keys in selector.npz."""

    learner: str
    params: dict[str, Any]
    iteration_param: str | None
    planned_iterations: int | None
    uses_validation: bool

    @cached_property
    def key(self) -> str:
        """Identifies the candidate across runs."""
        return f"{self.learner} {sorted(self.params.items())}"

    def get_params(self, iteration: int) -> dict[str, Any]:
        """Return the hyper-parameters that end training at `iteration`."""
        return self.params | ({self.iteration_param: iteration} if self.iteration_param else {})


@dataclass(frozen=True, order=True)
class Machine:
    """A host type and its speed."""

    id: str
    calibration_ms: float
    """The duration of the calibration benchmark, in milliseconds."""


@dataclass(frozen=True)
class CostCurve:
    """The cumulative costs of one timed run, with one entry for each of `iterations`."""

    machine: Machine
    cores: int
    iterations: Sequence[int]
    seconds: Sequence[float]
    communication_seconds: Sequence[float]
    memory_mb: Sequence[float]
    predict_seconds_per_row: Sequence[float | None]
    finished: bool
    spent_seconds: float
    """For an unfinished run, a lower bound on the time to reach any later iteration."""
    startup_seconds: float
    is_exact: bool = True
    """False if the times are estimated from CPU time or from checkpoints."""
    is_isolated: bool = True
    """False if other runs used the same process, which makes `memory_mb` a lower bound."""

    def scale_times(self, factor: float) -> CostCurve:
        """Return a copy with every duration multiplied by `factor`."""
        return replace(
            self,
            seconds=[factor * value for value in self.seconds],
            communication_seconds=[factor * value for value in self.communication_seconds],
            predict_seconds_per_row=[t and factor * t for t in self.predict_seconds_per_row],
            spent_seconds=factor * self.spent_seconds,
            startup_seconds=factor * self.startup_seconds,
        )


@dataclass(frozen=True)
class RunRecord:
    """One candidate on one split: its test scores at each of `iterations`, and its costs."""

    candidate: Candidate
    train_rows: int
    iterations: Sequence[int]
    scores: Mapping[Metric, ArrayLike]
    finished: bool
    costs: Sequence[CostCurve]
    validation_scores: Sequence[Any] = ()
    """In the table's default metric. Only the baselines of an evaluation use them."""


@dataclass(frozen=True)
class RaceRecord:
    """One timed race on a split, and the test scores of its blend."""

    machine: Machine
    cores: int
    time_limit: float
    train_rows: int
    scores: Mapping[str, float | None]


@dataclass(frozen=True)
class SplitRecord:
    """One split of one table."""

    family: str
    meta_features: MetaFeatures
    runs: Sequence[RunRecord]
    name: str = ""
    table: str = ""
    """The table's id, which its splits share."""
    seed: int = 0
    is_evaluable: bool = True
    """Whether the meta-features were computed without the rows that the runs were scored on."""
    baselines: Mapping[str, RunRecord] = field(default_factory=dict)
    """The runs of the configurations that other systems selected, by system name."""
    pilots: MetaFeatures = field(default_factory=dict)
    """The results of the pilot runs on the rows that the meta-features describe."""
    sample: MetaFeatures = field(default_factory=dict)
    """The meta-features and pilot results of a sample of those rows, scaled to the whole table."""
    races: Sequence[RaceRecord] = ()

    @property
    def piloted_features(self) -> MetaFeatures:
        """The meta-features together with the pilot results."""
        return {**self.meta_features, **self.pilots}

    @property
    def key(self) -> str:
        """Identifies the split across selector versions."""
        return f"{self.table or self.family}/{self.seed}"

    @property
    def metric(self) -> Metric:
        """The default metric for the table's target."""
        return get_default_metric(count_outputs(self.meta_features))

    @property
    def task(self) -> Task:
        return self.metric.task

    def to_losses(self, scores: ArrayLike | None, metric: Metric | None = None) -> FloatArray:
        """Return the log-scale losses of `scores` on this split, by default in its `metric`."""
        metric = metric or self.metric
        return to_log_scale_loss(metric, scores, get_score_unit(self.meta_features, metric))


def group_splits(splits: Sequence[SplitRecord]) -> list[list[SplitRecord]]:
    """Group `splits` by table. A split without a table id forms a group by itself."""
    by_table = defaultdict(list)
    for split in splits:
        by_table[split.table or id(split)].append(split)
    return list(by_table.values())


def compute_split_weights(splits: Sequence[SplitRecord]) -> FloatArray:
    """Weight each split by 1 / sqrt(its table's split count), since those splits are correlated."""
    counts = Counter(split.table for split in splits if split.table)
    return np.array([counts.get(split.table, 1) for split in splits]) ** -0.5


def encode_families(splits: Sequence[SplitRecord]) -> IntArray:
    """Return an integer code for the dataset family of each of `splits`."""
    return np.unique([split.family for split in splits], return_inverse=True)[1]
