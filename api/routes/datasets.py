"""Dataset routes: tables that are stored for later recommendations and jobs."""

from datetime import datetime
from pathlib import PurePath
from typing import Annotated, Any
from uuid import UUID

from fastapi import APIRouter, Body, Form, UploadFile
from pydantic import BaseModel, Field

from curvecast.api.access import Owner
from curvecast.api.schemas import DEFAULT_LIMIT, Limit, Offset, Page, ReadFields, get_display_name
from curvecast.api.service import ServiceDep
from curvecast.core.limits import PilotTime
from curvecast.metastore.models import StoredDataset
from curvecast.metastore.queries import get_page
from curvecast.schemas.requests import PILOT_TIME_FIELD
from curvecast.schemas.tables import DatasetSummary, Description
from curvecast.tabular.options import ReadOptions

router = APIRouter(prefix="/datasets", tags=["datasets"])


class _UploadFields(BaseModel):
    file: UploadFile
    family: str | None = Field(
        default=None,
        max_length=200,
        pattern=r"^[^\x00]*$",
        description="Groups variants of the same data. Default: the file name.",
    )
    private: bool | None = Field(
        default=None,
        description="False lets campaigns and searches store the table's curves. True refuses all "
        "measuring. Default: private until you submit a `measure` job or `learn` for it.",
    )
    pilot_time: PilotTime | None = PILOT_TIME_FIELD


class DatasetForm(ReadFields, _UploadFields):
    pass


class DatasetListItem(BaseModel):
    id: UUID
    name: str
    family: str
    private: bool
    size_bytes: int
    created_at: datetime
    dataset: DatasetSummary


class DatasetDetail(Description, DatasetListItem):
    read_options: dict[str, Any]


@router.post("", status_code=201)
def upload_dataset(
    form: Annotated[DatasetForm, Form(media_type="multipart/form-data")],
    owner: Owner,
    service: ServiceDep,
) -> DatasetDetail:
    """Validate and store a table, with its pilot results. An unreadable table is rejected."""
    name, options = get_display_name(form.file), form.dump_read_options()
    with service.artifacts.receive_upload(form.file.file, name) as path:
        description = service.describe(path, ReadOptions(**options), form.pilot_time)
        dataset = StoredDataset(
            owner=owner,
            private=form.private is not False,
            private_by_default=form.private is None,
            name=name,
            family=form.family or PurePath(name).stem,
            read_options=options,
            description=description.model_dump(mode="json"),
        )
        dataset = service.artifacts.add_artifact(
            path, dataset, service.settings.quotas.stored_bytes
        )
    return DatasetDetail(**_get_fields(dataset))


@router.get("")
def list_datasets(
    owner: Owner, service: ServiceDep, limit: Limit = DEFAULT_LIMIT, offset: Offset = 0
) -> Page[DatasetListItem]:
    """List the caller's datasets, newest first."""
    with service.store.read() as session:
        rows, total = get_page(session, StoredDataset, owner, limit=limit, offset=offset)
    return Page(items=[DatasetListItem(**_get_fields(row)) for row in rows], total=total)


@router.get("/{dataset_id}")
def get_dataset(dataset_id: UUID, owner: Owner, service: ServiceDep) -> DatasetDetail:
    """Return a dataset with its description and read options."""
    return DatasetDetail(
        **_get_fields(service.artifacts.get_artifact(StoredDataset, dataset_id, owner))
    )


@router.put("/{dataset_id}/options")
def replace_options(
    dataset_id: UUID,
    fields: Annotated[ReadFields, Body(examples=[{"target": None}])],
    owner: Owner,
    service: ServiceDep,
) -> DatasetDetail:
    """Replace a dataset's read options, such as `target`, and describe its file again."""
    dataset = service.artifacts.get_artifact(StoredDataset, dataset_id, owner)
    options = fields.dump_read_options()
    path = service.artifacts.get_path(dataset)
    description = service.describe(path, ReadOptions(**options), pilot_time=None)
    dataset = service.artifacts.update_dataset_description(
        dataset_id, options, description.model_dump(mode="json")
    )
    return DatasetDetail(**_get_fields(dataset))


@router.delete("/{dataset_id}", status_code=204)
def delete_dataset(
    dataset_id: UUID, owner: Owner, service: ServiceDep, keep_models: bool = False
) -> None:
    """Delete the file and all that could reveal its rows, including models unless `keep_models`.

    If it was shared and measured, its name, shape and learning curves remain in the meta-store.
    Campaigns' jobs on it are cancelled.
    """
    service.artifacts.delete_dataset(dataset_id, owner, keep_models)


def _get_fields(dataset: StoredDataset) -> dict[str, Any]:
    return vars(dataset) | dataset.description
