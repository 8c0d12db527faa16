"""Time our meta-features against pymfe's, on the same rows: `python -m bench.metafeatures CORPUS`.

pymfe computes only the measures that both have. We compute all of ours except the probes.
"""

import statistics
import sys
import warnings
from pathlib import Path
from unittest.mock import patch

import numpy as np
from pymfe.mfe import MFE

from bench.markdown import print_header, print_row
from bench.speed import measure_median_seconds
from curvecast.selector.metafeatures import describe
from curvecast.tabular.encoder import Encoder, encode_dataset
from curvecast.tabular.read import read_table
from curvecast.tabular.split import split_table

TABLES = ("pima", "credit_a", "spambase", "letter", "adult")
MAX_ROWS = 5_000
COMMON_MEASURES = [
    *("nr_inst", "nr_attr", "nr_class", "nr_num", "nr_cat", "nr_bin", "attr_to_inst", "freq_class"),
    *("cor", "skewness", "kurtosis", "sd", "var", "iq_range", "mean", "median"),
    *("g_mean", "h_mean", "t_mean", "can_cor", "sd_ratio"),
    *("class_ent", "attr_ent", "joint_ent", "mut_inf", "eq_num_attr", "ns_ratio"),
    *("leaves", "nodes", "tree_depth", "leaves_branch", "nodes_per_level", "nodes_repeated"),
    *("best_node", "worst_node", "random_node", "naive_bayes", "linear_discr", "one_nn"),
]


def time_extraction(path: Path) -> tuple[float, float]:
    """Return the seconds that curvecast and pymfe take on the table at `path`."""
    table = read_table(path)
    split = split_table(table, 0, validation=0.25, test=0)
    indices = split.train[: MAX_ROWS * 3 // 4], split.validation[: MAX_ROWS // 4]
    encoder = Encoder.fit(table, indices[0])
    train, validation = (encode_dataset(table, encoder, part) for part in indices)
    rows = encode_dataset(table, encoder, np.concatenate(indices))
    # pymfe accepts no missing values, and its landmarkers need at least two folds.
    features, nominal = np.nan_to_num(rows.features), np.flatnonzero(rows.levels).tolist()
    extractor = MFE(
        groups="all",
        features=COMMON_MEASURES,
        summary=["min", "max", "mean", "median", "sd", "histogram"],
        num_cv_folds=2,
    )

    def run_curvecast() -> None:
        describe.describe_rows(train, validation, table.n_rows)

    def run_pymfe() -> None:
        extractor.fit(features, rows.labels, cat_cols=nominal, suppress_warnings=True)
        extractor.extract(suppress_warnings=True)

    with patch.object(describe, "compute_probe_measures", return_value={}):
        seconds = measure_median_seconds(run_curvecast, 5)
    return seconds, measure_median_seconds(run_pymfe, 3)


def main(corpus: Path) -> None:
    warnings.simplefilter("ignore")
    print_header("Table", "Ours, ms", "pymfe, ms", "Times as fast")
    ratios = []
    for name in TABLES:
        seconds, pymfe_seconds = time_extraction(corpus / f"{name}.parquet")
        ratios.append(ratio := pymfe_seconds / seconds)
        print_row(name, f"{1000 * seconds:.0f}", f"{1000 * pymfe_seconds:.0f}", f"{ratio:.1f}")
    print_row("Geometric mean", "", "", f"{statistics.geometric_mean(ratios):.1f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
