"""The child process of `recordfeed.local`: an ordinary server that ends with its owner.

The owner writes one line of JSON to its standard input, and then keeps that pipe open. The answer
is one line on standard output. The server's modules are imported late, so that the owner is
watched from the first moment.
"""

import atexit
import gc
import json
import logging
import math
import os
import secrets
import select
import signal
import socket
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

from recordfeed_engine.core.errors import Error, InvalidArgument, quoted
from recordfeed_engine.core.machine import usable_cpus, usable_memory

if TYPE_CHECKING:
    from recordfeed_server.server import Server

_SECONDS_PER_LOOK = 0.25
_MOST_RANKS_PER_HOST = 8  # a guess, for a launcher that tells only the size of the whole job
# How torchrun, DeepSpeed, Open MPI, MPICH, MVAPICH and srun count the processes on a host.
_RANK_COUNTS = (
    "LOCAL_WORLD_SIZE",
    "LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "SLURM_STEP_TASKS_PER_NODE",
)
_NOT_PRIVATE = ("host", "no_auth", "primary", "tls_cert", "tls_key")


def main() -> None:
    if not (line := sys.stdin.readline()):
        return
    request = json.loads(line)
    threading.Thread(target=_end_with_owner, args=[request["owner"]], daemon=True).start()
    answers = open(os.dup(1), "w")  # noqa: SIM115
    os.dup2(2, 1)  # nobody reads the pipe after the answer
    try:
        with answers:
            try:
                server, token = _make_server(request)
            except Error as error:
                print(json.dumps({"error": error.as_json()}), file=answers)
                raise
            print(json.dumps({"token": token}), file=answers)
        server.run()
    except Error:
        sys.exit(2)


def _end_with_owner(owner: int) -> None:
    """The pipe closes at once. The parent's id covers a fork that has kept a copy of the pipe."""
    while os.getppid() == owner and not select.select([0], [], [], _SECONDS_PER_LOOK)[0]:
        pass
    # Nobody is left to hear of an orderly stop, and all that a server stores survives a kill.
    atexit._run_exitfuncs()
    os.killpg(os.getpid(), signal.SIGKILL)  # the group holds any child that compiles kernels


def _make_server(request: Mapping[str, Any]) -> tuple["Server", str]:
    for name in _NOT_PRIVATE:  # these variables are meant for a server that others reach
        os.environ.pop(f"RECORDFEED_{name.upper()}", None)

    gc.disable()  # imports make many objects and no garbage
    from recordfeed_server.accounts import can_tell_accounts
    from recordfeed_server.commands.serve import read_settings
    from recordfeed_server.logs import configure_logs
    from recordfeed_server.server import Server
    from recordfeed_server.settings import Settings, default_memory_limit

    gc.enable()
    given = dict(request["settings"])
    _check_names(given, [name for name in Settings.model_fields if name not in _NOT_PRIVATE])
    if not given.get("token"):
        os.environ.pop("RECORDFEED_TOKEN", None)  # it is some other server's
        given["token"] = None if can_tell_accounts() else secrets.token_urlsafe()
    settings = read_settings(given | {"port": 0})
    ranks = ranks_on_host(os.environ)
    defaults = {
        "follow_symlinks": True,  # its owner could read whatever a link leads to
        "threads": share_of_cpus(ranks, request["launcher"]),
        "memory_limit": default_memory_limit(usable_memory() // ranks),
    }
    unset = {name: defaults[name] for name in defaults.keys() - settings.model_fields_set}
    settings = read_settings(given | unset | {"port": 0})
    configure_logs(settings.log_format, logging.WARNING)
    listener = socket.socket(fileno=request["listener"])
    listener.set_inheritable(False)
    return Server(settings, listener), given["token"] or ""


def _check_names(given: Mapping[str, Any], known: list[str]) -> None:
    for name in given:
        if name in _NOT_PRIVATE:
            message = f"a local server is private, and takes no `{name}`; use `recordfeed serve`"
            raise InvalidArgument(message, option=name)
        if name not in known:
            hints = [f"; did you mean `{near}`?" for near in get_close_matches(name, known, 1)]
            message = f"{quoted(name)} is not a setting of `recordfeed serve`{''.join(hints)}"
            raise InvalidArgument(message, option=name)


def ranks_on_host(variables: Mapping[str, str]) -> int:
    """Return how many processes the launcher has started on this host, or 1 without a launcher."""
    # Slurm lists its nodes' counts, as in `4(x2),3`. The first is the largest.
    counts = [variables.get(name, "").split(",")[0].partition("(")[0] for name in _RANK_COUNTS]
    if count := next((int(count) for count in counts if count.isdecimal()), 0):
        return count
    if "LOCAL_RANK" in variables and (world := variables.get("WORLD_SIZE", "")).isdecimal():
        return min(max(int(world), 1), _MOST_RANKS_PER_HOST)
    return 1


def share_of_cpus(ranks: int, launcher: int) -> int:
    """A launcher may have bound each rank to cores of its own, which are not divided again."""
    own = shared = usable_cpus()
    if hasattr(os, "sched_getaffinity"):
        with suppress(OSError):
            if len(os.sched_getaffinity(launcher)) > len(os.sched_getaffinity(0)):
                shared = len(os.sched_getaffinity(launcher))
    return min(own, math.ceil(shared / ranks))


if __name__ == "__main__":
    main()
