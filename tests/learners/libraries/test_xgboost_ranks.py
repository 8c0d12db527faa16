import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.learners.contract_support import (
    fit_model,
    iter_models,
    make_mixed_rows,
    make_short_learner,
)
from tests.learners.libraries.xgboost_ranks import get_sockets, make_sorted_rows


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    mpiexec = Path(sys.executable).with_name("mpiexec")
    program = ["-m", "mpi4py", "-m", "tests.learners.libraries.xgboost_ranks", directory]
    process = subprocess.run(
        [mpiexec, "-n", "2", sys.executable, *program],
        cwd=Path(__file__).parents[3],
        env=os.environ
        | {"CURVECAST_TRACKER_HOST": "127.0.0.1", "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1"},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout == ""
    assert process.stderr == ""
    return [dict(np.load(directory / f"{rank}.npz")) for rank in range(2)]


@pytest.mark.parametrize("case", ["sharded", "sampled", "zero_weight_shard"])
def test_every_rank_gets_the_same_model(ranks, case):
    assert_array_equal(ranks[0][case], ranks[1][case])


def test_the_ranks_learn_what_one_rank_learns_from_all_rows(ranks):
    single_rank = fit_model(make_short_learner("xgboost"), make_sorted_rows()).predict_proba(
        make_mixed_rows(seed=1).features
    )
    assert (
        np.abs(ranks[0]["sharded"] - single_rank).mean() < 0.03
    )  # Shards change the bins a little.
    assert_allclose(ranks[0]["zero_weight_shard"], single_rank, atol=1e-5)


def test_stopping_early_closes_the_sockets(ranks):
    for rank in ranks:
        assert rank["opened"] > 0
        assert rank["left_open"] == 0


def test_a_single_rank_opens_no_socket():
    before = get_sockets()
    for _ in iter_models(make_short_learner("xgboost"), make_mixed_rows()):
        assert get_sockets() <= before
