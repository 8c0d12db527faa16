"""Loading models: the stored keys, damaged files, and what a predicting process imports."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from curvecast.core.errors import InvalidInput
from curvecast.core.learner_specs import list_installed_learners, list_library_learners
from curvecast.models.blend import BLEND, Blend, BlendSpec
from curvecast.models.model_file import ModelFile
from curvecast.models.protocol import unpack_arrays
from tests.learners.contract_support import (
    fit_model,
    make_dataset,
    make_mixed_rows,
    make_short_learner,
)

ROWS = make_mixed_rows()
REDUCTIONS = {"svd_components": 3, "one_vs_rest": True}
PREDICT_PROGRAM = """
import json, sys
import numpy as np
from curvecast.models import boosters, model_file, predictor

if sys.argv[1] == "True":
    boosters.disable_optional_integrations()
model = model_file.ModelFile.read("model").load_model()
np.save("probabilities.npy", model.predict_proba(np.load("features.npy")))
print(json.dumps(list(sys.modules)))
"""


def make_model_file(name, **params):
    learner = make_short_learner(name, 2, **params)
    return ModelFile(name, learner.model_dump(), "{}", fit_model(learner, ROWS).to_artifacts())


def run_python(program, *arguments, cwd=None):
    command = [sys.executable, "-c", program, *arguments]
    process = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.fixture(scope="module")
def blend():
    """A blend of every learner, and of one with reductions."""
    candidates = [*((name, {}) for name in list_installed_learners()), ("lda", REDUCTIONS)]
    defaults = {"seed": 0, "threads": 1, "iterations": [2], "power": 1, "weight": 1}
    members = [defaults | {"learner": name, "params": params} for name, params in candidates]
    spec = BlendSpec(folding={"folds": 1, "held_share": 0.2}, members=members, power=1, favour=[])
    models = [
        [fit_model(make_short_learner(name, 2, **params), ROWS)] for name, params in candidates
    ]
    return Blend(spec, models)


@pytest.mark.parametrize("disable_integrations", [False, True])
def test_predicting_imports_no_trainer_sql_or_launcher(blend, tmp_path, disable_integrations):
    ModelFile(BLEND, blend.spec.model_dump(), "{}", blend.to_artifacts()).write(tmp_path / "model")
    np.save(tmp_path / "features.npy", ROWS.features)
    modules = run_python(PREDICT_PROGRAM, str(disable_integrations), cwd=tmp_path)
    forbidden = ("curvecast.learners", "curvecast.runtime", "sqlalchemy")
    if disable_integrations:
        forbidden += ("sklearn", "matplotlib", "plotly")
    assert [name for name in modules if name.startswith(forbidden)] == []
    assert_array_equal(np.load(tmp_path / "probabilities.npy"), blend.predict_proba(ROWS.features))


def test_a_thread_pool_that_loads_later_is_limited():
    program = """
from threadpoolctl import threadpool_info
from curvecast.core.threads import limit_threads

with limit_threads(3):
    import sklearn
with limit_threads(3):
    print([pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "openmp"])
"""
    assert run_python(program) == [3]


@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize("n_columns", [1, 8, 9, 31, 70])
def test_both_neighbor_searches_give_equal_probabilities(monkeypatch, p, n_columns):
    rng = np.random.default_rng(0)
    rows = make_dataset(rng.normal(size=(500, n_columns)).round(1), rng.integers(0, 3, 500), 3)
    model = fit_model(make_short_learner("knn", p=p, weights="distance"), rows.take(slice(400)))
    expected = model.predict_proba(rows.features)
    monkeypatch.delitem(sys.modules, "sklearn.neighbors")
    assert_array_equal(model.predict_proba(rows.features), expected)


@pytest.mark.parametrize(
    ("name", "artifact", "keys"),
    [
        ("lda", "model.npz", "iteration class_weights has_predictor"),
        ("lda", "design.npz", "mean scale levels slots"),
        ("mlp", "network.npz", "activation layer_0 layer_1"),
        ("extra_trees", "forest.npz", "n_classes nodes votes node_ends vote_ends levels slots"),
        ("qda", "predictor.npz", "reg_param means biases axes axes_ends"),
        ("naive_bayes", "predictor.npz", "priors means variances"),
        ("gaussian_process", "predictor.npz", "points gamma coefficients"),
        ("knn", "predictor.npz", "features labels weights n_neighbors by_distance p"),
        (
            "svm",
            "predictor.npz",
            "kernel degree coef0 gamma vectors class_ends alphas intercepts slope biases",
        ),
    ],
)
def test_stored_keys_are_unchanged(name, artifact, keys):
    assert list(unpack_arrays(make_model_file(name).artifacts[artifact])) == keys.split()


def test_stored_names_of_reductions_are_unchanged():
    artifacts = make_model_file("lda", **REDUCTIONS).artifacts
    assert {"svd/design.npz", "on/0/model.npz", "on/2/network.npz"} <= artifacts.keys()
    assert list(unpack_arrays(artifacts["svd/predictor.npz"])) == ["components"]


@pytest.mark.parametrize("name", list_library_learners())
def test_a_damaged_artifact_is_rejected(name):
    model_file = make_model_file(name)
    for artifact in model_file.artifacts:
        damaged = replace(model_file, artifacts=model_file.artifacts | {artifact: b"damaged"})
        with pytest.raises(InvalidInput, match="curvecast model file"):
            damaged.load_model()


@pytest.mark.parametrize(
    "changes",
    [
        {"learner": "os:getcwd"},
        {"learner": "qda"},
        {"learner": None},
        {"params": []},
        {"params": {"svd_components": 2}},
        {"params": {"one_vs_rest": "nonsense"}},
        {"params": {"one_vs_rest": True}},
        {"params": {"one_vs_rest": True}, "artifacts": {}},
    ],
)
def test_a_manifest_that_does_not_match_the_artifacts_is_rejected(changes):
    with pytest.raises(InvalidInput):
        replace(make_model_file("lda"), **changes).load_model()
