"""Keeps a benchmark on loopback, whatever the defaults of the programs that it starts."""

import os
import sys

_MARK = "RECORDFEED_BENCHMARK_ISOLATED"


def rerun_with_only_loopback():
    """Start this program again in a network namespace of its own. Linux only."""
    if not os.environ.get(_MARK):
        script = 'ip link set lo up && exec "$@"'
        command = ["unshare", "--net", "--map-root-user", "sh", "-c", script, "sh", sys.executable]
        os.execvpe(command[0], [*command, *sys.orig_argv[1:]], os.environ | {_MARK: "1"})
