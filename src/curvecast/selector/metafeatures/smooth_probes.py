"""Linear, Gaussian and distance-based probes. Each returns (n_classes, n_holdout) scores."""

import numpy as np

from curvecast.core.arrays import Array, Float32Array, FloatArray
from curvecast.metrics.calibration import softmax
from curvecast.selector.metafeatures.probe_dataset import ProbeDataset

LOGISTIC_STEPS = 30
QDA_COMPONENTS = 32
KERNEL_RIDGE = 0.3
VARIANCE_FLOOR = 1e-3


def run_logistic(data: ProbeDataset) -> FloatArray:
    """Fit L2 logistic regression by Nesterov steps, with a fixed upper bound on the Hessian."""
    inputs = np.vstack([np.ones(len(data.labels)), data.inputs])
    train, one_hot = inputs[:, data.train], data.one_hot
    weighted = train * data.train_weights
    penalty = np.r_[1e-3, np.full(len(data.inputs), 2.0)]
    inverse_bound = np.linalg.inv(weighted @ train.T / 2 + np.diag(penalty))
    coefficients = np.pad(np.log(data.prior), ((0, 0), (0, len(data.inputs))))
    lookahead = coefficients
    for step in range(LOGISTIC_STEPS):
        gradient = (one_hot - softmax(lookahead @ train)) @ weighted.T - penalty * lookahead
        previous, coefficients = coefficients, lookahead + gradient @ inverse_bound
        lookahead = coefficients + step / (step + 3) * (coefficients - previous)
    return coefficients @ inputs[:, data.holdout]


def run_lda(data: ProbeDataset) -> FloatArray:
    """Fit linear discriminant analysis, with the covariance shrunk towards its diagonal."""
    means, residuals, _ = _compute_class_moments(data, data.inputs)
    covariance = residuals @ residuals.T / data.n_train
    shrinkage = len(covariance) / (len(covariance) + data.n_train)
    covariance += np.diag(shrinkage * np.diagonal(covariance) + VARIANCE_FLOOR)
    directions = np.linalg.solve(covariance, means.T).T
    offsets = np.log(data.prior) - np.vecdot(directions, means)[:, None] / 2
    return directions @ data.inputs[:, data.holdout] + offsets


def run_qda(data: ProbeDataset) -> FloatArray:
    """Fit QDA on the leading principal components, shrinking towards the pooled covariance."""
    train = data.inputs[:, data.train]
    inputs = np.linalg.eigh(train @ train.T).eigenvectors[:, -QDA_COMPONENTS:].T @ data.inputs
    means, residuals, mass = _compute_class_moments(data, inputs)
    pooled = residuals @ residuals.T / data.n_train + VARIANCE_FLOOR * np.eye(len(inputs))
    prior_rows = len(inputs) / 2
    scores = []
    for label, mean in enumerate(means):
        in_class = residuals[:, data.labels[data.train] == label]
        scatter = in_class @ in_class.T + prior_rows * pooled
        cholesky = np.linalg.cholesky(scatter / (mass[label] + prior_rows))
        z = np.linalg.inv(cholesky) @ (inputs[:, data.holdout] - mean[:, None])
        scores.append(-np.einsum("ij,ij->j", z, z) / 2 - np.log(np.diagonal(cholesky)).sum())
    return np.array(scores) + np.log(data.prior)


def run_naive_bayes(data: ProbeDataset) -> FloatArray:
    """Fit Gaussian naive Bayes, with smoothed variances."""
    means, residuals, mass = _compute_class_moments(data, data.inputs)
    squares = residuals * residuals
    variances = (data.one_hot @ squares.T + squares.mean(axis=1)) / (mass + 1) + VARIANCE_FLOOR
    holdout = data.inputs[:, data.holdout]
    offsets = (means * means / variances + np.log(variances)).sum(axis=1, keepdims=True)
    distances = (1 / variances) @ holdout**2 - 2 * (means / variances) @ holdout + offsets
    return np.log(data.prior) - distances / 2


def run_knn(data: ProbeDataset, *, k: int) -> FloatArray:
    """Let the `k` nearest rows, including ties, vote by their inverse squared distance."""
    similarity = find_neighbor_weights(data, k)
    votes = (data.one_hot * data.train_weights).astype(np.float32) @ similarity.T
    return np.log(votes / votes.sum(axis=0) + data.prior / 20, dtype=np.float64)


def run_kernel_ridge(data: ProbeDataset) -> FloatArray:
    """Fit RBF kernel ridge regression on one-hot labels, as a proxy for an SVM."""
    kernel = compute_rbf_kernel(data)
    system = kernel[data.train] + np.diag(KERNEL_RIDGE / data.train_weights)
    duals = np.linalg.solve(system, (data.one_hot - data.prior).T)
    return (kernel[data.holdout] @ duals.astype(np.float32)).T + data.prior


def find_neighbor_weights(data: ProbeDataset, k: int) -> Array:
    """Return (n_holdout, n_train) inverse squared distances, with 0 beyond the `k` nearest."""
    distances = _compute_distances(data, data.holdout)
    last = min(k, data.n_train) - 1
    radii = np.partition(distances, last, axis=1)[:, last, None]
    return (distances <= radii) / (distances + (radii / 10 + 1e-6))


def compute_rbf_kernel(data: ProbeDataset) -> Float32Array:
    """Return the (n_rows, n_train) kernel, whose width follows the mean distance."""
    distances = _compute_distances(data, slice(None))
    distances *= -2 / (distances[data.train].mean() + 1e-6)
    return np.exp(distances, out=distances)


def _compute_class_moments(
    data: ProbeDataset, inputs: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the class means, the residuals times sqrt(weight), and the weight of each class."""
    train, weights = inputs[:, data.train], data.train_weights
    membership = data.one_hot * weights
    mass = membership.sum(axis=1, keepdims=True)
    means = membership @ train.T / np.where(mass > 0, mass, 1)
    return means, (train - means[data.labels[data.train]].T) * np.sqrt(weights), mass


def _compute_distances(data: ProbeDataset, rows: slice) -> Float32Array:
    """Return the (n_rows, n_train) squared distances from `rows` to the training rows."""
    inputs = data.inputs.astype(np.float32)
    norms = (inputs * inputs).sum(axis=0)
    distances = inputs[:, rows].T @ (-2 * inputs[:, data.train])
    distances += norms[rows, None]
    distances += norms[data.train]
    return np.abs(distances, out=distances)
