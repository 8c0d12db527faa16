"""Fitting the logarithm of a regression target, and correcting the bias of the inverse."""

from dataclasses import replace
from typing import Literal

import numpy as np

from curvecast.core.arrays import FloatArray
from curvecast.core.errors import InvalidInput
from curvecast.learners.communicator import Communicator
from curvecast.models.protocol import Model
from curvecast.models.reductions import LogTransform
from curvecast.tabular.dataset import Dataset
from curvecast.tabular.row_statistics import compute_skewness, get_row_weights
from curvecast.tabular.target_scale import TargetScale

TargetTransform = Literal["log", "log_median", "log1p"]
# Distances of the origin below the minimum, in median distances of the values above it. The
# largest makes the logarithm nearly linear.
_ORIGIN_GAPS = 2.0 ** np.arange(-4, 9)
_MAX_EXTRAPOLATION_RATIO, _FACTOR_BOUNDS = 2, (0.5, 20)


def fit_log_transform(
    kind: TargetTransform, train: Dataset, sample: Dataset, comm: Communicator
) -> LogTransform:
    """Fit to `sample`, which all ranks share, and to the range of all ranks' `train` rows."""
    assert train.values is not None
    assert sample.values is not None
    extremes = train.values.min(initial=np.inf), train.values.max(initial=-np.inf)
    minima, maxima = zip(*comm.gather(extremes), strict=True)
    minimum, scale = float(min(minima)), train.scale
    if kind == "log1p" and minimum < 0:
        raise InvalidInput("`target_transform` log1p needs a target that is never negative.")
    origin = -1.0 if kind == "log1p" else 0.0
    if kind == "log" or minimum <= origin:
        origin = minimum - _choose_gap(sample.values - minimum, scale.std)
    logs = np.log((sample.values - origin) / scale.std)
    max_log = np.log(_MAX_EXTRAPOLATION_RATIO * (max(maxima) - origin) / scale.std)
    fields = (origin - scale.mean) / scale.std, logs.mean(), logs.std() or 1, max_log
    # Broadcast, since NumPy's logarithm may round differently on different hosts.
    return comm.broadcast(LogTransform(*map(float, fields)))


def transform_target(rows: Dataset, transform: LogTransform) -> Dataset:
    """Return `rows` with the standardized logarithm as their target."""
    # A validation row may lie below the origin.
    logs = np.log(np.maximum(rows.targets - transform.origin, 1e-15))
    return replace(rows, values=(logs - transform.mean) / transform.std, scale=TargetScale())


def fit_bias_factor(
    kind: TargetTransform, transform: LogTransform, model: Model, sample: Dataset
) -> float:
    """Return the factor that restores the mean of `sample`: exp(E log y) is less than E y."""
    if kind != "log" or not (weights := get_row_weights(sample)).any():
        return 1
    predicted = transform.exponentiate(model.predict(sample.features))[:, 0]
    ratio = (weights * (sample.targets - transform.origin)).sum() / (weights * predicted).sum()
    return float(np.clip(ratio, *_FACTOR_BOUNDS))


def _choose_gap(distances: FloatArray, default: float) -> float:
    """Return the number that makes log(`distances` + it) the least skewed."""
    gaps = _ORIGIN_GAPS * (np.median(distances[distances > 0]) if distances.any() else default)
    return float(min(gaps, key=lambda gap: abs(compute_skewness(np.log1p(distances / gap)))))
