"""A cached kernel is recompiled when anything that it imports changes, and only then."""

import json
import re
import subprocess
import sys
from pathlib import Path

import curvecast
from curvecast.learners.registry import make_learner
from tests.learners.contract_support import fit_model, make_mixed_rows

DEPENDENCIES = """
from typing import NamedTuple
import numpy as np
from curvecast.core.jit import helper

CONSTANT = ATTRIBUTE = HELPER_CONSTANT = DEFAULT = {value}
TABLE = np.r_[np.zeros(1000), {value}, np.zeros(1000)]
Pair = NamedTuple("Pair", [("first", int), ("second", int)][:: 3 - 2 * {value}])

@helper
def get_literal():
    return {value}
"""
HELPERS = """
from curvecast.core.jit import helper
from dependencies import DEFAULT, HELPER_CONSTANT

@helper
def get_constant():
    return HELPER_CONSTANT

@helper
def get_default(value=DEFAULT):
    return value
"""
EXPRESSIONS = [
    "CONSTANT",
    "DERIVED - 1",
    "dependencies.ATTRIBUTE",
    "TABLE[1000]",
    "[CONSTANT for _ in range(1)][0]",
    "get_literal()",
    "get_constant()",
    "get_default()",
]
PROGRAM = """
import json
import dependencies
from curvecast.core.jit import kernel
from dependencies import CONSTANT, TABLE, Pair, get_literal
from helpers import get_constant, get_default

DERIVED = CONSTANT + 1
kernels = []
{kernels}
@kernel()
def get_first(pair: Pair):
    return pair.first

values = [function() for function in kernels] + [get_first(Pair(1, 2))]
compiled = sum(len(function.stats.cache_misses) for function in [*kernels, get_first])
print(json.dumps([values, compiled]))
"""
KERNEL = """
@kernels.append
@kernel()
def compute_{index}():
    return {expression}
"""


def run_python(*arguments):
    return json.loads(subprocess.check_output([sys.executable, "-B", *arguments]))


def test_a_kernel_follows_a_change_in_another_file_and_is_otherwise_cached(tmp_path):
    kernels = (KERNEL.format(index=i, expression=text) for i, text in enumerate(EXPRESSIONS))
    (program := tmp_path / "program.py").write_text(PROGRAM.format(kernels="".join(kernels)))
    (tmp_path / "helpers.py").write_text(HELPERS)
    kernel_count = len(EXPRESSIONS) + 1
    for value, compiled_count in [(1, kernel_count), (2, kernel_count), (2, 0)]:
        (tmp_path / "dependencies.py").write_text(DEPENDENCIES.format(value=value))
        assert run_python(program) == [[value] * kernel_count, compiled_count]


def test_no_module_uses_numbas_own_cache():
    paths = Path(curvecast.__file__).parent.rglob("*.py", recurse_symlinks=True)
    pattern = re.compile(r"\b(njit|jit|vectorize|guvectorize|cfunc)\(")
    assert [path.name for path in paths if pattern.search(path.read_text("utf-8"))] == ["jit.py"]


LOAD_KERNELS = """
import json, sys
from pathlib import Path
import numpy as np
from curvecast.models.reductions import load_model
from curvecast.selector.metafeatures import grower
from curvecast.learners.trees import bagged_trees, boosted_stumps, tree
from curvecast.learners.sfo import sfo_logistic

artifacts = {path.name: path.read_bytes() for path in Path(sys.argv[1]).iterdir()}
model = load_model("random_forest", {}, artifacts)
model.predict_proba(np.zeros((1, 5), np.float32))
print(json.dumps("numba.np.linalg" in sys.modules))
"""


def test_cached_kernels_load_without_the_compilers_registries(tmp_path):
    model = fit_model(make_learner("random_forest", {"n_estimators": 2}), make_mixed_rows())
    for name, content in model.to_artifacts().items():
        (tmp_path / name).write_bytes(content)
    # The first run may have to compile.
    assert any(not run_python("-c", LOAD_KERNELS, tmp_path) for _ in range(2))
