"""Choose the tuned candidates of one task: `python -m bench.build_candidates CORPUS`.

The shipped candidates and those of `bench.candidate_pool` are fitted on the selection tables. They
are then added greedily, by what each takes off the blend's loss for its time. Each half of the
held-out rows is scored with the weights of the other.
"""

import json
import multiprocessing
import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench.campaign.tables import list_corpus_tables
from bench.candidate_pool import FIXED_CANDIDATES, NEW_CANDIDATES
from bench.complements import list_selection_tables, read_selection_rows
from curvecast.automl.blending import OutOfFoldPredictions
from curvecast.automl.race.stopping import BudgetState, check_early_stopping
from curvecast.core.arrays import Array, FloatArray
from curvecast.learners.candidates import CANDIDATES_FILES, load_shipped_candidates
from curvecast.learners.curve import TrialPoint
from curvecast.learners.protocol import Context
from curvecast.learners.registry import make_learner
from curvecast.learners.trial import Schedule, Trial
from curvecast.metrics.loss_scale import LOSS_FLOOR
from curvecast.metrics.objectives import Objective, make_objective
from curvecast.models.protocol import Model
from curvecast.tabular.dataset import Dataset
from curvecast.tabular.task import Task

FIT_TIME_LIMIT, OVERHEAD_SECONDS = 0.7, 0.3
MIN_GAIN = 0.0005
"""In the mean logarithm of the blend's loss."""

Candidate = tuple[str, dict[str, Any]]


@dataclass(frozen=True)
class TableFits:
    objective: Objective
    terms: Array
    """(n_candidates, n_holdout_rows), at each candidate's best iteration."""
    seconds: FloatArray

    def compute_blend_loss(self, indices: Sequence[int]) -> float:
        terms = self.terms[list(indices)]
        blended, even, odd = np.empty(terms.shape[1]), slice(0, None, 2), slice(1, None, 2)
        for fitted, scored in ((even, odd), (odd, even)):
            weights = self.objective[fitted].fit_blend_weights(terms[:, fitted])
            blended[scored] = weights @ terms[:, scored]
        return float(np.log(self.objective.compute_loss(blended) + LOSS_FLOOR))


def fit_candidate(candidate: Candidate, train: Dataset, holdout: Dataset) -> tuple[Array, float]:
    """Return the calibrated terms at the best iteration, and the training time."""
    objective, learner, terms = make_objective(holdout), make_learner(*candidate), []

    def score(models: Sequence[Model], point: TrialPoint) -> TrialPoint:
        outputs = models[0].predict(holdout.features)
        terms.append(OutOfFoldPredictions.calibrate(outputs, objective).terms)
        return point.model_copy(update={"loss": objective.compute_loss(terms[-1]) + 1e-9})

    budget = BudgetState(np.inf, learner.planned_iterations or np.inf)
    trial = Trial(
        learner,
        [train.split_validation(learner.uses_validation)],
        Context(),
        Schedule(FIT_TIME_LIMIT, evaluation_ratio=2, first_evaluation=2),
        score,
        lambda curve: check_early_stopping(curve.iterations, curve.losses, budget),
    )
    list(trial.run())
    return terms[int(np.argmin(trial.curve.losses))], trial.curve.points[-1].seconds


def fit_table(pool: Sequence[Candidate], task: Task, path: Path) -> TableFits:
    rows, n_train = read_selection_rows(path, task)
    train, holdout = rows.take(slice(n_train)), rows.take(slice(n_train, None))
    terms, seconds = zip(*(fit_candidate(entry, train, holdout) for entry in pool), strict=True)
    print(path.stem, file=sys.stderr)
    return TableFits(make_objective(holdout), np.array(terms), np.array(seconds))


def iter_greedy_choices(tables: list[TableFits]) -> Iterator[tuple[int, float]]:
    """Yield the index of each chosen candidate, and the blend's mean log-scale loss with it."""
    costs = np.mean([table.seconds for table in tables], axis=0) + OVERHEAD_SECONDS
    chosen: list[int] = []
    loss = np.inf
    while True:
        losses = np.full(len(costs), np.inf)
        for index in set(range(len(costs))) - set(chosen):
            losses[index] = np.mean([t.compute_blend_loss([*chosen, index]) for t in tables])
        index = int(np.argmax((loss - losses - MIN_GAIN) / costs if chosen else -losses))
        if loss - losses[index] < MIN_GAIN:
            return
        chosen.append(index)
        yield index, (loss := losses[index])


def main(corpus: Path) -> None:
    os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    task = list_corpus_tables(corpus)[0].task
    pool = load_shipped_candidates(task)
    pool += [candidate for candidate in NEW_CANDIDATES if candidate not in pool]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as executor:
        tables = list(executor.map(partial(fit_table, pool, task), list_selection_tables(corpus)))
    candidates = []
    for index, loss in iter_greedy_choices(tables):
        print(f"{loss:.4f} with {pool[index]}", flush=True)
        candidates.append(pool[index])
    candidates += [candidate for candidate in FIXED_CANDIDATES[task] if candidate not in candidates]
    lines = (json.dumps([name, params]) for name, params in candidates if params)
    CANDIDATES_FILES[task].write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
