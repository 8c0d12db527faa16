"""Replay the stored curves to find the score that a pick would have had within a budget."""

from collections.abc import Sequence

import numpy as np

from curvecast.core.arrays import FloatArray
from curvecast.metrics.metric import Metric
from curvecast.selector.cost import CostModel
from curvecast.selector.cost_features import CostFeatures
from curvecast.selector.meta_dataset import RunRecord, SplitRecord
from curvecast.selector.operating_points import OperatingPoints


class Replay:
    """Scores a run by its last model before the time limit, or before the run was truncated.

    `cost` only converts measured times to other core counts, and adds the overhead.
    """

    def __init__(self, points: OperatingPoints, cost: CostModel) -> None:
        self.points, self._cost = points, cost
        self._cache: dict[tuple[int, int], tuple[RunRecord, FloatArray]] = {}

    def compute_scores(
        self, splits: Sequence[SplitRecord], metric: Metric, cores: int, time_limit: float
    ) -> FloatArray:
        """Return (n_splits, n_points) scores, NaN where there is no model within `time_limit`."""
        scores = np.full((len(splits), len(self.points)), np.nan)
        for row, split in zip(scores, splits, strict=True):
            for index, run in self.points.iter_runs(split):
                if count := self._count_evaluations(split, run, index, cores, time_limit):
                    span, curve = self.points.spans[index], np.asarray(run.scores[metric])[:count]
                    iterations = self.points.iteration[span]
                    row[span] = np.interp(iterations, run.iterations[:count], curve)
        return scores

    def compute_baseline_score(
        self, split: SplitRecord, name: str, metric: Metric, cores: int, time_limit: float
    ) -> float:
        """Return the score of the baseline `name` on `split`, or NaN if it has no model in time.

        Its time scales with `cores` like that of the first candidate of the same learner.
        """
        learners = [candidate.learner for candidate in self.points.candidates]
        if (run := split.baselines.get(name)) and run.candidate.learner in learners:
            index = learners.index(run.candidate.learner)
            if count := self._count_evaluations(split, run, index, cores, time_limit):
                return np.asarray(run.scores[metric], np.float64)[count - 1]
        return np.nan

    def get_seconds(self, split: SplitRecord, run: RunRecord, index: int, cores: int) -> FloatArray:
        """Return the training time at each iteration of `run`, whose candidate has this `index`."""
        if (key := (id(run), cores)) not in self._cache:
            features = CostFeatures.from_meta_features(split.meta_features, run.train_rows)
            # The entry references `run`, so that its id is not reused.
            self._cache[key] = run, self._convert_seconds(features, run, index, cores)
        return self._cache[key][1]

    def _convert_seconds(
        self, features: CostFeatures, run: RunRecord, index: int, cores: int
    ) -> FloatArray:
        span = self.points.spans[index]

        def predict_seconds(n_cores: int) -> FloatArray:
            seconds = self._cost.predict_seconds(features, n_cores, span) + 1e-9
            return np.interp(run.iterations, self.points.iteration[span], seconds)

        seconds, forecast = np.full(len(run.iterations), np.nan), predict_seconds(cores)
        # Later curves overwrite earlier ones, so an exact timing on `cores` cores has priority.
        for curve in sorted(run.costs, key=lambda curve: (curve.cores == cores, curve.is_exact)):
            if curve.iterations:
                measured = np.interp(run.iterations, curve.iterations, curve.seconds, right=np.nan)
                converted = measured * forecast / predict_seconds(curve.cores)
                seconds = np.where(np.isnan(converted), seconds, converted)
        return np.maximum.accumulate(np.where(np.isnan(seconds), forecast, seconds))

    def _count_evaluations(
        self, split: SplitRecord, run: RunRecord, index: int, cores: int, time_limit: float
    ) -> int:
        """Return how many of the iterations of `run` complete within `time_limit`."""
        if not run.iterations:
            return 0
        features = CostFeatures.from_meta_features(split.meta_features, run.train_rows)
        span = self.points.spans[index]
        overhead = self._cost.predict_overhead(features, features.rows / 3, span)
        seconds = self.get_seconds(split, run, index, cores)
        return int(np.searchsorted(seconds, time_limit - overhead[0], "right"))
