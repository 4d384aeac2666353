"""Finds routes and commands, so that adding one means adding one module."""

import gc
import pkgutil
from importlib import import_module
from types import ModuleType


def modules_of(package: ModuleType, only: str | None = None) -> dict[str, ModuleType]:
    """Import the package's modules or, if one of them is named `only`, that one alone."""
    names = sorted(module.name for module in pkgutil.iter_modules(package.__path__))
    if only in names:
        names = [only]
    was_collecting = gc.isenabled()
    gc.disable()  # imports make many objects and little garbage
    try:
        return {name: import_module(f"{package.__name__}.{name}") for name in names}
    finally:
        if was_collecting:
            gc.enable()
