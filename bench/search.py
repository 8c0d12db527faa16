"""Compare the search methods with their papers: `python -m bench.search CORPUS PART`."""

import argparse
import json
import os
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import polars as pl

from bench.markdown import print_header, print_row
from tests.processes import CURVECAST

SEEDS = range(5)
TEST_ROWS = {"madelon": 600, "arcene": 100}


def run_search_command(path: Path, **options: object) -> dict[str, Any]:
    """Run `curvecast search` on `path`. Return its report, with the wall time as `seconds`."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    flags = [flag.removesuffix("=True") for flag in flags]
    start = time.perf_counter()
    output = subprocess.check_output([CURVECAST, "search", path, *flags, "--json"])
    return json.loads(output) | {"seconds": time.perf_counter() - start}


def format_mean_and_range(values: list[float], spec: str = ".3f") -> str:
    return f"{np.mean(values):{spec}} ({min(values):{spec}} to {max(values):{spec}})"


def measure_column_selection(corpus: Path) -> None:
    print_header("Table", "Test AUC", "Search AUC", "Columns selected", "Seconds", "Wrappers")
    for name, n_test_rows in TEST_ROWS.items():
        path = corpus / f"{name}.parquet"
        test_fraction = n_test_rows / pl.read_parquet(path).height
        options = {"method": "scatter", "cores": 2, "time": "5m", "hidden_share": test_fraction}
        reports = [run_search_command(path, seed=seed, **options) for seed in SEEDS]
        print_row(
            f"`{name}`",
            format_mean_and_range([report["hidden_score"] for report in reports]),
            format_mean_and_range([report["search_score"] for report in reports]),
            format_mean_and_range([len(report["columns"]) for report in reports], ".0f"),
            format_mean_and_range([report["seconds"] for report in reports], ".0f"),
            ", ".join(sorted({report["learner"] for report in reports})),
        )


def measure_interactions(_corpus: Path) -> None:
    """Count the informative and the noise columns that `scatter` selects on generated tables."""
    rules = {
        "The sign of a product of 2": (2, lambda x: x.prod(axis=1) > 0),
        "The sign of a product of 3": (3, lambda x: x.prod(axis=1) > 0),
        "A sum of two products of 2": (4, lambda x: x[:, 0] * x[:, 1] + x[:, 2] * x[:, 3] > 0),
        "Inside a sphere in 5": (5, lambda x: (x**2).sum(axis=1) < 4.35),
    }
    print_header("2,000 x 300, 5% of labels flipped", "Informative", "Noise", "Seconds")
    for name, (n_informative, rule) in rules.items():
        results = []
        for seed in SEEDS[:3]:
            rng = np.random.default_rng(seed)
            features = rng.normal(size=(2_000, 300))
            informative = rng.choice(300, n_informative, replace=False)
            labels = rule(features[:, informative]) ^ (rng.random(2_000) < 0.05)
            with TemporaryDirectory() as directory:
                path = Path(directory, "table")
                pl.from_numpy(features).with_columns(label=labels).write_parquet(path)
                report = run_search_command(path, method="scatter", cores=2, time=60, seed=seed)
            n_recovered = len({f"column_{index}" for index in informative} & {*report["columns"]})
            n_noise = len(report["columns"]) - n_recovered
            results.append((n_recovered, n_noise, round(report["seconds"])))
        print_row(name, *(", ".join(map(str, column)) for column in zip(*results, strict=True)))


def measure_cancer_error(corpus: Path) -> None:
    """As in the paper, fitness is the error on a fifth of the rows. Another is the test set."""
    path = corpus / "breast_cancer_diagnostic.parquet"
    options = {"cores": 2, "time": 15, "metric": "accuracy", "folds": 1}
    reports = [run_search_command(path, seed=seed, **options) for seed in SEEDS]
    print_header("Search error", "Test error", "Seconds")
    errors = ([1 - report[key] for report in reports] for key in ("search_score", "hidden_score"))
    seconds = format_mean_and_range([report["seconds"] for report in reports], ".1f")
    print_row(*map(format_mean_and_range, errors), seconds)


def measure_scaling(corpus: Path) -> None:
    """Count the evaluations of random search, which proposes the same ones on any core count."""
    path = corpus / "spambase.parquet"
    options = {"method": "random", "learner": "boosted_stumps", "time": 20, "as_published": True}
    options["params"] = '{"n_estimators": 50}'
    print_header("Seed", "Candidates on 1 core", "On 2", "Ratio")
    for seed in SEEDS[:2]:
        serial, parallel = (
            run_search_command(path, cores=cores, seed=seed, **options)["evaluated"]
            for cores in (1, 2)
        )
        print_row(seed, serial, parallel, f"{parallel / serial:.2f}")


def compare_with_published(corpus: Path) -> None:
    """Run each method with and without our changes, with the same learner and time limit."""
    runs = [("scatter", "madelon", {"time": 35, "learner": "knn"})]
    for name in ("spambase", "electricity"):
        runs += [("hill", name, {"time": 10, "learner": "boosted_stumps"})]
        runs += [("genetic", name, {"time": 10})]
    print_header("Method", "Table", "As published: search, test", "Ours: search, test")
    for method, name, options in runs:
        path = corpus / f"{name}.parquet"
        reports = (
            run_search_command(path, method=method, cores=2, **options, **variant)
            for variant in ({"as_published": True}, {})
        )
        scores = ("{search_score:.4f}, {hidden_score:.4f}".format(**report) for report in reports)
        print_row(f"`{method}`", f"`{name}`", *scores)


def main() -> None:
    parts = {
        "scatter": measure_column_selection,
        "interactions": measure_interactions,
        "cancer": measure_cancer_error,
        "scaling": measure_scaling,
        "published": compare_with_published,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("part", choices=parts)
    arguments = parser.parse_args()
    with TemporaryDirectory() as home:
        os.environ["CURVECAST_HOME"] = home
        subprocess.run([CURVECAST, "migrate"], check=True)
        parts[arguments.part](arguments.corpus)


if __name__ == "__main__":
    main()
