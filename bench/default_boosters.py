"""Compare default `gradient_boosting` with default CatBoost: `python -m bench.default_boosters`.

It reads the shipped store, and uses the splits on which both ran to their end on one core. The
families that chose the defaults are left out.
"""

from collections.abc import Iterator

import numpy as np

from bench.markdown import print_header, print_row
from bench.unseen import load_shipped_splits
from curvecast.learners.candidates import load_candidate_selection_data
from curvecast.selector.meta_dataset import SplitRecord, group_splits
from curvecast.tabular.task import Task


def iter_results(split: SplitRecord, learner: str) -> Iterator[tuple[float, float]]:
    """Yield the log-scale loss of the default, and the log of its calibrated time."""
    for run in split.runs:
        if run.candidate.learner == learner and not run.candidate.params and run.finished:
            loss = split.to_losses(run.scores[split.metric][-1], split.metric)
            for cost in run.costs:
                if cost.cores == 1 and cost.finished:
                    yield float(loss), np.log(cost.seconds[-1] / cost.machine.calibration_ms)


def compare_defaults(splits: list[SplitRecord]) -> Iterator[np.ndarray]:
    for split in splits:
        results = [next(iter_results(split, n), None) for n in ("gradient_boosting", "catboost")]
        if all(results):
            yield np.subtract(*results)


def main() -> None:
    excluded = load_candidate_selection_data()["families"]
    print_header("Task", "Tables", "Mean log ratio", "Lower loss", "Time, geometric mean")
    for task in Task:
        splits = [s for s in load_shipped_splits(task) if s.family not in excluded]
        by_table = (list(compare_defaults(table)) for table in group_splits(splits))
        means = np.array([np.mean(rows, axis=0) for rows in by_table if rows])
        ratios, times = means[np.isfinite(means).all(axis=1)].T
        mean = f"{ratios.mean():+.3f} ± {ratios.std(ddof=1) / len(ratios) ** 0.5:.3f}"
        print_row(task, len(ratios), mean, (ratios < 0).sum(), f"{np.exp(times.mean()):.2f}")


if __name__ == "__main__":
    main()
