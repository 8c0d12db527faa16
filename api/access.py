"""Authentication, authorization and rate limiting.

These are middleware, since FastAPI parses the body before it runs a route's dependencies.
"""

import math
import os
import secrets
import time
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import Depends, Request, Response
from fastapi.concurrency import run_in_threadpool
from limits import RateLimitItemPerMinute
from limits.storage import MemoryStorage
from limits.strategies import SlidingWindowCounterRateLimiter
from sqlalchemy.exc import OperationalError, TimeoutError
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from curvecast.api.problems import make_problem, render_error
from curvecast.core.settings import Settings
from curvecast.metastore.api_keys import find_key
from curvecast.metastore.models import LOCAL_OWNER
from curvecast.metastore.store import Store


@dataclass(frozen=True)
class Principal:
    """The authenticated identity of a request."""

    owner: str
    is_admin: bool = False
    key_id: str | None = None
    """None for the admin token and for keyless loopback requests, which have no rate limit."""


async def _get_owner(request: Request) -> str:
    return request.state.principal.owner


Owner = Annotated[str, Depends(_get_owner)]


def get_token_path(settings: Settings) -> Path:
    """Return the path of the generated admin token."""
    return settings.get_home_directory() / "admin-token"


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback address or `localhost`."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class AccessControlMiddleware:
    """Rejects unauthorized and rate-limited requests, and sets the `Principal` of the others.

    If `keyless`, a request from a local origin needs no API key, except for an admin route.
    """

    def __init__(self, app: ASGIApp, settings: Settings, keyless: bool) -> None:
        self._app = app
        self._admin_token = _get_or_create_admin_token(settings).encode()
        self._keyless = keyless
        self._rate = RateLimitItemPerMinute(settings.quotas.requests_per_minute)
        self._limiter = SlidingWindowCounterRateLimiter(MemoryStorage())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            rejection = await self._check_access(scope) if scope["type"] == "http" else None
        except (OperationalError, TimeoutError) as error:
            rejection = render_error(error)
        await (rejection or self._app)(scope, receive, send)

    async def _check_access(self, scope: Scope) -> Response | None:
        """Return an error response, or None if the request may proceed."""
        headers = Headers(scope=scope)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        scheme, _, key = headers.get("authorization", "").partition(" ")
        # A cross-site page cannot make a browser send a key, so only keyless requests are checked.
        is_anonymous = self._keyless and not scheme
        if is_anonymous and not _has_local_origin(headers):
            return make_problem(403, "Cross-site requests are not allowed. Use localhost.")
        if not path.startswith("/v1"):
            return None
        is_admin_route, principal = path.startswith("/v1/admin"), None
        if scheme.lower() == "bearer":
            principal = await self._authenticate(key.strip(), scope["state"]["service"].store)
        elif is_anonymous and not is_admin_route:
            principal = Principal(LOCAL_OWNER)
        if principal is None:
            required = "the admin token or an admin key" if is_admin_route else "a valid API key"
            detail = f"Send {required} as `Authorization: Bearer <key>`."
            return make_problem(401, detail, {"WWW-Authenticate": "Bearer"})
        if is_admin_route and not principal.is_admin:
            return make_problem(403, "This route requires an admin key.")
        scope["state"]["principal"] = principal
        return self._check_rate_limit(principal.key_id) if principal.key_id else None

    async def _authenticate(self, key: str, store: Store) -> Principal | None:
        if secrets.compare_digest(key.encode("latin-1"), self._admin_token):
            return Principal(LOCAL_OWNER, is_admin=True)
        return await run_in_threadpool(_find_principal, store, key)

    def _check_rate_limit(self, key_id: str) -> Response | None:
        if self._limiter.hit(self._rate, key_id):
            return None
        delay = self._limiter.get_window_stats(self._rate, key_id).reset_time - time.time()
        detail = f"This key exceeded the rate limit of {self._rate.amount:,} requests per minute."
        return make_problem(429, detail, {"Retry-After": str(max(math.ceil(delay), 1))})


def _get_or_create_admin_token(settings: Settings) -> str:
    """Return `settings.admin_token` if set, else the stored token, generating it on first use."""
    if settings.admin_token:
        return settings.admin_token.get_secret_value()
    path = get_token_path(settings)
    with open(path, "a+", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.seek(0)
        if not (token := file.read().strip()):
            print(token := secrets.token_urlsafe(32), file=file)
    return token


def _find_principal(store: Store, key: str) -> Principal | None:
    with store.read() as session:
        api_key = find_key(session, key)
        return Principal(api_key.owner, api_key.admin, api_key.id) if api_key else None


def _has_local_origin(headers: Headers) -> bool:
    """Return False for a foreign Origin (a cross-site request) or Host (DNS rebinding)."""
    host = headers.get("host", "localhost")
    try:
        hostname = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return False
    return is_loopback(hostname) and headers.get("origin", f"http://{host}") == f"http://{host}"
