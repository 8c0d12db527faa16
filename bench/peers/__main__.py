"""`python -m bench.peers CORPUS HOME [--python PEERS_PYTHON] [--runs flaml:40 ...] [--tables N]`.

Each result is appended to bench/results/peers.jsonl, and recorded runs are skipped. Remove
curvecast's lines after a change to it. CORPUS holds the tables of one task, and HOME caches
the selectors that are fitted without them.
"""

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from bench.campaign.tables import CampaignTable, list_corpus_tables
from bench.peers.runs import run_curvecast, run_peer, write_split
from bench.peers.summary import print_summary
from bench.unseen import iter_fold_selectors, load_shipped_splits
from curvecast.core.settings import SELECTOR_FILE
from curvecast.learners.candidates import load_candidate_selection_data
from curvecast.services.calibration import measure_calibration_ms

RESULTS_FILE = Path(__file__).parents[1] / "results" / "peers.jsonl"
N_TABLES, LARGE_ROWS, LARGE_SECONDS = 40, 200_000, 60
PEERS = ("flaml", "autogluon", "autogluon_best")
PEER_RUNS = [f"{peer}:{seconds}" for seconds in (40, 10, 20) for peer in PEERS]
RUNS = ["curvecast:10", *PEER_RUNS, "catboost:0"]


def select_tables(corpus: Path, is_large: bool) -> list[CampaignTable]:
    """Return one table per family, excluding the families used to select the candidates."""
    excluded_families = load_candidate_selection_data()["families"]
    by_family: dict[str, CampaignTable] = {}
    for table in list_corpus_tables(corpus):
        if table.family not in excluded_families and (table.n_rows > LARGE_ROWS) == is_large:
            by_family.setdefault(table.family, table)
    return list(by_family.values())[:N_TABLES]


def get_holdout_snapshot(table: CampaignTable, home: Path) -> Path:
    """Return a snapshot in `home` whose selector never saw `table`'s family. Build it if absent."""
    home /= table.task
    if not (index_file := home / "folds.json").exists():
        folds: dict[str, str] = {}
        splits = load_shipped_splits(table.task)
        for fold, (selector, families) in enumerate(iter_fold_selectors(splits)):
            (home / str(fold)).mkdir(parents=True, exist_ok=True)
            (home / str(fold) / SELECTOR_FILE).write_bytes(selector.to_bytes())
            folds |= dict.fromkeys(families, str(fold))
        index_file.write_text(json.dumps(folds))
    return home.absolute() / json.loads(index_file.read_text())[table.family]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("home", type=Path)
    parser.add_argument("--python", type=Path, help="the interpreter of the peers' environment")
    parser.add_argument(
        "--runs", nargs="+", default=RUNS, help="SYSTEM:SECONDS. The first is the reference"
    )
    parser.add_argument("--release", help="the `curvecast` command of the system `release`")
    parser.add_argument("--tables", type=int, default=N_TABLES)
    parser.add_argument(
        "--large", action="store_true", help=f"use the largest tables, for {LARGE_SECONDS} s"
    )
    parser.add_argument("--plot", type=Path, help="the output file for a plot of regret by time")
    arguments = parser.parse_args()
    RESULTS_FILE.touch()
    records = list(map(json.loads, RESULTS_FILE.read_text().splitlines()))
    tables = select_tables(arguments.corpus, arguments.large)[: arguments.tables]
    runs = [(system, int(limit)) for system, limit in (run.split(":") for run in arguments.runs)]
    if arguments.large:
        runs = [(system, limit and LARGE_SECONDS) for system, limit in runs]
    for table in tables:
        for system, limit in dict.fromkeys(runs):
            key = {"table": table.name, "system": system, "limit": limit}
            if any(key.items() <= record.items() for record in records):
                continue
            with TemporaryDirectory() as name:
                write_split(table, directory := Path(name))
                if system == "curvecast":
                    snapshot = get_holdout_snapshot(table, arguments.home)
                    variables = {
                        "CURVECAST_SNAPSHOT": str(snapshot),
                        "CURVECAST_HOME": str(snapshot.parent),
                    }
                    result = run_curvecast(directory, table.task, limit, variables)
                elif system == "release":  # Its own selector saw the table, which favours it.
                    variables = {"CURVECAST_HOME": str(arguments.home.absolute() / system)}
                    result = run_curvecast(
                        directory, table.task, limit, variables, arguments.release
                    )
                else:
                    result = run_peer(system, directory, table.task, limit, arguments.python)
            # A shared machine's speed drifts, so each record has the current calibration time.
            records.append(key | result | {"pace": round(measure_calibration_ms(), 2)})
            with RESULTS_FILE.open("a") as file:
                print(json.dumps(records[-1]), file=file)
            print(records[-1], flush=True)
    names = [table.name for table in tables]
    selected = [r for r in records if r["table"] in names and (r["system"], r["limit"]) in runs]
    print_summary(pd.DataFrame(selected), runs[0], arguments.plot)


if __name__ == "__main__":
    main()
