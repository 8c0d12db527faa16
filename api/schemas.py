"""Request and response models that several routes use: pagination and read options."""

import json
from typing import Annotated, Any

from fastapi import Query, UploadFile
from pydantic import BaseModel, ConfigDict, field_validator

from curvecast.core.validation import check_json
from curvecast.tabular.options import ReadOptions

Limit = Annotated[int, Query(ge=1, le=500)]
Offset = Annotated[int, Query(ge=0, lt=2**31)]
DEFAULT_LIMIT = 50
_MAX_NAME_LENGTH = 200


class Page[Item](BaseModel):
    """One page of `items`, newest first, and the `total` count over all pages."""

    items: list[Item]
    total: int


def _add_empty_examples(schema: dict[str, Any]) -> None:
    """Give optional fields an empty example, or Swagger UI sends the literal "string" for them."""
    for name, field in schema["properties"].items():
        if name not in schema.get("required", ()):
            field.setdefault("examples", [[] if field.get("type") == "array" else ""])


class ReadFields(ReadOptions):
    """The options for reading a table, as fields of a request."""

    model_config = ConfigDict(json_schema_extra=_add_empty_examples)

    def dump_read_options(self) -> dict[str, Any]:
        """Return the `ReadOptions` fields that differ from their defaults, as JSON values."""
        fields = set(ReadOptions.model_fields)
        return self.model_dump(mode="json", include=fields, exclude_defaults=True)

    @field_validator("kinds", mode="before")
    @classmethod
    def _parse_kinds(cls, kinds: object) -> object:
        if not isinstance(kinds, str):
            return kinds
        check_json(kinds.encode())
        return json.loads(kinds or "{}")

    @field_validator("missing_values", mode="before", json_schema_input_type=str | list[str] | None)
    @classmethod
    def _unwrap_form_field(cls, values: object) -> object:
        """Treat a single form field as a comma-separated string, and an empty one as unset."""
        if isinstance(values, list) and len(values) == 1:
            values = values[0]
        return None if values == "" else values

    @field_validator("positive_class")
    @classmethod
    def _drop_empty_label(cls, label: str | None) -> str | None:
        return label or None

    @field_validator("ignore")
    @classmethod
    def _drop_empty_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(filter(None, names))


def get_display_name(file: UploadFile) -> str:
    """Return the name of `file`, truncated and without unprintable characters."""
    name = "".join(filter(str.isprintable, file.filename or ""))
    return name[-_MAX_NAME_LENGTH:] or "table"
