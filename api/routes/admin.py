"""Admin routes: measurement campaigns, selector versions and the deployment's status."""

from typing import Annotated
from uuid import UUID

from fastapi import APIRouter, Path
from pydantic import BaseModel, ConfigDict, Field

from curvecast.api.routes.jobs import JobResponse, SenderDep
from curvecast.api.service import ServiceDep
from curvecast.metastore import queries
from curvecast.metastore.models import Job, JobKind
from curvecast.metastore.queries import get_page
from curvecast.schemas.requests import MeasureSpec
from curvecast.selector.methods import DEFAULT_METHOD, SelectionMethod
from curvecast.services.retraining import (
    SelectorVersionInfo,
    activate_selector_version,
    list_selector_versions,
)

router = APIRouter(prefix="/admin", tags=["admin"])

_MAX_CAMPAIGNS = 20


class CampaignRequest(MeasureSpec):
    model_config = ConfigDict(json_schema_extra={"examples": [{"retrain": False}]})

    dataset_ids: list[UUID] | None = Field(
        default=None, description="Shared datasets, or your own. Default: all shared datasets."
    )
    retrain: bool = Field(default=False, description="Queue a retraining job on success.")


class RetrainRequest(BaseModel, extra="forbid"):
    method: SelectionMethod = DEFAULT_METHOD


class NodeLoad(BaseModel, from_attributes=True):
    name: str
    cores: int
    leased_cores: int


class LearnerCoverage(BaseModel, from_attributes=True):
    learner: str
    tables: int
    runs: int
    censored: int = Field(description="Runs that timed out, ran out of memory or failed.")


class TableShape(BaseModel, from_attributes=True):
    rows: int
    columns: int
    classes: int = Field(description="0 in regression.")


class Overview(BaseModel):
    workers: list[NodeLoad]
    learners: list[LearnerCoverage]
    shapes: list[TableShape] = Field(description="The shapes of the tables in the meta-store.")
    campaigns: list[JobResponse]


@router.post("/campaigns", status_code=202)
def start_campaign(
    sender: SenderDep, service: ServiceDep, request: CampaignRequest | None = None
) -> JobResponse:
    """Measure many datasets, with one low-priority job each. Stored runs are skipped."""
    request = request or CampaignRequest()
    ids = request.dataset_ids
    ids = service.artifacts.list_shared_dataset_ids() if ids is None else ids
    spec = MeasureSpec(**request.model_dump(exclude={"dataset_ids", "retrain"}))
    campaign = service.submitter.submit_campaign(sender, ids, spec, request.retrain)
    return JobResponse.model_validate(campaign)


@router.post("/retrain", status_code=202)
def start_retraining(
    sender: SenderDep, service: ServiceDep, request: RetrainRequest | None = None
) -> JobResponse:
    """Train a selector on the meta-store, and activate it if it is no worse than the active one."""
    method = (request or RetrainRequest()).method
    return JobResponse.model_validate(service.submitter.submit_retrain_job(sender, method))


@router.get("/selectors")
def get_selectors(service: ServiceDep) -> list[SelectorVersionInfo]:
    """List the selector versions, newest first."""
    return list_selector_versions(service.store).root


@router.post("/selectors/{version}/activate")
def activate_selector(
    version: Annotated[int, Path(ge=1)], service: ServiceDep
) -> SelectorVersionInfo:
    """Activate the selector `version` immediately, to roll back or forward."""
    return activate_selector_version(service.store, version)


@router.get("/overview")
def get_overview(service: ServiceDep) -> Overview:
    """Return the workers' load, the meta-store's coverage and the latest campaigns."""
    with service.store.read() as session:
        is_campaign = Job.kind == JobKind.CAMPAIGN
        campaigns, _ = get_page(session, Job, None, is_campaign, limit=_MAX_CAMPAIGNS, offset=0)
        fields = {
            "workers": queries.list_node_loads(session),
            "learners": queries.list_learner_coverage(session),
            "shapes": queries.list_table_shapes(session),
            "campaigns": campaigns,
        }
        return Overview.model_validate(fields)
