import numpy as np
import pytest

from curvecast.core.limits import Limits
from curvecast.selector.fit import fit_selector
from curvecast.selector.meta_dataset import SplitRecord
from curvecast.selector.selector import Selector
from curvecast.services.description import describe_source
from curvecast.tabular.options import ReadOptions
from tests.selector.synthetic import BOOSTER, LINEAR, ROUNDS, compute_booster_seconds, make_run
from tests.tables import make_frame


@pytest.fixture(scope="session")
def make_meta_features():
    """A factory of meta-features with the given row count and probe losses."""
    template = describe_source(make_frame(), ReadOptions(), Limits()).meta_features

    def make_meta_features(rows, linear_loss, boosted_loss):
        probes = {
            name: linear_loss if "linear" in name else boosted_loss
            for name in template
            if name.startswith("probe_")
        }
        return template | probes | {"rows": rows}

    return make_meta_features


@pytest.fixture(scope="session")
def synthetic_meta_dataset(make_meta_features):
    """One split from each of 40 families, whose scores follow the probe losses."""
    rng, tables = np.random.default_rng(0), []
    for family in range(40):
        rows = int(10 ** rng.uniform(2, 6))
        linear, boosted = np.exp(rng.uniform(-4, -1.5, 2))
        noise = np.exp(0.05 * rng.normal(size=2))
        runs = [
            make_run(LINEAR, rows, noise[:1] * linear, lambda _, n=rows: np.array([1e-7 * n])),
            make_run(
                BOOSTER,
                rows,
                noise[1] * boosted + 0.3 / ROUNDS**2,
                lambda cores, n=rows: compute_booster_seconds(n, cores),
            ),
        ]
        tables.append(SplitRecord(str(family), make_meta_features(rows, linear, boosted), runs))
    return tables


@pytest.fixture(scope="session")
def selector(synthetic_meta_dataset):
    return Selector.from_bytes(fit_selector(synthetic_meta_dataset).to_bytes())
