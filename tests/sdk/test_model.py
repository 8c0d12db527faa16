"""A `Model` keeps the types, the index and the score that a pandas user expects."""

import datetime as dt
import warnings
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from pandas.testing import assert_frame_equal, assert_series_equal

import curvecast

pytestmark = pytest.mark.alone

X = np.tile([-2.5, -1.5, 1.5, 2.5], 25) + np.arange(100) / 1000
ROWS = pd.DataFrame({"x": X, "tier": ["Gold", "Silver"] * 50, "label": (X > 0).astype(int)})


def train_lda(table, **options):
    return curvecast.train(table, learner="lda", cores=1, **options)


@pytest.fixture(scope="module")
def model():
    return train_lda(ROWS)


@pytest.mark.parametrize(
    "labels",
    [
        pd.Series([10, 9], dtype="int16"),
        pd.Series([False, True]),
        pd.Series([0.5, 2.0]),
        pd.Series(["01", "1.0x"]),
        pd.Series(pd.Categorical(["low", "high"], ["low", "unused", "high"], ordered=True)),
        pd.Series(pd.Categorical([3, 1], [3, 1])),
    ],
    ids=lambda labels: str(labels.dtype),
)
def test_labels_come_back_in_the_type_of_the_target(labels, tmp_path):
    rows = ROWS.assign(label=labels[ROWS["label"]].array)
    train_lda(rows, out=tmp_path / "model")
    model = curvecast.load(tmp_path / "model")
    assert_series_equal(model.predict_frame(rows)["prediction"], rows["label"], check_names=False)
    np.testing.assert_array_equal(model.predict(rows), rows["label"].to_numpy(), strict=True)
    by_probability = np.array(model.classes)[model.predict_proba(rows).argmax(axis=1)]
    assert by_probability.tolist() == rows["label"].tolist()
    assert model.score(rows, metric="accuracy").score == 1


def test_labels_of_a_text_file_stay_text(tmp_path):
    ROWS.to_csv(tmp_path / "t.csv", index=False)
    model = train_lda(tmp_path / "t.csv")
    assert model.predict(ROWS).tolist() == ROWS["label"].astype(str).tolist()
    assert model.positive_class == "1"


def test_predict_frame_keeps_the_index_and_types_of_a_pandas_frame(model):
    rows = ROWS.assign(
        id=pd.array([None, *range(99)], "Int32"),
        when=pd.date_range("2024-01-01", periods=100, tz="Asia/Kolkata"),
        group=pd.Categorical([2, 1] * 50),
    ).set_axis(pd.MultiIndex.from_product([range(50), ["a", "a"]], names=["n", "repeated"]))[::-1]
    keep = ["id", "when", "group", "x"]
    predicted = model.predict_frame(rows, keep=keep)
    assert_frame_equal(predicted[keep], rows[keep])
    assert_series_equal(predicted["prediction"], rows["label"], check_names=False)
    assert_frame_equal(model.predict_frame(rows[:0], keep=keep), predicted[:0])
    assert list(model.predict_frame(rows, keep="when"))[:2] == ["when", "prediction"]


def test_predict_frame_keeps_the_types_of_other_typed_tables(model, tmp_path):
    kept = {
        "id": 2**60 + 1,
        "on": True,
        "price": Decimal("1.50"),
        "when": dt.datetime(2024, 3, 4, 5, 6, 7, 8),
        "wait": dt.timedelta(hours=26),
        "code": "007",
        "x": 1.125,
    }
    frame = pl.DataFrame([kept | {"tier": "Gold"}])
    frame.write_parquet(tmp_path / "new.parquet")
    for table in (frame, frame.to_arrow(), tmp_path / "new.parquet"):
        predicted = model.predict_frame(table, keep=list(kept))
        assert_frame_equal(predicted[list(kept)], frame.select(list(kept)).to_pandas())
    assert model.predict_frame(frame.to_dicts(), keep=["id"])["id"].tolist() == [kept["id"]]


def test_model_file_holds_the_score_and_equal_models_are_equal_files(model, tmp_path):
    model.save(tmp_path / "first")
    train_lda(ROWS, out=tmp_path / "second")
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()
    loaded = curvecast.load(tmp_path / "first")
    assert (loaded.validation_score, loaded.metric) == (1, "roc_auc")
    assert loaded.estimated_by == model.report.estimated_by
    assert loaded.positive_class == 1
    for name in ("report", "fit_seconds", "no_such_attribute"):
        assert not hasattr(loaded, name)
        assert hasattr(model, name) == (name != "no_such_attribute")


def test_model_file_of_the_first_release_has_no_score(request):
    paths = list((request.config.rootpath / "tests/fixtures/site-0.1.0/models").iterdir())
    assert [curvecast.load(path).validation_score for path in paths] == [None] * 3


def test_every_method_warns_about_unseen_levels(model):
    rows = ROWS.assign(tier="Tin")
    for method in (model.predict, model.predict_proba, model.predict_frame):
        with pytest.warns(curvecast.PredictionWarning, match="'tier'.*'Tin'") as caught:
            method(rows)
        assert [warning.filename for warning in caught] == [__file__]
    report = model.score(rows)
    assert "'tier'" in report.warnings[0]
    assert report.positive_class == "1"
    with warnings.catch_warnings(action="error"):
        model.predict(ROWS)
