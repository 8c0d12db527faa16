"""The published selectors of Franklin (2018) and of Nakamura, Otsuka and Kimura."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product

import numpy as np
from numpy.typing import NDArray

from curvecast.core.arrays import BoolArray, FloatArray, IntArray
from curvecast.metrics.metric import Metric
from curvecast.selector.archive import stored_as
from curvecast.selector.forest import ProximityForest
from curvecast.selector.meta_dataset import MetaFeatures, SplitRecord, encode_families, group_splits
from curvecast.selector.methods import SelectionMethod
from curvecast.selector.quality_features import stack_meta_features
from curvecast.selector.regression import Scaler
from curvecast.selector.replay import Replay
from curvecast.tabular.task import Task

BUDGETS = tuple(product((1, 2), (3, 10, 60)))
"""The (cores, seconds) pairs on which selectors are trained and evaluated."""
_N_TREES, _N_TREES_PER_CANDIDATE = 100, 20
_Z_95 = 1.96
_POPULATION, _N_GENERATIONS, _CROSSOVER_RATE, _MUTATION_RATE = 20, 20, 0.6, 0.033
_N_FOLDS = 10


@dataclass(frozen=True)
class PaperModel:
    """A published selector. It orders the candidates, and forecasts no score."""

    method: NDArray[np.str_]
    feature_names: NDArray[np.str_] = field(metadata=stored_as("names"))
    scaler: Scaler
    forests: tuple[ProximityForest, ...]
    """For Franklin's methods: one for all candidates, or one per candidate."""
    train_features: FloatArray = field(metadata=stored_as("known"))
    """For Nakamura's method: the scaled meta-features of the training tables."""
    labels: FloatArray
    """(n_examples, n_candidates). Higher is better."""

    def predict_preferences(
        self, meta_features: MetaFeatures, cores: int, seconds: float
    ) -> FloatArray:
        """Return a preference per candidate for the budget `cores`, `seconds`. Higher is better."""
        values = stack_meta_features([meta_features], self.feature_names.tolist())
        features = self.scaler.transform(values)
        if self.method == SelectionMethod.NAKAMURA:
            return self.labels[((self.train_features - features) ** 2).sum(axis=1).argmin()]
        inputs = np.append(features, [[cores, seconds]], axis=1)
        pairs = zip(self.forests, np.array_split(self.labels, len(self.forests), 1), strict=True)
        return np.hstack([forest.predict(inputs, labels)[0] for forest, labels in pairs])


def fit_paper_model(
    method: SelectionMethod, splits: Sequence[SplitRecord], replay: Replay
) -> PaperModel:
    """Fit `method` on `splits`, without the probe features, which neither paper has."""
    tables = group_splits(splits)
    names = sorted({n for s in splits for n in s.meta_features if not n.startswith("probe")})
    values = stack_meta_features([table[0].meta_features for table in tables], names)
    features = Scaler.fit(values).transform(values)
    forests: list[ProximityForest] = []
    if method is SelectionMethod.NAKAMURA:
        scores = [_score_candidates(table, replay, *BUDGETS[-1], Metric.F1) for table in tables]
        labels = np.array([means for means, _ in scores])
        families = encode_families([table[0] for table in tables])
        mask = select_reliable_features(features, labels.argmax(axis=1), families)
        names, values, features = np.array(names)[mask].tolist(), values[:, mask], features[:, mask]
    else:
        inputs = np.array([[*row, *budget] for row in features for budget in BUDGETS])
        scores = [_score_candidates(t, replay, *b, Metric.COMBO) for t in tables for b in BUDGETS]
        means, margins = np.array(scores).transpose(1, 0, 2)
        best_lower_bound = (means - margins).max(axis=1, keepdims=True)
        is_single = method is SelectionMethod.FRANKLIN_ONE
        labels = np.float64(1) * (means + (-margins if is_single else margins) >= best_lower_bound)
        n_trees = _N_TREES if is_single else _N_TREES_PER_CANDIDATE
        for targets in [labels] if is_single else labels.T[:, :, None]:
            forests.append(ProximityForest.fit(inputs, targets, n_trees))
    scaler = Scaler.fit(values)
    return PaperModel(np.array(method), np.array(names), scaler, tuple(forests), features, labels)


def select_reliable_features(
    features: FloatArray, labels: IntArray, families: IntArray
) -> BoolArray:
    """Return a mask of the columns of `features`, by Nakamura's genetic wrapper around 1-NN.

    A feature's reliability is the fraction of folds of `families` whose search selected it. The
    threshold is tuned here too, so that the tables that evaluate the result do not influence it.
    """
    rng = np.random.default_rng(0)
    trains = (families % _N_FOLDS != fold for fold in range(_N_FOLDS))
    selections = [_run_genetic_search(features[t], labels[t], families[t], rng) for t in trains]
    reliability = np.mean(selections, axis=0)
    masks = [reliability >= threshold for threshold in np.unique(reliability)]
    return max(masks, key=lambda mask: _score_1nn(features[:, mask], labels, families))


def _run_genetic_search(
    features: FloatArray, labels: IntArray, families: IntArray, rng: np.random.Generator
) -> BoolArray:
    n_features = features.shape[1]
    masks = rng.random((_POPULATION, n_features)) < 0.5
    for _ in range(_N_GENERATIONS):
        fitness = np.array([_score_1nn(features[:, m], labels, families) for m in masks]) + 1e-9
        best = masks[fitness.argmax()]
        first, second = masks[rng.choice(_POPULATION, (2, _POPULATION), p=fitness / fitness.sum())]
        is_crossed = rng.random(_POPULATION) < _CROSSOVER_RATE
        cuts = np.where(is_crossed, rng.integers(n_features, size=_POPULATION), n_features)
        masks = np.where(np.arange(n_features) < cuts[:, None], first, second)
        masks ^= rng.random(masks.shape) < _MUTATION_RATE
        masks[0] = best
    return best


def _score_1nn(features: FloatArray, labels: IntArray, families: IntArray) -> float:
    """Return the fraction of rows whose nearest neighbour in another family has the same label."""
    distances = (features**2).sum(axis=1) - 2 * features @ features.T
    distances[families[:, None] == families] = np.inf
    return float(np.mean(labels[distances.argmin(axis=1)] == labels))


def _score_candidates(
    splits: Sequence[SplitRecord], replay: Replay, cores: int, seconds: float, metric: Metric
) -> tuple[FloatArray, FloatArray]:
    """Return each candidate's best mean score within the budget, and its 95% margin of error."""
    metric = Metric.R2 if splits[0].task is Task.REGRESSION else metric  # The papers have none.
    scores = np.nan_to_num(replay.compute_scores(splits, metric, cores, seconds)).clip(0)
    means = scores.mean(axis=0)
    if len(splits) > 1:
        errors = scores.std(axis=0, ddof=1) / np.sqrt(len(splits))
    else:  # One split has no variance, so use the binomial standard error on its test rows.
        errors = np.sqrt(means * (1 - means) / (0.2 * (splits[0].meta_features["rows"] or 1)))
    best = [span.start + means[span].argmax() for span in replay.points.spans]
    return means[best], _Z_95 * errors[best]
