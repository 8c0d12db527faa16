"""Really train what is recommended: `python -m bench.set_aside CORPUS HOME [picks] [plans]`.

It uses the families that were set aside, and a selector that is fitted without them. A fifth of
each table is the test set. Results are appended to HOME/results.jsonl, so a run resumes. It needs
an otherwise idle machine with 2 cores.
"""

import argparse
import json
import os
from collections import deque
from collections.abc import Callable
from pathlib import Path

import numpy as np
import polars as pl
from threadpoolctl import threadpool_limits

import curvecast
from bench.campaign.tables import list_corpus_tables
from bench.markdown import print_header, print_row
from bench.unseen import load_shipped_splits
from curvecast.core.settings import SELECTOR_FILE
from curvecast.learners.candidates import load_candidate_selection_data
from curvecast.learners.protocol import Context
from curvecast.learners.registry import make_learner
from curvecast.metrics.loss_scale import to_log_scale_loss
from curvecast.metrics.metric import DEFAULT_METRICS, get_default_metric
from curvecast.metrics.objectives import make_objective
from curvecast.selector.evaluation.folds import is_set_aside
from curvecast.selector.fit import fit_selector
from curvecast.tabular.encoder import Encoder, encode_dataset
from curvecast.tabular.read import read_table
from curvecast.tabular.split import split_table

CORES, TIME_LIMIT, SEED, MAX_TEST_ROWS = 2, 10, 7, 20_000
# Tables are skipped by a forecast, and never by a result.
MAX_CATBOOST_SECONDS, MAX_PLANNED_SECONDS = 60, 30
Results = dict[str, float]


class Case:
    """One table's training rows, and the log-scale loss of a model on its test rows."""

    def __init__(self, frame: pl.DataFrame) -> None:
        self.table = read_table(frame)
        self.split = split_table(self.table, SEED, validation=0, test=0.2)
        self.train, self.metric = (
            frame[np.sort(self.split.train)],
            get_default_metric(len(self.table.classes)),
        )
        self._test = frame[self.split.test[:MAX_TEST_ROWS]]

    def to_loss(self, score: float | None) -> float:
        return float(to_log_scale_loss(self.metric, score))

    def train_and_score(self, **arguments: object) -> float:
        model = curvecast.train(self.train, **arguments)
        return self.to_loss(
            model.score(
                self._test.filter(pl.col("target").is_in(self.train["target"].implode()))
            ).score
        )

    def score_default_catboost(self) -> float:
        encoder = Encoder.fit(self.table, self.split.train)
        parts = self.split.train, self.split.test[:MAX_TEST_ROWS]
        train, test = (encode_dataset(self.table, encoder, rows) for rows in parts)
        [model] = deque(make_learner("catboost").improve(train, test, Context(threads=CORES)), 1)
        probabilities = model.predict_proba(test.features, CORES)
        return self.to_loss(make_objective(test).compute_score(self.metric, probabilities))


def measure_pick(case: Case) -> Results:
    ranking = curvecast.recommend(case.train, cores=CORES, time=TIME_LIMIT).ranking
    catboost = next(e for e in ranking if e.learner == "catboost" and len(e.params) == 1)
    if catboost.curve[-1].seconds / (2.25 if catboost.refit else 1) > MAX_CATBOOST_SECONDS:
        return {}
    first = ranking[0]
    loss = case.train_and_score(
        **first.model_dump(include={"learner", "params", "refit"}), cores=first.useful_cores
    )
    return {
        "First pick over default CatBoost": loss - case.score_default_catboost(),
        "Forecast error of the first pick": abs(loss - case.to_loss(first.score.value)),
    }


def measure_plan(case: Case) -> Results:
    enough = curvecast.plan(case.train, cores=CORES, time="1h").enough
    if enough.time_limit > MAX_PLANNED_SECONDS:
        return {}
    short, long = (
        case.train_and_score(cores=enough.cores, time=n * enough.time_limit) for n in (1, 10)
    )
    return {"`enough` over ten times its time": short - long}


CHECKS: dict[str, Callable[[Case], Results]] = {"picks": measure_pick, "plans": measure_plan}


def write_selector(path: Path) -> None:
    splits = [split for split in load_shipped_splits() if not is_set_aside(split.family)]
    with threadpool_limits(1):
        path.write_bytes(fit_selector(splits, metrics=DEFAULT_METRICS).to_bytes())


def print_summary(records: list[dict]) -> None:
    print_header("Log ratio of losses", "Tables", "Mean", "Standard error", "Below 0")
    for name in dict.fromkeys(name for record in records for name in record["results"]):
        values = np.array([r["results"][name] for r in records if name in r["results"]])
        values = values[~np.isnan(values)]
        error = values.std() / np.sqrt(len(values))
        print_row(name, len(values), f"{values.mean():+.3f}", f"{error:.3f}", (values < 0).sum())
    print("\nSkipped:", *(f"{r['table']} ({r['check']})" for r in records if not r["results"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("home", type=Path)
    parser.add_argument("checks", nargs="*", default=list(CHECKS), help=", ".join(CHECKS))
    arguments = parser.parse_args()
    arguments.home.mkdir(parents=True, exist_ok=True)
    if not (selector_path := arguments.home / SELECTOR_FILE).exists():
        write_selector(selector_path)
    os.environ["CURVECAST_HOME"] = os.environ["CURVECAST_SNAPSHOT"] = str(arguments.home)
    (path := arguments.home / "results.jsonl").touch()
    records = list(map(json.loads, path.read_text().splitlines()))
    done, excluded = (
        {(r["check"], r["table"]) for r in records},
        load_candidate_selection_data()["families"],
    )
    for check in arguments.checks:
        for table in list_corpus_tables(arguments.corpus):
            if (
                is_set_aside(table.family)
                and table.family not in excluded
                and (check, table.name) not in done
            ):
                records.append(
                    {
                        "check": check,
                        "table": table.name,
                        "results": CHECKS[check](Case(table.load_frame())),
                    }
                )
                with path.open("a") as file:
                    print(json.dumps(records[-1]), file=file)
    print_summary(records)


if __name__ == "__main__":
    main()
