"""Estimate how much of the selector's regret is noise: `python -m bench.noise`.

On the tables with repeated splits, an oracle selects for each split by the test scores of the
table's other splits. It has trained every candidate, on rows that include this split's test rows,
so no selector should expect to do better. There is no time limit.
"""

import numpy as np

from bench.markdown import print_header, print_row
from bench.unseen import iter_fold_selectors, load_shipped_splits
from curvecast.metrics.loss_scale import to_log_scale_loss
from curvecast.selector.evaluation.policies import PAPER_LEARNERS
from curvecast.selector.forecast_table import ForecastTable
from curvecast.selector.meta_dataset import MEASURED_TRAIN_FRACTION, group_splits
from curvecast.selector.replay import Replay


def main() -> None:
    all_splits, results = load_shipped_splits(), []
    for selector, holdout_families in iter_fold_selectors(all_splits):
        points = selector.operating_points
        replay = Replay(points, selector.cost)
        native_spans = [
            span
            for candidate, span in zip(points.candidates, points.spans, strict=True)
            if not candidate.params and candidate.learner in PAPER_LEARNERS
        ]
        for splits in group_splits([s for s in all_splits if s.family in holdout_families]):
            if len(splits) == 1:
                continue
            metric = splits[0].metric
            scores = replay.compute_scores(splits, metric, 1, np.inf)
            losses = np.nan_to_num(np.exp(to_log_scale_loss(metric, scores)), nan=100)
            forecasts = [
                ForecastTable(
                    selector,
                    split.piloted_features,
                    metric,
                    selector.hosts.reference_machine,
                    None,
                    MEASURED_TRAIN_FRACTION,
                ).quality.log_scale_losses
                for split in splits
            ]
            # (2, n_splits, n_points): the selector's estimates, then the oracle's.
            estimates = np.array([forecasts, losses.sum(axis=0) - losses])
            selected_losses = losses[np.arange(len(splits)), estimates.argmin(axis=2)].mean(axis=1)
            regrets = 1 - np.minimum(losses.mean(axis=0).min(), selected_losses) / selected_losses
            best = np.argmin([losses[:, span].min(axis=1) for span in native_spans], axis=0)
            predicted = np.argmin([estimates[..., s].min(axis=2) for s in native_spans], axis=0)
            results.append([regrets, (predicted == best).mean(axis=1)])
    print_header(f"On {len(results)} tables", "Mean regret", "Predicts a split's best of the four")
    means = np.mean(results, axis=0).T
    for name, (regret, accuracy) in zip(("The selector", "The oracle"), means, strict=True):
        print_row(name, f"{regret:.3f}", f"{accuracy:.0%}")


if __name__ == "__main__":
    main()
