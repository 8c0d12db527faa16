from itertools import permutations

import numpy as np
import polars as pl
import pytest
from scipy import linalg, stats
from sklearn.metrics import mutual_info_score

from curvecast.selector.metafeatures.describe import describe_rows
from curvecast.selector.metafeatures.summaries import summarise_with_histogram
from tests.selector.metafeatures.tables import (
    describe_dataset,
    make_blobs,
    make_dataset,
    split_rows,
)

SUMMARIES = ("min", "max", "median", "mean", "sd")
PIMA = {
    "abs_correlation": (0.016, 0.573, 0.123, 0.160, 0.130),
    "abs_skew": (0.001, 2.499, 0.890, 1.067, 0.837),
    "kurtosis": (1.962, 12.458, 5.511, 5.916, 2.928),
    "mean_abs_deviation": (0.221, 107.043, 10.526, 19.523, 28.737),
    "standard_deviation": (0.299, 138.689, 13.279, 25.799, 38.103),
    "interquartile_range": (0.333, 167.500, 16.000, 31.922, 44.383),
    "percentile_90": (0.803, 273.100, 45.940, 77.871, 79.054),
    "largest_z_score": (1.808, 6.830, 3.420, 3.900, 1.438),
    "geometric_mean": (0, 35.516, 0, 4.113, 11.137),
    "harmonic_mean": (0, 34.052, 0, 3.930, 10.665),
    "median": (0, 140, 28.525, 38.255, 40.679),
    "class_anova_p": (0, 0.072, 0, 0.014, 0.027),
}


def get_summary(measures, name):
    return [measures[f"{name}_{kind}"] for kind in SUMMARIES]


def assert_summarises(measures, name, values):
    expected = [f(values) for f in (np.min, np.max, np.median, np.mean, stats.tstd)]
    assert get_summary(measures, name) == pytest.approx(expected, rel=1e-6, abs=1e-12), name


def test_pima_gives_franklins_values(corpus):
    table = pl.read_parquet(corpus / "pima.parquet")
    labels = np.unique(table[:, -1].to_numpy(), return_inverse=True)[1]
    measures = describe_dataset(make_dataset(table[:, :-1].to_numpy(), labels))
    for name, expected in PIMA.items():
        assert get_summary(measures, name) == pytest.approx(expected, abs=6e-4), name
    assert measures["canonical_correlation_1"] == pytest.approx(0.551, abs=5e-4)
    assert measures["class_entropy"] == pytest.approx(0.933, abs=5e-4)
    histogram = [100 * measures[f"abs_correlation_bin_{i}"] for i in range(1, 8)]
    assert histogram == pytest.approx([46.43, 25, 14.29, 5.36, 7.14, 1.79, 0], abs=5e-3)


def compute_chi_square_p(x):
    edges = stats.norm.ppf(np.linspace(0, 1, 11), x.mean(), x.std(ddof=1))
    return stats.chisquare(np.histogram(x, edges)[0], ddof=2).pvalue


UNIVARIATE = {
    "arithmetic_mean": np.mean,
    "geometric_mean": stats.gmean,
    "harmonic_mean": stats.hmean,
    "trimmed_mean": lambda x: stats.trim_mean(x, 0.1),
    "mean_abs_deviation": lambda x: np.abs(x - x.mean()).mean(),
    "variance": stats.tvar,
    "standard_deviation": stats.tstd,
    "abs_skew": lambda x: abs(stats.skew(x, bias=False)),
    "kurtosis": lambda x: stats.kurtosis(x, fisher=False, bias=False),
    "largest_z_score": lambda x: stats.zscore(x, ddof=1).max(),
    "median": np.median,
    "interquartile_range": lambda x: np.ptp(np.percentile(x, [25, 75], method="hazen")),
    "percentile_90": lambda x: np.percentile(x, 90, method="hazen"),
    "normal_ks_p": lambda x: stats.kstest(stats.zscore(x, ddof=1), "norm", method="asymp").pvalue,
    "normal_chi_square_p": compute_chi_square_p,
}


def test_univariate_statistics_match_scipy_on_non_missing_values():
    rng = np.random.default_rng(1)
    features = rng.gamma([3, 10, 50, 200], size=(400, 4))
    features[rng.random(features.shape) < 0.1] = np.nan
    rows = make_dataset(features, rng.integers(3, size=400))
    measures = describe_dataset(rows)
    sets = [x for k in range(3) for x in rows.features[rows.labels == k].T.astype(float)]
    for name, statistic in UNIVARIATE.items():
        assert_summarises(measures, name, [statistic(x[~np.isnan(x)]) for x in sets])


def test_multivariate_statistics_match_their_textbook_forms():
    rows = make_blobs(n_classes=4)
    measures = describe_dataset(rows)
    groups = [rows.features[rows.labels == k].astype(float) for k in range(4)]
    pairs = np.triu_indices(5, k=1)
    correlations = np.concatenate([abs(np.corrcoef(x.T)[pairs]) for x in groups])
    assert_summarises(measures, "abs_correlation", correlations)
    assert_summarises(measures, "class_anova_p", stats.f_oneway(*groups).pvalue)
    within = sum(np.cov(x.T) * (len(x) - 1) for x in groups)
    between = np.cov(rows.features.T) * (rows.n_rows - 1) - within
    roots = linalg.eigvalsh(between, within)[::-1]
    for k in (1, 2, 3):
        correlation = np.sqrt(roots[k - 1] / (1 + roots[k - 1]))
        assert measures[f"canonical_correlation_{k}"] == pytest.approx(correlation)
        assert measures[f"separability_{k}"] == pytest.approx(roots[:k].sum() / roots.sum())
    assert measures["separability_gain_2"] == pytest.approx(roots[1] / roots.sum())
    assert measures["canonical_correlation_4"] is None


def test_sd_ratio_is_one_for_equal_covariances_and_larger_otherwise():
    rows = make_blobs(n_rows=4000, n_classes=2)
    stretched = make_dataset(rows.features * (1 + 2 * rows.labels[:, None]), rows.labels)
    assert describe_dataset(rows)["sd_ratio"] == pytest.approx(1, abs=0.01)
    assert describe_dataset(stretched)["sd_ratio"] == pytest.approx((1 + 9) / 2 / 3, rel=0.03)


def compute_gini_tau(given, predicted):
    def compute_impurity(values):
        return 1 - ((np.unique(values, return_counts=True)[1] / len(values)) ** 2).sum()

    remaining = sum(
        np.mean(given == v) * compute_impurity(predicted[given == v]) for v in np.unique(given)
    )
    return 1 - remaining / compute_impurity(predicted)


def test_measures_of_nominal_columns_match_scipy_and_sklearn():
    rng = np.random.default_rng(2)
    labels = rng.integers(3, size=500)
    nominals = [(labels * rng.integers(2, size=500) + rng.integers(k, size=500)) for k in (2, 3, 5)]
    number = (rng.normal(size=500) + nominals[0] / 9).astype(np.float32).astype(float)
    measures = describe_dataset(
        make_dataset(np.column_stack([*nominals, number]), labels, [4, 5, 7, 0])
    )
    columns = [*nominals, number.argsort().argsort() // 50]
    entropies = [stats.entropy(np.bincount(x), base=2) for x in columns]
    mutual = [mutual_info_score(x, labels) / np.log(2) for x in columns]
    joint = [stats.entropy(np.bincount(x * 3 + labels), base=2) for x in columns]
    assert_summarises(measures, "attribute_entropy", entropies)
    assert_summarises(measures, "mutual_information", mutual)
    assert_summarises(measures, "joint_entropy", joint)
    assert_summarises(measures, "conditional_entropy", np.subtract(joint, entropies))
    assert measures["noise_to_signal"] == pytest.approx(sum(entropies) / sum(mutual) - 1)
    class_entropy = stats.entropy(np.bincount(labels), base=2)
    assert measures["equivalent_attributes"] == pytest.approx(class_entropy / np.mean(mutual))
    assert_summarises(
        measures, "concentration", [compute_gini_tau(*p) for p in permutations(nominals, 2)]
    )
    assert_summarises(
        measures, "class_concentration", [compute_gini_tau(x, labels) for x in nominals]
    )
    anova = [stats.f_oneway(*(number[x == v] for v in np.unique(x))).pvalue for x in nominals]
    assert_summarises(measures, "anova_p", anova)


def test_counts_are_scaled_to_total_rows():
    features = [[0, 1, 0.5, 0, 0], [1, 2, 1.5, 1, 1], [1, 3, 2.5, 0, 2], [np.nan, 4, 3.5, 1, 3]]
    rows = make_dataset(features, [0, 1, 0, 0], [0, 0, 0, 2, 4], np.array([1.0, 1, 1, 2]))
    measures = describe_rows(*split_rows(rows), total_rows=1000)
    expected = {
        "rows": 1000,
        "columns": 5,
        "classes": 2,
        "dimensionality": 0.005,
        "numeric_columns": 3,
        "nominal_columns": 2,
        "binary_columns": 2,
        "ordinal_columns": 1,
        "continuous_columns": 1,
        "categorical_columns": 1,
        "nominal_levels_sum": 6,
        "missing_fraction": 0.05,
        "missing_values": 250,
        "minority_fraction": 0.2,
        "minority_rows": 200,
    }
    assert {name: measures[name] for name in expected} == pytest.approx(expected)


def test_histogram_counts_undefined_values_separately():
    measures = summarise_with_histogram("x", [0.0, 0.05, 1.0, np.nan], span=(0, 1))
    assert [measures[f"x_bin_{i}"] for i in range(1, 11)] == [0.5, *[0] * 8, 0.25]
    assert measures["x_undefined"] == 0.25
