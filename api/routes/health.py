"""Liveness, readiness and metrics routes."""

from typing import Literal

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, Field

from curvecast.api.observability import REGISTRY, StoreCollector
from curvecast.api.readers import ServiceUnavailableError
from curvecast.api.service import ServiceDep
from curvecast.metastore.queries import list_node_loads
from curvecast.workers.queue import BROKER_ERRORS, check_broker

router = APIRouter(tags=["health"])


class Health(BaseModel):
    status: Literal["ok"] = "ok"


class Readiness(Health):
    selector_version: int
    cores: int | None = Field(description="Cores of the largest worker. Null if there is none.")


@router.get("/health", name="health")
async def get_health() -> Health:
    """Report that the process is alive."""
    return Health()


@router.get("/ready", name="ready")
def get_readiness(service: ServiceDep) -> Readiness:
    """Check that the database and the broker respond, the selector loads and a reader is warm."""
    version = service.get_forecaster(cores=1).version
    try:
        check_broker(service.celery)
    except BROKER_ERRORS as error:
        raise ServiceUnavailableError("The broker is unreachable.") from error
    if not service.readers.is_ready:
        raise ServiceUnavailableError("The reader processes are still starting.")
    with service.store.read() as session:
        cores = max((node.cores for node in list_node_loads(session)), default=None)
    return Readiness(selector_version=version, cores=cores)


@router.get(
    "/metrics",
    name="metrics",
    response_class=Response,
    responses={200: {"content": {"text/plain": {}}}},
)
def get_metrics(service: ServiceDep) -> Response:
    """Return Prometheus metrics: counts and latencies, with no user data."""
    text = generate_latest(REGISTRY) + generate_latest(StoreCollector(service.store))
    return Response(text, media_type=CONTENT_TYPE_LATEST)
