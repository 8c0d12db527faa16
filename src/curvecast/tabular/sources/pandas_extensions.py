"""The Arrow extension types in which pandas stores periods and intervals.

pyarrow applies them only once pandas has registered them, and it then cannot open a Feather file
with a categorical of either, such as a `pd.cut` column. So they are applied here instead.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from threading import Lock
from typing import Any

_MODULE = "pandas.core.arrays.arrow.extension_types"
_CLASS_NAMES = {b"pandas.period": "ArrowPeriodType", b"pandas.interval": "ArrowIntervalType"}
_REGISTRY_LOCK = Lock()


@contextmanager
def unregister_pandas_extensions() -> Iterator[None]:
    """Make pyarrow read the storage of these types while the context is active."""
    import pyarrow as pa

    with _REGISTRY_LOCK:
        registered = []
        if module := sys.modules.get(_MODULE):
            registered = [module.ArrowPeriodType("D"), module.ArrowIntervalType(pa.int64(), "left")]
        for extension in registered:
            pa.unregister_extension_type(extension.extension_name)
        try:
            yield
        finally:
            for extension in registered:
                pa.register_extension_type(extension)


def apply_pandas_extension(array: Any, field: Any) -> Any:
    """Return `array` with the pandas extension type that the metadata of `field` names, if any."""
    import pyarrow as pa

    metadata = field.metadata or {}
    class_name = _CLASS_NAMES.get(metadata.get(b"ARROW:extension:name", b""))
    if class_name is None or isinstance(array, pa.ExtensionArray):
        return array
    if isinstance(array, pa.DictionaryArray):
        levels = apply_pandas_extension(array.dictionary, field)
        return pa.DictionaryArray.from_arrays(array.indices, levels, ordered=array.type.ordered)
    deserialize = getattr(import_module(_MODULE), class_name).__arrow_ext_deserialize__
    return deserialize(array.type, metadata[b"ARROW:extension:metadata"]).wrap_array(array)
