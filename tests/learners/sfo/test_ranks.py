import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from curvecast.learners.communicator import SingleProcessCommunicator
from tests.learners.sfo.exactness import compute_digests


@pytest.fixture(scope="module")
def single_process_digests():
    return compute_digests(SingleProcessCommunicator())


@pytest.mark.parametrize("n_ranks", [2, 3, 4])
def test_models_match_a_single_process(single_process_digests, n_ranks, pytestconfig):
    pytest.importorskip("mpi4py")
    program = [sys.executable, "-m", "mpi4py", "-m", "tests.learners.sfo.exactness"]
    output = subprocess.check_output(
        [Path(sys.executable).with_name("mpiexec"), "-n", str(n_ranks), *program],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"MPIR_CVAR_ENABLE_HEAVY_YIELD": "1"},
        timeout=300,
    )
    assert json.loads(output) == [single_process_digests] * n_ranks
