"""Summarise any number of values as a fixed set of statistics."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from curvecast.core.arrays import FloatArray

Measures = dict[str, float]
"""Meta-features by name. NaN or infinity means undefined."""

HISTOGRAM_BINS = 10
_REDUCERS: dict[str, Any] = {"min": np.min, "max": np.max, "mean": np.mean, "median": np.median}


def summarise(name: str, values: ArrayLike) -> Measures:
    """Return the min, max, mean, median and sd of the finite `values`, with keys `name`_*."""
    finite = _select_finite(values)
    stats = {f"{name}_{key}": f(finite) if len(finite) else np.nan for key, f in _REDUCERS.items()}
    return stats | {f"{name}_sd": finite.std(ddof=1) if len(finite) > 1 else np.nan}


def summarise_with_histogram(
    name: str, values: ArrayLike, span: tuple[int, int] | None = None
) -> Measures:
    """Return the summary of `values` and a histogram of ten equal bins plus one for undefined.

    The histogram's fractions sum to 1. The bins cover `span`, by default the range of `values`.
    """
    finite, total = _select_finite(values), np.size(values)
    counts = np.zeros(HISTOGRAM_BINS)
    if len(finite) > 0:
        low, high = span or (finite.min(), finite.max())
        bins = ((finite - low) / ((high - low) or 1) * HISTOGRAM_BINS).astype(np.intp)
        counts += np.bincount(bins.clip(0, HISTOGRAM_BINS - 1), minlength=HISTOGRAM_BINS)
    histogram = {f"{name}_bin_{i}": safe_divide(n, total) for i, n in enumerate(counts, start=1)}
    histogram[f"{name}_undefined"] = safe_divide(total - len(finite), total)
    return summarise(name, finite) | histogram


def safe_divide(numerator: float, denominator: float) -> float:
    """Return the quotient, or NaN unless `denominator` is positive."""
    return numerator / denominator if denominator > 0 else np.nan


def _select_finite(values: ArrayLike) -> FloatArray:
    flat = np.asarray(values, dtype=np.float64).ravel()
    return flat[np.isfinite(flat)]
