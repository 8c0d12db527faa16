"""`genetic` for 15 s against Optuna's TPE for 30: `python -m bench.tuning CORPUS RESULTS.jsonl`.

The tables are from families that the selector has not seen. TPE gets the same learners, spaces,
folds and early stopping, and its time excludes startup. Each result is appended immediately, so an
interrupted run resumes. Needs `uv sync --group bench`.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import optuna
import polars as pl

from bench.markdown import print_header, print_row
from bench.search import run_search_command
from curvecast.automl.search.evaluator import Evaluator
from curvecast.automl.search.fitting import SearchData, run_fold
from curvecast.automl.search.types import FoldRequest, FoldResult, LearnerSpace
from curvecast.core.learner_specs import get_learner_specs
from curvecast.core.settings import Settings
from curvecast.learners.registry import import_learners
from curvecast.learners.space import Choice
from curvecast.metastore.bootstrap import open_store
from curvecast.metastore.models import SelectorVersion
from curvecast.metastore.selectors import add_selector
from curvecast.metastore.store import Store
from curvecast.metrics.loss_scale import LOSS_FLOOR
from curvecast.metrics.metric import Metric, convert_score_to_loss, get_default_metric
from curvecast.schemas.requests import N_SEARCH_FOLDS, SearchSpec
from curvecast.selector.fit import fit_selector
from curvecast.services.description import compute_split_meta_features
from curvecast.services.forecaster import load_local_forecaster
from curvecast.services.meta_dataset import load_meta_dataset
from curvecast.services.search import count_scored_folds, select_learner_spaces
from curvecast.tabular.encoder import Encoder, encode_dataset
from curvecast.tabular.read import read_table
from curvecast.tabular.split import Split, make_fold_masks, split_table

CORES = 2
TABLES = (
    *("dresses_sales", "indian_liver_patient", "blood_transfusion_service", "titanic"),
    *("german_credit", "banknote_authentication", "gametes_epistasis", "tayko_catalog"),
    *("personality_gender", "volcanoes_a1", "ada", "churn", "page_blocks", "telco_churn"),
    *("pension_401k", "volcanoes_b2", "nursery", "nebraska_rain", "rand_self_rated_health"),
    "aloi_outliers",
)
CURVECAST_SECONDS, TPE_SECONDS = 15, 30
METHODS = ("genetic", "random", "TPE")


class ExecutorPool:
    """A `WorkerPool` that calls `run_request` in the processes of `executor`."""

    size = CORES

    def __init__(
        self, executor: ProcessPoolExecutor, run_request: Callable[[FoldRequest], FoldResult]
    ) -> None:
        self._executor, self._run_request = executor, run_request
        self._idle_workers = asyncio.Semaphore(CORES)

    async def run(self, make_request: Callable[[], FoldRequest]) -> FoldResult:
        async with self._idle_workers:
            future = self._executor.submit(self._run_request, make_request())
            return await asyncio.wrap_future(future)


def activate_holdout_selector(store: Store) -> None:
    """Activate a selector that is fitted without the families of `TABLES`."""
    splits, _ = load_meta_dataset(store)
    families = {split.family for split in splits if split.name in TABLES}
    selector = fit_selector([split for split in splits if split.family not in families])
    with store.write() as session:
        add_selector(session, SelectorVersion(active=True, summary={}, archive=selector.to_bytes()))


def suggest_point(trial: optuna.Trial, space: LearnerSpace) -> dict[str, float]:
    point = {}
    for name, axis in space.space.items():
        key = f"{space.learner}.{name}"
        if isinstance(axis, Choice):
            point[name] = trial.suggest_categorical(key, list(map(axis.get_position, axis.options)))
        else:
            point[name] = trial.suggest_float(key, 0, 1)
    return point


async def optimize_with_tpe(
    pool: ExecutorPool, spaces: list[LearnerSpace], n_folds: int, seed: int
) -> float | None:
    """Search `spaces` for `TPE_SECONDS`, and return the test loss of the best configuration."""
    # The evaluator's limit is longer, so that the final fit does not count either.
    evaluator = Evaluator(pool, n_folds, 10 * TPE_SECONDS, TPE_SECONDS / 12, pruning=True)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    by_learner = {space.learner: space for space in spaces}

    async def run_trials() -> None:
        while True:
            trial = study.ask()
            space = by_learner[trial.suggest_categorical("learner", list(by_learner))]
            configuration = space.make_configuration(suggest_point(trial, space))
            evaluation = await evaluator.evaluate(configuration)
            study.tell(trial, min(evaluation.loss, 100))
            await asyncio.sleep(0)

    with suppress(TimeoutError):
        async with asyncio.timeout(TPE_SECONDS):
            await asyncio.gather(*(run_trials() for _ in range(CORES + 1)))
    return (await evaluator.finish_search())[1]


def run_tpe(path: Path, seed: int, executor: ProcessPoolExecutor) -> float | None:
    """Prepare the table at `path` as `curvecast search` does, and return TPE's test loss."""
    table, spec = read_table(path), SearchSpec(cores=CORES, time_limit=CURVECAST_SECONDS)
    metric = get_default_metric(len(table.classes))
    split = split_table(table, seed, validation=0, test=spec.hidden_share)
    masks = make_fold_masks(table, split.train, N_SEARCH_FOLDS, seed)
    first_fold = Split(split.train[~masks[0]], split.train[masks[0]], split.test)
    meta_features = compute_split_meta_features(table, first_fold, table.n_rows)
    forecasts = load_local_forecaster(Settings()).build_forecast_table(meta_features, metric)
    spaces = select_learner_spaces(spec, forecasts)
    encoder = Encoder.fit(table, split.train)
    train, test = (encode_dataset(table, encoder, rows) for rows in (split.train, split.test))
    data = SearchData(train, masks, test, np.arange(train.n_columns))
    pool = ExecutorPool(executor, partial(run_fold, data=data, metric=metric, seed=seed))
    return asyncio.run(optimize_with_tpe(pool, spaces, count_scored_folds(spec, masks), seed))


def run_curvecast(path: Path, seed: int, method: str) -> float | None:
    """Return the test loss of `curvecast search` with `method`."""
    report = run_search_command(path, method=method, cores=CORES, time=CURVECAST_SECONDS, seed=seed)
    score = report["hidden_score"]
    return None if score is None else convert_score_to_loss(Metric(report["metric"]), score)


def print_summary(results: list[dict]) -> None:
    """Print each method's mean regret. A search without a test score has a regret of 1."""
    by_method = pl.DataFrame(results).fill_null(np.inf).pivot("search", values="loss")
    losses = by_method.drop_nulls().select(METHODS).to_numpy() + LOSS_FLOOR
    regrets = 1 - losses.min(axis=1, keepdims=True) / losses
    print_header("Search", f"Mean regret over {len(losses)} runs", "Standard error", "Best in")
    for name, values in zip(METHODS, regrets.T, strict=True):
        error = values.std(ddof=1) / np.sqrt(len(values))
        print_row(name, f"{values.mean():.3f}", f"{error:.3f}", np.count_nonzero(values == 0))
    differences = regrets[:, METHODS.index("TPE")] - regrets[:, METHODS.index("genetic")]
    error = differences.std(ddof=1) / np.sqrt(len(differences))
    print(f"\ngenetic leads TPE by {differences.mean():.3f} ± {error:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    arguments.results.touch()
    results = list(map(json.loads, arguments.results.read_text().splitlines()))
    finished = {(result["seed"], result["table"], result["search"]) for result in results}
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    spawn = multiprocessing.get_context("spawn")
    initializer = partial(import_learners, list(get_learner_specs()))
    with TemporaryDirectory() as home, ProcessPoolExecutor(CORES, spawn, initializer) as executor:
        os.environ |= {"CURVECAST_HOME": home, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        activate_holdout_selector(open_store(Settings()))
        runs = product(range(arguments.seeds), TABLES, METHODS)
        for seed, name, method in (run for run in runs if run not in finished):
            list(executor.map(time.sleep, [0.2] * CORES))  # Waits until both workers are idle.
            path = arguments.corpus / f"{name}.parquet"
            if method == "TPE":
                loss = run_tpe(path, seed, executor)
            else:
                loss = run_curvecast(path, seed, method)
            results.append({"table": name, "seed": seed, "search": method, "loss": loss})
            with arguments.results.open("a") as file:
                print(json.dumps(results[-1]), file=file)
    print_summary(results)


if __name__ == "__main__":
    main()
