"""Routes that keep no model: descriptions, recommendations and budget plans."""

from typing import Annotated, Self
from uuid import UUID

from fastapi import APIRouter, Form, UploadFile
from pydantic import BaseModel, Field, model_validator

from curvecast.api.access import Owner
from curvecast.api.schemas import ReadFields, get_display_name
from curvecast.api.service import Service, ServiceDep
from curvecast.automl.pilots import PILOTS_VERSION
from curvecast.metastore.models import StoredDataset
from curvecast.schemas.forecasts import Plan, Recommendation
from curvecast.schemas.requests import Budget, PlanBudget
from curvecast.schemas.tables import Description
from curvecast.selector.metafeatures import META_FEATURES_VERSION
from curvecast.services.recommendation import ForecastRequest, build_plan, build_recommendation
from curvecast.tabular.options import ReadOptions

router = APIRouter(tags=["recommendations"])

_MULTIPART = Form(media_type="multipart/form-data")


class _TableSource(BaseModel):
    file: UploadFile | None = Field(default=None, description="The table. It is not stored.")
    dataset_id: UUID | None = Field(default=None, description="An alternative to `file`.")

    @model_validator(mode="after")
    def _check_one_source(self) -> Self:
        if (self.file is None) == (self.dataset_id is None):
            raise ValueError("Send either a `file` or a `dataset_id`")
        return self


class TableForm(ReadFields, _TableSource):
    pass


class RecommendationForm(ReadFields, Budget, _TableSource, frozen=True):
    pass


class PlanForm(ReadFields, PlanBudget, _TableSource, frozen=True):
    pass


@router.post("/descriptions")
def create_description(
    form: Annotated[TableForm, _MULTIPART], owner: Owner, service: ServiceDep
) -> Description:
    """Return a table's inferred columns and its meta-features."""
    return _describe_table(form, owner, service, pilot_time=0)[0]


@router.post("/recommendations")
def create_recommendation(
    form: Annotated[RecommendationForm, _MULTIPART], owner: Owner, service: ServiceDep
) -> Recommendation:
    """Rank the candidates for a table, with forecasts of score against time."""
    description, name, options = _describe_table(form, owner, service, form.pilot_time)
    request = ForecastRequest(description, form, name, options)
    return build_recommendation(request, service.get_forecaster(form.cores))


@router.post("/plans")
def create_plan(form: Annotated[PlanForm, _MULTIPART], owner: Owner, service: ServiceDep) -> Plan:
    """Forecast the best score for each budget up to `cores` and `time_limit`."""
    description, name, options = _describe_table(form, owner, service, form.pilot_time)
    request = ForecastRequest(description, form, name, options)
    return build_plan(request, service.get_forecaster(form.cores), form.target_score)


def _describe_table(
    form: RecommendationForm | PlanForm | TableForm,
    owner: str,
    service: Service,
    pilot_time: float | None,
) -> tuple[Description, str, ReadOptions]:
    """Return the description, name and read options of the table that `form` refers to."""
    overrides = form.dump_read_options()
    if form.file is not None:
        name, options = get_display_name(form.file), ReadOptions(**overrides)
        with service.artifacts.receive_upload(form.file.file, name) as path:
            return service.describe(path, options, pilot_time), name, options
    assert form.dataset_id is not None
    dataset = service.artifacts.get_artifact(StoredDataset, form.dataset_id, owner)
    options = ReadOptions(**dataset.read_options | overrides)
    description = Description.model_validate(dataset.description)
    is_stale = (
        description.meta_features_version != META_FEATURES_VERSION
        or not description.baseline_scores
        or (pilot_time is None and description.pilots_version != PILOTS_VERSION)
    )
    has_overrides = options != ReadOptions(**dataset.read_options)
    if is_stale or has_overrides or pilot_time:
        description = service.describe(service.artifacts.get_path(dataset), options, pilot_time)
        if not (has_overrides or pilot_time):
            service.artifacts.refresh_dataset_description(
                dataset, description.model_dump(mode="json")
            )
    elif pilot_time == 0:
        description = description.model_copy(update={"pilots": {}, "pilots_version": None})
    return description, dataset.name, options
