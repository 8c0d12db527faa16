import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

from curvecast.core.errors import Conflict, InvalidInput, LeaseLost, TooMany
from curvecast.metastore import jobs
from curvecast.metastore.models import Host, Job, JobKind, JobStatus, StoredDataset
from tests.metastore.records import make_dataset

LONG_LEASE, EXPIRED_LEASE = 600, -1


@pytest.fixture
def run_transaction(store):
    """Register a four-core node, and return a helper that calls a function in a transaction."""

    def call_in_transaction(function, *arguments):
        with store.write() as session:
            return function(session, *arguments)

    call_in_transaction(jobs.register_node, "node", 4, make_host(pace=1))
    return call_in_transaction


def make_host(pace):
    return Host(id=f"pace {pace}", processor="", cores=64, memory_gb=1, pace=pace)


def make_measure_job(cores=1, owner="local", **fields):
    return Job(kind=JobKind.MEASURE, owner=owner, cores=cores, spec={}, **fields)


def make_campaign_job(retrain=False):
    return Job(kind=JobKind.CAMPAIGN, owner="local", cores=1, spec={"retrain": retrain})


def get_status(run_transaction, job):
    return run_transaction(lambda session: session.get(Job, job.id).status)


def test_concurrent_workers_claim_each_job_once_and_never_oversubscribe(run_transaction):
    for _ in range(10):
        run_transaction(jobs.submit_job, make_measure_job())
    with ThreadPoolExecutor(8) as pool:
        claims = list(
            pool.map(lambda _: run_transaction(jobs.claim_job, "node", LONG_LEASE), range(16))
        )
    claimed = [job.id for job in claims if job]
    assert len(claimed) == len(set(claimed)) == 4
    assert not run_transaction(jobs.has_claimable_job)


def test_small_job_does_not_overtake_a_large_job_waiting_for_cores(run_transaction):
    run_transaction(jobs.submit_job, make_measure_job(1))
    running_job = run_transaction(jobs.claim_job, "node", LONG_LEASE)
    large_job = run_transaction(jobs.submit_job, make_measure_job(4))
    run_transaction(jobs.submit_job, make_measure_job(1))
    assert run_transaction(jobs.claim_job, "node", LONG_LEASE) is None
    run_transaction(jobs.finish_attempt, running_job.id, running_job.attempt, JobStatus.SUCCEEDED)
    assert run_transaction(jobs.claim_job, "node", LONG_LEASE).id == large_job.id


def test_attempt_with_a_reclaimed_lease_cannot_write(run_transaction, store):
    run_transaction(jobs.submit_job, make_measure_job())
    stale_job = run_transaction(jobs.claim_job, "node", EXPIRED_LEASE)
    run_transaction(jobs.reclaim_expired_jobs, 3)
    current_job = run_transaction(jobs.claim_job, "node", LONG_LEASE)
    run_transaction(jobs.reclaim_expired_jobs, 3)
    with pytest.raises(LeaseLost):
        run_transaction(jobs.finish_attempt, stale_job.id, stale_job.attempt, JobStatus.FAILED)
    fenced_store = store.add_guard(lambda session: jobs.check_lease(session, stale_job.id, 1))
    with pytest.raises(LeaseLost), fenced_store.write():
        pass
    run_transaction(jobs.finish_attempt, current_job.id, current_job.attempt, JobStatus.SUCCEEDED)
    assert get_status(run_transaction, current_job) is JobStatus.SUCCEEDED


def test_only_lost_attempts_count_towards_max_attempts(run_transaction):
    job = run_transaction(jobs.submit_job, make_measure_job())
    for _ in range(3):
        run_transaction(
            jobs.finish_attempt,
            job.id,
            run_transaction(jobs.claim_job, "node", LONG_LEASE).attempt,
            JobStatus.QUEUED,
        )
    for expected in (JobStatus.QUEUED, JobStatus.FAILED):
        run_transaction(jobs.claim_job, "node", EXPIRED_LEASE)
        run_transaction(jobs.reclaim_expired_jobs, 2)
        assert get_status(run_transaction, job) is expected


def test_user_job_precedes_a_campaign_which_ends_with_its_last_member(run_transaction):
    campaign = run_transaction(
        jobs.submit_job, make_campaign_job(), [make_measure_job(4), make_measure_job(4)]
    )
    user_job = run_transaction(jobs.submit_job, make_measure_job(4))
    order = []
    for final_status in (JobStatus.SUCCEEDED, JobStatus.FAILED, JobStatus.SUCCEEDED):
        job = run_transaction(jobs.claim_job, "node", LONG_LEASE)
        run_transaction(jobs.finish_attempt, job.id, job.attempt, final_status)
        order.append((job.id == user_job.id, get_status(run_transaction, campaign)))
    assert order == [(True, "queued"), (False, "running"), (False, "succeeded")]


def test_cancelled_campaign_ends_with_its_running_member(run_transaction):
    campaign = run_transaction(
        jobs.submit_job, make_campaign_job(), [make_measure_job(4) for _ in range(3)]
    )
    running_job = run_transaction(jobs.claim_job, "node", LONG_LEASE)
    run_transaction(jobs.cancel_job, campaign.id)
    assert run_transaction(
        jobs.renew_lease, running_job.id, running_job.attempt, LONG_LEASE
    ).cancel_requested
    assert get_status(run_transaction, campaign) is JobStatus.RUNNING
    run_transaction(jobs.finish_attempt, running_job.id, running_job.attempt, JobStatus.QUEUED)
    assert get_status(run_transaction, campaign) is JobStatus.CANCELLED
    assert run_transaction(jobs.claim_job, "node", LONG_LEASE) is None


def test_slowest_host_prefers_nodes_with_enough_cores(run_transaction):
    run_transaction(jobs.register_node, "small and slow", 2, make_host(pace=3))
    assert [run_transaction(jobs.get_slowest_host, cores).pace for cores in (2, 4, 99)] == [3, 1, 3]


def test_campaign_with_retrain_queues_one_retrain_job(run_transaction):
    campaign = run_transaction(
        jobs.submit_job, make_campaign_job(retrain=True), [make_measure_job(), make_measure_job()]
    )
    claimed = []
    while job := run_transaction(jobs.claim_job, "node", 60):
        claimed.append(job)
        run_transaction(jobs.finish_attempt, job.id, job.attempt, JobStatus.SUCCEEDED)
    assert [job.kind for job in claimed] == ["measure", "measure", "retrain"]
    result = run_transaction(lambda session: session.get_one(Job, campaign.id)).result
    assert result["retrain_job_id"] == str(claimed[-1].id)


def test_owners_are_scheduled_round_robin(run_transaction):
    for owner in "aaaabbc":
        run_transaction(jobs.submit_job, make_measure_job(4, owner))
    order = ""
    while job := run_transaction(jobs.claim_job, "node", LONG_LEASE):
        order += job.owner
        run_transaction(jobs.finish_attempt, job.id, job.attempt, JobStatus.SUCCEEDED)
        time.sleep(0.002)  # SQLite's clock counts milliseconds.
    assert order == "abcabaa"


def test_concurrent_submissions_with_one_idempotency_key_create_one_job(run_transaction):
    def submit_with_key(owner, digest="same"):
        return run_transaction(
            jobs.submit_job,
            make_measure_job(1, owner, idempotency_key="key", request_digest=digest),
        ).id

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(submit_with_key, "a" * 8))) == 1
    assert submit_with_key("b") != submit_with_key("a")
    with pytest.raises(Conflict):
        submit_with_key("a", digest="another")


def test_open_job_quota_applies_per_owner(run_transaction):
    first = run_transaction(jobs.submit_job, make_measure_job(1, "a"), (), 1)
    with pytest.raises(TooMany):
        run_transaction(jobs.submit_job, make_measure_job(1, "a"), (), 1)
    run_transaction(jobs.submit_job, make_measure_job(1, "b"), (), 1)
    run_transaction(jobs.cancel_job, first.id)
    run_transaction(jobs.submit_job, make_measure_job(1, "a"), (), 1)


def test_repeated_transient_error_fails_the_job_with_its_cause(run_transaction):
    job = run_transaction(jobs.submit_job, make_measure_job())
    for expected in (JobStatus.QUEUED, JobStatus.FAILED):
        attempt = run_transaction(jobs.claim_job, "node", LONG_LEASE).attempt
        retried_job = run_transaction(jobs.retry_job, job.id, attempt, "No space.", 2)
        assert retried_job.status is expected
    assert "No space." in retried_job.error


def add_dataset(store, **fields):
    with store.write() as session:
        session.add(dataset := make_dataset(**fields))
    return dataset.id


def test_releasing_a_dataset_cancels_only_its_campaign_jobs(run_transaction, store):
    dataset_id, other_id = add_dataset(store, owner="ada"), add_dataset(store, owner="ada")
    first = run_transaction(
        jobs.submit_job, make_campaign_job(), [make_measure_job(dataset_id=dataset_id)]
    )
    running_job = run_transaction(jobs.claim_job, "node", LONG_LEASE)
    members = [make_measure_job(dataset_id=dataset_id), make_measure_job(dataset_id=other_id)]
    run_transaction(jobs.submit_job, make_campaign_job(), members)
    own_job = run_transaction(jobs.submit_job, make_measure_job(1, "ada", dataset_id=dataset_id))
    with pytest.raises(Conflict, match=str(own_job.id)):
        run_transaction(jobs.release_dataset, dataset_id)
    assert get_status(run_transaction, running_job) is JobStatus.RUNNING

    run_transaction(jobs.cancel_job, own_job.id)
    run_transaction(jobs.release_dataset, dataset_id)
    statuses = [get_status(run_transaction, job) for job in (first, running_job, *members)]
    assert statuses == ["succeeded", "cancelled", "cancelled", "queued"]
    with pytest.raises(LeaseLost):
        run_transaction(jobs.check_lease, running_job.id, running_job.attempt)


@pytest.mark.parametrize(
    ("owner", "by_default", "is_accepted"),
    [("local", True, True), ("local", False, False), ("ada", True, False)],
)
def test_campaign_may_name_a_private_dataset_only_if_it_is_its_owners_default(
    owner, by_default, is_accepted, run_transaction, store
):
    dataset_id = add_dataset(store, owner=owner, private=True, private_by_default=by_default)
    with nullcontext() if is_accepted else pytest.raises(InvalidInput, match="is private"):
        run_transaction(
            jobs.submit_job, make_campaign_job(), [make_measure_job(dataset_id=dataset_id)]
        )
    assert run_transaction(jobs.get_row, StoredDataset, dataset_id).private is not is_accepted


@pytest.mark.parametrize(("owner", "is_quoted"), [("local", True), ("ada", False)])
def test_campaign_error_quotes_a_cell_only_to_its_owner(owner, is_quoted, run_transaction, store):
    member = make_measure_job(dataset_id=add_dataset(store, owner=owner))
    run_transaction(jobs.submit_job, make_campaign_job(), [member])
    attempt = run_transaction(jobs.claim_job, "node", LONG_LEASE).attempt
    outcome = JobStatus.FAILED, None, "The cell is zebra\0.", True
    job = run_transaction(jobs.finish_attempt, member.id, attempt, *outcome)
    assert ("zebra" in job.error) is is_quoted
