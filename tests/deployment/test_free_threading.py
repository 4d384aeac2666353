"""On free-threaded CPython the GIL stays off, and threads that truly run at once change nothing."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import recordfeed
from recordfeed_engine.core.errors import ResourceExhausted
from recordfeed_engine.core.machine import IS_FREE_THREADED
from recordfeed_engine.core.memory import Allowance, Budget
from tests.support.http import FreshServer
from tests.support.records import write_ids

pytestmark = pytest.mark.skipif(not IS_FREE_THREADED, reason="see scripts/test-free-threaded")
IMPORTING_EVERYTHING = """
import importlib, pkgutil, sys, recordfeed_engine
from recordfeed_server import application, cli, discovery, routes
cli.build_cli(), discovery.modules_of(routes)
for module in pkgutil.walk_packages(recordfeed_engine.__path__, "recordfeed_engine."):
    importlib.import_module(module.name)
import httptools, obstore, tokenizers, uvloop
print(sys._is_gil_enabled())
"""


def test_no_dependency_turns_the_gil_on():
    assert subprocess.check_output([sys.executable, "-c", IMPORTING_EVERYTHING]).strip() == b"False"


def test_a_hold_that_an_idle_thread_made_is_not_counted_once_it_is_dropped():
    memory, holds = Allowance(Budget(100), "records"), []
    with ThreadPoolExecutor(1) as reader:
        reader.submit(lambda: holds.append(memory.hold(60))).result()
        with pytest.raises(ResourceExhausted):
            memory.hold(60)
        holds.clear()
        assert memory.hold(60).size == memory.claimed == 60


@pytest.mark.parametrize(
    ("compression", "shuffle"), [("", True), ("", "global"), ("GZIP", True)], ids=str
)
def test_eight_ranks_on_many_threads_get_what_one_thread_gives(tmp_path, compression, shuffle):
    write_ids(tmp_path, [1000] * 20, compression, padding=20)
    options = {"features": "auto", "num_epochs": 2, "shuffle": shuffle, "world_size": 8}

    def ids_by_rank(threads):
        def ids_of(rank):
            stream = recordfeed.Client(server.url).stream(".", rank=rank, **options)
            return [number for batch in stream for number in batch["id"].tolist()]

        with FreshServer(tmp_path, "--threads", threads) as server, ThreadPoolExecutor(8) as ranks:
            ids = list(ranks.map(ids_of, range(8)))
            assert "GIL" not in server.log() and "Traceback" not in server.log()
        return ids

    ids = ids_by_rank(16)
    assert sorted(number for rank in ids for number in rank) == sorted([*range(20_000)] * 2)
    assert ids == ids_by_rank(1)
