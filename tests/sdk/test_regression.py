"""Regression through Python, from a forecast to a saved model."""

import pickle

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import mean_absolute_error, root_mean_squared_error
from sklearn.utils.estimator_checks import parametrize_with_checks

import curvecast
from curvecast import CurvecastRegressor, InvalidInput
from tests.tables import make_frame, make_regression_frame

TRAIN, TEST = make_regression_frame(1_500), make_regression_frame(5_000, seed=1)
NOISE_RMSE = np.sqrt((1 + 0.2**2) / 2)


@pytest.fixture(scope="module")
def model():
    return curvecast.train(TRAIN, max_trials=3)


def test_the_stated_score_holds_on_new_rows(model):
    rmse = root_mean_squared_error(TEST["price"], model.predict(TEST))
    assert (model.task, model.metric, model.classes) == ("regression", "rmse", [])
    assert rmse < 1.15 * NOISE_RMSE
    assert model.validation_score == pytest.approx(rmse, rel=0.1)
    assert model.score(TEST).score == pytest.approx(rmse)
    assert model.importance[0].column == "x"


def test_intervals_survive_saving_and_follow_the_noise(model, tmp_path):
    model.save(tmp_path / "model")
    frame = curvecast.load(tmp_path / "model").predict_frame(TEST, keep="price", interval=0.9)
    assert list(frame) == ["price", "prediction", "prediction_low", "prediction_high"]
    assert frame.to_numpy()[:, 1:].tolist() == model.predict(TEST, interval=0.9).tolist()
    coverage = frame["price"].between(frame["prediction_low"], frame["prediction_high"]).mean()
    assert 0.87 < coverage < 0.94
    assert {row.level: row.coverage for row in model.score(TEST).intervals}[0.9] == coverage
    widths, is_noisy = (
        frame["prediction_high"] - frame["prediction_low"],
        TEST["noisy"].to_numpy() > 0,
    )
    assert widths[is_noisy].mean() > 1.5 * widths[~is_noisy].mean()
    assert model.predict(TEST[:0], interval=0.9).shape == (0, 3)


def test_a_recipe_rebuilds_the_predictions_with_intervals(model):
    rebuilt = curvecast.train(TRAIN, recipe=model.recipe.model_dump())
    assert rebuilt.predict(TEST).tolist() == model.predict(TEST).tolist()
    assert rebuilt.score(TEST).intervals[2].coverage == pytest.approx(0.9, abs=0.04)


def test_results_print_and_plot(model):
    html = pickle.loads(pickle.dumps(model)).report.to_html()
    for title in ("Predicted against actual", "Residuals", "Interval coverage", "is shuffled"):
        assert title in html
    assert "90% prediction intervals held" in str(model.score(TEST))
    assert "Task: regression. The target has" in str(description := curvecast.describe(TRAIN))
    assert description.plot().render("png")


@pytest.mark.parametrize("unit", [1, 1e-9, 1e12])
def test_forecasts_are_in_the_unit_of_the_target(unit):
    reply = curvecast.recommend(TRAIN.with_columns(pl.col("price") * unit), cores=2, time=10)
    assert reply.baseline_score / unit == pytest.approx(TRAIN["price"].std(), rel=0.01)
    for score in (reply.blend.score, reply.ranking[0].score):
        assert score.low < score.value < score.high
        assert score.low < NOISE_RMSE * unit < score.high
        assert score.value / unit == pytest.approx(NOISE_RMSE, rel=0.15)
    assert not {"lda", "qda", "naive_bayes"} & {entry.learner for entry in reply.ranking}


def test_a_target_without_signal_is_forecast_at_the_baseline():
    rows = TRAIN.with_columns(pl.col("price").shuffle(0))
    plan = curvecast.plan(rows, cores=2, metric="r2")
    assert plan.blend.score.value == pytest.approx(0, abs=0.04)
    assert "constant prediction" in plan.warnings[-1]


def test_a_named_learner_fits_the_loss_of_the_metric():
    skewed = [
        f.with_columns(pl.col("price") + 30 * (pl.int_range(pl.len()) % 5 == 0))
        for f in (TRAIN, TEST)
    ]
    model = curvecast.train(skewed[0], learner="lightgbm", metric="mae", cores=1)
    assert model.params == {"loss": "absolute_error"}
    assert mean_absolute_error(skewed[1]["price"], model.predict(TEST)) < 6 + 1
    assert model.score(skewed[1]).intervals[2].coverage == pytest.approx(0.9, abs=0.05)


def test_options_of_the_other_task_are_rejected(model):
    calls = {
        "roc_auc is for classification": lambda: curvecast.train(TRAIN, metric="roc_auc"),
        "rmse is for regression": lambda: curvecast.recommend(
            make_frame(), metric="rmse", pilot_time=0
        ),
        "no form for regression": lambda: curvecast.train(TRAIN, learner="lda"),
        "has a negative value": lambda: curvecast.train(TRAIN, "x", metric="rmsle"),
        "rmsle is undefined": lambda: curvecast.recommend(TRAIN, "x", metric="rmsle", pilot_time=0),
        "needs two classes": lambda: curvecast.describe(TRAIN, positive_class=1),
        "no probabilities": lambda: model.predict_proba(TEST),
        "between 0 and 1": lambda: model.predict(TEST, interval=90),
    }
    for message, call in calls.items():
        with pytest.raises(InvalidInput, match=message):
            call()


@parametrize_with_checks([CurvecastRegressor(max_trials=2)])
def test_scikit_learn_estimator_checks(estimator, check):
    check(estimator)
