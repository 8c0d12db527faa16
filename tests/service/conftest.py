import pytest

from tests.processes import run_server


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def client(home):
    environment = {
        "CURVECAST_HOME": str(home),
        "CURVECAST_LIMITS__MAX_BYTES": "2000000",
        "CURVECAST_LEASE_SECONDS": "3",
    }
    with run_server(environment) as client:
        yield client


@pytest.fixture
def admin(client, home):
    """The headers that authenticate a request with the admin token."""
    return {"Authorization": f"Bearer {(home / 'admin-token').read_text().strip()}"}
