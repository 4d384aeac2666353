"""`recordfeed.local`: the life of its server, in the places where trainers run."""

import gc
import json
import os
import pickle
import re
import signal
import subprocess
import sys
import textwrap

import httpx
import psutil
import pytest

import recordfeed
from recordfeed_engine.core.machine import usable_memory
from recordfeed_server.local_server import ranks_on_host, share_of_cpus
from recordfeed_server.settings import default_memory_limit
from tests.support.http import eventually

OPTIONS = {"features": {"id": "int64"}, "batch_size": 100, "num_epochs": 1}


@pytest.fixture
def data(folder):
    with recordfeed.Writer(folder / "train", shard_bytes="8KiB") as writer:
        writer.write_batch({"id": range(1200)})
    return folder


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def servers_of(pid=None):
    children = psutil.Process(pid).children(recursive=True)
    return [each for each in children if is_alive(each) and "local_server" in each.cmdline()[-1]]


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE and bool(process.cmdline())
    except psutil.NoSuchProcess:
        return False


def script(folder, code):
    (path := folder / "train.py").write_text(textwrap.dedent(code))
    return str(path)


def test_it_gives_a_servers_batches_and_the_page_until_it_is_closed(client, data, monkeypatch):
    # These are meant for some other server.
    monkeypatch.setenv("RECORDFEED_HOST", "0.0.0.0")
    monkeypatch.setenv("RECORDFEED_NO_AUTH", "1")
    monkeypatch.setenv("RECORDFEED_TOKEN", "another")
    expected = ids(client.stream(data.name, **OPTIONS))
    with recordfeed.local(data, max_batch_size=100) as local:
        [server] = servers_of()
        assert ids(local.stream("train-*", **OPTIONS)) == expected
        assert ids(local.stream("train-*", transport="ws", **OPTIONS)) == expected
        assert "<html" in httpx.get(local.url, trust_env=False).text
        with pytest.raises(recordfeed.Error, match="max-batch-size"):
            list(local.stream("train-*", batch_size=101))
        with pickle.loads(pickle.dumps(local)) as copy:
            assert copy.files("train-*", count=True)["records"] == 1200
        assert is_alive(server)
        if os.geteuid() == 0:
            asks = ["curl", "-sq", "--noproxy", "*", f"{local.url}/v1/files?file_pattern=."]
            answer = subprocess.run(asks, user=65534, capture_output=True).stdout
            assert json.loads(answer)["error"]["code"] == "unauthenticated"
    assert not is_alive(server)
    with pytest.raises(recordfeed.Error, match="unavailable"):
        local.files("train-*")


def test_a_stream_keeps_its_server_and_goes_on_exactly_when_that_dies(client, data):
    with recordfeed.Writer(data / "train", overwrite=True) as writer:
        writer.write_batch({"id": range(1200), "bulk": [bytes(1000)] * 1200})
    # This is far more than the sockets and the client's queue can hold.
    options = (
        OPTIONS
        | {"features": {"id": "int64", "bulk": "string"}}
        | {"num_epochs": 0, "batch_size": 1200, "max_batches": 60}
    )
    stream = recordfeed.local(data, token="kept by a restart").stream("train-*", **options)
    gc.collect()
    batches = iter(stream)
    first = next(batches)
    with pytest.warns(recordfeed.Warning, match="status -9, and was started again"):
        servers_of()[0].kill()
        assert ids([first, *batches]) == ids(client.stream(data.name, **options))
    [server] = servers_of()
    del stream, batches
    gc.collect()
    eventually(lambda: not is_alive(server))


@pytest.mark.parametrize(
    "root, settings, message",
    [
        ("absent", {}, "ROOT is not a folder"),
        (".", {"thread": 2}, "did you mean `threads`"),
        (".", {"host": "127.0.0.2"}, "is private"),
    ],
)
def test_wrong_settings_are_raised_at_once(data, root, settings, message):
    with pytest.raises(recordfeed.Error, match=message):
        recordfeed.local(data / root, **settings)
    assert not servers_of()


def test_it_outlives_a_ctrl_c_and_ends_with_a_killed_owner_whose_fork_lives_on(data, tmp_path):
    (tmp_path / "uvicorn.py").write_text("raise SystemExit('a module of the user')")
    code = f"""
        import os, signal, sys, time, recordfeed
        signal.signal(signal.SIGINT, signal.default_int_handler)
        client = recordfeed.local({str(data)!r})
        try:
            print(flush=True)
            time.sleep(200)
        except KeyboardInterrupt:
            if not os.fork():
                client.close()
                print(client.files("train-*", count=True)["records"], flush=True)
            sys.stdin.read()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, script(tmp_path, code)]
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True, **pipes) as owner:
        owner.stdout.readline()
        [server] = servers_of(owner.pid)
        os.killpg(owner.pid, signal.SIGINT)
        assert owner.stdout.readline() == b"1200\n"
        assert servers_of(owner.pid) == [server]
        owner.kill()
        eventually(lambda: not is_alive(server))


def test_forked_and_spawned_workers_use_the_owners_server(client, data):
    torch = pytest.importorskip("torch")
    expected = ids(client.stream(data.name, **OPTIONS))
    with recordfeed.local(data) as local:
        for start, workers in (("fork", 2), ("spawn", 1)):
            loader = torch.utils.data.DataLoader(
                recordfeed.torch.Dataset(local, "train-*", **OPTIONS),
                batch_size=None,
                num_workers=workers,
                multiprocessing_context=start,
            )
            assert ids(loader) == expected
            assert len(servers_of()) == 1


def test_in_a_jupyter_kernel(data):
    pytest.importorskip("ipykernel")
    from jupyter_client.manager import start_new_kernel

    def run(code):
        return kernel.execute_interactive(code, timeout=120, output_hook=id)["content"]["status"]

    manager, kernel = start_new_kernel()
    try:
        cell = f"""
            import recordfeed, time
            client = recordfeed.local({str(data)!r})
            assert sum(batch.size for batch in client.stream("train-*", **{OPTIONS})) == 1200
        """
        assert run(cell) == run(cell) == "ok"
        eventually(lambda: len(servers_of(manager.provisioner.pid)) == 1)
        [server] = servers_of(manager.provisioner.pid)
        manager.interrupt_kernel()
        assert run("client.files('train-*')") == "ok"
        assert servers_of(manager.provisioner.pid) == [server]
        psutil.Process(manager.provisioner.pid).kill()
        eventually(lambda: not is_alive(server))
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)


def test_under_torchrun_a_killed_job_leaves_no_process_and_resumes_exactly(client, data, tmp_path):
    pytest.importorskip("torch")
    code = f"""
        import json, os, pathlib, time, recordfeed
        rank = int(os.environ["RANK"])
        client = recordfeed.local({str(data)!r})
        stream = client.stream("train-*", rank=rank, world_size=2, shuffle="global", **{OPTIONS})
        saved, seen = pathlib.Path(f"{{rank}}.json"), []
        if saved.exists():
            state, seen = json.loads(saved.read_text())
            stream.load_state_dict(state)
        for batch in stream:
            seen.append(batch["id"].tolist())
            saved.write_text(json.dumps([stream.state_dict(), seen]))
            if len(seen) == 2:
                os.write(1, f"{{os.getpid()}} {{client.url}}\\n".encode())
                time.sleep(200)
    """
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command.append(script(tmp_path, code))
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as job:
        try:
            ranks = [job.stdout.readline().split() for _ in range(2)]
            started = psutil.Process(job.pid).children(recursive=True)
            assert len(servers_of(job.pid)) == 2
            metrics = httpx.get(f"{ranks[0][1]}/metrics", trust_env=False).text
            limit = re.search(r"^\w+_memory_limit_bytes (.*)", metrics, re.MULTILINE)[1]
            assert float(limit) == default_memory_limit(usable_memory() // 2)
            os.kill(int(ranks[0][0]), signal.SIGKILL)  # torchrun then ends the other
            assert job.wait(60)
        finally:
            job.terminate()
    eventually(lambda: not any(map(is_alive, started)))
    subprocess.run(command, cwd=tmp_path, check=True)
    for rank in range(2):
        unbroken = client.stream(data.name, rank=rank, world_size=2, shuffle="global", **OPTIONS)
        assert json.loads((tmp_path / f"{rank}.json").read_text())[1] == ids(unbroken)


@pytest.mark.parametrize(
    "variables, count",
    [
        ({}, 1),
        ({"LOCAL_WORLD_SIZE": "8", "SLURM_STEP_TASKS_PER_NODE": "1(x4)"}, 8),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3"}, 4),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "3"}, 3),
        ({"LOCAL_RANK": "1", "WORLD_SIZE": "4"}, 4),
        ({"LOCAL_WORLD_SIZE": "0"}, 1),
    ],
)
def test_launchers_say_how_many_ranks_share_the_host(variables, count):
    assert ranks_on_host(variables) == count


@pytest.mark.parametrize(
    "own, launchers, threads", [(64, 64, 8), (8, 64, 8), (32, 64, 8), (2, 2, 1)]
)
def test_eight_ranks_divide_the_cores_once(monkeypatch, own, launchers, threads):
    affinity = {0: range(own), 1: range(launchers)}
    monkeypatch.setattr(os, "sched_getaffinity", affinity.get, raising=False)
    monkeypatch.setattr("recordfeed_server.local_server.usable_cpus", lambda: own)
    assert share_of_cpus(8, launcher=1) == threads
