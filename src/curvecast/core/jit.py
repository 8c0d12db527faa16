"""Decorators that compile numba kernels, and the array types of their parameters.

No kernel uses fastmath. The tree kernels also avoid the C library's exp and log, whose last bits
differ between machines. Hot loops use unsigned indices, which skip the check for negative indices.
"""

import hashlib
import inspect
import itertools
from collections.abc import Callable, Collection, Iterator
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Annotated, Any, Union, get_args, get_origin

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.runtime import rtsys
from numba.extending import intrinsic, is_jitted
from numpy.typing import NDArray

from curvecast.core.arrays import Float32Array, FloatArray, IntArray, RecordArray, UInt8Array

# In a kernel's signature a plain array type has one dimension. `Annotated` gives another number
# of dimensions and, for a record array, the dtype.
UInt32Array = NDArray[np.uint32]
UInt64Array = NDArray[np.uint64]
UInt8Matrix = Annotated[UInt8Array, 2]
IntMatrix = Annotated[IntArray, 2]
IntTensor = Annotated[IntArray, 3]
Float32Matrix = Annotated[Float32Array, 2]
Float32Tensor = Annotated[Float32Array, 3]
FloatMatrix = Annotated[FloatArray, 2]
FloatTensor = Annotated[FloatArray, 3]

# The "numpy" error model omits the checks for division by zero.
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}
_PREFETCH_DISTANCE = 48


class _KernelCache(FunctionCache):  # type: ignore[misc]
    """numba's cache, with two changes for which it has no public option.

    Its key covers what a kernel imports, and not only the kernel's own file. A cache hit does not
    import the compiler's registries and SciPy, which takes 0.3 s (see docs/trees.md).
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        digest = _hash_function(function)
        # In the name, so that releases that share a cache directory never read each other's files.
        name = f"{self._impl.filename_base}.{digest[:16]}"
        self._cache_file = IndexDataCacheFile(self._cache_path, name, digest)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)  # Compiled code links to the reference counting runtime.
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)


@cache
def _hash_function(function: Any) -> str:
    """Hash what determines the compiled code: its source, and the globals that numba freezes."""
    names, namespace = list(_iter_names(function.__code__)), function.__globals__
    values = [namespace[name] for name in names if name in namespace]
    modules = [vars(value) for value in values if inspect.ismodule(value)]
    values += [module[name] for module in modules for name in names if name in module]
    values += [*(function.__defaults__ or ()), *inspect.get_annotations(function).values()]
    parts = [_hash_file(__file__), _hash_file(function.__code__.co_filename)]
    parts += [_describe_value(value) for value in values if not inspect.ismodule(value)]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _iter_names(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names in `code` and in its nested functions."""
    yield from code.co_names
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _iter_names(constant)


def _describe_value(value: Any) -> Any:
    """Return an object whose `repr` identifies `value`, and is the same in every process."""
    if is_jitted(value):
        return _hash_function(value.py_func)
    if isinstance(value, np.ndarray):
        return value.dtype, value.tolist()
    return getattr(value, "__name__", value), getattr(value, "_fields", None)


@cache
def _hash_file(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def kernel[F: Callable[..., Any]](
    writes: Collection[str] = (), boundscheck: bool = False
) -> Callable[[F], F]:
    """Compile a function for its annotated types on import, or load it from the cache.

    Arrays are C-contiguous, and read-only unless `writes` names their parameter. A union of types
    compiles one overload for each. With `boundscheck`, an invalid index raises `IndexError`.
    """

    def compile_kernel(function: F) -> F:
        if numba.config.DISABLE_JIT:
            return function
        parameter_types = [
            _get_numba_types(parameter.annotation, readonly=name not in writes)
            for name, parameter in inspect.signature(function).parameters.items()
        ]
        dispatcher = numba.njit(nogil=True, boundscheck=boundscheck or None, **_OPTIONS)(function)
        dispatcher._cache = _KernelCache(function)
        for signature in itertools.product(*parameter_types):
            dispatcher.compile(signature)
        dispatcher.disable_compile()
        return dispatcher

    return compile_kernel


def _get_numba_types(annotation: Any, readonly: bool) -> list[Any]:
    """Return the numba type of `annotation`, or of each member if it is a union."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Union:
        return [_get_numba_types(member, readonly)[0] for member in arguments]
    if origin is None:
        if issubclass(annotation, tuple):  # A NamedTuple, whose arrays are all writable.
            fields = inspect.get_annotations(annotation).values()
            field_types = [_get_numba_types(field, readonly=False)[0] for field in fields]
            return [types.BaseTuple.from_types(field_types, annotation)]
        return [numba.from_dtype(np.dtype(annotation))]
    array_type, n_dims, *record_dtype = arguments if origin is Annotated else (annotation, 1)
    (dtype,) = record_dtype or get_args(array_type)
    return [types.Array(numba.from_dtype(np.dtype(dtype)), n_dims, "C", readonly=readonly)]


def helper[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` as part of each kernel that calls it. Python cannot call it."""
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)


@helper
def fill_array(array: NDArray[Any], value: float) -> None:
    """Fill a 1-D `array`. A slice assignment takes far longer to compile."""
    for i in range(len(array)):
        array[i] = value


@intrinsic
def _prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start loading `array.flat[index]` into the CPU cache. An out-of-bounds `index` is safe."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), ir.IntType(8).as_pointer())
        int32 = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [address.type, int32, int32, int32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], function_type)
        read_access, max_locality, data_cache = int32(0), int32(3), int32(1)
        builder.call(function, [address, read_access, max_locality, data_cache])

    return types.void(array, index), generate_code


@helper
def prefetch_bin(bins: UInt8Array, entries: RecordArray, i: int, column: int = 0) -> None:
    """Prefetch the bin in `column` of the row that is `_PREFETCH_DISTANCE` after `entries[i]`.

    Deep in a tree, a node's rows are too far apart for the hardware prefetcher.
    """
    entry = entries[numba.uint64(min(i + _PREFETCH_DISTANCE, len(entries) - 1))]
    _prefetch(bins, entry["row"] * bins.strides[0] + column)
