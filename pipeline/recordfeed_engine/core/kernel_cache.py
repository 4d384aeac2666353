"""Loads each kernel at its first call, from a cache of machine code that can never be stale.

A kernel that the cache lacks is compiled there and then. Several processes may share the cache,
and a lock for each kernel keeps them from compiling the same one twice.
"""

import atexit
import fcntl
import hashlib
import importlib
import logging
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Self

import numba
from numba.core import caching
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher, cpu_target
from numba.core.runtime import rtsys

log = logging.getLogger("recordfeed")

_PACKAGE = Path(__file__).parents[1]
_KERNEL_FILES = sorted(_PACKAGE.rglob("*kernels.py"))
_KERNEL_IMPORT = re.compile(
    r"^from recordfeed_engine\.(core\.native\.\w+|[\w.]*kernels) import", re.MULTILINE
)
_kernels: list["Kernel"] = []  # of all the modules that have been imported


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

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Numba would first import all of its compiler, and SciPy, which takes half a second.
        Finished machine code needs only the symbols of its runtime."""
        rtsys.initialize(context)
        loaded = None
        with self._guard_against_spurious_io_errors():
            loaded = self._load_overload(signature, context)
        if loaded is None:
            announce_compiling()
        return loaded


@cache
def announce_compiling() -> None:
    log.warning("compiling the kernels for this CPU, only this once; the first batch takes longer")


class _NotYetLoaded(CPUDispatcher):  # type: ignore[misc]
    """A dispatcher until its kernel is loaded. Without the GIL, a call that entered Numba's own
    while another thread was loading could find it half ready, and fail."""

    def __call__(self, *arguments: Any) -> Any:
        return CPUDispatcher.__call__(self.load(), *arguments)


class Kernel:
    """One of Numba's dispatchers, and the only signature for which it may be compiled."""

    def __init__(self, dispatcher: Any, signature: tuple[Any, ...]) -> None:
        self._dispatcher = dispatcher
        self._signature = signature
        self.module: str = dispatcher.py_func.__module__
        dispatcher._cache = _Cache(dispatcher.py_func)
        dispatcher.__class__, dispatcher.load = _NotYetLoaded, self.load

    def load(self, wait: bool = True) -> Any:
        """Without `wait`, raises BlockingIOError if another thread or process is at it."""
        dispatcher = self._dispatcher
        if dispatcher._can_compile:
            with self._locked(wait), global_compiler_lock:
                if dispatcher._can_compile:
                    dispatcher.compile(self._signature)
                    dispatcher.disable_compile()
                    dispatcher.__class__ = CPUDispatcher
        return dispatcher

    @contextmanager
    def _locked(self, wait: bool) -> Iterator[None]:
        folder = Path(self._dispatcher._cache.cache_path)
        folder.mkdir(parents=True, exist_ok=True)  # it may have been deleted since the start
        with (folder / f"{self._dispatcher.__name__}.lock").open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except OSError as error:  # a file system without locks costs only repeated work
                if isinstance(error, BlockingIOError):
                    raise
            yield


def register(dispatcher: Any, signature: tuple[Any, ...]) -> None:
    _kernels.append(Kernel(dispatcher, signature))


def all_kernels() -> list[Kernel]:
    for file in _KERNEL_FILES:
        importlib.import_module(".".join(file.relative_to(_PACKAGE.parent).with_suffix("").parts))
    return _kernels


def kernels_are_cached() -> bool:
    return _COMPLETE.exists()


def load_kernels() -> None:
    """Load every kernel now, compiling those that the cache lacks."""
    for kernel in all_kernels():
        kernel.load()
    _COMPLETE.touch()
