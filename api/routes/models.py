"""Model routes: files, reports and predictions."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from datetime import datetime
from typing import Annotated, Any, Literal
from uuid import UUID

from fastapi import APIRouter, Depends, Header, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, HTMLResponse, JSONResponse, StreamingResponse
from pydantic import BaseModel, Field, ValidationError
from starlette.datastructures import UploadFile

from curvecast.api.access import Owner
from curvecast.api.body_limit import get_form_limits
from curvecast.api.schemas import DEFAULT_LIMIT, Limit, Offset, Page, ReadFields
from curvecast.api.service import Service, ServiceDep
from curvecast.core.errors import InvalidInput
from curvecast.metastore.models import StoredModel
from curvecast.metastore.queries import get_page
from curvecast.schemas.reports import TrainingReport
from curvecast.tabular.options import ReadOptions

router = APIRouter(prefix="/models", tags=["models"])

_REPORT_HEADERS = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'"}
_WARNINGS_HEADER = "Curvecast-Warnings"
_MAX_WARNINGS_BYTES = 3000  # By default, nginx buffers 4 kB of response headers.
_WARNINGS_SCHEMA = {
    "description": "With CSV, any warnings as a JSON array of strings.",
    "schema": {"type": "string"},
}


class ModelResponse(BaseModel, from_attributes=True):
    id: UUID
    name: str = Field(description="The dataset's name.")
    dataset_id: UUID | None
    job_id: UUID
    size_bytes: int
    summary: dict[str, Any] = Field(description="The main fields of the training report.")
    created_at: datetime


class _PredictionFields(ReadFields):
    keep: list[str] = Field(default=[], description="Columns to copy to the output, such as ids.")
    interval: float | None = Field(
        default=None, description="In regression, add bounds that hold this fraction of the values."
    )


class JsonRows(_PredictionFields):
    rows: list[dict[str, float | int | str | bool | None]] = Field(min_length=1)


class PredictionsResponse(BaseModel):
    predictions: list[dict[str, float | int | str | bool | None]] = Field(
        description="For each row: the `keep` columns, `prediction`, and `probability_<label>` "
        "or, with `interval`, `prediction_low` and `prediction_high`."
    )
    warnings: list[str] = Field(description="How the rows differ from the training table.")


def _make_body_schema(model: type[BaseModel], **extra_fields: Any) -> dict[str, Any]:
    """Return an inline schema of the fields of `model` that apply to unlabelled rows.

    Those fields contain no `$ref`, which `openapi_extra` could not resolve.
    """
    fields = model.model_json_schema()["properties"]
    names = ("rows", "keep", "interval", *ReadOptions.FORMAT_OPTIONS)
    properties = extra_fields | {name: fields[name] for name in names if name in fields}
    required = [*extra_fields] or ["rows"]
    return {"schema": {"type": "object", "properties": properties, "required": required}}


_FILE_SCHEMA = {"type": "string", "format": "binary"}
_PREDICTION_BODIES = {
    # Without an example, Swagger UI would prefill every option.
    "application/json": _make_body_schema(JsonRows) | {"example": {"rows": [{"column": 1}]}},
    "multipart/form-data": _make_body_schema(_PredictionFields, file=_FILE_SCHEMA),
}


def _find_model(model_id: UUID, owner: Owner, service: ServiceDep) -> StoredModel:
    return service.artifacts.get_artifact(StoredModel, model_id, owner)


ModelDep = Annotated[StoredModel, Depends(_find_model)]


@router.get("")
def list_models(
    owner: Owner, service: ServiceDep, limit: Limit = DEFAULT_LIMIT, offset: Offset = 0
) -> Page[ModelResponse]:
    """List the caller's models, newest first."""
    with service.store.read() as session:
        rows, total = get_page(session, StoredModel, owner, limit=limit, offset=offset)
    return Page(items=list(map(ModelResponse.model_validate, rows)), total=total)


@router.get("/{model_id}")
def get_model(model: ModelDep) -> ModelResponse:
    """Return a model's metadata."""
    return ModelResponse.model_validate(model)


@router.delete("/{model_id}", status_code=204)
def delete_model(model_id: UUID, owner: Owner, service: ServiceDep) -> None:
    """Delete a model and its file."""
    service.artifacts.delete_model(model_id, owner)


@router.get(
    "/{model_id}/file",
    response_class=FileResponse,
    responses={200: {"content": {"application/zip": {}}}},
)
def get_file(model: ModelDep, service: ServiceDep) -> FileResponse:
    """Download the model file, for `curvecast predict` and `curvecast.load`."""
    path, name = service.artifacts.get_path(model), f"{model.id}.curvecast"
    return FileResponse(path, media_type="application/zip", filename=name)


@router.get(
    "/{model_id}/report", responses={200: {"model": TrainingReport, "content": {"text/html": {}}}}
)
def get_report(
    model: ModelDep,
    service: ServiceDep,
    format: Literal["json", "html"] | None = None,
    accept: Annotated[str, Header(include_in_schema=False)] = "",
) -> Response:
    """Return the training report as JSON, or as standalone HTML if `format` or `Accept` asks."""
    with service.store.read() as session:
        report = session.merge(model, load=False).report
    if format == "html" or (format is None and "text/html" in accept):
        return HTMLResponse(service.readers.render_report(report), headers=_REPORT_HEADERS)
    return JSONResponse(report)


@router.post(
    "/{model_id}/predictions",
    responses={
        200: {
            "model": PredictionsResponse,
            "content": {"text/csv": {}},
            "headers": {_WARNINGS_HEADER: _WARNINGS_SCHEMA},
        }
    },
    openapi_extra={"requestBody": {"required": True, "content": _PREDICTION_BODIES}},
)
async def predict(
    request: Request,
    model: ModelDep,
    service: ServiceDep,
    interval: Annotated[float | None, Query(description="For a bare list of rows.")] = None,
) -> Response:
    """Return CSV for a `file` and JSON for `rows`, unless `Accept` requests the other format."""
    accept, defaults = request.headers.get("accept", ""), {"interval": interval}
    try:
        if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
            body = _parse_json_body(await request.body())
            fields = JsonRows.model_validate(defaults | body if isinstance(body, dict) else body)
            as_csv = "text/csv" in accept
            return await run_in_threadpool(_predict, service, model, fields.rows, fields, as_csv)
        async with request.form(**get_form_limits(service.settings.limits)) as form:
            if not isinstance(file := form.get("file"), UploadFile):
                raise InvalidInput("`file` is required.")
            values = {name: value for name, value in form.items() if name != "file" and value}
            keep = [name for name in form.getlist("keep") if name]
            options = _PredictionFields.model_validate(defaults | values | {"keep": keep})
            as_csv = "application/json" not in accept
            return await run_in_threadpool(_predict, service, model, file, options, as_csv)
    except ValidationError as error:
        raise RequestValidationError(error.errors()) from None


def _parse_json_body(body: bytes) -> object:
    try:
        value = json.loads(body)
    except ValueError as error:
        raise InvalidInput(f"Send a multipart `file`, or JSON with `rows`: {error}.") from None
    return {"rows": value} if isinstance(value, list) else value


def _predict(
    service: Service, model: StoredModel, rows: Any, fields: _PredictionFields, as_csv: bool
) -> Response:
    artifacts, options = service.artifacts, ReadOptions(**fields.dump_read_options())
    with ExitStack() as stack:
        if isinstance(rows, UploadFile):
            rows = stack.enter_context(artifacts.receive_upload(rows.file, rows.filename or ""))
        csv_path = (
            stack.enter_context(artifacts.create_temporary_path("out.csv")) if as_csv else None
        )
        result = service.readers.predict(
            artifacts.get_path(model), rows, options, fields.keep, fields.interval, csv_path
        )
        if csv_path is None:
            return Response(result.json_body, media_type="application/json")
        csv_file = csv_path.open("rb")  # An open file remains readable after it is unlinked.

    def iter_chunks() -> Iterator[bytes]:
        with csv_file:
            yield from iter(lambda: csv_file.read(1 << 20), b"")

    headers = {"Content-Disposition": 'attachment; filename="predictions.csv"'}
    if result.warnings:
        headers[_WARNINGS_HEADER] = _format_warnings_header(result.warnings)
    return StreamingResponse(iter_chunks(), media_type="text/csv", headers=headers)


def _format_warnings_header(warnings: list[str]) -> str:
    """Return as many of `warnings` as fit in a header, as a JSON array in printable ASCII."""
    for count in range(len(warnings), -1, -1):
        n_omitted = len(warnings) - count
        omitted = [f"Warnings omitted: {n_omitted}. Request JSON to get them."] * bool(n_omitted)
        if len(header := json.dumps(warnings[:count] + omitted)) <= _MAX_WARNINGS_BYTES:
            break
    return header
