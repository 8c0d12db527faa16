"""Pilot runs find the structure of a table, repeat exactly, and leak nothing into their scores."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import log_loss, roc_auc_score

from curvecast.automl.pilots.folds import PilotFolds
from curvecast.automl.pilots.run import run_pilots
from curvecast.automl.pilots.sizing import PILOTS, FoldShape, get_default_work, plan_pilots
from curvecast.metrics.metric import Metric
from curvecast.metrics.objectives import ClassificationObjective
from curvecast.tabular.options import ReadOptions
from curvecast.tabular.read import read_table
from tests.tables import make_frame

WORK = 0.3


def get_aucs(frame, **options):
    values = run_pilots(read_table(frame, ReadOptions(target="label", **options)), WORK)
    return {name: values[f"pilot_{name}_roc_auc"] for name in PILOTS}


def test_only_nonlinear_pilots_learn_an_interaction():
    x, y = np.random.default_rng(0).normal(size=(2, 1_000))
    aucs = get_aucs(pl.DataFrame({"x": x, "y": y, "label": x * y > 0}))
    assert min(aucs[name] for name in ("boosting", "forest", "svm", "mlp")) > 0.9
    assert max(aucs["logistic"], aucs["lda"]) < 0.65


def test_results_repeat_exactly():
    table = read_table(make_frame(n_rows=1_500, n_classes=3))
    assert run_pilots(table, WORK) == run_pilots(table, WORK)


def test_groups_stay_out_of_each_others_scores():
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(150), 8)
    features = rng.normal(size=(150, 3))[groups] + 0.01 * rng.normal(size=(len(groups), 3))
    frame = pl.from_numpy(features).with_columns(unit=groups, label=rng.random(150)[groups] > 0.5)
    assert get_aucs(frame.drop("unit"))["forest"] > 0.95
    assert get_aucs(frame, group_by="unit")["forest"] < 0.7


def test_an_ordered_table_is_scored_on_its_latest_rows():
    x, is_late = np.random.default_rng(0).normal(size=800), np.arange(800) >= 600
    frame = pl.DataFrame({"x": x, "day": np.arange(800), "label": (x > 0) != is_late})
    assert get_aucs(frame, order_by="day")["logistic"] < 0.1


def test_rows_without_weight_have_no_effect_on_the_scores():
    x, is_counted = np.random.default_rng(0).normal(size=900), np.arange(900) % 3 == 0
    frame = pl.DataFrame({"x": x, "w": 1.0 * is_counted, "label": (x > 0) == is_counted})
    assert min(get_aucs(frame, weight="w").values()) > 0.95


def test_a_subsample_keeps_a_rare_class_and_restores_its_weight():
    rng = np.random.default_rng(0)
    frame = pl.DataFrame({"x": rng.normal(size=20_000), "label": np.arange(20_000) < 80})
    folds = PilotFolds.from_table(read_table(frame))
    rows = folds.get_train_rows(0, 1_000)
    assert rows.n_rows < 1_100
    assert rows.labels.sum() == 60
    assert np.average(rows.labels, weights=rows.weights) == pytest.approx(80 / 20_000)
    assert set(folds.subsample(folds.train[0], 300)) < set(folds.subsample(folds.train[0], 900))


@settings(max_examples=100)
@given(st.integers(8, 60_000), st.integers(1, 20_000), st.integers(2, 300))
def test_estimated_work_is_bounded_for_any_shape(n_rows, n_columns, n_classes):
    shape = FoldShape(n_rows, n_rows // 3, n_columns, n_columns, n_classes)
    work = get_default_work(n_rows, n_columns)
    for name, plan in plan_pilots(shape, 4, work).items():
        spec = PILOTS.get(name, PILOTS["boosting"])
        iterations = plan.params.get("n_estimators", plan.params.get("max_iter", 1))
        assert plan.shape.rows <= n_rows
        milliseconds = plan.n_folds * spec.estimate_ms(plan.shape, iterations)
        assert milliseconds <= 3 * 1000 * work * spec.work_fraction


@settings(max_examples=12)
@given(st.integers(8, 60), st.integers(2, 4), st.floats(0, 0.8), st.integers(0, 99))
def test_tiny_awkward_tables_give_finite_values_or_none(n_rows, n_classes, missing_fraction, seed):
    rng = np.random.default_rng(seed)
    values = np.where(rng.random(n_rows) < missing_fraction, np.nan, rng.integers(2, size=n_rows))
    labels = np.minimum(np.arange(n_rows)[::-1] // 3, 1) * rng.integers(1, n_classes, n_rows)
    columns = {"a": values, "b": rng.normal(size=n_rows) * 1e20, "label": labels.astype(str)}
    results = run_pilots(read_table(pl.DataFrame(columns, nan_to_null=True)), 0.05)
    assert results["pilot_total_rows"] == n_rows
    assert all(value is None or np.isfinite(value) for value in results.values())


@pytest.mark.parametrize(
    ("counts", "score"), [((300, 40), roc_auc_score), ((90, 60, 30), log_loss)]
)
def test_variance_matches_that_of_repeated_samples(counts, score):
    rng, labels = np.random.default_rng(0), np.repeat(np.arange(len(counts)), counts)

    def draw_probabilities():
        odds = np.exp(rng.normal(size=(len(labels), len(counts))) + np.eye(len(counts))[labels])
        return odds / odds.sum(axis=1, keepdims=True)

    samples = [draw_probabilities() for _ in range(300)]
    scores = [score(labels, p[:, 1] if len(counts) == 2 else p) for p in samples]
    objective = ClassificationObjective(labels, None, Metric.LOG_LOSS, n_classes := len(counts))
    variances = [
        (objective.compute_class_variances(p, labels, n_classes) / counts).sum() for p in samples
    ]
    assert np.mean(variances) == pytest.approx(np.var(scores), rel=0.2)
