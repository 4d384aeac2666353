"""The decorators that make a Python function a kernel, which Numba compiles to machine code.

Every kernel lives in this folder or in a module whose name ends in `kernels.py`.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from numba import types
from numba.core.registry import cpu_target
from numpy.typing import NDArray

from recordfeed_engine.core import kernel_cache

Function = TypeVar("Function", bound=Callable[..., Any])

# A kernel's annotations are its compiled signature, by these names. Arrays are C-contiguous.
Bytes: TypeAlias = NDArray[np.uint8]
MutableBytes: TypeAlias = NDArray[np.uint8]
Ints: TypeAlias = NDArray[np.int64]
Table: TypeAlias = NDArray[np.int64]
_TYPES = {
    "Bytes": types.Array(types.uint8, 1, "C", readonly=True),
    "MutableBytes": types.Array(types.uint8, 1, "C"),
    "Ints": types.Array(types.int64, 1, "C"),
    "Table": types.Array(types.int64, 2, "C"),
    "int": types.int64,
    "bool": types.boolean,
}

PADDING = 16  # readable bytes after a batch's last record, so that a wide load stays inside
BOUNDS_CHECKED = bool(numba.config.BOUNDSCHECK)
# The target's triple, CPU name and features, which NUMBA_CPU_NAME overrides.
TARGET: tuple[str, str, str] = cpu_target.target_context.codegen().magic_tuple()

# Kernels allocate nothing, so Numba's runtime, and its reference counting, can be left out.
_OPTIONS = {"nogil": True, "_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_INNER_OPTIONS = _OPTIONS | {"no_cpython_wrapper": True}


def kernel(function: Function) -> Function:
    """Compile a function that Python calls. It runs without the GIL."""
    return _called_by_python(function, _OPTIONS)


def brief_kernel(function: Function) -> Function:
    """The same, for one that takes less time than getting the GIL back would. It keeps it."""
    return _called_by_python(function, _OPTIONS | {"nogil": False})


def _called_by_python(function: Function, options: dict[str, Any]) -> Function:
    compiled = numba.njit(**options)(function)
    parameters = inspect.signature(function).parameters.values()
    kernel_cache.register(compiled, tuple(_TYPES[each.annotation] for each in parameters))
    return cast(Function, compiled)


def inline(function: Function) -> Function:
    """Compile a function that only kernels call, into each of them."""
    return _called_by_kernels(function, _INNER_OPTIONS | {"forceinline": True})


def outline(function: Function) -> Function:
    """The same for a function that is too large to repeat."""
    return _called_by_kernels(function, _INNER_OPTIONS)


def _called_by_kernels(function: Function, options: dict[str, Any]) -> Function:
    compiled = numba.njit(**options)(function)
    # Numba would compile the function again for each constant that it is called with. LLVM folds
    # those constants anyway, once it has inlined the call.
    template_for = compiled.get_call_template
    compiled.get_call_template = lambda arguments, keywords: template_for(
        tuple(map(types.unliteral, arguments)), keywords
    )
    return cast(Function, compiled)
