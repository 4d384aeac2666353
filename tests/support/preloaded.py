"""What every fork of `forked.py` starts with."""

import importlib

from recordfeed_engine.core.kernel_cache import load_kernels

for module in ("recordfeed_server.cli", "recordfeed_server.server"):
    importlib.import_module(module)
load_kernels()
