"""The FastAPI application and its static web page."""

import gc
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from anyio import to_thread
from fastapi import Depends, FastAPI
from fastapi.responses import FileResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline

from curvecast.api.access import AccessControlMiddleware
from curvecast.api.body_limit import BodyLimitMiddleware, get_form_limits
from curvecast.api.observability import ObservabilityMiddleware
from curvecast.api.problems import ERROR_RESPONSES, add_error_handlers
from curvecast.api.routes import admin, datasets, health, jobs, learners, models, recommendations
from curvecast.api.service import Service, run_service
from curvecast.core.settings import Settings

# This only gives Swagger UI its Authorize button: `AccessControlMiddleware` checks the key.
_BEARER = Depends(HTTPBearer(auto_error=False, description="An API key, or the admin token."))
_PAGE_DIRECTORY = Path(__file__).with_name("page")
# Only same-origin scripts run, even if a column name contains markup. Plotly sets inline styles.
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data: blob:; frame-ancestors 'none'"
}


def create_app(settings: Settings, keyless: bool) -> FastAPI:
    """Build the application. If `keyless`, local requests need an API key only for admin routes."""

    @asynccontextmanager
    async def lifespan(_app: FastAPI) -> AsyncIterator[dict[str, Service]]:
        # Starlette spools uploads to this directory. TMPDIR may be small, or in memory.
        tempfile.tempdir = str(settings.directories.scratch)
        with run_service(settings) as service:
            # Threads blocked on a reader must not starve the other routes.
            to_thread.current_default_thread_limiter().total_tokens += service.readers.capacity
            gc.freeze()  # A collection over the imported modules stalls all requests for 0.1 s.
            yield {"service": service}

    app = FastAPIOffline(
        title="curvecast",
        summary="Given this table, these cores and this much time, what should I train?",
        version=version("curvecast"),
        redoc_url=None,
        lifespan=lifespan,
        form_limits=get_form_limits(settings.limits),
        responses=ERROR_RESPONSES,
        swagger_ui_parameters={"validatorUrl": None},  # The default is an external service.
    )
    for routes in (recommendations, datasets, jobs, models, learners, admin):
        app.include_router(routes.router, prefix="/v1", dependencies=[_BEARER])
    app.include_router(health.router)
    app.add_api_route("/", _get_index_page, include_in_schema=False)
    app.add_api_route("/page/plotly.min.js", _get_plotly_script, include_in_schema=False)
    app.mount("/page", StaticFiles(directory=_PAGE_DIRECTORY))
    add_error_handlers(app)
    app.add_middleware(BodyLimitMiddleware, max_file_bytes=settings.limits.max_bytes)
    app.add_middleware(AccessControlMiddleware, settings=settings, keyless=keyless)
    app.add_middleware(ObservabilityMiddleware)
    return app


async def _get_index_page() -> FileResponse:
    return FileResponse(_PAGE_DIRECTORY / "index.html", headers=_PAGE_HEADERS)


async def _get_plotly_script() -> FileResponse:
    spec = find_spec("plotly")  # Much faster than importing the package.
    assert spec is not None
    return FileResponse(Path(str(spec.origin)).with_name("package_data") / "plotly.min.js")
