"""Render errors as RFC 9457 problem details."""

import errno
import logging
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field
from sqlalchemy.exc import DataError, OperationalError, TimeoutError
from starlette.exceptions import HTTPException

from curvecast.api.readers import ServiceUnavailableError
from curvecast.core.errors import Conflict, InvalidInput, NotFound, TooLarge, TooMany
from curvecast.core.validation import format_validation_errors

_MEDIA_TYPE = "application/problem+json"
_RETRY_SOON, _RETRY_LATER = {"Retry-After": "2"}, {"Retry-After": "30"}
_STATUS_CODES = {NotFound: 404, Conflict: 409, TooLarge: 413}


class Problem(BaseModel):
    """The body of an error response."""

    type: str = "about:blank"
    title: str = Field(examples=["Unprocessable Entity"])
    status: int = Field(examples=[422])
    detail: str = Field(examples=["`cores` is '0': should be greater than or equal to 1."])


_CONTENT = {_MEDIA_TYPE: {"schema": Problem.model_json_schema()}}
ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"description": "Client error.", "content": _CONTENT},
    "5XX": {"description": "Server error. Retry later.", "content": _CONTENT},
}


def make_problem(status: int, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    """Return a problem response with the HTTP `status` and the message `detail`."""
    escaped = detail.encode(errors="backslashreplace").decode()  # JSON allows lone surrogates.
    body = Problem(title=HTTPStatus(status).phrase, status=status, detail=escaped)
    return JSONResponse(body.model_dump(), status, headers, _MEDIA_TYPE)


def add_error_handlers(app: FastAPI) -> None:
    """Make `app` respond to every exception with `render_error`."""
    expected = (InvalidInput, RequestValidationError, HTTPException, ServiceUnavailableError)
    database_errors = (DataError, OperationalError, TimeoutError)
    for error_type in (*expected, *database_errors, OSError, MemoryError, Exception):
        app.add_exception_handler(error_type, lambda _request, error: render_error(error))


def render_error(error: BaseException) -> Response:
    """Map `error` to a problem response. An unexpected error is logged and becomes a 500."""
    match error:
        case TooMany():
            return make_problem(429, str(error), _RETRY_LATER)
        case HTTPException(__cause__=OSError() | MemoryError() as cause):
            return render_error(cause)  # FastAPI wraps any error in body parsing in a 400.
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return make_problem(503, "The server's disk is full.", _RETRY_LATER)
        case MemoryError():
            return make_problem(503, "The server ran out of memory.", _RETRY_LATER)
        case InvalidInput():
            return make_problem(_STATUS_CODES.get(type(error), 422), str(error))
        case RequestValidationError():
            return make_problem(422, format_validation_errors(error.errors()))
        case HTTPException():
            return make_problem(error.status_code, error.detail, error.headers)
        case ServiceUnavailableError():
            return make_problem(503, str(error), _RETRY_SOON)
        case DataError():
            return make_problem(422, "A value in the request is out of the database's range.")
        case OperationalError() | TimeoutError():
            return make_problem(503, "The database is busy or unreachable.", _RETRY_SOON)
        case _:
            logging.getLogger(__name__).error("A request failed.", exc_info=error)
            return make_problem(500, "Internal server error. See the server's log for details.")
