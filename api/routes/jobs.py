"""Job routes: submission, progress, learning curves and cancellation."""

import asyncio
import logging
from collections.abc import AsyncIterator
from datetime import datetime
from typing import Annotated, Any, Literal
from uuid import UUID

from fastapi import APIRouter, Body, Depends, Header
from fastapi.concurrency import run_in_threadpool
from fastapi.openapi.models import Example
from fastapi.sse import EventSourceResponse
from pydantic import BaseModel, Field

from curvecast.api.access import Owner
from curvecast.api.schemas import DEFAULT_LIMIT, Limit, Offset, Page, ReadFields
from curvecast.api.service import ServiceDep
from curvecast.metastore import jobs
from curvecast.metastore.models import Job, JobKind, JobStatus, StoredModel
from curvecast.metastore.queries import get_page, get_row
from curvecast.schemas.reports import TrialSummary
from curvecast.schemas.requests import MeasureSpec, SearchSpec, TrainSpec
from curvecast.services.measuring.campaign import MeasuredCurve, read_curves
from curvecast.workers.submission import JobSpec, RequestIdentity

router = APIRouter(prefix="/jobs", tags=["jobs"])

logger = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 0.25
# Swagger UI sends an example as it is, so none of them sets an option.
_DATASET = {"dataset_id": "3fa85f64-5717-4562-b3fc-2c963f66afa6"}
_EXAMPLES = {
    kind: Example(value={"kind": kind, **_DATASET}) for kind in ("train", "search", "measure")
}


_IdempotencyKey = Annotated[
    str | None, Header(pattern=r"^[ -~]{1,200}$", description="A repeat returns the same job.")
]


class _DatasetFields(ReadFields):
    """A dataset, and read options that override those of its upload."""

    dataset_id: UUID


class MeasureRequest(_DatasetFields, MeasureSpec):
    kind: Literal["measure"]


class SearchRequest(_DatasetFields, SearchSpec):
    kind: Literal["search"]


class TrainRequest(_DatasetFields, TrainSpec):
    kind: Literal["train"]


_SPECS: dict[str, type[JobSpec]] = {
    "measure": MeasureSpec,
    "search": SearchSpec,
    "train": TrainSpec,
}
JobRequest = Annotated[
    MeasureRequest | SearchRequest | TrainRequest,
    Body(discriminator="kind", openapi_examples=_EXAMPLES),
]


class JobResponse(BaseModel, from_attributes=True):
    id: UUID
    kind: JobKind
    status: JobStatus
    dataset_id: UUID | None
    campaign_id: UUID | None
    cores: int
    done: int = Field(description="Completed runs, candidates or, for a campaign, tables.")
    total: int = Field(description="0 until it is known.")
    attempt: int
    cancel_requested: bool
    result: dict[str, Any] | None
    model_id: UUID | None = Field(description="Set if a `train` job succeeded or was cancelled.")
    error: str | None
    bad_input: bool = Field(description="The job failed because of invalid input.")
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None


class Curves(BaseModel):
    curves: list[MeasuredCurve] = Field(description="For `measure`: one per run and core count.")
    tried: list[TrialSummary] = Field(description="For `train`: measured and forecast curves.")


def _find_job(job_id: UUID, owner: Owner, service: ServiceDep) -> Job:
    with service.store.read() as session:
        return get_row(session, Job, job_id, owner)


async def _get_sender(owner: Owner, idempotency_key: _IdempotencyKey = None) -> RequestIdentity:
    return RequestIdentity(owner, idempotency_key)


JobDep = Annotated[Job, Depends(_find_job)]
SenderDep = Annotated[RequestIdentity, Depends(_get_sender)]


@router.post("", status_code=202)
def submit_job(request: JobRequest, sender: SenderDep, service: ServiceDep) -> JobResponse:
    """Queue a job that trains a model, searches hyper-parameters or measures learning curves."""
    fields = request.model_dump(exclude={"kind", *_DatasetFields.model_fields})
    spec, options = _SPECS[request.kind](**fields), request.dump_read_options()
    job = service.submitter.submit_dataset_job(sender, request.dataset_id, spec, options)
    logger.info("Job %s accepted.", job.id)
    return JobResponse.model_validate(job)


@router.get("")
def list_jobs(
    owner: Owner,
    service: ServiceDep,
    status: JobStatus | None = None,
    campaign_id: UUID | None = None,
    limit: Limit = DEFAULT_LIMIT,
    offset: Offset = 0,
) -> Page[JobResponse]:
    """List the caller's jobs, newest first, optionally filtered by `status` and `campaign_id`."""
    filters = ((Job.status, status), (Job.campaign_id, campaign_id))
    where = [column == value for column, value in filters if value is not None]
    with service.store.read() as session:
        rows, total = get_page(session, Job, owner, *where, limit=limit, offset=offset)
    return Page(items=[JobResponse.model_validate(row) for row in rows], total=total)


@router.get("/{job_id}")
def get_job(job: JobDep) -> JobResponse:
    """Return a job's status, progress and result."""
    return JobResponse.model_validate(job)


@router.get("/{job_id}/curves")
def get_curves(job: JobDep, service: ServiceDep) -> Curves:
    """Return the temporal learning curves measured so far."""
    with service.store.read() as session:
        model = job.model_id and session.get(StoredModel, job.model_id)
        trials = (model.report if model else job.result or {}).get("tried", [])
    return Curves(curves=read_curves(service.store, job.run_ids), tried=trials)


@router.get("/{job_id}/events", response_class=EventSourceResponse)
async def follow_job(job: JobDep, service: ServiceDep) -> AsyncIterator[JobResponse]:
    """Stream the job as a server-sent event on each change, until it finishes."""
    yield (previous := JobResponse.model_validate(job))
    while previous.finished_at is None:
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        job = await run_in_threadpool(_find_job, job.id, job.owner, service)
        if (current := JobResponse.model_validate(job)) != previous:
            yield (previous := current)


@router.post("/{job_id}/cancel", status_code=202)
def cancel_job(job_id: UUID, owner: Owner, service: ServiceDep) -> JobResponse:
    """Cancel a job or a campaign. Completed curves and the best model so far are retained."""
    with service.store.write() as session:
        return JobResponse.model_validate(jobs.cancel_job(session, job_id, owner))
