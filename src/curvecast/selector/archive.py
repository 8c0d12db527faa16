"""Convert nested dataclasses of arrays to and from the flat mapping of an .npz file.

Keys are dotted paths of field names and tuple indices. They are a stored format, so a field whose
name differs from its key declares the key with `field(metadata=stored_as(key))`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import Field, fields, is_dataclass
from typing import Any, get_args, get_origin


def stored_as(key: str) -> dict[str, str]:
    """Return the metadata of a dataclass field that is stored under `key` instead of its name."""
    return {"key": key}


def flatten_arrays(value: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield (key, array) pairs for `value`, with keys under `prefix`. Tuples yield their length."""
    if is_dataclass(value):
        for field in fields(value):
            yield from flatten_arrays(getattr(value, field.name), _get_key(prefix, field))
    elif isinstance(value, tuple):
        yield prefix, len(value)
        for index, item in enumerate(value):
            yield from flatten_arrays(item, f"{prefix}.{index}")
    else:
        yield prefix, value


def unflatten_arrays(value_type: Any, arrays: Mapping[str, Any], prefix: str) -> Any:
    """Rebuild the instance of `value_type` that `flatten_arrays` stored under `prefix`."""
    if isinstance(value_type, type) and is_dataclass(value_type):
        values = [unflatten_arrays(f.type, arrays, _get_key(prefix, f)) for f in fields(value_type)]
        return value_type(*values)
    if get_origin(value_type) is tuple:
        item_type, indices = get_args(value_type)[0], range(int(arrays[prefix]))
        return tuple(unflatten_arrays(item_type, arrays, f"{prefix}.{i}") for i in indices)
    return arrays[prefix]


def _get_key(prefix: str, field: Field[Any]) -> str:
    return f"{prefix}.{field.metadata.get('key', field.name)}"
