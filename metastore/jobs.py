"""Job state transitions: admission, leases, retries, cancellation and campaigns.

SQL is the source of truth for jobs. A queue message only wakes a worker.
"""

from collections.abc import Sequence
from uuid import UUID

from sqlalchemy import ColumnElement, delete, func, select, update
from sqlalchemy.orm import Session

from curvecast.core.errors import Conflict, InvalidInput, LeaseLost, TooMany
from curvecast.metastore.base import Document, Now
from curvecast.metastore.measurements import save_host
from curvecast.metastore.models import Host, Job, JobKind, JobStatus, Node, StoredDataset
from curvecast.metastore.queries import get_row
from curvecast.metastore.store import acquire_lock

IS_OPEN = Job.status.in_([JobStatus.QUEUED, JobStatus.RUNNING])
_IS_CLAIMABLE = (Job.status == JobStatus.QUEUED) & (Job.kind != JobKind.CAMPAIGN)
_NODE_TIMEOUT_SECONDS = 600
_CAMPAIGN_PRIORITY = -1


def register_node(session: Session, name: str, cores: int, host: Host) -> None:
    """Insert or refresh the node `name`, which has `cores` cores on a machine of type `host`."""
    acquire_lock(session, "jobs")  # Before "measurements", or a cancellation could deadlock.
    save_host(session, host)
    now = _get_database_time(session)
    session.merge(Node(name=name, cores=cores, host_id=host.id, seen_at=now))


def get_slowest_host(session: Session, cores: int) -> Host | None:
    """Return the slowest host of the nodes with `cores` or more, or of all nodes if none has."""
    order = (Node.cores >= cores).desc(), Host.pace.desc()
    return session.scalar(select(Host).join(Node).order_by(*order).limit(1))


def make_retrain_job(owner: str, method: str | None = None) -> Job:
    """Return an unsaved job that retrains the selector with `method`, or with the default one."""
    spec = {"method": method} if method else {}
    return Job(kind=JobKind.RETRAIN, owner=owner, cores=1, spec=spec)


def submit_job(
    session: Session, job: Job, members: Sequence[Job] = (), max_open_jobs: int | None = None
) -> Job:
    """Queue `job` and return it, or return the job that already has its idempotency key.

    `members` are the jobs of a campaign, one per table. Their priority is low, so that a user's
    job never waits for a whole campaign. Raise `TooMany` if the owner has `max_open_jobs` open.
    """
    acquire_lock(session, "jobs")
    if (existing_job := _find_duplicate_job(session, job)) is not None:
        return existing_job
    max_cores = session.scalar(select(func.max(Node.cores)))
    if max_cores is not None and job.cores > max_cores:
        raise InvalidInput(f"`cores` is {job.cores}, but the largest worker has {max_cores}.")
    query = select(func.count(Job.id)).where(IS_OPEN).filter_by(owner=job.owner, campaign_id=None)
    if max_open_jobs is not None and session.scalars(query).one() >= max_open_jobs:
        raise TooMany(f"You have {max_open_jobs} jobs open, the maximum. Wait, or cancel a job.")
    _admit_dataset(session, job)
    job.total = len(members)
    session.add(job)
    session.flush()
    for member in members:
        member.owner, member.campaign_id, member.priority = job.owner, job.id, _CAMPAIGN_PRIORITY
        _admit_dataset(session, member)
        session.add(member)
    session.flush()
    return job


def _find_duplicate_job(session: Session, job: Job) -> Job | None:
    if job.idempotency_key is None:
        return None
    query = select(Job).filter_by(owner=job.owner, idempotency_key=job.idempotency_key)
    existing_job = session.scalar(query)
    if existing_job is not None and existing_job.request_digest != job.request_digest:
        raise Conflict(f"Another request used this Idempotency-Key for job {existing_job.id}.")
    return existing_job


def _admit_dataset(session: Session, job: Job) -> None:
    """Check that `job` may use its dataset. If the owner sends it to be measured, share it."""
    if job.dataset_id is None:
        return
    owner = job.owner if job.campaign_id is None else None
    dataset = get_row(session, StoredDataset, job.dataset_id, owner, for_update=True)
    if dataset.private and (job.kind is JobKind.MEASURE or job.spec.get("train", {}).get("learn")):
        if not (dataset.private_by_default and dataset.owner == job.owner):
            raise InvalidInput(
                f"Dataset {dataset.id} is private, so its curves cannot be stored. Its owner can "
                "upload it again with `private=false`."
            )
        dataset.private = dataset.private_by_default = False


def release_dataset(session: Session, dataset_id: UUID, owner: str | None = None) -> StoredDataset:
    """Lock and return a dataset to change or delete, and cancel the campaigns' jobs on it.

    A running one ends at once too. That revokes its lease, so it can store nothing more. Raise
    `Conflict` if a job that the owner submitted is open.
    """
    acquire_lock(session, "jobs")
    dataset = get_row(session, StoredDataset, dataset_id, owner, for_update=True)
    open_jobs = select(Job).where(IS_OPEN).filter_by(dataset_id=dataset_id)
    if job := session.scalar(open_jobs.filter_by(campaign_id=None).limit(1)):
        raise Conflict(f"Job {job.id} still needs this dataset. Cancel it or wait for it to end.")
    for member in session.scalars(open_jobs.with_for_update()).all():
        member.cancel_requested = True
        _set_status(session, member, JobStatus.CANCELLED)
    return dataset


def claim_job(session: Session, node_name: str, lease_seconds: float) -> Job | None:
    """Lease the next job for `node_name`, or return None if none fits its free cores."""
    acquire_lock(session, "jobs")
    node = session.get(Node, node_name)
    job = None if node is None else _find_next_job(session, node)
    if job is not None:
        now = _get_database_time(session)
        job.status, job.node = JobStatus.RUNNING, node_name
        job.attempt += 1
        job.started_at = job.started_at or now
        job.lease_ends_at = now + lease_seconds
        _update_campaign(session, job)
    return job


def has_claimable_job(session: Session) -> bool:
    """Return whether any node could start a job now."""
    return any(_find_next_job(session, node) for node in session.scalars(select(Node)).all())


def check_lease(session: Session, job_id: UUID, attempt: int) -> Job:
    """Lock and return the job's row. Raise `LeaseLost` unless `attempt` still holds the lease."""
    job = get_row(session, Job, job_id, for_update=True)
    if job.status is not JobStatus.RUNNING or job.attempt != attempt:
        raise LeaseLost
    return job


def renew_lease(session: Session, job_id: UUID, attempt: int, lease_seconds: float) -> Job:
    """Extend the lease of `attempt` to `lease_seconds` from now, and return the job."""
    job = check_lease(session, job_id, attempt)
    job.lease_ends_at = _get_database_time(session) + lease_seconds
    return job


def finish_attempt(
    session: Session,
    job_id: UUID,
    attempt: int,
    status: JobStatus,
    result: Document | None = None,
    error: str | None = None,
    bad_input: bool = False,
) -> Job:
    """End `attempt` with `status`. QUEUED requeues the job without counting a lost attempt."""
    acquire_lock(session, "jobs")
    job = check_lease(session, job_id, attempt)
    job.result, job.bad_input = result or job.result, bad_input
    if bad_input and job.campaign_id is not None:
        # The cause may quote a cell, which only the dataset's owner may see.
        is_own_dataset = session.get_one(StoredDataset, job.dataset_id).owner == job.owner
        error = error if is_own_dataset else "The table cannot be measured with these options."
    _set_status(session, job, JobStatus.CANCELLED if job.cancel_requested else status, error)
    return job


def retry_job(session: Session, job_id: UUID, attempt: int, cause: str, max_attempts: int) -> Job:
    """Requeue a job after a transient error, or fail it with `cause` at `max_attempts`."""
    acquire_lock(session, "jobs")
    job = check_lease(session, job_id, attempt)
    _record_lost_attempt(session, job, cause, max_attempts)
    return job


def cancel_job(session: Session, job_id: UUID, owner: str | None = None) -> Job:
    """Cancel a job and its members: queued ones at once, running ones when their worker stops."""
    acquire_lock(session, "jobs")
    job = get_row(session, Job, job_id, owner, for_update=True)
    is_affected = (Job.id == job_id) | (Job.campaign_id == job_id)
    session.execute(update(Job).where(is_affected, IS_OPEN).values(cancel_requested=True))
    for queued_job in session.scalars(select(Job).where(is_affected, _IS_CLAIMABLE)).all():
        _set_status(session, queued_job, JobStatus.CANCELLED)
    return job


def reclaim_expired_jobs(session: Session, max_attempts: int) -> None:
    """Retry the jobs whose leases have expired, and delete the nodes with no recent heartbeat."""
    acquire_lock(session, "jobs")
    expired = select(Job).where(Job.status == JobStatus.RUNNING, Job.lease_ends_at < Now())
    # A worker that froze inside a transaction still locks its row, and must not block the sweep.
    for job in session.scalars(expired.with_for_update(skip_locked=True)).all():
        _record_lost_attempt(session, job, "Its worker died or froze.", max_attempts)
    session.execute(delete(Node).where(Node.seen_at < Now() - _NODE_TIMEOUT_SECONDS))


def _record_lost_attempt(session: Session, job: Job, cause: str, max_attempts: int) -> None:
    job.lost_attempts += 1
    if job.cancel_requested:
        _set_status(session, job, JobStatus.CANCELLED)
    elif job.lost_attempts >= max_attempts:
        error = f"{cause} That was the last of {max_attempts} attempts."
        _set_status(session, job, JobStatus.FAILED, error)
    else:
        _set_status(session, job, JobStatus.QUEUED)


def _find_next_job(session: Session, node: Node) -> Job | None:
    """Return the job that `node` can start now: by priority, then round-robin over owners."""
    fits_node = _IS_CLAIMABLE & (Job.cores <= node.cores)
    top_priority = session.scalar(select(func.max(Job.priority)).where(fits_node))
    has_top_priority = Job.priority == top_priority

    def get_last_start_time(owner: str) -> float:
        query = select(func.max(Job.started_at)).where(Job.owner == owner, has_top_priority)
        return session.scalar(query) or 0

    owner_query = select(Job.owner).where(fits_node, has_top_priority).group_by(Job.owner)
    owners = session.scalars(owner_query.order_by(func.min(Job.created_at))).all()
    if not owners:
        return None
    next_owner = min(owners, key=get_last_start_time)
    job_query = select(Job).where(fits_node, has_top_priority, Job.owner == next_owner)
    job = session.scalar(job_query.order_by(Job.created_at).limit(1))
    # Smaller jobs do not overtake one that waits for cores, which could otherwise starve.
    runs_on_node = (Job.status == JobStatus.RUNNING) & (Job.node == node.name)
    leased_cores = session.scalar(select(func.sum(Job.cores)).where(runs_on_node)) or 0
    return job if job is not None and leased_cores + job.cores <= node.cores else None


def _set_status(session: Session, job: Job, status: JobStatus, error: str | None = None) -> None:
    job.status, job.error = status, error and error.replace("\0", "\\0")  # PostgreSQL has no NUL.
    job.node = job.lease_ends_at = None
    if status is not JobStatus.QUEUED:
        job.finished_at = _get_database_time(session)
    _update_campaign(session, job)


def _update_campaign(session: Session, member: Job) -> None:
    """Update the progress and status of the campaign of `member`, if it has one."""
    if member.campaign_id is None:
        return
    campaign = session.get_one(Job, member.campaign_id)

    def count_members(condition: ColumnElement[bool]) -> int:
        query = select(func.count()).where(Job.campaign_id == campaign.id, condition)
        return session.scalars(query).one()

    failed_count = count_members(Job.status == JobStatus.FAILED)
    campaign.done = campaign.total - count_members(IS_OPEN)
    campaign.result = {"failed_tables": failed_count}
    campaign.started_at = campaign.started_at or member.started_at
    if campaign.done < campaign.total:
        campaign.status = JobStatus.RUNNING if campaign.started_at else JobStatus.QUEUED
    elif campaign.cancel_requested:
        _set_status(session, campaign, JobStatus.CANCELLED)
    elif failed_count == campaign.total:
        _set_status(session, campaign, JobStatus.FAILED, "Every table failed. See the member jobs.")
    else:
        _set_status(session, campaign, JobStatus.SUCCEEDED)
        if campaign.spec["retrain"]:
            session.add(retrain_job := make_retrain_job(campaign.owner))
            session.flush()
            campaign.result = campaign.result | {"retrain_job_id": str(retrain_job.id)}


def _get_database_time(session: Session) -> float:
    return session.scalars(select(Now())).one()
