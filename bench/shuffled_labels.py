"""Forecast the AUC of random labels: `python -m bench.shuffled_labels CORPUS`.

Each table of the families that were set aside gets random labels, at each class balance that leaves
it `MIN_POSITIVES`. The true AUC is 0.5.
"""

import sys
from pathlib import Path

import numpy as np

import curvecast
from bench.campaign.tables import list_corpus_tables
from bench.markdown import print_header, print_row
from curvecast.selector.evaluation.folds import is_set_aside

POSITIVE_FRACTIONS, MIN_POSITIVES, MAX_AUC = (0.5, 0.1, 0.02), 50, 0.6


def main(corpus: Path) -> None:
    tables = [table for table in list_corpus_tables(corpus) if is_set_aside(table.family)]
    rng = np.random.default_rng(0)
    print_header(
        "Positives", "Tables", "Mean AUC", "Highest", f"Under {MAX_AUC}", "Interval has 0.5"
    )
    for fraction in POSITIVE_FRACTIONS:
        scores = []
        for table in tables:
            if fraction * table.n_rows >= MIN_POSITIVES:
                labels = rng.permutation(table.n_rows) < fraction * table.n_rows
                frame = table.load_frame().with_columns(target=labels)
                score = curvecast.recommend(frame, "target", cores=2, time=30).ranking[0].score
                scores.append((score.value, score.low <= 0.5 <= score.high))
        values, is_covered = np.transpose(scores)
        print_row(
            f"{fraction:.0%}",
            len(scores),
            f"{values.mean():.3f}",
            f"{values.max():.3f}",
            f"{np.mean(values < MAX_AUC):.0%}",
            f"{is_covered.mean():.0%}",
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
