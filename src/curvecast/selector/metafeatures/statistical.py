"""Statistical meta-features: of each numeric column, of all jointly, and of column pairs."""

from itertools import combinations

import numpy as np
from scipy.special import chdtrc, fdtrc, kolmogorov, ndtr, ndtri

from curvecast.core.arrays import FloatArray, IntArray
from curvecast.selector.metafeatures.sample import (
    centre_columns,
    encode_levels,
    group_by_class,
    subsample_evenly,
)
from curvecast.selector.metafeatures.summaries import (
    Measures,
    safe_divide,
    summarise,
    summarise_with_histogram,
)
from curvecast.tabular.dataset import Dataset

WITH_HISTOGRAM = ("abs_skew", "kurtosis")
TRIMMED_FRACTION = 0.1
NORMALITY_ROWS = 500
"""With many more rows, both tests reject every real column, so their p-values do not vary."""
CHI_SQUARE_CELLS = 10
MAX_JOINT_COLUMNS = 64
N_DISCRIMINANTS = 4
RANK_TOLERANCE = 1e-10
# Limits for the association measures.
MAX_ROWS, MAX_NOMINAL_COLUMNS, MAX_NUMERIC_COLUMNS, MAX_LEVELS = 4_000, 12, 32, 32


def compute_statistical_measures(sample: Dataset) -> Measures:
    """Return the univariate, multivariate and association measures of `sample`."""
    groups = group_by_class(sample)
    return (
        _compute_univariate(groups) | _compute_multivariate(groups) | _compute_association(sample)
    )


def _compute_univariate(groups: list[FloatArray]) -> Measures:
    """Summarise the statistics of `groups`, one (n_columns, n_rows) per class, ignoring NaN."""
    with np.errstate(divide="ignore", invalid="ignore"):
        per_class = [_describe_columns(columns) for columns in groups]
    measures: Measures = {}
    for name in per_class[0]:
        summariser = summarise_with_histogram if name in WITH_HISTOGRAM else summarise
        measures |= summariser(name, np.concatenate([stats[name] for stats in per_class]))
    return measures


def _describe_columns(columns: FloatArray) -> dict[str, FloatArray]:
    normality = _test_normality(columns[:, :NORMALITY_ROWS])
    return _compute_moments(columns) | _compute_order_statistics(columns) | normality


def _compute_moments(columns: FloatArray) -> dict[str, FloatArray]:
    """Return means and bias-corrected variance, skew and kurtosis (3 for a normal)."""
    deviations, means, counts = centre_columns(columns)
    n = np.where(counts > 0, counts, np.nan)
    squares = deviations * deviations
    m2 = squares.sum(axis=1) / n
    m3 = np.vecdot(squares, deviations) / n
    m4 = np.vecdot(squares, squares) / n
    variance = m2 * n / (n - 1)
    skew = m3 / m2**1.5 * np.sqrt(n * (n - 1)) / (n - 2)
    kurtosis = 3 + ((n + 1) * m4 / m2**2 - 3 * (n - 1)) * (n - 1) / ((n - 2) * (n - 3))
    is_observed = ~np.isnan(columns)
    return {
        "arithmetic_mean": np.where(counts > 0, means, np.nan),
        "geometric_mean": np.exp(np.log(np.abs(columns)).sum(axis=1, where=is_observed) / n),
        "harmonic_mean": n / (1 / columns).sum(axis=1, where=is_observed),
        "mean_abs_deviation": np.abs(deviations).sum(axis=1) / n,
        "variance": variance,
        "standard_deviation": np.sqrt(variance),
        "abs_skew": np.abs(skew),
        "kurtosis": kurtosis,
        "largest_z_score": deviations.max(axis=1) / np.sqrt(variance),
    }


def _compute_order_statistics(columns: FloatArray) -> dict[str, FloatArray]:
    ordered = np.sort(columns, axis=1)  # Missing values go last.
    counts = np.count_nonzero(~np.isnan(ordered), axis=1, keepdims=True)
    # Hazen's rule: the i-th smallest of n values is the (i - 1/2) / n quantile.
    positions = np.clip(counts * np.array([0.25, 0.5, 0.75, 0.9]) - 0.5, 0, counts - 1)
    below = np.take_along_axis(ordered, np.floor(positions).astype(np.intp), axis=1)
    above = np.take_along_axis(ordered, np.ceil(positions).astype(np.intp), axis=1)
    lower, median, upper, percentile_90 = (below + positions % 1 * (above - below)).T
    n_trimmed, ranks = (TRIMMED_FRACTION * counts).astype(np.intp), np.arange(ordered.shape[1])
    is_included = (ranks >= n_trimmed) & (ranks < counts - n_trimmed)
    return {
        "trimmed_mean": ordered.sum(axis=1, where=is_included) / (counts - 2 * n_trimmed)[:, 0],
        "median": median,
        "interquartile_range": upper - lower,
        "percentile_90": percentile_90,
    }


def _test_normality(columns: FloatArray) -> dict[str, FloatArray]:
    """Return p-values of two tests against the normal with each column's mean and sd."""
    deviations, means, counts = centre_columns(columns)
    sd = np.sqrt(np.vecdot(deviations, deviations) / (counts - 1))
    z = (np.sort(columns, axis=1) - means[:, None]) / sd[:, None]
    n = counts[:, None]
    differences = ndtr(z) - np.arange(z.shape[1]) / n
    distance = np.fmax.reduce(np.maximum(differences, 1 / n - differences), axis=1)
    edges = ndtri(np.arange(1, CHI_SQUARE_CELLS + 1) / CHI_SQUARE_CELLS)
    observed = np.diff(np.count_nonzero(z[:, None] <= edges[:, None], axis=2), prepend=0)
    expected = n / CHI_SQUARE_CELLS
    chi_square = ((observed - expected) ** 2 / expected).sum(axis=1)
    return {
        "normal_ks_p": kolmogorov(np.sqrt(counts) * distance),
        "normal_chi_square_p": np.where(sd > 0, chdtrc(CHI_SQUARE_CELLS - 3, chi_square), np.nan),
    }


def _compute_multivariate(groups: list[FloatArray]) -> Measures:
    """Return correlations and discriminants of `groups`. NaN is imputed with the class mean."""
    centred = [centre_columns(subsample_evenly(columns, MAX_JOINT_COLUMNS)) for columns in groups]
    scatters = np.array([deviations @ deviations.T for deviations, _, _ in centred])
    means = np.array([mean for _, mean, _ in centred])
    counts = np.array([count for _, _, count in centred])
    grand_mean = (means * counts).sum(axis=0) / np.maximum(counts.sum(axis=0), 1)
    sizes = np.array([columns.shape[1] for columns in groups])
    offsets = np.where(counts > 0, means - grand_mean, 0) * np.sqrt(sizes)[:, None]
    return (
        summarise_with_histogram(
            "abs_correlation", _compute_abs_correlations(scatters), span=(0, 1)
        )
        | _describe_discriminants(scatters.sum(axis=0), offsets)
        | {"sd_ratio": _compute_sd_ratio(scatters, sizes - 1)}
    )


def _compute_abs_correlations(scatters: FloatArray) -> FloatArray:
    norms = np.sqrt(np.diagonal(scatters, axis1=1, axis2=2))
    first, second = np.triu_indices(scatters.shape[1], k=1)
    with np.errstate(invalid="ignore"):
        return np.abs(scatters[:, first, second]) / (norms[:, first] * norms[:, second])


def _compute_whitener(scatter: FloatArray) -> FloatArray:
    """Return W such that W' `scatter` W = I, dropping the directions with zero variance."""
    norms = np.sqrt(np.diagonal(scatter))
    scale = np.divide(1, norms, out=np.zeros_like(norms), where=norms > 0)
    variances, directions = np.linalg.eigh(scatter * scale * scale[:, None])
    is_nonzero = variances > RANK_TOLERANCE
    return scale[:, None] * directions[:, is_nonzero] / np.sqrt(variances[is_nonzero])


def _describe_discriminants(within: FloatArray, offsets: FloatArray) -> Measures:
    """Return the canonical correlations with the class, and the explained separation ratios."""
    whitened = offsets @ _compute_whitener(within + offsets.T @ offsets)
    correlations = np.linalg.svd(whitened, compute_uv=False)[: len(offsets) - 1].clip(max=1)
    eigenvalues = correlations**2 / np.maximum(1 - correlations**2, RANK_TOLERANCE)
    measures: Measures = {}
    for k in range(1, N_DISCRIMINANTS + 1):
        total = eigenvalues.sum() if k <= len(correlations) else np.nan
        measures[f"canonical_correlation_{k}"] = next(iter(correlations[k - 1 :]), np.nan)
        measures[f"separability_{k}"] = safe_divide(eigenvalues[:k].sum(), total)
        if k > 1:
            measures[f"separability_gain_{k}"] = safe_divide(eigenvalues[k - 1 : k].sum(), total)
    return measures


def _compute_sd_ratio(scatters: FloatArray, dof: FloatArray) -> float:
    """Return exp(M / (p * degrees of freedom)) for Box's M: 1 if all classes share a covariance.

    Classes whose covariance is singular are omitted.
    """
    whitener = _compute_whitener(scatters.sum(axis=0))
    p = whitener.shape[1]
    scatters = whitener.T @ scatters @ whitener
    variances = np.linalg.eigvalsh(scatters)
    is_regular = (variances > RANK_TOLERANCE).all(axis=1)
    if p == 0 or is_regular.sum() < 2:
        return np.nan
    dof, total = dof[is_regular], dof[is_regular].sum()
    pooled = np.linalg.slogdet(scatters[is_regular].sum(axis=0) / total).logabsdet
    separate = np.log(variances[is_regular] / dof[:, None]).sum(axis=1)
    bias = (2 * p * p + 3 * p - 1) / (6 * (p + 1) * (len(dof) - 1))
    box_m = (1 - bias * ((1 / dof).sum() - 1 / total)) * dof @ (pooled - separate)
    return np.exp(box_m / (p * total))


def _compute_association(sample: Dataset) -> Measures:
    """Return summaries of the concentration coefficients and ANOVA p-values of `sample`."""
    rows = sample.take(slice(MAX_ROWS))
    nominals = [
        encode_levels(rows.features[:, column], MAX_LEVELS)
        for column in subsample_evenly(np.flatnonzero(rows.levels > 0), MAX_NOMINAL_COLUMNS)
    ]
    numeric = subsample_evenly(np.flatnonzero(rows.levels == 0), MAX_NUMERIC_COLUMNS)
    values = rows.features[:, numeric].T.astype(np.float64, order="C")
    labels = np.unique(rows.labels, return_inverse=True)[1]
    pairs = [_cross_tabulate(*pair) for pair in combinations(nominals, 2)]
    class_p, *nominal_p = _run_anova(values, [labels, *nominals])
    taus = [(_compute_tau(pair), _compute_tau(pair.T)) for pair in pairs]
    class_taus = [_compute_tau(_cross_tabulate(codes, labels)) for codes in nominals]
    return (
        summarise_with_histogram("concentration", taus, span=(0, 1))
        | summarise_with_histogram("class_concentration", class_taus, span=(0, 1))
        | summarise_with_histogram("anova_p", nominal_p, span=(0, 1))
        | summarise_with_histogram("class_anova_p", class_p, span=(0, 1))
    )


def _cross_tabulate(first: IntArray, second: IntArray) -> IntArray:
    height, width = first.max() + 1, second.max() + 1
    return np.bincount(first * width + second, minlength=height * width).reshape(height, width)


def _compute_tau(counts: IntArray) -> float:
    """Return Goodman and Kruskal's tau: the fraction of column impurity that the row explains."""
    total, column_totals = counts.sum(), counts.sum(axis=0)
    marginal = column_totals @ column_totals / total
    conditional = ((counts * counts).sum(axis=1) / np.maximum(counts.sum(axis=1), 1)).sum()
    return safe_divide(conditional - marginal, float(total - marginal))


def _run_anova(values: FloatArray, groupings: list[IntArray]) -> list[FloatArray]:
    """Return, per grouping, the one-way ANOVA p-value of each row of `values`."""
    deviations, _, n = centre_columns(values)
    total = np.vecdot(deviations, deviations)
    missing_columns, missing_rows = np.nonzero(np.isnan(values))
    p_values = []
    for codes in groupings:
        shape = len(values), codes.max() + 1
        sums = np.reshape([np.bincount(codes, column) for column in deviations], shape)
        missing_cells = missing_columns * shape[1] + codes[missing_rows]
        n_missing = np.bincount(missing_cells, minlength=sums.size)
        sizes = np.bincount(codes) - n_missing.reshape(shape)
        between = (sums * sums / np.maximum(sizes, 1)).sum(axis=1)
        k = np.count_nonzero(sizes, axis=1)
        with np.errstate(divide="ignore", invalid="ignore"):
            f = between / (k - 1) / (np.maximum(total - between, 0) / (n - k))
        p_values.append(fdtrc(k - 1, n - k, f))
    return p_values
