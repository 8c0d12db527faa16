"""The entry point that computes every meta-feature of one table."""

import math

from curvecast.core.threads import limit_threads
from curvecast.selector.metafeatures.information import compute_information_measures
from curvecast.selector.metafeatures.landmarkers import compute_landmarkers, compute_tree_measures
from curvecast.selector.metafeatures.probe_dataset import TRAIN_ROWS, build_probe_datasets
from curvecast.selector.metafeatures.probes import compute_probe_measures
from curvecast.selector.metafeatures.sample import build_sample
from curvecast.selector.metafeatures.simple import compute_simple_measures
from curvecast.selector.metafeatures.statistical import compute_statistical_measures
from curvecast.tabular.dataset import Dataset


def describe_rows(
    train: Dataset, validation: Dataset, total_rows: int, rows_are_exchangeable: bool = False
) -> dict[str, float | None]:
    """Return the meta-features of a table of `total_rows` rows, from two shuffled parts of it.

    The tables of one task get the same keys in the same order, with None for undefined values.
    Statistics use both parts, and the quantile bins of a regression target as its classes.
    Models are fitted on a prefix of `train` and scored on a prefix of `validation`.
    If `rows_are_exchangeable`, any row is a valid holdout for the others, so on a small table the
    probes are repeated with other holdout rows.
    """
    # The matrices are too small to gain from threads, and the thread count changes the rounding.
    with limit_threads(1):
        measures = compute_simple_measures(train, validation, total_rows)
        sample = build_sample(train, validation)
        measures |= compute_statistical_measures(sample) | compute_information_measures(sample)
        datasets = build_probe_datasets(train, validation, rows_are_exchangeable)
        standard = datasets[0].truncate_train(TRAIN_ROWS)
        measures |= compute_tree_measures(standard) | compute_landmarkers(standard)
        measures |= compute_probe_measures(datasets)
    return {name: float(x) if math.isfinite(x) else None for name, x in measures.items()}
