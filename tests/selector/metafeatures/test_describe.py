import math
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from curvecast.selector.metafeatures.describe import describe_rows
from curvecast.selector.metafeatures.probes import PROBES
from tests.selector.metafeatures.tables import (
    describe_dataset,
    make_blobs,
    make_dataset,
    split_rows,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

NUMERIC_GENERATORS = {
    "normal": lambda rng, n: rng.normal(size=n),
    "constant": lambda rng, n: np.full(n, 0.1),
    "missing": lambda rng, n: np.full(n, np.nan),
    "incomplete": lambda rng, n: np.where(rng.random(n) < 0.7, np.nan, rng.normal(size=n)),
    "huge": lambda rng, n: rng.choice([-3e38, 3e38, 0], n),
    "tiny": lambda rng, n: rng.choice([1e-45, 0], n),
}


@pytest.fixture(scope="module")
def keys():
    return list(describe_dataset(make_blobs(n_rows=40)))


def assert_well_formed(measures, keys):
    assert list(measures) == keys
    assert all(x is None or (type(x) is float and math.isfinite(x)) for x in measures.values())


@settings(max_examples=80)
@given(
    n_rows=st.integers(2, 40),
    kinds=st.lists(st.sampled_from([*NUMERIC_GENERATORS, 1, 2, 30_000]), min_size=1, max_size=4),
    n_classes=st.sampled_from([2, 3, 100]),
    weighted=st.booleans(),
    seed=st.integers(0, 999),
)
def test_any_table_gets_the_same_keys_and_no_nan(keys, n_rows, kinds, n_classes, weighted, seed):
    rng = np.random.default_rng(seed)
    columns = [
        NUMERIC_GENERATORS[k](rng, n_rows)
        if k in NUMERIC_GENERATORS
        else rng.integers(k, size=n_rows)
        for k in kinds
    ]
    levels = [0 if kind in NUMERIC_GENERATORS else kind for kind in kinds]
    weights = np.r_[1, rng.choice([0, 1e-9, 1, 1e6], n_rows - 1)] if weighted else None
    labels = rng.integers(n_classes, size=n_rows)
    rows = make_dataset(np.column_stack(columns), labels, levels, weights, n_classes)
    assert_well_formed(describe_dataset(rows), keys)


@pytest.mark.parametrize(
    ("n_rows", "n_columns", "n_classes", "n_levels"),
    [(400, 10_000, 2, 0), (400, 10_000, 2, 3), (20_000, 8, 1000, 0), (20_000, 8, 1000, 30_000)],
)
def test_extreme_shapes_are_probed(keys, n_rows, n_columns, n_classes, n_levels):
    rng = np.random.default_rng(0)
    labels = rng.integers(n_classes, size=n_rows)
    features = rng.integers(n_levels or 1000, size=(n_rows, n_columns))
    measures = describe_dataset(make_dataset(features, labels, [n_levels] * n_columns))
    assert_well_formed(measures, keys)
    assert all(measures[f"probe_{name}_auc_loss"] is not None for name in PROBES)


def test_without_validation_rows_only_the_scores_are_undefined(keys):
    rows = make_blobs(n_rows=60)
    measures = describe_rows(rows, rows.take(slice(0)), 60)
    assert_well_formed(measures, keys)
    assert all(measures[key] is None for key in keys if key.startswith(("probe_", "landmark_")))
    assert measures["kurtosis_mean"] == describe_dataset(rows)["kurtosis_mean"]


def test_result_is_deterministic_and_inputs_are_not_modified():
    rows = make_blobs(n_classes=8)
    for array in (rows.features, rows.labels):
        array.flags.writeable = False
    assert describe_rows(*split_rows(rows), 800) == describe_rows(*split_rows(rows), 800)


def test_importing_describe_loads_no_slow_library():
    code = "import sys, curvecast.selector.metafeatures.describe; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "curvecast.selector.metafeatures.probes" in loaded
    slow_modules = {"sklearn", "pandas", "scipy.stats", "lightgbm", "curvecast.learners.trees"}
    assert not slow_modules & set(loaded)


@pytest.mark.parametrize("module", ["metafeatures", "methods", "forecast_table"])
def test_modules_used_by_schemas_and_cli_import_no_numba_or_sklearn(module):
    code = f"import sys, curvecast.selector.{module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numba", "sklearn"} & set(loaded)
