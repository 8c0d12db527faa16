"""Validation of users' JSON, and formatting of pydantic's errors as one message."""

import json
import re
import reprlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import accumulate
from json import JSONDecodeError
from typing import Any

MAX_JSON_DEPTH = 32
_STRING_PATTERN = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_MAX_REPORTED_ERRORS = 5
# Components of an error's location that are not option names: request parts and job kinds.
_IGNORED_LOCATIONS = ("body", "query", "path", "measure", "search", "train", "header")


def check_json(text: bytes) -> None:
    """Raise `ValueError` if `text` has nesting or escapes that parse but break later stages."""
    brackets = re.sub(rb"[^][{}]", b"", _STRING_PATTERN.sub(b"", text))
    if max(accumulate(1 if byte in b"[{" else -1 for byte in brackets), default=0) > MAX_JSON_DEPTH:
        raise ValueError(f"The JSON is nested more than {MAX_JSON_DEPTH} deep.")
    if re.search(rb"\\u(0000|[dD][89a-fA-F])", text):
        with suppress(JSONDecodeError):
            strings = json.dumps(json.loads(text), ensure_ascii=False).replace("\\\\", "")
            if re.search(r"\\u0000|[\ud800-\udfff]", strings):
                raise ValueError("The JSON contains a NUL character or an unpaired surrogate.")


def format_validation_errors(errors: Iterable[Mapping[str, Any]]) -> str:
    """Join the first few `errors`, from `ValidationError.errors()`, into one message."""
    return " ".join(_format_error(error) for error in list(errors)[:_MAX_REPORTED_ERRORS])


def _format_error(error: Mapping[str, Any]) -> str:
    path = [str(step) for step in error["loc"] if step not in _IGNORED_LOCATIONS]
    name = f"`{'.'.join(path)}`" if path else "The input"
    match error["type"]:
        case "missing":
            return f"{name} is required."
        case "extra_forbidden":
            return f"{name} is not a known option."
        case "union_tag_invalid":
            tags = error["ctx"]
            return f"`kind` is {reprlib.repr(tags['tag'])}: choose from {tags['expected_tags']}."
        case "union_tag_not_found":
            return "`kind` is required."
        case "json_invalid":
            return f"The body is not valid JSON: {error['ctx']['error']}."
        case "value_error":
            message = str(error["ctx"]["error"]).rstrip(".")
            return f"{name}: {message}." if path else f"{message}."
        case _:
            reason = error["msg"].removeprefix("Input ")
            return f"{name} is {reprlib.repr(error['input'])}: {reason[0].lower()}{reason[1:]}."
