"""Inputs of the cost model: terms of a table's shape, and features of its content.

A cost is a non-negative combination of the shape terms. Unlike a forest or a power law, it has a
fixed overhead on small tables and the right slope on tables far larger than any measured one.
The content features correct it: sparse columns bin quickly, and clean labels give small trees.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from curvecast.core.arrays import FloatArray
from curvecast.selector.meta_dataset import MetaFeatures

_MAX_ONE_HOT_LEVELS = 32
_SUBSAMPLE_ROWS = 2_000
_MAX_ROWS, _MAX_COLUMNS, _MAX_CLASSES, _MAX_NOMINAL_COLUMNS = 100_000, 2_000, 100, 50
# Near these level counts, CatBoost's candidates switch from one-hot to target statistics.
_LEVEL_THRESHOLDS = (2, 8, 38)


@dataclass(frozen=True)
class CostFeatures:
    """The shape and the content features of one training set."""

    rows: float
    columns: float
    nominal_columns: float
    one_hot_columns: float
    classes: float
    content: tuple[float, ...] = ()

    @classmethod
    def from_meta_features(cls, meta_features: MetaFeatures, rows: float) -> CostFeatures:
        """Describe a training set of `rows` rows from the table with these `meta_features`."""
        names = "columns", "nominal_columns", "nominal_levels_sum", "classes"
        columns, nominal, levels, classes = (meta_features[name] or 0 for name in names)
        one_hot = columns - nominal + min(levels, _MAX_ONE_HOT_LEVELS * nominal)
        return cls(rows, columns, nominal, one_hot, classes, _compute_content(meta_features, rows))

    @cached_property
    def terms(self) -> FloatArray:
        """Complexity terms, each alone and times the output count. Superlinear ones are last."""
        n, d, w, nominal = self.rows, self.columns, self.one_hot_columns, self.nominal_columns
        capped, rank = min(n, _SUBSAMPLE_ROWS), min(n, w)
        sizes = [1, d, w, n, n * d, n * w, n * nominal, n * np.log2(n + 1) * d**0.5, n**0.5 * d]
        sizes += [capped**2, capped**3, capped**2 * w, capped * w * rank, 1 / n]
        superlinear = [n * w * rank, n**2, n**2 * w, n**1.5 * w]
        n_outputs = 1 if self.classes <= 2 else self.classes
        return np.outer(sizes + superlinear, [1, n_outputs]).ravel()


_N_TERMS = len(CostFeatures(1, 1, 1, 1, 2).terms)
IS_SUPERLINEAR = np.arange(_N_TERMS) >= _N_TERMS - 8
"""Mask of the entries of `CostFeatures.terms` that grow faster than the table."""


def _compute_content(meta_features: MetaFeatures, rows: float) -> tuple[float, ...]:
    """Return features that vary by about 1 over the corpus. The three sizes have more weight."""

    def get_value(name: str, default: float = 0) -> float:
        return default if (value := meta_features.get(name)) is None else value

    fractions = ("class_balance", "continuous_fraction", "binary_fraction", "categorical_fraction")
    return (
        1.5 * np.log(np.clip(rows, 1, _MAX_ROWS)),
        2 * np.log(np.clip(get_value("columns"), 1, _MAX_COLUMNS)),
        3.5 * np.log(np.clip(get_value("classes"), 1, _MAX_CLASSES)),
        2 * (get_value("classes") == 2),
        np.log1p(min(get_value("nominal_columns"), _MAX_NOMINAL_COLUMNS)),
        *(2.5 * (get_value("nominal_levels_max") > threshold) for threshold in _LEVEL_THRESHOLDS),
        2 * (get_value("missing_fraction") > 0),
        1.5 * np.log(1.02 - get_value("zero_fraction")),
        np.log(get_value("tree_leaves_per_row", 0.1) + 0.01),
        *(
            np.log(get_value(f"probe_{name}_error", get_value(f"probe_{name}_mse", 0.2)) + 0.01)
            for name in ("boosting_large", "linear_large")
        ),
        get_value("attribute_entropy_mean"),
        *(3.5 * get_value(name) for name in fractions),
    )
