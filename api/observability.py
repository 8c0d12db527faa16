"""Request ids, access logs and Prometheus metrics."""

import logging
import time
from collections.abc import Iterator
from http import HTTPMethod
from uuid import uuid4

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from structlog.contextvars import bind_contextvars

from curvecast.metastore import queries
from curvecast.metastore.selectors import get_active_selector
from curvecast.metastore.store import Store

logger = logging.getLogger(__name__)

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)
_LABELS = ("method", "route", "status")
_LATENCY = Histogram("curvecast_request_seconds", "Request latency.", _LABELS, registry=REGISTRY)


class ObservabilityMiddleware:
    """Assigns each request an id, logs it and records its latency."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request_id, start, status = uuid4().hex[:16], time.perf_counter(), 500
        bind_contextvars(request_id=request_id)  # Each request is a task, with its own context.

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                headers = {"X-Request-ID": request_id, "X-Content-Type-Options": "nosniff"}
                MutableHeaders(scope=message).update(headers)
            await send(message)

        try:
            return await self._app(scope, receive, send_with_headers)
        finally:
            # Route templates and standard methods only: raw values would give unbounded labels.
            route = getattr(scope.get("route"), "path", "other")
            if scope["path"].startswith("/v1/") and route.startswith("/"):
                route = f"/v1{route.removeprefix('/v1')}"  # A router's routes lack its prefix.
            method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
            seconds = round(time.perf_counter() - start, 4)
            _LATENCY.labels(method, route, status).observe(seconds)
            fields = {"method": method, "route": route, "status": status, "seconds": seconds}
            level = logging.DEBUG if route == "/health" else logging.INFO
            logger.log(level, "Request.", extra=fields)


class StoreCollector(Collector):
    """Reads job, core and selector metrics from `store`, since workers are separate processes."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def collect(self) -> Iterator[GaugeMetricFamily]:
        jobs = GaugeMetricFamily("curvecast_jobs", "Jobs.", labels=("kind", "status"))
        cores = GaugeMetricFamily("curvecast_cores", "Workers' cores.", labels=("state",))
        with self._store.read() as session:
            for kind, status, count in queries.count_jobs(session):
                jobs.add_metric((kind, status), count)
            nodes = queries.list_node_loads(session)
            version = getattr(get_active_selector(session), "version", 0)
        cores.add_metric(("leased",), sum(node.leased_cores for node in nodes))
        cores.add_metric(("free",), sum(node.cores - node.leased_cores for node in nodes))
        yield from (jobs, cores)
        yield GaugeMetricFamily("curvecast_selector_version", "The active selector.", version)
