"""Measure accuracy and time with and without the SVD reduction: `python -m bench.svd CORPUS`."""

import sys
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.markdown import print_header, print_row
from curvecast.core.deadline import Deadline
from curvecast.core.settings import Settings
from curvecast.metrics.metric import Metric
from curvecast.runtime.clients import run_trial_on_ranks
from curvecast.runtime.launcher import plan_layout
from curvecast.runtime.messages import TrialRequest
from curvecast.runtime.staging import stage_split
from curvecast.runtime.staging_directory import create_staging_directory
from curvecast.runtime.supervisor import RankSupervisor
from curvecast.tabular.read import read_table
from curvecast.tabular.split import split_table

CORES = 2
TABLES = ("internet_ads", "newsgroups_baseball_hockey", "isolet", "mnist_5k")
LEARNERS = ("bagged_trees", "logistic")
ROW_FRACTIONS = (0.25, 1)
N_COMPONENTS = 50


def run_trial(
    supervisor: RankSupervisor, learner: str, row_fraction: float, n_components: int | None
) -> str:
    """Return the test accuracy and the training time, as a table cell."""
    request = TrialRequest(
        learner=learner,
        params={"row_share": row_fraction, "svd_components": n_components},
        seed=0,
        evaluation_ratio=None,
        scored_subsets=("test",),
        metric=Metric.ACCURACY,
    )
    layout = plan_layout(learner, CORES, supervisor.settings)
    curve = run_trial_on_ranks(supervisor, request, layout).curve
    return f"{curve.points[-1].scores['test'][Metric.ACCURACY]:.3f} in {curve.seconds:.2f} s"


def main(corpus: Path) -> None:
    print_header("Table", "Learner", "Rows", "Accuracy without", f"With {N_COMPONENTS} components")
    for name in TABLES:
        table = read_table(corpus / f"{name}.parquet")
        split = split_table(table, 0, validation=0, test=0.2)
        label = f"`{name}`, {len(table.columns):,} columns"
        with (
            TemporaryDirectory() as scratch,
            create_staging_directory(Path(scratch)) as stage,
            RankSupervisor(stage, Settings(), Deadline(None)) as supervisor,
        ):
            stage_split(stage, table, split)
            for learner, fraction in product(LEARNERS, ROW_FRACTIONS):
                cells = [run_trial(supervisor, learner, fraction, n) for n in (None, N_COMPONENTS)]
                print_row(label, f"`{learner}`", f"{fraction * len(split.train):,.0f}", *cells)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
