"""A gloo thread that frees a tensor as Python exits aborts the process, if the machine is busy."""

from contextlib import suppress
from pathlib import Path

from tests.support.http import eventually


def _gloo_is_running():
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # the thread has just ended
            if "gloo" in name.read_text():
                return True
    return False


def check_that_gloo_has_ended():
    eventually(lambda: not _gloo_is_running())  # a joined thread stays listed for a moment
