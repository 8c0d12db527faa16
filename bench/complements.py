"""Greedily select complementary configurations, on the tables reserved for that selection."""

import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from curvecast.automl.search.fitting import SearchData, run_fold
from curvecast.automl.search.types import Configuration, FoldRequest
from curvecast.core.arrays import FloatArray
from curvecast.learners.candidates import load_candidate_selection_data
from curvecast.metrics.loss_scale import LOSS_FLOOR
from curvecast.metrics.metric import get_default_metric
from curvecast.tabular.dataset import Dataset
from curvecast.tabular.encoder import Encoder, encode_dataset
from curvecast.tabular.options import ReadOptions
from curvecast.tabular.read import read_table
from curvecast.tabular.split import split_table
from curvecast.tabular.task import Task

MAX_ROWS = 3_000
# Penalizes a configuration's mean regret, so that noise on one table cannot select it.
INDIVIDUAL_REGRET_WEIGHT = 0.2


def list_selection_tables(corpus: Path) -> list[Path]:
    paths = (corpus / f"{name}.parquet" for name in load_candidate_selection_data()["tables"])
    return list(filter(Path.exists, paths))  # The others belong to the other task.


def read_selection_rows(path: Path, task: Task = Task.CLASSIFICATION) -> tuple[Dataset, int]:
    """Return the training rows followed by the held-out rows, and the number of the former."""
    table = read_table(path, ReadOptions(task=task))
    split = split_table(table, 0, validation=0, test=0.4)
    train, holdout = split.train[:MAX_ROWS], split.test[:MAX_ROWS]
    rows = encode_dataset(table, Encoder.fit(table, train), np.concatenate([train, holdout]))
    return rows, len(train)


def measure_regrets(
    configurations: Sequence[Configuration], corpus: Path, fit_time_limit: float
) -> FloatArray:
    """Return the (n_tables, n_configurations) regrets on the selection tables."""
    os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    measure = partial(_measure_table_regrets, configurations, fit_time_limit)
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        return np.array(list(pool.map(measure, list_selection_tables(corpus))))


def select_complement(regrets: FloatArray, selected: list[int], allowed: Sequence[int]) -> int:
    """Return the column of `regrets`, among `allowed`, that best complements `selected`."""
    min_regrets = regrets[:, selected].min(axis=1, keepdims=True, initial=1)
    costs = (np.minimum(min_regrets, regrets) + INDIVIDUAL_REGRET_WEIGHT * regrets).mean(axis=0)
    return min((index for index in allowed if index not in selected), key=costs.__getitem__)


def _measure_table_regrets(
    configurations: Sequence[Configuration], time_limit: float, path: Path
) -> FloatArray:
    rows, n_train = read_selection_rows(path)
    is_holdout = np.arange(rows.n_rows) >= n_train
    data = SearchData(rows, [is_holdout], rows, np.arange(rows.n_columns))
    metric = get_default_metric(rows.n_classes)
    requests = (FoldRequest(c, 0, time_limit, early_stopping=True) for c in configurations)
    results = (run_fold(request, data, metric, seed=0) for request in requests)
    losses = np.array([result.min_loss for result in results]) + LOSS_FLOOR
    print(path.stem, flush=True)
    return 1 - losses.min() / losses
