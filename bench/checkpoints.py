"""Compare timing from checkpoints with full reruns: `python -m bench.checkpoints CORPUS`.

Each trial runs on 2 cores. Its curve on 1 core is then estimated, and also measured in full.
"""

import statistics
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from bench import shapes
from bench.markdown import print_header, print_row
from curvecast.core.deadline import Deadline
from curvecast.core.settings import Settings
from curvecast.runtime.clients import run_trial_on_ranks
from curvecast.runtime.launcher import RankLayout
from curvecast.runtime.messages import TrialRequest
from curvecast.runtime.staging import stage_split
from curvecast.runtime.staging_directory import create_staging_directory
from curvecast.runtime.supervisor import RankSupervisor
from curvecast.services.measuring.replay import can_estimate_costs, estimate_costs
from curvecast.services.measuring.session import EVALUATION_RATIO
from curvecast.tabular.read import read_table
from curvecast.tabular.split import split_table

RUNS = {
    "1,000 stumps": ("boosted_stumps", {"n_estimators": 1000}),
    "300 rounds of depth 6": ("boosted_stumps", {"max_depth": 6}),
    "100 bagged trees": ("bagged_trees", {"n_estimators": 100, "max_depth": 12}),
}
ONE_RANK, TWO_RANKS = RankLayout(1, 1), RankLayout(2, 1)


def compare_with_rerun(
    supervisor: RankSupervisor, request: TrialRequest
) -> tuple[float, float, float, float] | None:
    """Return a rerun's seconds, the final and the mean error, and the fraction of time saved.

    Return None if the trial is too short to estimate.
    """
    original = run_trial_on_ranks(supervisor, request, TWO_RANKS).curve
    if not can_estimate_costs(original):
        return None
    rerun_request = request.model_copy(update={"checkpoint_directory": None})
    warm_up = rerun_request.model_copy(update={"last_iteration": 1})
    run_trial_on_ranks(supervisor, warm_up, ONE_RANK)  # Excludes the launch from both timings.
    start = time.perf_counter()
    if (estimate := estimate_costs(supervisor, request, original, ONE_RANK)) is None:
        return None
    rerun_start = time.perf_counter()
    rerun = run_trial_on_ranks(supervisor, rerun_request, ONE_RANK).curve
    saved_fraction = 1 - (rerun_start - start) / (time.perf_counter() - rerun_start)
    seconds = {point.iteration: point.seconds for point in estimate.curve.points}
    errors = [abs(seconds[point.iteration] / point.seconds - 1) for point in rerun.points]
    return rerun.seconds, errors[-1], statistics.mean(errors), saved_fraction


def main(corpus: Path) -> None:
    generated = shapes.generate_dataset(300_000, 28)
    sources = {
        "300,000 x 28, generated": np.column_stack([generated.features, generated.labels]),
        "`adult`": corpus / "adult.parquet",
        "`shuttle`": corpus / "shuttle.parquet",
    }
    print_header("Table", "Run", "Rerun, s", "Final error", "Mean error", "Time saved")
    results = []
    for name, source in sources.items():
        table = read_table(source)
        with (
            TemporaryDirectory() as scratch,
            create_staging_directory(Path(scratch)) as stage,
            RankSupervisor(stage, Settings(), Deadline(None)) as supervisor,
        ):
            stage_split(stage, table, split_table(table, 0, validation=0, test=0.2))
            for run, (learner, params) in RUNS.items():
                request = TrialRequest(
                    learner=learner,
                    params=params,
                    seed=0,
                    evaluation_ratio=EVALUATION_RATIO,
                    checkpoint_directory=Path(scratch),
                )
                if result := compare_with_rerun(supervisor, request):
                    results.append(result[1:])
                    print_row(name, run, f"{result[0]:.2f}", *(f"{x:.1%}" for x in result[1:]))
                else:
                    print_row(name, run, "too short to estimate", "", "", "")
    print_row("Mean", "", "", *(f"{x:.1%}" for x in np.mean(results, axis=0)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
