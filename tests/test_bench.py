"""The benchmarks take too long to run in the test suite, which only checks that they import."""

import importlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MODULES = sorted(
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in (ROOT / "bench").rglob("*.py")
)
# From the dependency groups `bench` and `spark`, and from the peers' environment.
OPTIONAL_PACKAGES = {"duckdb", "flaml", "torch", "optuna", "py4j", "pymfe", "pyspark"}


@pytest.mark.parametrize("module", MODULES)
def test_benchmark_module_imports(module):
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name not in OPTIONAL_PACKAGES:
            raise
        pytest.skip(f"needs {error.name}")
