"""Time `sfo_logistic` against scikit-learn's forward selection: `python -m bench.sfo CORPUS`."""

import argparse
import pickle
import resource
import statistics
import time
from collections import deque
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from bench import shapes
from bench.markdown import print_header, print_row
from bench.tree_timing import run_mpi_module, time_action
from curvecast.core.arrays import Array
from curvecast.learners.communicator import Communicator, MpiCommunicator
from curvecast.learners.protocol import Context
from curvecast.learners.sfo.sfo_logistic import SfoLogistic
from curvecast.metrics.metric import Metric
from curvecast.metrics.scores import score
from curvecast.models.protocol import Model
from curvecast.models.sfo import load_model
from curvecast.tabular.dataset import Dataset

CORES = 2
N_SELECTED = 5
LEARNERS = {
    "plain": SfoLogistic(max_steps=N_SELECTED, inputs_per_step=1, segments=1, rank_by="log_loss"),
    "default": SfoLogistic(),
}
MEMORY_SHAPE = (10_000_000, 28)
PAPER_TABLES = ("adult", "pima", "credit_a", "internet_ads", "mushroom")
N_SPLITS = 10


def split_validation(rows: Dataset) -> tuple[Dataset, Dataset]:
    """Return the first three quarters of `rows` for training, and the rest for validation."""
    n_train = rows.n_rows * 3 // 4
    return rows.take(slice(n_train)), rows.take(slice(n_train, None))


def fit_model(learner: SfoLogistic, train: Dataset, validation: Dataset, context: Context) -> Model:
    return deque(learner.improve(train, validation, context), maxlen=1)[0]


def compute_auc(test: Dataset, probabilities: Array) -> float:
    return score(Metric.ROC_AUC, test.labels, probabilities) or np.nan


def time_learners(directory: Path, comm: Communicator) -> object:
    """Return the seconds and the model artifacts of each learner pickled in `directory`."""
    rows, learners = pickle.loads((directory / "rows").read_bytes())
    train, validation = (part.shard(comm.rank, comm.size) for part in split_validation(rows))
    results = {
        name: time_action(partial(fit_model, learner, train, validation, Context(comm)), comm)
        for name, learner in learners.items()
    }
    return {name: (seconds, model.to_artifacts()) for name, (seconds, model) in results.items()}


def measure_memory(comm: Communicator) -> float:
    """Return the highest ratio of a rank's peak memory to the features that it generates."""
    rows = shapes.generate_dataset(MEMORY_SHAPE[0] // comm.size, MEMORY_SHAPE[1], seed=comm.rank)
    ranks_after = comm.size - 1 - comm.rank
    train, validation = (
        replace(part, rows_before=comm.rank * part.n_rows, rows_after=ranks_after * part.n_rows)
        for part in split_validation(rows)
    )
    fit_model(SfoLogistic(max_steps=4), train, validation, Context(comm))
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return max(comm.gather(peak_bytes / rows.features.nbytes))


def run_rank(directory: Path) -> None:
    comm, has_rows = MpiCommunicator(), (directory / "rows").exists()
    result = time_learners(directory, comm) if has_rows else measure_memory(comm)
    if comm.rank == 0:
        (directory / "result").write_bytes(pickle.dumps(result))


def run_on_ranks(n_ranks: int, rows: Dataset | None, learners: dict = LEARNERS) -> Any:
    """Time `learners` on `rows` or, if `rows` is None, measure the peak memory."""
    with TemporaryDirectory() as directory:
        if rows:
            Path(directory, "rows").write_bytes(pickle.dumps((rows, learners)))
        run_mpi_module(n_ranks, "bench.sfo", directory, "--part", "rank")
        return pickle.loads(Path(directory, "result").read_bytes())


def run_peer(rows: Dataset, test: Dataset) -> tuple[float, float]:
    """Return seconds and AUC. Levels under 1% of `rows` are merged, which removes most inputs."""
    # Imported here, so that it does not add to the memory of the ranks.
    from sklearn import compose, feature_selection, impute, linear_model, pipeline, preprocessing

    scaler = pipeline.make_pipeline(impute.SimpleImputer(), preprocessing.MinMaxScaler())
    one_hot = preprocessing.OneHotEncoder(
        min_frequency=0.01, handle_unknown="ignore", sparse_output=False, dtype=np.float32
    )
    binorm = compose.make_column_transformer((scaler, rows.levels == 0), (one_hot, rows.levels > 0))
    n_fit = split_validation(rows)[0].n_rows
    logistic = linear_model.LogisticRegression(max_iter=1000)
    selector = feature_selection.SequentialFeatureSelector(
        logistic,
        n_features_to_select=N_SELECTED,
        scoring="neg_log_loss",
        cv=[(np.arange(n_fit), np.arange(n_fit, rows.n_rows))],
        n_jobs=CORES,
    )
    # Starts its worker processes before the timing, as our ranks are.
    warm_up = shapes.generate_dataset(200, 20)
    feature_selection.SequentialFeatureSelector(logistic, n_features_to_select=1, n_jobs=CORES).fit(
        warm_up.features, warm_up.labels
    )
    start = time.perf_counter()
    selection = pipeline.make_pipeline(binorm, selector)
    logistic.fit(selection.fit_transform(rows.features, rows.labels)[:n_fit], rows.labels[:n_fit])
    seconds = time.perf_counter() - start
    return seconds, compute_auc(test, logistic.predict_proba(selection.transform(test.features)))


def compare_with_peer(corpus: Path) -> None:
    print_header(
        "Table", "scikit-learn", f"Ours, {N_SELECTED} inputs", "Times as fast", "Ours, default"
    )
    ratios = []
    for shape in shapes.SHAPES:
        rows, test = shapes.load_shape(shape, corpus)
        results, cells = run_on_ranks(CORES, rows), {}
        for name, (seconds, artifacts) in results.items():
            model = load_model(artifacts)
            auc = compute_auc(test, model.predict_proba(test.features))
            cells[name] = f"{seconds:.3g} s, {auc:.4f}, {len(model.final.inputs)} inputs"
        seconds, auc = run_peer(rows, test)
        ratios.append(seconds / results["plain"][0])
        peer_cell = f"{seconds:.3g} s, {auc:.4f}"
        print_row(shape, peer_cell, cells["plain"], f"{ratios[-1]:.0f}", cells["default"])
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.0f} times as fast")


def measure_scaling() -> None:
    rows, _ = shapes.load_shape("tall", None)
    serial, parallel = run_on_ranks(1, rows), run_on_ranks(CORES, rows)
    for name, (seconds, artifacts) in serial.items():
        parallel_seconds, is_identical = parallel[name][0], parallel[name][1] == artifacts
        print(
            f"{name}: 1 rank {seconds:.3g} s, {CORES} ranks {parallel_seconds:.3g} s, "
            f"{seconds / parallel_seconds:.2f} times as fast, identical: {is_identical}"
        )


def score_paper_tables(corpus: Path) -> None:
    paper_learner = SfoLogistic(
        max_steps=100, inputs_per_step=1, patience=1, segments=1, shortlist=None, rank_by="auc"
    )
    print_header("Table", "Default", "The paper's settings")
    for name in PAPER_TABLES:
        aucs = np.empty((N_SPLITS, 2))
        for seed in range(N_SPLITS):
            rows, test = shapes.read_split(corpus / f"{name}.parquet", seed)
            for index, learner in enumerate((LEARNERS["default"], paper_learner)):
                model = fit_model(learner, *split_validation(rows), Context())
                aucs[seed, index] = compute_auc(test, model.predict_proba(test.features))
        print_row(name, *(f"{mean:.3f}" for mean in aucs.mean(axis=0)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="the corpus")
    parts = {
        "peer": compare_with_peer,
        "scaling": lambda _: measure_scaling(),
        "memory": lambda _: print(f"Peak: {run_on_ranks(CORES, None):.2f} times a rank's features"),
        "scores": score_paper_tables,
        "rank": run_rank,
    }
    parser.add_argument("--part", choices=parts, default="peer")
    args = parser.parse_args()
    parts[args.part](args.directory)


if __name__ == "__main__":
    main()
