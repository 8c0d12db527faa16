import fcntl
import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.snapshots import make_small_snapshot

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # Read when OpenMP is loaded.

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def corpus():
    """The directory of public tables, which is not part of the repository."""
    default_directory = Path(__file__).parents[2] / "shared" / "corpus"
    directory = Path(os.environ.get("CURVECAST_CORPUS", default_directory))
    if not directory.is_dir():
        pytest.skip("needs the corpus of public tables: set CURVECAST_CORPUS")
    return directory


@pytest.fixture(scope="session", autouse=True)
def _isolated_home(tmp_path_factory):
    """Isolate the tests from the developer's store and deployment."""
    os.environ["CURVECAST_SNAPSHOT"] = str(make_small_snapshot(tmp_path_factory.mktemp("snapshot")))
    os.environ["CURVECAST_HOME"] = str(tmp_path_factory.mktemp("home"))
    os.environ["CURVECAST_READER_PROCESSES"] = "1"  # Each takes seconds to start.
    for name in ("DATABASE_URL", "BROKER_URL", "DATA_DIR", "ADMIN_TOKEN", "MPI_HOSTS", "KEY"):
        os.environ.pop(f"CURVECAST_{name}", None)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.get_closest_marker("alone"))


@pytest.fixture(scope="module", autouse=True)
def _cpu_lock(request, tmp_path_factory):
    """Give a module marked `alone` exclusive use of the CPUs.

    Other modules run two at a time, and their ranks must yield: busy-waiting would starve them.
    """
    is_exclusive = request.node.get_closest_marker("alone")
    with (tmp_path_factory.getbasetemp().parent / "cores").open("a") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX if is_exclusive else fcntl.LOCK_SH)
        with pytest.MonkeyPatch.context() as patch:
            if not is_exclusive:
                patch.setenv("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1")
            yield


@pytest.fixture(scope="module", autouse=True)
def _collected_garbage():
    """Finalize what earlier modules left, whose warnings would fail an unrelated, strict test."""
    gc.collect()
