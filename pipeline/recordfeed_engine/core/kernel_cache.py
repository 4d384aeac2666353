"""Keeps the kernels' machine code in a cache that can never be stale, and loads it."""

import atexit
import hashlib
import importlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, Self

import numba
from numba.core import caching
from numba.core.registry import cpu_target

_PACKAGE = Path(__file__).parents[1]
_KERNEL_FILES = sorted(_PACKAGE.rglob("*kernels.py"))
_KERNEL_IMPORT = re.compile(
    r"^from recordfeed_engine\.(core\.native\.\w+|[\w.]*kernels) import", re.MULTILINE
)
_not_loaded: list[tuple[Any, tuple[Any, ...]]] = []  # kernels, each with its signature


def _cache_folder() -> Path:
    target = cpu_target.target_context.codegen().magic_tuple()
    compiler = numba.config.BOUNDSCHECK, target, numba.__version__, sys.version
    digest = hashlib.sha256(repr(compiler).encode())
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


class _Locator(caching.UserProvidedCacheLocator):  # type: ignore[misc]
    """Names a kernel's folder here, because Numba's own setting would move other code's caches."""

    @classmethod
    def from_function(cls, function: Callable[..., Any], file: str) -> Self:
        return cls(function, file)

    def get_cache_path(self) -> str:
        return str(CACHE_FOLDER / _sources_digest(Path(self._py_file)))


class _CacheFiles(caching.CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = (_Locator,)


class _Cache(caching.FunctionCache):  # type: ignore[misc]
    _impl_class = _CacheFiles


def register(kernel: Any, signature: tuple[Any, ...]) -> None:
    """Give a kernel our cache, and have `load_kernels` compile it for this signature."""
    kernel._cache = _Cache(kernel.py_func)
    _not_loaded.append((kernel, signature))


def kernels_are_cached() -> bool:
    return _COMPLETE.exists()


def load_kernels() -> None:
    """Compile or load every kernel, so that no request ever waits for the compiler."""
    for file in _KERNEL_FILES:
        importlib.import_module(".".join(file.relative_to(_PACKAGE.parent).with_suffix("").parts))
    while _not_loaded:
        kernel, signature = _not_loaded.pop()
        kernel.compile(signature)
        kernel.disable_compile()
    _COMPLETE.touch()
