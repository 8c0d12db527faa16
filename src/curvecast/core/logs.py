"""The service's logging: JSON lines on standard error."""

import logging
import sys
import traceback

import structlog
from structlog.typing import EventDict, Processor


def configure_logging() -> None:
    """Install the JSON handler. Each line includes `structlog.contextvars`, such as a job id."""
    handler = logging.StreamHandler(sys.stderr)
    processors: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.stdlib.ExtraAdder(allow=("route", "method", "status", "seconds", "kind")),
        structlog.stdlib.add_log_level,
        structlog.stdlib.add_logger_name,
        structlog.processors.TimeStamper(fmt="iso"),
        _redact_exception,
    ]
    renderer = structlog.processors.JSONRenderer()
    formatter = structlog.stdlib.ProcessorFormatter(renderer, foreign_pre_chain=processors)
    handler.setFormatter(formatter)
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    for name in ("curvecast.api", "curvecast.workers", "uvicorn.error"):
        logging.getLogger(name).setLevel(logging.INFO)


def _redact_exception(_logger: object, _method: str, event: EventDict) -> EventDict:
    """Log only an exception's type and frames, since its message may quote a user's data."""
    if exc_info := event.pop("exc_info", None):
        frames = traceback.extract_tb(exc_info[2])
        event["error"] = exc_info[0].__name__
        event["frames"] = [f"{frame.filename}:{frame.lineno} {frame.name}" for frame in frames]
    return event
