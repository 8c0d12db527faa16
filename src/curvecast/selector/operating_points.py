"""Operating points: the (candidate, iteration) pairs that are forecast, in a fixed order."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from curvecast.core.arrays import IntArray
from curvecast.selector.meta_dataset import Candidate, RunRecord, SplitRecord

# On fewer tables, a candidate could rank well by chance.
MIN_TABLES = 10
# An iteration that few runs were scored at is where one of them converged or was truncated.
MIN_RUN_FRACTION = 0.2


@dataclass(frozen=True)
class OperatingPoints:
    """The candidates, and the iterations of each that the selector forecasts."""

    candidates: tuple[Candidate, ...]
    candidate_index: IntArray
    """(n_points,): ascending indices into `candidates`."""
    iteration: IntArray
    """(n_points,): ascending within a candidate."""

    @classmethod
    def from_splits(cls, splits: Sequence[SplitRecord]) -> OperatingPoints:
        """Select the candidates timed on enough tables of `splits`, and their common iterations."""
        runs, tables = defaultdict(list), defaultdict(set)
        for split in splits:
            for run in split.runs:
                if run.iterations and any(cost.iterations for cost in run.costs):
                    runs[run.candidate.key].append(run)
                    tables[run.candidate.key].add(split.table or split.family)
        min_tables = min(MIN_TABLES, len({split.table or split.family for split in splits}) / 2)
        keys = [key for key in sorted(runs) if len(tables[key]) >= min_tables]
        grids = [_select_iterations(runs[key]) for key in keys]
        return cls(
            tuple(runs[key][0].candidate for key in keys),
            np.repeat(np.arange(len(keys)), [len(grid) for grid in grids]),
            np.array([iteration for grid in grids for iteration in grid], np.int64),
        )

    def __len__(self) -> int:
        return len(self.candidate_index)

    @cached_property
    def spans(self) -> list[slice]:
        """The slice of each candidate's operating points."""
        starts = np.searchsorted(self.candidate_index, range(len(self.candidates) + 1)).tolist()
        return [slice(start, stop) for start, stop in pairwise(starts)]

    def iter_runs(self, split: SplitRecord) -> Iterator[tuple[int, RunRecord]]:
        """Yield (candidate index, run) for each run of `split` that is of one of `candidates`."""
        for run in split.runs:
            if (index := self._index_by_key.get(run.candidate.key)) is not None:
                yield index, run

    @cached_property
    def _index_by_key(self) -> dict[str, int]:
        return {candidate.key: index for index, candidate in enumerate(self.candidates)}


def _select_iterations(runs: Sequence[RunRecord]) -> list[int]:
    counts = Counter(iteration for run in runs for iteration in run.iterations)
    common = {i for i, count in counts.items() if count >= MIN_RUN_FRACTION * len(runs) and i > 0}
    # A run that converged early has the same result as one with all the planned iterations.
    planned = runs[0].candidate.planned_iterations
    last = planned if planned and any(run.finished for run in runs) else max(counts)
    return sorted(common | {last})
