import json
from dataclasses import replace

import numpy as np
import pytest

from curvecast.core.errors import InvalidInput
from curvecast.learners.sfo.sfo_logistic import SfoLogistic
from curvecast.models.sfo import INPUT, LinearFit, load_model
from tests.learners.contract_support import fit_model, iter_models, make_mixed_rows

LEARNER = SfoLogistic(max_steps=2)


@pytest.fixture(scope="module")
def model():
    return fit_model(LEARNER, make_mixed_rows())


def make_input_corruptor(field, value):
    def corrupt(content):
        inputs = np.frombuffer(content, INPUT).copy()
        inputs[field][0] = value
        return inputs.tobytes()

    return corrupt


@pytest.mark.parametrize(
    ("name", "corrupt"),
    [
        ("inputs.bin", make_input_corruptor("column", 5)),
        ("inputs.bin", make_input_corruptor("low", np.nan)),
        ("inputs.bin", make_input_corruptor("fill", 2)),
        ("inputs.bin", lambda content: content[:-1]),
        ("inputs.bin", lambda content: content[: INPUT.itemsize]),
        ("inputs.bin", lambda content: content * 2),
        ("answer.bin", lambda content: b""),
        ("answer.bin", lambda content: content[:-8]),
        ("answer.bin", lambda content: np.float64(np.inf).tobytes() + content[8:]),
        ("sfo.json", lambda content: b"{}"),
    ],
)
def test_a_corrupt_artifact_is_rejected(model, name, corrupt):
    artifacts = model.to_artifacts()
    with pytest.raises(InvalidInput, match="damaged"):
        load_model(artifacts | {name: corrupt(artifacts[name])})


def test_a_missing_artifact_is_rejected():
    with pytest.raises(InvalidInput, match=r"sfo\.json"):
        load_model({})


def test_rows_of_another_width_are_rejected(model):
    with pytest.raises(InvalidInput, match="takes 5 columns"):
        model.predict_proba(np.zeros((2, 4), np.float32))


def test_a_checkpoint_of_another_table_is_rejected(model):
    with pytest.raises(InvalidInput, match="5 columns and 2 outputs"):
        next(iter_models(SfoLogistic(), make_mixed_rows(n_classes=2), checkpoint=model))


def test_threads_and_batches_do_not_change_a_prediction(model):
    features = make_mixed_rows(50_000).features
    threaded = model.predict_proba(features, threads=2)
    np.testing.assert_array_equal(threaded, model.predict_proba(features))
    np.testing.assert_array_equal(threaded[-1:], model.predict_proba(features[-1:]))


def test_stored_names_and_record_layout_are_stable(model):
    inputs, ones = model.latest.inputs, np.ones_like(model.latest.coefficients)
    final, best, latest = (LinearFit(inputs, value * ones) for value in (1, 2, 3))
    artifacts = replace(model, final=final, best=best, latest=latest).to_artifacts()
    assert list(artifacts) == ["sfo.json", "inputs.bin", "answer.bin", "best.bin", "latest.bin"]
    assert artifacts["answer.bin"] == final.coefficients.tobytes()
    assert artifacts["best.bin"] == best.coefficients.tobytes()
    assert artifacts["latest.bin"] == latest.coefficients.tobytes()
    assert load_model(artifacts).to_artifacts() == artifacts
    assert list(json.loads(artifacts["sfo.json"])) == [
        "n_columns",
        "n_classes",
        "iteration",
        "best_iteration",
        "best_loss",
        "l2",
        "finished",
    ]
    assert INPUT.descr == [("column", "<u4"), ("low", "<f4"), ("high", "<f4"), ("fill", "<f4")]
