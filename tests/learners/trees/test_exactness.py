import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from curvecast.learners.communicator import SingleProcessCommunicator
from curvecast.learners.registry import make_learner
from curvecast.models.reductions import load_model
from tests.learners.trees.exactness import LEARNER_CASES, compute_digests
from tests.learners.trees.support import (
    CODE_PATHS,
    fit_model,
    hash_model,
    make_mixed_table,
    train_models,
)


@pytest.fixture(scope="module")
def single_process_digests():
    return compute_digests(SingleProcessCommunicator())


@pytest.mark.parametrize("n_ranks", [1, 2, 3, 4])
def test_models_match_a_single_process_on_every_code_path(
    n_ranks, single_process_digests, tmp_path
):
    mpiexec = Path(sys.executable).with_name("mpiexec")
    program = [sys.executable, "-m", "mpi4py", "-m", "tests.learners.trees.exactness", tmp_path]
    subprocess.run(
        [mpiexec, "-n", str(n_ranks), *program],
        check=True,
        cwd=Path(__file__).parents[3],
        env=os.environ | {"MPIR_CVAR_ENABLE_HEAVY_YIELD": "1", "MPIEXEC_TIMEOUT": "300"},
    )
    for rank in range(n_ranks):
        digests_by_path = json.loads((tmp_path / f"{rank}.json").read_text())
        for name in CODE_PATHS:
            assert digests_by_path[name] == single_process_digests, name


@pytest.mark.parametrize(("name", "params"), LEARNER_CASES)
def test_resuming_from_any_model_equals_an_uninterrupted_run(name, params):
    train, validation = make_mixed_table(weighted=True), make_mixed_table(seed=1)
    run = train_models(name, params, train, validation)
    expected = [hash_model(model) for model in run]
    for n_completed, model in enumerate(run, 1):
        for checkpoint in (model, load_model(name, params, model.to_artifacts())):
            resumed = train_models(name, params, train, validation, checkpoint=checkpoint)
            assert [hash_model(later) for later in resumed] == expected[n_completed:]
    assert [hash_model(model) for model in run] == expected


@pytest.mark.parametrize(("name", "params"), LEARNER_CASES)
def test_a_shorter_run_is_a_prefix_of_a_longer_one(name, params):
    train, validation = make_mixed_table(), make_mixed_table(seed=1)
    iteration_param = make_learner(name, params).iteration_param
    run = train_models(name, params, train, validation)
    assert len(run) > 1
    for model in run:
        shorter = fit_model(name, params | {iteration_param: model.iteration}, train, validation)
        assert hash_model(shorter) == hash_model(model)


def test_the_seed_changes_a_forest():
    train = make_mixed_table()
    ensembles = [
        fit_model("bagged_trees", {"n_estimators": 2}, train, seed=seed) for seed in (0, 1, -1)
    ]
    assert len(set(map(hash_model, ensembles))) == 3
