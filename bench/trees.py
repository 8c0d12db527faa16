"""Time our tree learners against their peers: `python -m bench.trees CORPUS`."""

import argparse
import json
import math
import pickle
import statistics
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory

from joblib import parallel_config
from sklearn.metrics import r2_score, roc_auc_score

from bench import shapes
from bench.markdown import print_header, print_row
from bench.tree_peers import PEERS, WORKLOADS, Predict
from bench.tree_timing import run_mpi_module, time_action
from curvecast.core.processes import ChildProcess
from curvecast.models.reductions import load_model
from curvecast.tabular.dataset import Dataset
from curvecast.tabular.task import Task

CORES = 2
PEER_TIMEOUT_SECONDS = 20


@dataclass(frozen=True)
class FitResult:
    seconds: float
    """Infinite if the fit timed out."""
    score: float = math.nan
    """AUC, or R² in regression."""
    predict_seconds: float = math.nan

    def __str__(self) -> str:
        if math.isinf(self.seconds):
            return f"over {PEER_TIMEOUT_SECONDS}"
        return f"{self.seconds:.3g} ({self.score:.4f})"


def evaluate_fit(
    seconds: float, predict: Predict, test: Dataset, batch: Dataset | None
) -> FitResult:
    """Score `predict` on `test`, and time it on `batch` unless that is None."""
    scores = predict(test.features)
    if test.task is Task.REGRESSION:
        score = r2_score(test.targets, scores)
    elif test.n_classes == 2:
        score = roc_auc_score(test.labels, scores if scores.ndim == 1 else scores[:, 1])
    else:
        score = roc_auc_score(test.labels, scores, multi_class="ovr")
    predict_seconds = time_action(partial(predict, batch.features))[0] if batch else math.nan
    return FitResult(seconds, score, predict_seconds)


def run_curvecast(
    workloads: list[str], n_ranks: int, train: Dataset, test: Dataset, directory: Path
) -> dict[str, FitResult]:
    """Run `workloads` on `n_ranks` ranks, which read the pickled `train` from `directory`."""
    learners = {
        name: (WORKLOADS[name].learner, WORKLOADS[name].get_params(train.task))
        for name in workloads
    }
    (directory / "workloads").write_text(json.dumps(learners))
    run_mpi_module(n_ranks, "bench.tree_timing", str(directory))
    results = {}
    for name, (seconds, artifacts) in pickle.loads((directory / "results").read_bytes()).items():
        predict = partial(load_model(*learners[name], artifacts).predict, threads=CORES)
        times_prediction = n_ranks == CORES and not WORKLOADS[name].is_forest
        results[name] = evaluate_fit(seconds, predict, test, train if times_prediction else None)
    return results


def serve_peer_fits(connection: Connection, directory: Path) -> None:
    """Fit each (peer, workload name) from `connection`, on the pickled rows in `directory`."""
    train, test = (pickle.loads((directory / name).read_bytes()) for name in ("train", "test"))
    # Forests use threads anyway, but with the default backend a daemon process gets one job.
    parallel_config(backend="threading")
    while True:
        peer, name = connection.recv()
        workload = WORKLOADS[name]
        PEERS[peer](
            workload, train.take(slice(200)), CORES
        )  # Loads its code and starts its threads.
        connection.send("started")
        seconds, predict = time_action(partial(PEERS[peer], workload, train, CORES))
        connection.send("fitted")
        times_prediction = peer == "LightGBM" and not workload.is_forest
        connection.send(evaluate_fit(seconds, predict, test, train if times_prediction else None))


def run_peers(workloads: list[str], directory: Path) -> dict[str, dict[str, FitResult]]:
    """Return results by workload and peer, from a child that is replaced after a timeout."""
    results: dict[str, dict[str, FitResult]] = {name: {} for name in workloads}
    pending = [(peer, name) for name in workloads for peer in WORKLOADS[name].peers]
    while pending:
        child = ChildProcess(serve_peer_fits, directory)
        while pending:
            peer, name = pending.pop(0)
            child.connection.send((peer, name))
            child.connection.recv()
            if not child.connection.poll(PEER_TIMEOUT_SECONDS):
                results[name][peer] = FitResult(math.inf)
                break
            child.connection.recv()
            results[name][peer] = child.connection.recv()
        child.kill()
        child.wait()
    return results


def print_ratios(title: str, ratios: dict[str, list[float]], shape_names: list[str]) -> None:
    print_header(title, *shape_names, "geometric mean")
    for name, row in ratios.items():
        mean = statistics.geometric_mean(
            [ratio for ratio in row if not math.isnan(ratio)] or [math.nan]
        )
        print_row(name, *("no peer" if math.isnan(r) else f"{r:.1f}" for r in [*row, mean]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--shapes", nargs="+", help="by default, all five")
    parser.add_argument("--task", type=Task, choices=Task, default=Task.CLASSIFICATION)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    args = parser.parse_args()
    args.shapes = args.shapes or shapes.list_shapes(args.task)
    training_ratios: dict[str, list[float]] = {}
    prediction_ratios: dict[str, list[float]] = {}
    scaling = []
    print_header("Seconds (score)", "Workload", "curvecast", *PEERS)
    for shape in args.shapes:
        train, test = shapes.load_shape(shape, args.corpus, args.task)
        with TemporaryDirectory() as directory_name:
            directory = Path(directory_name)
            (directory / "train").write_bytes(pickle.dumps(train))
            (directory / "test").write_bytes(pickle.dumps(test))
            results = run_curvecast(args.workloads, CORES, train, test, directory)
            if shape == "tall":
                serial = run_curvecast(args.workloads, 1, train, test, directory)
                scaling = [(name, serial[name].seconds, results[name].seconds) for name in serial]
            peers = run_peers(args.workloads, directory)
        for name, result in results.items():
            print_row(shape, name, result, *(peers[name].get(peer, "") for peer in PEERS))
            fastest = min(PEER_TIMEOUT_SECONDS, *(peer.seconds for peer in peers[name].values()))
            training_ratios.setdefault(name, []).append(fastest / result.seconds)
            if not WORKLOADS[name].is_forest:
                ratio = peers[name]["LightGBM"].predict_seconds / result.predict_seconds
                prediction_ratios.setdefault(name, []).append(ratio)
    print_ratios("Training, times as fast", training_ratios, args.shapes)
    print_ratios("Prediction, times as fast", prediction_ratios, args.shapes)
    print_header("Tall table", "1 rank, seconds", f"{CORES} ranks, seconds", "Speed-up")
    for name, serial_seconds, parallel_seconds in scaling:
        speedup = serial_seconds / parallel_seconds
        print_row(name, f"{serial_seconds:.3g}", f"{parallel_seconds:.3g}", f"{speedup:.2f}")


if __name__ == "__main__":
    main()
