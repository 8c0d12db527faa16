"""Limit a request body while it is received. Starlette does not limit uploaded files."""

from typing import Any

import starlette.requests
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from curvecast.core.limits import Limits
from curvecast.core.validation import check_json

_UPLOAD_ROUTES = ("recommendations", "plans", "descriptions", "datasets", "predictions")
_MAX_BODY_BYTES = 1 << 20
# Read options may name every column of a wide table.
_MAX_OPTIONS_BYTES = 8 << 20
_MAX_OTHER_FIELDS = 1_000


def get_form_limits(limits: Limits) -> dict[str, Any]:
    """Return Starlette's limits for a form, in which a field may be repeated for each column."""
    max_fields = limits.max_columns + _MAX_OTHER_FIELDS
    return {"max_fields": max_fields, "max_part_size": _MAX_OPTIONS_BYTES}


class _BoundedMultiPartParser(MultiPartParser):
    """Applies `max_part_size` to the sum of the fields, all of which are held in memory."""

    _total_length = 0

    def on_part_end(self) -> None:
        super().on_part_end()
        name, value = self.items[-1]
        self._total_length += len(name) + (len(value) if isinstance(value, str) else 0)
        if self._total_length > self.max_part_size:
            raise MultiPartException(
                f"The fields exceed the limit of {self.max_part_size:,} bytes."
            )


# `Request.form` has no parameter for its parser.
starlette.requests.MultiPartParser = _BoundedMultiPartParser  # type: ignore[attr-defined]


class BodyLimitMiddleware:
    """Rejects unsafe JSON, and a body over its route's limit. An upload adds `max_file_bytes`."""

    def __init__(self, app: ASGIApp, max_file_bytes: int) -> None:
        self._app = app
        self._max_file_bytes = max_file_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        content_type = headers.get("content-type", "").lower()
        is_form = content_type.startswith(("multipart/form-data", "application/x-www-form"))
        has_options = scope["path"].endswith(_UPLOAD_ROUTES if is_form else "/options")
        limit = _MAX_OPTIONS_BYTES if has_options else _MAX_BODY_BYTES
        if has_options and content_type.startswith("multipart"):
            limit = _MAX_BODY_BYTES + self._max_file_bytes
        content_length = int(headers.get("content-length", 0))
        received_bytes, json_body = 0, bytearray()

        async def receive_with_limit() -> Message:
            nonlocal received_bytes
            # With too large a Content-Length, the request is rejected before any body is read.
            message = await receive() if content_length <= limit else {}
            received_bytes += len(chunk := message.get("body", b""))
            if max(content_length, received_bytes) > limit:
                raise HTTPException(413, f"The request body exceeds the limit of {limit:,} bytes.")
            if not is_form and message["type"] == "http.request":
                json_body.extend(chunk)
                if not message.get("more_body"):
                    try:
                        check_json(bytes(json_body))
                    except ValueError as error:
                        raise HTTPException(422, str(error)) from None
            return message

        return await self._app(scope, receive_with_limit, send)
