"""Validated types for cores, durations, memory and seeds; input limits and quotas."""

import re
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, Field, PositiveFloat, WithJsonSchema

MAX_CORES = 65_536
MAX_SECONDS = 30 * 24 * 3600
MAX_PILOT_SECONDS = 60
MAX_MEGABYTES = 2**40
MAX_COUNT = 10**9
"""The limit of an integer parameter. Twice this fits in a C `int`, and in an SQL INTEGER."""
MIN_POSITIVE, MAX_MAGNITUDE = 1e-12, 1e12
"""The range of a positive real parameter. Its square and its inverse's fit in a float32."""
_UNIT_SECONDS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}
_UNIT_MEGABYTES = {"": 1, "m": 1, "g": 1024, "t": 1024**2}
_QUANTITY_PATTERN = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*([a-z]*)")


def parse_duration(value: object) -> float:
    """Convert a `value` such as 90, "90s", "5m" or "2h" to seconds."""
    match = _QUANTITY_PATTERN.fullmatch(str(value).strip().lower())
    if match is None or match[2] not in _UNIT_SECONDS:
        raise ValueError(f"{value!r} is not a time. Give seconds, or a form like 90s, 5m or 2h")
    seconds = float(match[1]) * _UNIT_SECONDS[match[2]]
    if not 0 < seconds <= MAX_SECONDS:
        raise ValueError(f"A time limit must be positive and at most 30 days, not {value!r}")
    return seconds


def parse_pilot_time(value: object) -> float:
    """Convert `value` to seconds like `parse_duration`, but allow 0."""
    match = _QUANTITY_PATTERN.fullmatch(str(value).strip().lower())
    seconds = (
        0 if match and match[2] in _UNIT_SECONDS and not float(match[1]) else parse_duration(value)
    )
    if seconds > MAX_PILOT_SECONDS:
        raise ValueError(f"The pilots' time must be at most {MAX_PILOT_SECONDS} s, not {value!r}")
    return seconds


def parse_megabytes(value: object) -> float:
    """Convert a `value` such as 500, "500MB" or "4G" to megabytes."""
    match = _QUANTITY_PATTERN.fullmatch(str(value).strip().lower())
    unit = match and _UNIT_MEGABYTES.get(re.sub("(?<=.)i?b$", "", match[2]))
    if not match or not unit or float(match[1]) <= 0:
        raise ValueError(f"{value!r} is no amount of memory. Give megabytes, or a form like 4G")
    if (megabytes := float(match[1]) * unit) > MAX_MEGABYTES:
        raise ValueError(f"Memory must be at most {MAX_MEGABYTES:,} megabytes, not {value!r}")
    return megabytes


_NUMBER_OR_STRING = WithJsonSchema(
    {"anyOf": [{"type": "number", "exclusiveMinimum": 0}, {"type": "string"}]}, "validation"
)
Duration = Annotated[float, BeforeValidator(parse_duration), _NUMBER_OR_STRING]
PilotTime = Annotated[
    float,
    BeforeValidator(parse_pilot_time),
    WithJsonSchema(
        {
            "anyOf": [
                {"type": "number", "minimum": 0, "maximum": MAX_PILOT_SECONDS},
                {"type": "string"},
            ]
        },
        "validation",
    ),
]
Megabytes = Annotated[float, BeforeValidator(parse_megabytes), _NUMBER_OR_STRING]
Cores = Annotated[int, Field(ge=1, le=MAX_CORES)]
Seed = Annotated[int, Field(ge=0, lt=2**30)]
_Count = Annotated[int, Field(ge=1, le=MAX_COUNT)]
_ByteCount = Annotated[int, Field(ge=1, le=2**62)]


class Limits(BaseModel, frozen=True, extra="forbid"):
    """Input limits. Reading a table that exceeds one raises `TooLarge`."""

    max_bytes: _ByteCount = Field(default=20 * 2**30, description="Size of the file.")
    max_decompressed_bytes: _ByteCount = Field(
        default=50 * 2**30, description="Size of a compressed file's content."
    )
    max_columns: _Count = Field(default=100_000, description="Columns, with the target.")
    max_classes: _Count = Field(default=2_000, description="Distinct labels in the target.")
    max_cell_length: _Count = Field(default=1_000_000, description="Characters in one cell.")


class Quotas(BaseModel, frozen=True, extra="forbid"):
    """The service's resource limits for each caller."""

    requests_per_minute: _Count = 6_000
    open_jobs: _Count = 200
    stored_bytes: _ByteCount = 200 * 2**30
    job_cores: _Count | None = None
    job_seconds: PositiveFloat = 24 * 3600


def format_cores(count: int) -> str:
    return f"{count} core{'s' * (count > 1)}"
