"""Probes: one small model per learner family, calibrated and scored on holdout rows."""

from collections.abc import Callable, Sequence
from functools import partial
from math import ceil

import numpy as np

from curvecast.core.arrays import FloatArray
from curvecast.metrics.calibration import softmax
from curvecast.metrics.metric import Metric
from curvecast.metrics.scores import score
from curvecast.selector.metafeatures import regression_probes, smooth_probes, tree_probes
from curvecast.selector.metafeatures.probe_dataset import TRAIN_ROWS, ProbeDataset
from curvecast.selector.metafeatures.summaries import Measures

PROBES: dict[str, Callable[[ProbeDataset], FloatArray]] = {
    "linear": smooth_probes.run_logistic,
    "lda": smooth_probes.run_lda,
    "qda": smooth_probes.run_qda,
    "naive_bayes": smooth_probes.run_naive_bayes,
    "knn": partial(smooth_probes.run_knn, k=10),
    "rbf": smooth_probes.run_kernel_ridge,
    "tree": tree_probes.run_tree,
    "forest": partial(tree_probes.run_forest, random_cuts=False),
    "extra_trees": partial(tree_probes.run_forest, random_cuts=True),
    "stumps": partial(tree_probes.run_boosting, max_depth=1, n_rounds=60, learning_rate=0.6),
    "boosting": partial(tree_probes.run_boosting, max_depth=4, n_rounds=30, learning_rate=0.3),
}
LEARNING_CURVE_PROBES = ("linear", "boosting")
"""Also fitted on a quarter of the rows and on four times as many, to get a learning curve."""
LOSS_NAMES, REGRESSION_LOSS_NAMES = ("auc_loss", "log_loss", "error"), ("mse",)
_NEWTON_STEPS, _NEWTON_TOLERANCE = 12, 1e-3
_SCORE_SCALE = 25.0


def compute_probe_measures(datasets: Sequence[ProbeDataset]) -> Measures:
    """Return each probe's losses, averaged over the `datasets` on which they are defined."""
    first = datasets[0]
    measures: Measures = {
        "probed_rows": min(first.n_train, TRAIN_ROWS),
        "probed_rows_large": first.n_train,
        "probed_classes": first.n_classes,
    }
    loss_names = LOSS_NAMES if first.targets is None else REGRESSION_LOSS_NAMES
    results = [_run_probes(data, len(loss_names)) for data in datasets]
    for name in results[0]:
        losses = np.ma.masked_invalid([result[name] for result in results])
        for loss_name, mean in zip(loss_names, losses.mean(axis=0).filled(np.nan), strict=True):
            measures[f"probe_{name}_{loss_name}"] = mean
    return measures


def _run_probes(large: ProbeDataset, n_losses: int) -> dict[str, tuple[float, ...]]:
    standard = large.truncate_train(TRAIN_ROWS)
    quarter = standard.truncate_train(ceil(standard.n_train / 4))
    is_evaluable = standard.n_classes > 1 and len(standard.labels) > standard.n_train
    probes = PROBES if large.targets is None else regression_probes.PROBES
    evaluate = _compute_losses if large.targets is None else regression_probes.compute_squared_error

    def run_probe(name: str, data: ProbeDataset) -> tuple[float, ...]:
        return evaluate(data, probes[name](data)) if is_evaluable else (np.nan,) * n_losses

    results = {name: run_probe(name, standard) for name in probes}
    results |= {f"{name}_quarter": run_probe(name, quarter) for name in LEARNING_CURVE_PROBES}
    for name in LEARNING_CURVE_PROBES:
        results[f"{name}_large"] = results[name] if large is standard else run_probe(name, large)
    return results


def _compute_losses(data: ProbeDataset, scores: FloatArray) -> tuple[float, float, float]:
    """Return the `LOSS_NAMES` of the raw (n_classes, n_holdout) `scores`."""
    labels, weights = data.labels[data.holdout], data.weights[data.holdout]

    def compute_score(metric: Metric, probabilities: FloatArray) -> float:
        value = score(metric, labels, probabilities.T, weights)
        return np.nan if value is None else value

    # Compress the long tail below each row's maximum, so that no probability underflows.
    scores = _SCORE_SCALE * np.arcsinh((scores - scores.max(axis=0)) / _SCORE_SCALE)
    probabilities = calibrate_scores(data, scores)
    # The two halves are calibrated separately, which would distort a ranking across them.
    ranking = softmax(scores / max(1.0, scores.std()))
    return (
        1 - compute_score(Metric.ROC_AUC, ranking),
        compute_score(Metric.LOG_LOSS, probabilities),
        1 - compute_score(Metric.ACCURACY, probabilities),
    )


def calibrate_scores(data: ProbeDataset, scores: FloatArray) -> FloatArray:
    """Return softmax(a * `scores` + b * log prior), so that log loss does not depend on scale.

    `scores` is (n_classes, n_holdout). a and b are cross-fitted on the two halves of the holdout,
    so that no row's label affects its probabilities.
    """
    terms = np.stack(np.broadcast_arrays(scores, np.log(data.prior)))
    labels, weights = data.labels[data.holdout], data.weights[data.holdout]
    # Platt's smoothing keeps the fit finite when a half is classified without error.
    smoothing = 1 / (len(labels) / 2 + 2)
    one_hot = labels == np.arange(data.n_classes)[:, None]
    targets = one_hot * (1 - smoothing) + smoothing * data.prior
    first, second = slice(0, None, 2), slice(1, None, 2)
    probabilities = np.empty_like(scores)
    for train, test in ((first, second), (second, first)):
        a, b = _fit_calibration(terms[:, :, train], targets[:, train], weights[train])
        probabilities[:, test] = softmax(a * terms[0, :, test] + b * terms[1, :, test])
    return probabilities


def _fit_calibration(terms: FloatArray, targets: FloatArray, weights: FloatArray) -> FloatArray:
    """Minimise the log loss by Newton's method, starting at the prior, where curvature is high."""
    flat = terms.reshape(2, -1)
    observed = flat @ (targets * weights).ravel()
    coefficients = start = np.array([0.0, 1.0])
    mean_square = flat[0] @ flat[0] / max(flat.shape[1], 1) + 1e-6
    penalty = np.array([mean_square / 8, 2.0])  # It matters only on a few dozen rows.
    best_loss, step = np.inf, np.zeros(2)
    for _ in range(_NEWTON_STEPS):
        proposal = coefficients + step
        logits = (proposal @ flat).reshape(targets.shape)
        max_logits = logits.max(axis=0)
        odds = np.exp(logits - max_logits)
        totals = odds.sum(axis=0)
        loss = weights @ (max_logits + np.log(totals)) - proposal @ observed
        loss += penalty @ (proposal - start) ** 2 / 2
        if loss > best_loss:
            step /= 4
            continue
        best_loss, coefficients = loss, proposal
        weighted = terms * (odds / totals)
        means = weighted.sum(axis=1)
        hessian = (weighted * weights).reshape(2, -1) @ flat.T - (means * weights) @ means.T
        gradient = observed - means @ weights - penalty * (proposal - start)
        step = np.linalg.solve(hessian + np.diag(penalty), gradient)
        if step @ gradient < _NEWTON_TOLERANCE * loss:
            return coefficients + step
    return coefficients
