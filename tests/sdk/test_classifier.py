import numpy as np
import pytest
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks

import curvecast
from curvecast import CurvecastClassifier
from tests.tables import make_frame

pytestmark = pytest.mark.alone


@parametrize_with_checks([CurvecastClassifier(max_trials=2)])
def test_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


def test_text_and_missing_values_work_in_a_pipeline_under_cross_validation():
    rows = make_frame(n_classes=3).to_pandas()
    labels = rows.pop("label").map({"c0": 10, "c1": 9, "c2": -1})
    pipeline = make_pipeline(FunctionTransformer(), CurvecastClassifier(time=1.5, cores=1))
    assert cross_val_score(pipeline, rows, labels, cv=2, error_score="raise").min() > 0.7


def test_every_fit_is_a_new_race_within_its_time_limit():
    rows = make_frame().to_pandas()
    labels, classifier = rows.pop("label"), CurvecastClassifier(time=1.5)
    first, second = (classifier.fit(rows, labels).model_.report for _ in range(2))
    assert second.time_limit == 1.5
    assert second.tried
    assert second.tried != first.tried


def test_the_random_state_sets_the_seed():
    rows = make_frame().to_pandas()
    labels, classifier = rows.pop("label"), CurvecastClassifier(max_trials=1)
    states = [7, np.random.RandomState(0), None, None]
    seeds = [classifier.set_params(random_state=s).fit(rows, labels).report_.seed for s in states]
    assert seeds[0] == 7
    assert len(set(seeds)) == len(states)


@pytest.mark.parametrize(("common", "rare"), [("legit", "fraud"), (7, 3), ("EU", "null")])
def test_saved_model_predicts_the_real_labels(common, rare, tmp_path):
    X = np.arange(200.0)[:, None] % 50 + np.arange(200)[:, None] / 1000
    y = np.where(X[:, 0] < 10, rare, common)
    classifier = CurvecastClassifier(max_trials=1, cores=1).fit(X, y)
    assert classifier.classes_.tolist() == sorted([common, rare])
    by_probability = classifier.classes_[classifier.predict_proba(X).argmax(axis=1)]
    classifier.model_.save(tmp_path / "model")
    model = curvecast.load(tmp_path / "model")
    assert model.positive_class == rare
    for predicted in (by_probability, classifier.predict(X), model.predict(X)):
        assert (predicted == y).mean() > 0.9
