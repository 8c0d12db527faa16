"""Compare results with another version: `python -m bench.compare_release CORPUS OTHER`.

OTHER is that version's `curvecast` executable. It exits with 1 if anything differs.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from bench.markdown import print_header, print_row
from curvecast.core.learner_specs import list_installed_learners
from curvecast.core.settings import SHIPPED_SNAPSHOT
from curvecast.tabular.read import read_table
from tests.processes import CURVECAST

N_TABLES, MAX_CELLS = 12, 60_000
N_FOLDS, N_ITERATIONS = 2, 6


def run_command(executable: str, *arguments: object) -> str:
    command = [executable, *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def choose_tables(corpus: Path) -> list[Path]:
    """Return evenly spaced tables by row count, from those that every learner fits quickly."""
    index = pl.read_csv(corpus / "index.csv").filter(pl.col("rows") * pl.col("columns") < MAX_CELLS)
    names = index.sort("rows", "name")["name"]
    return [corpus / f"{name}.parquet" for name in names[:: len(names) // N_TABLES][:N_TABLES]]


def write_recipe(path: Path, seed: int) -> None:
    """Write a report whose blend has every learner."""
    member = {"params": {}, "threads": 1, "iterations": [N_ITERATIONS] * N_FOLDS, "power": 1.1}
    members = [
        member | {"learner": name, "seed": seed + index, "weight": 1 / (index + 1)}
        for index, name in enumerate(list_installed_learners())
    ]
    folding = {"folds": N_FOLDS, "held_share": 1 / N_FOLDS}
    recipe = {"folding": folding, "members": members, "power": 0.9, "favour": []}
    path.write_text(json.dumps({"learner": "blend", "params": {}, "recipe": recipe, "seed": seed}))


def compare_predictions(table: Path, seed: int, other: str, directory: Path) -> list[bool]:
    """Return whether our model, and the model file from `other`, predict as `other` does."""

    def predict(executable: str, model: str) -> bytes:
        run_command(executable, "predict", directory / model, table, "--out", directory / "out.csv")
        return (directory / "out.csv").read_bytes()

    write_recipe(recipe := directory / "recipe.json", seed)
    for executable, model in ((CURVECAST, "ours"), (other, "other")):
        run_command(executable, "train", table, "--recipe", recipe, "--out", directory / model)
    expected = predict(other, "other")
    return [predict(CURVECAST, model) == expected for model in ("ours", "other")]


def compare_measured_curves(table: Path, other: str) -> bool:
    """Return whether measuring every learner gives the same iterations and scores."""
    learners = [f"--learner={name}" for name in list_installed_learners() if name != "catboost"]
    scores = []
    for executable in (CURVECAST, other):
        with TemporaryDirectory() as home:
            os.environ["CURVECAST_HOME"] = home
            output = run_command(executable, "measure", table, *learners, "--seed=7", "--json")
        curves = json.loads(output)["tables"][0]["curves"]
        scores.append([[(p["iteration"], p["scores"]) for p in c["points"]] for c in curves])
    return scores[0] == scores[1]


def count_shipped_tables(corpus: Path) -> tuple[int, int]:
    """Return how many corpus tables have the fingerprint of their shipped runs, and the total."""
    shipped = set(pl.read_parquet(SHIPPED_SNAPSHOT / "measured_tables.parquet")["id"])
    paths = list(corpus.glob("*.parquet"))
    return sum(read_table(path).fingerprint() in shipped for path in paths), len(paths)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("other")
    arguments = parser.parse_args()
    tables, results = choose_tables(arguments.corpus), []
    print_header("Table", "Same recipe, same predictions", "Its model file, same predictions")
    with TemporaryDirectory() as directory:
        os.environ["CURVECAST_HOME"] = directory
        for seed, table in enumerate(tables):
            row = compare_predictions(table, seed, arguments.other, Path(directory))
            print_row(table.stem, *row)
            results += row
    results.append(compare_measured_curves(tables[N_TABLES // 2], arguments.other))
    print(f"\nMeasured curves are equal: {results[-1]}")
    n_matching, n_tables = count_shipped_tables(arguments.corpus)
    print(f"{n_matching} of {n_tables} corpus tables match their shipped runs.")
    sys.exit(0 if all(results) and n_matching == n_tables else 1)


if __name__ == "__main__":
    main()
