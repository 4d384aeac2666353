"""What every fork of `forked.py` starts with."""

import importlib

from pipeline.native.jit import load_kernels

for module in ("app.cli", "app.server"):
    importlib.import_module(module)
load_kernels()
