"""Runs the server as one actor on each node of a Ray cluster. Ray places and restarts them."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from recordfeed_engine.core.errors import Conflict, Error, Unavailable
from recordfeed_server.commands.serve import read_settings, start_server
from recordfeed_server.logs import configure_logs

_NAMESPACE = "recordfeed"
_SECONDS_TO_START, _SECONDS_TO_ANSWER, _SECONDS_TO_STOP = 300, 10, 15

Flags = dict[str, Any]


class Replica(NamedTuple):
    node: str  # its IP address
    state: str
    url: str = ""


class _NodeServer:
    """The actor. Ray runs `__init__` again whenever the process has died."""

    def __init__(self, flags: Flags) -> None:
        self._flags = flags
        self._stopping = False
        self._node = _nodes()[ray.get_runtime_context().get_node_id()]
        settings = read_settings({"host": self._node} | flags)
        configure_logs(settings.log_format)
        self._server = start_server(settings)
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        try:
            self._server.run()
        finally:
            if not self._stopping:
                os._exit(1)  # an actor that outlived its server would never be restarted

    def has_flags(self, flags: Flags) -> bool:
        return flags == self._flags

    def describe(self, wait: bool) -> Replica:
        node = self._node
        ready = self._server.ready.wait(None if wait else 0)
        host = f"[{node}]" if ":" in node else node
        url = self._server.url.replace("//0.0.0.0:", f"//{host}:").replace("//[::]:", f"//{host}:")
        return Replica(node, "ready" if ready else "starting", url)

    def stop(self) -> None:
        self._stopping = self._server.should_exit = True
        self._thread.join()


@contextmanager
def connected(address: str) -> Iterator[None]:
    """To a cluster that exists: with an address, even `auto`, Ray never starts one."""
    try:
        ray.init(address, namespace=_NAMESPACE, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError) as failure:
        raise Unavailable(f"cannot join a Ray cluster at {address!r}: {failure}") from None
    try:
        yield
    finally:
        ray.shutdown()


def start(flags: Flags) -> list[Replica]:
    """On every node that has no server yet. If one cannot start, none of the new ones stays."""
    running, nodes = _actors(), _nodes()
    running = {node: actor for node, actor in running.items() if node in nodes}
    for node, actor in running.items():
        if not _answer(nodes[node], actor.has_flags.remote(flags)):
            raise Conflict("servers with other settings are running; run `cluster down` first")
    new = {node: _place(node, flags) for node in nodes if node not in running}
    try:
        asked = {node: actor.describe.remote(True) for node, actor in (running | new).items()}
        return sorted(_answer(nodes[node], answer) for node, answer in asked.items())
    except BaseException:
        for actor in new.values():
            ray.kill(actor)
        raise


def replicas() -> list[Replica]:
    """One for each live node."""
    asked = {node: actor.describe.remote(False) for node, actor in _actors().items()}
    ray.wait(list(asked.values()), num_returns=len(asked), timeout=_SECONDS_TO_ANSWER)
    found = []
    for node, address in _nodes().items():
        try:
            found.append(
                ray.get(asked[node], timeout=0) if node in asked else Replica(address, "absent")
            )
        except RayError:
            found.append(Replica(address, "unreachable"))
    return sorted(found)


def stop() -> int:
    """Each server first shuts down as it does on SIGTERM. Returns how many there were."""
    actors = _actors().values()
    stopped = [actor.stop.remote() for actor in actors]
    ray.wait(stopped, num_returns=len(stopped), timeout=_SECONDS_TO_STOP)
    for actor in actors:
        ray.kill(actor)
    return len(actors)


def _nodes() -> dict[str, str]:
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    return {node["NodeID"]: node["NodeManagerAddress"] for node in nodes if node["Alive"]}


def _actors() -> dict[str, Any]:
    """By their names, which are their nodes' ids."""
    actors = {}
    for name in ray.util.list_named_actors():
        with suppress(ValueError):  # it has died since
            actors[name] = ray.get_actor(name)
    return actors


def _place(node: str, flags: Flags) -> Any:
    # No CPU is reserved, so that the server fits beside trainers that have claimed them all.
    actor_class: Any = ray.remote(num_cpus=0, max_restarts=-1)(_NodeServer)
    strategy = NodeAffinitySchedulingStrategy(node, soft=False)
    options = actor_class.options(name=node, lifetime="detached", scheduling_strategy=strategy)
    return options.remote(flags)


def _answer(address: str, asked: Any) -> Any:
    try:
        return ray.get(asked, timeout=_SECONDS_TO_START)
    except GetTimeoutError:
        reason = f"it was not ready within {_SECONDS_TO_START} seconds"
    except RayError as failure:
        # The last line of the remote traceback, less the name of our error's class.
        reason = str(failure).strip().splitlines()[-1]
        if reason.startswith(Error.__module__):
            reason = reason.partition(": ")[2]
    raise Unavailable(f"the server on {address} did not start: {reason}")
