"""Evaluate the selection model on an ASlib scenario, with the scenario's features and folds."""

from pathlib import Path

import arff
import numpy as np
import pandas as pd

from curvecast.core.arrays import FloatArray
from curvecast.core.errors import InvalidInput
from curvecast.metrics.loss_scale import compute_regret, to_log_scale_loss
from curvecast.metrics.metric import Metric
from curvecast.selector.quality import select_algorithms


def compute_scenario_regrets(directory: Path) -> dict[str, FloatArray]:
    """Return the out-of-fold regret per instance, of our pick and of the single best algorithm."""
    runs, folds = _read_arff(directory, "algorithm_runs"), _read_arff(directory, "cv")["fold"]
    if "predictive_accuracy" not in runs:
        raise InvalidInput("The scenario must be scored by `predictive_accuracy`.")
    accuracy = runs.pivot_table("predictive_accuracy", runs.index, "algorithm").loc[folds.index]
    losses = to_log_scale_loss(Metric.ACCURACY, accuracy.fillna(0))
    regrets = compute_regret(losses, losses.min(axis=1, keepdims=True))
    values = _read_arff(directory, "feature_values").drop(columns="repetition").loc[folds.index]
    # Our features are bounded or logarithmic. Any of a scenario's features may be heavy-tailed.
    features = np.arcsinh(values.to_numpy(np.float64))
    results = {name: np.zeros(len(losses)) for name in ("curvecast", "best_single")}
    for test in (folds.to_numpy() == fold for fold in folds.unique()):
        picks = select_algorithms(features[~test], losses[~test], features[test])
        results["curvecast"][test] = regrets[test, picks]
        results["best_single"][test] = regrets[test, regrets[~test].mean(axis=0).argmin()]
    return results


def _read_arff(directory: Path, name: str) -> pd.DataFrame:
    try:
        content = arff.loads((directory / f"{name}.arff").read_text())
    except (OSError, arff.ArffException) as error:
        raise InvalidInput(f"{directory} is no ASlib scenario: {name}.arff ({error}).") from None
    columns = [column for column, _ in content["attributes"]]
    return pd.DataFrame(content["data"], columns=columns).set_index("instance_id")
