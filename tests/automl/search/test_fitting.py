"""How the search configures the trial loop for one fold."""

import math

import numpy as np
import pytest

from curvecast.automl.search.fitting import SearchData, run_fold
from curvecast.automl.search.types import Configuration, FoldRequest
from curvecast.learners.curve import TrialStatus
from curvecast.metrics.metric import Metric
from curvecast.tabular.dataset import Dataset

BOOSTER = Configuration("lightgbm", {"n_estimators": 100})


def fit_noise(request):
    """Run `request` on random labels, for which more iterations only overfit."""
    rng = np.random.default_rng(0)
    features, labels = rng.random((400, 4), np.float32), rng.integers(2, size=400, dtype=np.int32)
    rows = Dataset(features, np.zeros(4, np.int32), labels, 2)
    data = SearchData(rows, [np.arange(400) % 4 == 0], rows, np.arange(4))
    return run_fold(request, data, Metric.LOG_LOSS, seed=0)


def test_fold_is_scored_at_geometrically_spaced_iterations():
    result = fit_noise(FoldRequest(BOOSTER, 0, math.inf))
    iterations = np.array(result.curve.iterations)
    assert result.iteration_param == "n_estimators"
    assert result.curve.status is TrialStatus.COMPLETE
    assert len(iterations) > 5
    assert (iterations[1:-1] >= 1.5 * iterations[:-2]).all()
    assert iterations[-1] == 100
    assert result.curve.seconds > result.curve.points[-1].seconds


def test_early_stopping_ends_at_twice_the_best_iteration_plus_20():
    curve = fit_noise(FoldRequest(BOOSTER, 0, math.inf, early_stopping=True)).curve
    limit = 2 * curve.iterations[np.argmin(curve.losses)] + 20
    assert curve.status is TrialStatus.CONVERGED
    assert curve.iterations[-2] < limit <= curve.iterations[-1]


def test_final_fit_is_scored_only_at_its_last_iteration():
    assert fit_noise(FoldRequest(BOOSTER, None, math.inf)).curve.iterations == [100]


@pytest.mark.parametrize(
    ("configuration", "expected_status"),
    [(BOOSTER, TrialStatus.OUT_OF_TIME), (Configuration("lda"), TrialStatus.COMPLETE)],
)
def test_first_step_is_scored_despite_the_time_limit(configuration, expected_status):
    curve = fit_noise(FoldRequest(configuration, 0, time_limit=0)).curve
    assert curve.status is expected_status
    assert len(curve.points) == 1


def test_learner_error_is_returned_as_a_failed_curve():
    result = fit_noise(FoldRequest(Configuration("svm", {"C": -1}), 0, math.inf))
    assert result.curve.status is TrialStatus.FAILED
    assert result.curve.error.startswith("svm: InvalidInput: `C`")
    assert result.min_loss == math.inf
