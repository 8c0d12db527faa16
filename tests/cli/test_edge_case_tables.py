"""End-to-end tests of every learner on edge-case tables that have broken other tools."""

from collections import deque

import numpy as np
import polars as pl
import pytest

from curvecast.core.learner_specs import get_learner_specs
from curvecast.core.limits import Limits
from curvecast.learners.protocol import Context
from curvecast.learners.registry import make_learner
from curvecast.models.model_file import ModelFile
from curvecast.models.predictor import Predictor, write_predictions_csv
from curvecast.tabular.encoder import Encoder, encode_dataset
from curvecast.tabular.options import ReadOptions
from curvecast.tabular.read import read_table
from curvecast.tabular.split import split_table
from tests.tables import make_frame, make_wide_frame

pytestmark = pytest.mark.parametrize("name", get_learner_specs())
ROWS = make_frame(n_rows=300)


def make_short_params(name, iterations=12):
    iteration_param = make_learner(name).iteration_param
    params = {iteration_param: iterations} if iteration_param else {}
    return params | ({"learning_rate_init": 0.05} if name == "mlp" else {})


@pytest.fixture
def trainer(name, tmp_path):
    """A function that trains as the ranks do, but in-process, and returns a predict function."""

    def fit_model(rows):
        rows.write_csv(tmp_path / "train.csv")
        table, params = read_table(tmp_path / "train.csv"), make_short_params(name)
        split = split_table(table, 0, validation=0.2, test=0.2)
        encoder = Encoder.fit(table, split.train)
        train, validation = (
            encode_dataset(table, encoder, p) for p in (split.train, split.validation)
        )
        [model] = deque(make_learner(name, params).improve(train, validation, Context()), 1)
        ModelFile(name, params, encoder.to_json(), model.to_artifacts()).write(tmp_path / "model")

        def predict_rows(new_rows):
            new_rows.write_csv(tmp_path / "new.csv")
            out = tmp_path / "out.csv"
            predictor = Predictor.load(tmp_path / "model", Limits())
            write_predictions_csv(
                predictor.iter_frames(tmp_path / "new.csv", ReadOptions(), 1), out
            )
            predicted = pl.read_csv(out, schema_overrides={"prediction": pl.String})
            assert get_probabilities(predicted).sum(axis=1) == pytest.approx(np.ones(len(new_rows)))
            return predicted

        predict_rows.table = table
        return predict_rows

    return fit_model


def get_probabilities(predicted):
    return predicted.drop("prediction").to_numpy()


def compute_accuracy(predict_rows, rows):
    return (predict_rows(rows)["prediction"] == rows["label"]).mean()


def replace_first_values(column, values):
    """Return `column` of `ROWS` with its first cells replaced by `values`."""
    cells = ROWS[column].to_list()
    return pl.Series(column, [*values, *cells[len(values) :]], strict=False)


def test_encoding_is_frozen_and_a_new_level_is_unknown(trainer):
    predict_rows = trainer(ROWS)
    red = ROWS["colour"] == "red"
    subset, in_batch = predict_rows(ROWS.filter(red)), predict_rows(ROWS).filter(red)
    assert get_probabilities(subset) == pytest.approx(get_probabilities(in_batch), abs=1e-6)
    unseen, missing = (ROWS.with_columns(colour=pl.lit(v, pl.String)) for v in ("mauve", None))
    assert predict_rows(unseen).equals(predict_rows(missing))


def test_class_with_one_row_has_a_probability_column(trainer):
    rows = ROWS.with_columns(replace_first_values("label", ["lone", "pair", "pair"]))
    assert trainer(rows)(rows).columns[1:] == [
        f"probability_{c}" for c in ("c0", "c1", "lone", "pair")
    ]


@pytest.mark.parametrize("labels", [("true", "false"), ("01", "02"), ("NA", "EU")])
def test_labels_round_trip_unchanged(trainer, labels):
    rows = ROWS.with_columns(pl.col("label").replace(["c0", "c1"], labels))
    assert compute_accuracy(trainer(rows), rows) > 0.7


def test_unlabelled_rows_are_dropped_but_rows_with_missing_levels_are_kept(trainer):
    rows = ROWS.with_columns(
        replace_first_values("label", [None] * 3), replace_first_values("colour", [None] * 40)
    )
    predict_rows = trainer(rows)
    assert predict_rows.table.n_rows == 297
    assert any("3 rows were dropped" in warning for warning in predict_rows.table.warnings)
    assert compute_accuracy(predict_rows, rows) > 0.7


def test_special_characters_in_column_names_are_preserved(trainer):
    rows = ROWS.rename({"x": "a:b", "y": "x[0]", "noise": "", "colour": "größe"})
    predict_rows = trainer(rows)
    assert [column.name for column in predict_rows.table.columns] == ["a:b", "x[0]", "", "größe"]
    assert compute_accuracy(predict_rows, rows) > 0.7


def test_infinite_and_huge_numbers_count_as_missing(trainer):
    rows = ROWS.with_columns(replace_first_values("x", [np.inf, -np.inf, 1e39, -1e39] * 3))
    predict_rows = trainer(rows)
    assert predict_rows(rows).equals(
        predict_rows(ROWS.with_columns(replace_first_values("x", [None] * 12)))
    )
    assert compute_accuracy(predict_rows, rows) > 0.7


def test_timestamps_in_mixed_zones_encode_the_same_instant(trainer):
    hours = np.clip(np.round(12 + 3 * ROWS["x"].to_numpy()), 3, 20).astype(int)

    def make_timestamp_rows(offsets):
        timestamps = [
            f"2024-03-05T{hour + offset:02}:00:00{offset:+03}:00" if row % 20 else None
            for row, (hour, offset) in enumerate(zip(hours, np.resize(offsets, 300), strict=True))
        ]
        return ROWS.with_columns(x=pl.Series(timestamps))

    mixed = make_timestamp_rows([2, -3, 0])
    predict_rows = trainer(mixed)
    assert predict_rows(mixed).equals(predict_rows(make_timestamp_rows([0])))
    assert compute_accuracy(predict_rows, mixed) > 0.7


def test_rows_sorted_by_class(trainer):
    rows = make_frame(n_rows=300, n_classes=3).sort("label")
    assert compute_accuracy(trainer(rows), rows) > 0.55


def test_400_rows_by_10000_columns(name, wide_datasets, tmp_path):
    """Reading so many columns takes longer than training on them, so they are read once."""
    encoder, train, validation = wide_datasets
    params = make_short_params(name, iterations=2)
    [model] = deque(make_learner(name, params).improve(train, validation, Context(threads=2)), 1)
    ModelFile(name, params, encoder, model.to_artifacts()).write(tmp_path / "model")
    predicted = ModelFile.read(tmp_path / "model").load_model().predict_proba(validation.features)
    assert predicted.sum(axis=1) == pytest.approx(np.ones(validation.n_rows))


def test_table_of_constant_columns_is_rejected(run, name):
    ROWS.with_columns(x=1, y=2, noise=3, colour=pl.lit("red")).write_csv("constant.csv")
    result = run("train", "constant.csv", "--learner", name, "--out", "model")
    assert result.status == 2
    assert "constant" in result.err


@pytest.fixture(scope="module")
def wide_datasets():
    table = read_table(make_wide_frame())
    split = split_table(table, 0, validation=0.2, test=0)
    encoder = Encoder.fit(table, split.train)
    return encoder.to_json(), *(
        encode_dataset(table, encoder, p) for p in (split.train, split.validation)
    )
