"""The contract that every learner in the registry must meet."""

import io
import json
import pickletools
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from curvecast.core.errors import InvalidInput
from curvecast.core.learner_specs import get_learner_specs
from curvecast.learners.protocol import Context
from curvecast.learners.registry import get_learner_class, make_learner
from curvecast.learners.space import get_params_at
from curvecast.metrics.metric import Metric
from curvecast.metrics.scores import score
from tests.learners.contract_support import (
    fit_model,
    iter_models,
    make_dataset,
    make_mixed_rows,
    make_short_learner,
    predict_probabilities,
    reload_model,
)

pytestmark = pytest.mark.filterwarnings("error")

TRAIN, VALIDATION, TEST = (make_mixed_rows(seed=seed) for seed in range(3))
MAX_FLOAT32 = np.finfo(np.float32).max


@pytest.fixture(params=get_learner_specs(), scope="module")
def name(request):
    get_learner_class(request.param)
    return request.param


@pytest.fixture(scope="module")
def steps(name):
    """Each model of one run, with what it predicted at the moment that it was yielded."""
    return [
        (model, predict_probabilities(model, TEST))
        for model in iter_models(make_short_learner(name), TRAIN, VALIDATION)
    ]


def compute_auc(model, rows):
    return score(Metric.ROC_AUC, rows.labels, predict_probabilities(model, rows))


def prepend_column(rows, values, levels=0):
    features = np.column_stack([np.broadcast_to(values, rows.n_rows), rows.features])
    return make_dataset(features, rows.labels, rows.n_classes, [levels, *rows.levels])


@pytest.mark.parametrize("n_classes", [2, 3])
def test_learns_a_signal(name, n_classes):
    train, validation, test = (make_mixed_rows(600, n_classes, seed) for seed in range(3))
    assert compute_auc(fit_model(make_short_learner(name, 16), train, validation), test) > 0.85


def test_learns_from_unordered_levels(name):
    codes = np.arange(900) % 6
    rows = make_dataset(codes[:, None], np.isin(codes, [1, 4]), 2, levels=[6])
    assert compute_auc(fit_model(make_short_learner(name, 16), rows, rows), rows) > 0.95


def test_any_point_of_its_search_space_trains(name):
    space = get_learner_class(name).space
    inside = np.random.default_rng(0).random((2, len(space)))
    for positions in (np.zeros(len(space)), np.ones(len(space)), *inside):
        params = get_params_at(space, dict(zip(space, positions.tolist(), strict=True)))
        model = next(make_learner(name, params).improve(TRAIN, VALIDATION, Context()))
        assert_allclose(predict_probabilities(model, TEST).sum(axis=1), 1)


def test_iterations_increase_up_to_the_limit(name, steps):
    iterations = [model.iteration for model, _ in steps]
    assert iterations == sorted(set(iterations))
    if make_short_learner(name).iteration_param is None:
        assert iterations == [1]
    else:
        assert len(iterations) > 1
        assert iterations[-1] <= 6


def test_later_steps_do_not_mutate_a_model(steps):
    for model, predicted in steps:
        assert_array_equal(predict_probabilities(model, TEST), predicted)


def test_a_shorter_run_is_a_prefix(name, steps):
    for model, predicted in steps:
        if model.iteration:
            shorter = fit_model(make_short_learner(name, model.iteration), TRAIN, VALIDATION)
            assert shorter.iteration == model.iteration
            assert_array_equal(predict_probabilities(shorter, TEST), predicted)


@pytest.mark.parametrize("reloaded", [False, True])
def test_resuming_equals_never_stopping(name, steps, reloaded):
    learner = make_short_learner(name)
    for index in {0, len(steps) // 2, len(steps) - 1}:
        checkpoint = steps[index][0]
        if reloaded:
            checkpoint = reload_model(name, checkpoint)
        resumed = iter_models(learner, TRAIN, VALIDATION, checkpoint)
        for model, (original, predicted) in zip(resumed, steps[index + 1 :], strict=True):
            assert model.iteration == original.iteration
            assert_array_equal(predict_probabilities(model, TEST), predicted)


def test_a_loaded_model_predicts_the_same(name, steps):
    for model, predicted in steps:
        loaded = reload_model(name, model)
        assert loaded.iteration == model.iteration
        assert_array_equal(predict_probabilities(loaded, TEST), predicted)


def test_an_early_model_is_saved_without_later_steps(name, steps):
    def get_size(model):
        return sum(map(len, model.to_artifacts().values()))

    early = next(model for model, _ in steps if model.iteration)
    short_run = fit_model(make_short_learner(name, early.iteration), TRAIN, VALIDATION)
    assert get_size(early) == pytest.approx(get_size(short_run), rel=0.02)


def test_no_artifact_is_a_pickle(steps):
    for artifact in steps[-1][0].to_artifacts().values():
        with pytest.raises(ValueError):  # noqa: PT011
            list(pickletools.genops(artifact))
        if zipfile.is_zipfile(io.BytesIO(artifact)) or artifact.startswith(b"\x93NUMPY"):
            loaded = np.load(io.BytesIO(artifact), allow_pickle=False)
            arrays = [loaded] if isinstance(loaded, np.ndarray) else loaded.values()
            assert not any(array.dtype.hasobject for array in arrays)


def test_a_seed_fixes_the_model(name):
    first, second = (
        fit_model(make_short_learner(name), TRAIN, VALIDATION, seed=2**32 - 1) for _ in range(2)
    )
    assert_array_equal(predict_probabilities(first, TEST), predict_probabilities(second, TEST))


def test_two_threads_give_the_same_model(name, steps):
    model = fit_model(make_short_learner(name), TRAIN, VALIDATION, threads=2)
    assert_allclose(model.predict_proba(TEST.features, threads=2), steps[-1][1], atol=1e-5)


def test_predictions_do_not_depend_on_the_batch(steps):
    model, predicted = steps[-1]
    single_row_predictions = [model.predict_proba(row[None])[0] for row in TEST.features[:20]]
    assert_allclose(single_row_predictions, predicted[:20], atol=1e-9)
    predict_probabilities(model, TEST.take(slice(0)))


def test_weights_resolve_conflicting_labels(name):
    rows = make_mixed_rows(400, 2)
    features, labels = np.tile(rows.features, (2, 1)), np.append(rows.labels, 1 - rows.labels)
    for weights, low, high in ([1, 0.02], 0.75, 1), ([0.02, 1], 0, 0.25):
        both = make_dataset(features, labels, 2, rows.levels, np.repeat(weights, rows.n_rows))
        assert (
            low
            < compute_auc(
                fit_model(make_short_learner(name, 16), both, both), make_mixed_rows(300, 2, seed=1)
            )
            <= high
        )


def test_training_has_no_side_effects(name, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = make_mixed_rows()
    learner = make_short_learner(name)
    predict_probabilities(reload_model(name, fit_model(learner, rows)), rows)
    assert capfd.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())
    assert rows.features.flags.writeable
    assert_array_equal(rows.features, TRAIN.features)


def make_read_only_rows():
    rows = make_mixed_rows()
    rows.features.flags.writeable = rows.labels.flags.writeable = False
    return rows


def make_wide_rows():
    rng = np.random.default_rng(0)
    return make_dataset(rng.normal(size=(30, 600)), np.arange(30) % 2, 2)


NOISE = np.random.default_rng(0).random(TRAIN.n_rows)
EDGE_CASES = {
    "a constant column": prepend_column(TRAIN, 0.1),
    "a constant nominal": prepend_column(TRAIN, 0, levels=1),
    "an empty column": prepend_column(TRAIN, np.nan),
    "an empty nominal": prepend_column(TRAIN, np.nan, levels=3),
    "only constants": make_dataset(np.ones((20, 2)), np.arange(20) % 2, 2, [0, 2]),
    "only missingness varies": make_dataset([[1], [np.nan]] * 10, [0, 1] * 10, 2),
    "the largest values": prepend_column(
        TRAIN, np.where(NOISE < 0.5, -MAX_FLOAT32, MAX_FLOAT32 * NOISE)
    ),
    "the smallest values": prepend_column(TRAIN, NOISE * 1e-42),
    "30,000 levels": prepend_column(TRAIN, np.floor(NOISE * 30_000), levels=30_000),
    "a class of one row": replace(
        TRAIN, labels=np.append(TRAIN.labels[1:], 3).astype(np.int32), n_classes=4
    ),
    "classes with no row": replace(TRAIN, labels=TRAIN.labels * 2, n_classes=6),
    "rows of one class": replace(TRAIN, labels=np.ones_like(TRAIN.labels)),
    "a class of no weight": replace(TRAIN, weights=1.0 * (TRAIN.labels > 0)),
    "uneven weights": replace(TRAIN, weights=10 ** (12 * NOISE - 6)),
    "two rows": make_mixed_rows(2, 2),
    "a row for each class": make_mixed_rows(3, 3),
    "five rows": make_mixed_rows(5, 2),
    "100 classes": make_mixed_rows(150, 100),
    "more columns than rows": make_wide_rows(),
    "read-only rows": make_read_only_rows(),
}


@pytest.mark.parametrize("case", EDGE_CASES)
def test_edge_cases_give_probabilities(name, case):
    rows, learner = EDGE_CASES[case], make_short_learner(name, 2)
    model = fit_model(learner, rows)
    assert_array_equal(
        predict_probabilities(reload_model(name, model), rows), predict_probabilities(model, rows)
    )


def test_classes_keep_their_columns_when_some_have_no_row(name):
    train, test = (replace(rows, labels=rows.labels * 2, n_classes=6) for rows in (TRAIN, TEST))
    assert compute_auc(fit_model(make_short_learner(name, 16), train), test) > 0.75


def test_predicts_for_unseen_values(name):
    complete = replace(TRAIN, features=np.nan_to_num(TRAIN.features) % 3 // 1)
    unseen = [
        [np.nan] * 5,
        [MAX_FLOAT32, -MAX_FLOAT32, MAX_FLOAT32, 3, 5],
        [-MAX_FLOAT32, 0, np.nan, np.nan, 4],
    ]
    predict_probabilities(
        fit_model(make_short_learner(name), complete),
        make_dataset(unseen, [0, 0, 0], 3, TRAIN.levels),
    )


def test_parameters_are_described_and_round_trip_through_json(name):
    learner = make_learner(name)
    assert all(field.description for field in type(learner).model_fields.values())
    assert make_learner(name, json.loads(learner.model_dump_json())) == learner


def test_invalid_parameters_are_rejected(name):
    for param in [*get_learner_class(name).model_fields, "no_such_parameter"]:
        for value in ("nonsense", float("nan")):
            with pytest.raises(InvalidInput, match=param):
                make_learner(name, {param: value})
    if iteration_param := make_learner(name).iteration_param:
        with pytest.raises(InvalidInput, match=iteration_param):
            make_learner(name, {iteration_param: -1})
