"""For tests of programs that would otherwise reach for addresses beyond this machine."""

import shutil
from contextlib import ExitStack, contextmanager

import pytest

from benchmarks.network import private_network


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is not on PATH")


@contextmanager
def isolated():
    """A private network, or a skip. The session's shared servers cannot be used inside it."""
    require("ip")
    with ExitStack() as stack:
        try:
            stack.enter_context(private_network())
        except OSError as error:
            pytest.skip(str(error))
        yield
