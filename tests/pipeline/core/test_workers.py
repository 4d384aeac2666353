import asyncio
import os
import threading
import time
from contextlib import closing
from functools import partial

import pytest

from recordfeed_engine.core.machine import usable_cpus
from recordfeed_engine.core.workers import Pool, Usage, share, usage


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/pod/app", {"pod/app/cpu.max": "max 100000", "pod/cpu.max": "50000 100000"}, 1),
        (
            "5:memory:/x\n4:cpu,cpuacct:/docker/x",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_container_quota_lowers_the_cpu_count(tmp_path, monkeypatch, membership, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cpus(tmp_path, tmp_path / "membership") == expected


@pytest.mark.parametrize("kind", [SystemExit, KeyboardInterrupt, GeneratorExit, StopIteration])
async def test_any_exception_fails_its_call_and_leaves_the_pool_whole(kind):
    def fail(*_):
        raise kind

    with closing(Pool("test", 1)) as pool:
        for call in (fail, partial(share, fail, 3)):
            with pytest.raises(RuntimeError, match=kind.__name__):
                await pool.run(call)
            assert await pool.run(int, "7") == 7


async def test_a_shared_call_uses_every_thread_and_each_number_once():
    together, done = threading.Barrier(3, timeout=30), []

    def work(number):
        together.wait()
        done.append(number)

    with closing(Pool("test", 3)) as pool:
        await pool.run(share, work, 9)
    assert sorted(done) == list(range(9))


async def test_a_light_caller_does_not_queue_behind_a_heavy_one():
    released, heavy = threading.Event(), Usage()
    heavy.seconds = 1
    with closing(Pool("test", 1, express=True)) as pool:
        token = usage.set(heavy)
        stuck = pool.run(released.wait, 30)
        usage.reset(token)
        await pool.run(released.set)
        assert await stuck


async def test_a_request_stops_being_light_once_it_has_computed_for_a_while():
    def compute():
        began = time.thread_time()
        while time.thread_time() - began < 0.025:
            pass
        return threading.current_thread()

    async def request():
        return [await pool.run(compute), await pool.run(threading.current_thread)]

    with closing(Pool("test", 1, express=True)) as pool:
        first, second = [await asyncio.create_task(request()) for _ in range(2)]
    assert first[0] is not first[1] and second == first
