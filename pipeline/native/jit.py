"""Compiles kernels, and keeps their machine code in a cache that can never be stale.

Every kernel lives in this folder or in a module whose name ends in `kernels.py`.
"""

import atexit
import hashlib
import importlib
import inspect
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from numba import types
from numba.core.registry import cpu_target
from numpy.typing import NDArray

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

_PACKAGE = Path(__file__).parents[1]
_KERNEL_FILES = sorted(_PACKAGE.rglob("*kernels.py"))
_KERNEL_IMPORT = re.compile(r"^from pipeline\.(native\.\w+|[\w.]*kernels) import", re.MULTILINE)
_kernels: list[Any] = []


def _cache_folder() -> Path:
    digest = hashlib.sha256(repr((BOUNDS_CHECKED, TARGET, numba.__version__, sys.version)).encode())
    digest.update(os.fsencode(_PACKAGE))
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    base = os.environ.get("RECORDFEED_CACHE_DIR") or Path(caches, "recordfeed")
    folder = Path(base, digest.hexdigest()[:16])
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        # Numba refuses a cache that it cannot write to, even a full one: work on a private copy.
        private = Path(tempfile.mkdtemp(prefix="recordfeed-"), folder.name)
        private.mkdir()
        atexit.register(shutil.rmtree, private.parent, ignore_errors=True)
        if os.path.isdir(folder):
            shutil.copytree(folder, private, copy_function=shutil.copyfile, dirs_exist_ok=True)
            for copied, _, _ in os.walk(private):
                os.chmod(copied, 0o700)
        return private
    return folder


@cache
def _sources_digest(file: Path) -> str:
    """Numba notices no edit to a callee in another file, so this covers all that it imports."""
    source = file.read_bytes()
    digest = hashlib.sha256(source)
    for module in _KERNEL_IMPORT.findall(source.decode()):
        digest.update(_sources_digest(_PACKAGE / f"{module.replace('.', '/')}.py").encode())
    return digest.hexdigest()[:16]


CACHE_FOLDER = _cache_folder()
_ALL_SOURCES = hashlib.sha256("".join(map(_sources_digest, _KERNEL_FILES)).encode()).hexdigest()
_COMPLETE = CACHE_FOLDER / f"complete-{_ALL_SOURCES[:16]}"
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
    numba.config.CACHE_DIR = str(CACHE_FOLDER / _sources_digest(Path(inspect.getfile(function))))
    compiled = numba.njit(cache=True, **options)(function)
    _kernels.append(compiled)
    return cast(Function, compiled)


def inline(function: Function) -> Function:
    """Compile a function that only kernels call, into each of them."""
    return cast(Function, numba.njit(forceinline=True, **_INNER_OPTIONS)(function))


def outline(function: Function) -> Function:
    """The same for a function that is too large to repeat."""
    return cast(Function, numba.njit(**_INNER_OPTIONS)(function))


def kernels_are_cached() -> bool:
    return _COMPLETE.exists()


def load_kernels() -> None:
    """Compile or load every kernel, so that no request ever waits for the compiler."""
    for file in _KERNEL_FILES:
        importlib.import_module(".".join(file.relative_to(_PACKAGE.parent).with_suffix("").parts))
    while _kernels:
        compiled = _kernels.pop()
        parameters = inspect.signature(compiled.py_func).parameters.values()
        compiled.compile(tuple(_TYPES[parameter.annotation] for parameter in parameters))
        compiled.disable_compile()
    _COMPLETE.touch()
