import time
from threading import Event, Timer

import pytest

from curvecast.core.errors import StopRequested
from curvecast.core.settings import Settings
from curvecast.metastore.bootstrap import open_store
from curvecast.services.retraining import list_selector_versions, retrain_selector


@pytest.fixture
def store(tmp_path):
    return open_store(Settings(home=tmp_path))


def test_a_stop_ends_a_retraining_and_stores_nothing(store):
    stop, versions = Event(), list_selector_versions(store)
    Timer(0.5, stop.set).start()
    started_at = time.monotonic()
    with pytest.raises(StopRequested):
        retrain_selector(store, stop=stop)
    assert time.monotonic() - started_at < 1.5
    assert list_selector_versions(store) == versions


def test_a_retraining_that_is_not_stopped_stores_a_selector(store):
    report = retrain_selector(store, stop=Event())
    assert list_selector_versions(store).root[0].version == report.version == 2
