"""Simple meta-features: counts of rows, classes, column types, levels and missing values."""

from dataclasses import replace

import numpy as np

from curvecast.metrics.objectives import make_objective
from curvecast.selector.metafeatures.information import compute_entropy
from curvecast.selector.metafeatures.sample import take_prefixes
from curvecast.selector.metafeatures.summaries import Measures, safe_divide, summarise
from curvecast.tabular.dataset import Dataset, concatenate_datasets
from curvecast.tabular.row_statistics import get_row_weights

MAX_CELLS = 4_000_000


def compute_simple_measures(train: Dataset, validation: Dataset, total_rows: int) -> Measures:
    """Return the counts on `train` and `validation`, with row counts scaled to `total_rows`."""
    levels, n_columns = train.levels, train.n_columns
    target = _describe_classes(train, validation, total_rows)
    if train.values is not None:
        target = dict.fromkeys(target, np.nan) | _describe_values(train, validation)
    return (
        {"rows": total_rows, "columns": n_columns, "dimensionality": n_columns / total_rows}
        | target
        | _describe_columns(train, validation, total_rows)
        | {"nominal_levels_sum": int(levels.sum())}
        | summarise("nominal_levels", levels[levels > 0])
        | summarise("categorical_levels", levels[levels > 2])
    )


def _describe_classes(train: Dataset, validation: Dataset, total_rows: int) -> Measures:
    parts = train, validation
    mass = np.add(*(np.bincount(p.labels, get_row_weights(p), train.n_classes) for p in parts))
    fractions = mass[mass > 0] / mass.sum()
    return {
        "classes": train.n_classes,
        "class_entropy": compute_entropy(fractions),
        "class_balance": safe_divide(compute_entropy(fractions), np.log2(train.n_classes)),
        "majority_fraction": fractions.max(),
        "minority_fraction": fractions.min(),
        "majority_rows": round(fractions.max() * total_rows),
        "minority_rows": round(fractions.min() * total_rows),
    }


def _describe_values(train: Dataset, validation: Dataset) -> Measures:
    rows = concatenate_datasets(
        [replace(p, features=p.features[:, :0]) for p in (train, validation)]
    )
    targets, baselines = rows.targets, make_objective(rows).compute_baseline_scores().items()
    z_scores = (targets - targets.mean()) / (targets.std() or 1)
    return {
        "target_skew": np.mean(z_scores**3),
        "target_kurtosis": np.mean(z_scores**4),
        "target_mode_fraction": np.unique(targets, return_counts=True)[1].max() / rows.n_rows,
    } | {
        f"baseline_{m}": np.nan if score is None else score
        for m, score in baselines
        if m.is_error_size
    }


def _describe_columns(train: Dataset, validation: Dataset, total_rows: int) -> Measures:
    parts = take_prefixes(train, validation, max(1, MAX_CELLS // train.n_columns))
    features = np.concatenate([part.features for part in parts])
    missing = np.isnan(features)
    minima, maxima = np.fmin.reduce(features), np.fmax.reduce(features)
    numeric = train.levels == 0
    two_valued = (missing | (features == minima) | (features == maxima)).all(axis=0)
    binary = np.where(numeric, two_valued, train.levels <= 2)
    integral = (missing | (features == np.rint(features))).all(axis=0)
    kinds = {
        "numeric": numeric,
        "nominal": ~numeric,
        "binary": binary,
        "categorical": ~numeric & ~binary,
        "ordinal": numeric & ~binary & integral,
        "continuous": numeric & ~binary & ~integral,
        "incomplete": missing.any(axis=0),
    }
    missing_fraction = np.count_nonzero(missing) / features.size
    return (
        {f"{kind}_columns": mask.sum() for kind, mask in kinds.items()}
        | {f"{kind}_fraction": mask.mean() for kind, mask in kinds.items()}
        | {
            "missing_values": round(missing_fraction * total_rows * train.n_columns),
            "missing_fraction": missing_fraction,
            "missing_row_fraction": missing.any(axis=1).mean(),
            "zero_fraction": np.count_nonzero(features == 0) / features.size,
        }
    )
