"""The backend that runs on a server. It deletes its tables and models there afterwards."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

import httpx
from pydantic import BaseModel

from curvecast.core.errors import (
    Conflict,
    InvalidInput,
    NotFound,
    TooLarge,
    TooMany,
    TrainingFailed,
)
from curvecast.core.files import open_output_file
from curvecast.schemas.forecasts import Plan, Recommendation
from curvecast.schemas.reports import SearchReport, TrainingReport
from curvecast.schemas.requests import Budget, PlanBudget, SearchSpec, TrainSpec
from curvecast.schemas.tables import Description
from curvecast.sdk.backend import OnStatus, TableInput, format_search_status
from curvecast.tabular.sources.frames import write_parquet

_ERRORS_BY_STATUS: dict[int, type[Exception]] = {
    **dict.fromkeys((400, 422), InvalidInput),
    **dict.fromkeys((401, 403), PermissionError),
    404: NotFound,
    409: Conflict,
    413: TooLarge,
    429: TooMany,
}
_POLL_INTERVAL_SECONDS = 0.2
# A job survives a restart of the server, so polling must too.
_RETRY_TIMEOUT_SECONDS = 120


class HttpBackend:
    """Implements `Backend` on the server at `url`. The API `key` defaults to CURVECAST_KEY."""

    def __init__(self, url: str, key: str | None = None) -> None:
        if not url.lower().startswith(("http://", "https://")):
            raise InvalidInput("The server URL must start with http:// or https://.")
        key = key or os.environ.get("CURVECAST_KEY")
        try:
            self._http = httpx.Client(
                base_url=f"{url.rstrip('/')}/v1",
                headers={"Authorization": f"Bearer {key.strip()}"} if key else {},
                timeout=httpx.Timeout(None, connect=10),  # Reading a large table has no time bound.
            )
        except httpx.InvalidURL as error:
            raise InvalidInput(f"The server URL is not valid: {error}.") from None

    def close(self) -> None:
        self._http.close()

    def describe(self, source: TableInput) -> Description:
        return Description.model_validate(self._upload("descriptions", source))

    def recommend(self, source: TableInput, budget: Budget) -> Recommendation:
        return Recommendation.model_validate(self._upload("recommendations", source, budget))

    def plan(self, source: TableInput, budget: PlanBudget) -> Plan:
        return Plan.model_validate(self._upload("plans", source, budget))

    def search(self, source: TableInput, spec: SearchSpec, on_status: OnStatus) -> SearchReport:
        with self._run_job("search", source, spec, on_status) as job:
            return SearchReport.model_validate(job["result"])

    def train(
        self, source: TableInput, spec: TrainSpec, model_path: Path, on_status: OnStatus
    ) -> TrainingReport:
        with self._run_job("train", source, spec, on_status) as job:
            route = f"models/{job['model_id']}"
            with (
                self._stream("GET", f"{route}/file") as response,
                open_output_file(model_path, source.table) as file,
            ):
                file.writelines(response.iter_bytes())
            return TrainingReport.model_validate(self._request("GET", f"{route}/report"))

    @contextmanager
    def _run_job(
        self, kind: str, source: TableInput, spec: BaseModel, on_status: OnStatus
    ) -> Iterator[dict[str, Any]]:
        """Upload `source`, run a job of `kind`, yield the finished job, and delete the dataset.

        An interrupt cancels the job, and is raised again only if the job has no result.
        """
        on_status("Uploading")
        body = spec.model_dump(mode="json", exclude_unset=True)
        dataset = self._upload("datasets", source, private=not body.get("learn"), pilot_time=0)
        dataset_id = dataset["id"]
        body |= {"kind": kind, "dataset_id": dataset_id}
        headers = {"Idempotency-Key": uuid4().hex}
        try:
            try:
                job = self._request_with_retry("POST", "jobs", json=body, headers=headers)
                job = self._wait_for_job(job, on_status)
            except KeyboardInterrupt:
                # The repeated request returns the same job, even if its first response was lost.
                job_id = self._request("POST", "jobs", json=body, headers=headers)["id"]
                job = self._wait_for_job(self._request("POST", f"jobs/{job_id}/cancel"), on_status)
            if job["status"] == "failed":
                raise (InvalidInput if job["bad_input"] else TrainingFailed)(job["error"])
            if not job["model_id" if kind == "train" else "result"]:
                raise KeyboardInterrupt
        except BaseException:
            with suppress(InvalidInput, OSError):
                self._request("DELETE", f"datasets/{dataset_id}")
            raise
        yield job  # If downloading the result fails, it stays on the server.
        self._request("DELETE", f"datasets/{dataset_id}")

    def _wait_for_job(self, job: dict[str, Any], on_status: OnStatus) -> dict[str, Any]:
        while job["finished_at"] is None:
            if job["kind"] == "search" and job["result"]:
                on_status(format_search_status(SearchReport.model_validate(job["result"])))
            else:
                on_status(f"{job['status'].capitalize()}: {job['done']} tried")
            time.sleep(_POLL_INTERVAL_SECONDS)
            job = self._request_with_retry("GET", f"jobs/{job['id']}")
        return job

    def _upload(
        self, route: str, source: TableInput, budget: BaseModel | None = None, **fields: Any
    ) -> Any:
        """Post `source`, `budget` and `fields` to `route` as a form, and return the response."""
        fields |= source.options.model_dump(mode="json", exclude_defaults=True)
        if source.options.missing_values is not None:  # A form cannot hold an empty list.
            fields["missing_values"] = source.options.format_missing_values()
        fields |= budget.model_dump(mode="json", exclude_none=True) if budget else {}
        form = {name: json.dumps(v) if isinstance(v, dict) else v for name, v in fields.items()}
        with TemporaryDirectory() as directory:
            path = source.table
            if not isinstance(path, Path):
                write_parquet(source.table, path := Path(directory, source.file_name))
            elif not path.is_file():
                raise InvalidInput(f"{str(path)!r} does not exist. Give the path of a table.")
            with path.open("rb") as file:
                return self._request("POST", route, data=form, files={"file": (path.name, file)})

    def _request_with_retry(self, method: str, route: str, **request_options: Any) -> Any:
        """Send an idempotent request, and retry it for `_RETRY_TIMEOUT_SECONDS`.

        Connection errors and rate limits are retried, except for a quota error on a POST.
        """
        deadline = time.monotonic() + _RETRY_TIMEOUT_SECONDS
        while True:
            try:
                return self._request(method, route, **request_options)
            except (ConnectionError, TooMany) as error:
                if time.monotonic() > deadline or (method, type(error)) == ("POST", TooMany):
                    raise
                time.sleep(2)

    def _request(self, method: str, route: str, **request_options: Any) -> Any:
        """Send a request and return its JSON body, or None if the body is empty."""
        with self._stream(method, route, **request_options) as response:
            try:
                return json.loads(response.read() or "null")
            except ValueError:
                raise ConnectionError("The response is not JSON. Check the server URL.") from None

    @contextmanager
    def _stream(self, method: str, route: str, **request_options: Any) -> Iterator[httpx.Response]:
        """Yield the streamed response, or raise the exception that its error status maps to."""
        try:
            with self._http.stream(method, route, **request_options) as response:
                if not response.is_success:
                    response.read()
                    detail = f"HTTP {response.status_code}."
                    if response.headers.get("content-type") == "application/problem+json":
                        detail = response.json()["detail"]
                    raise _ERRORS_BY_STATUS.get(response.status_code, ConnectionError)(detail)
                yield response
        except httpx.RequestError as error:
            host = self._http.base_url.netloc.decode()
            raise ConnectionError(f"The server at {host} is unreachable: {error}") from None
