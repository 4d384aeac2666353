"""Finds routes and commands, so that adding one means adding one module."""

import pkgutil
from importlib import import_module
from types import ModuleType


def modules_of(package: ModuleType) -> dict[str, ModuleType]:
    names = sorted(module.name for module in pkgutil.iter_modules(package.__path__))
    return {name: import_module(f"{package.__name__}.{name}") for name in names}
