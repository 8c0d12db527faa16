"""One attempt at a job, run in this process, with a fault injected at an exact point."""

from threading import Event

import pytest
from sqlalchemy import select

from curvecast.core.errors import RanksKilled
from curvecast.core.settings import Settings
from curvecast.metastore import jobs
from curvecast.metastore.artifacts import ArtifactStore
from curvecast.metastore.bootstrap import open_store
from curvecast.metastore.models import Job, JobKind, JobStatus, Predictions, SelectorVersion
from curvecast.metastore.selectors import add_selector, list_selectors
from curvecast.workers import handlers
from curvecast.workers.attempt import run_attempt
from curvecast.workers.node import register_local_node
from tests.metastore.records import make_dataset
from tests.tables import write_table


@pytest.fixture
def settings(tmp_path):
    return Settings(home=tmp_path)


@pytest.fixture
def store(settings):
    return open_store(settings)


def run_job(store, settings, job, members=(), shutdown_event=None):
    """Submit `job` with `members`, run the first job that can be claimed, and return its row."""
    node_name = register_local_node(store, settings)
    with store.write() as session:
        jobs.submit_job(session, job, members)
        claimed_job = jobs.claim_job(session, node_name, lease_seconds=600)
    run_attempt(claimed_job, store, settings, shutdown_event or Event())
    with store.read() as session:
        return session.get_one(Job, claimed_job.id)


def test_deleting_a_dataset_just_after_a_run_leaves_no_predictions(store, settings, monkeypatch):
    artifact_store, measure_table = (
        ArtifactStore(store, settings.directories),
        handlers.measure_table,
    )
    path = write_table(settings.home / "table.csv")
    dataset = artifact_store.add_artifact(path, make_dataset(owner="ada"))

    def list_predictions():
        with store.read() as session:
            return session.scalars(select(Predictions.run_id)).all()

    def measure_and_delete(*arguments):
        for progress in measure_table(*arguments):
            stored_run_ids.extend(list_predictions())
            artifact_store.delete_dataset(dataset.id, "ada", keep_models=False)
            yield progress

    monkeypatch.setattr(handlers, "measure_table", measure_and_delete)
    options = {"cores": 1, "learners": ["lda", "tree"], "keep_predictions": True}
    spec, stored_run_ids = {"measure": options, "read_options": {}}, []
    member = Job(kind=JobKind.MEASURE, cores=1, dataset_id=dataset.id, spec=spec)
    campaign = Job(kind=JobKind.CAMPAIGN, owner="local", cores=1, spec={"retrain": False})
    assert run_job(store, settings, campaign, [member]).status is JobStatus.CANCELLED
    assert len(stored_run_ids) == 1
    assert list_predictions() == []


def test_ranks_killed_during_a_shutdown_do_not_count_as_a_lost_attempt(
    store, settings, monkeypatch
):
    shutdown_event = Event()

    def terminate_ranks(_context):
        shutdown_event.set()
        raise RanksKilled

    monkeypatch.setitem(handlers.JOB_HANDLERS, JobKind.RETRAIN, terminate_ranks)
    job = run_job(store, settings, jobs.make_retrain_job("local"), shutdown_event=shutdown_event)
    assert (job.status, job.lost_attempts) == (JobStatus.QUEUED, 0)


def test_retraining_cancelled_just_before_its_write_stores_no_selector(
    store, settings, monkeypatch
):
    def cancel_and_write(fenced_store, stop):
        with store.write() as session:
            jobs.cancel_job(session, job.id)
        with fenced_store.write() as session:
            add_selector(session, SelectorVersion(active=True, summary={}, archive=b""))

    monkeypatch.setattr(handlers, "retrain_selector", cancel_and_write)
    job = jobs.make_retrain_job("local")
    assert run_job(store, settings, job).status is JobStatus.CANCELLED
    with store.read() as session:
        assert len(list_selectors(session)) == 1
