import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import httpx
import psutil
import pytest

import recordfeed
from tests.support.http import eventually
from tests.support.metrics import scrape
from tests.support.network import isolated
from tests.support.ranks import check_ranks_survive, write_rank_data

HEAD, WORKER = "127.0.0.2", "127.0.0.3"
ADDRESS, TOKEN = f"{HEAD}:6379", "fake-token"
URLS = [f"http://{HEAD}:8000", f"http://{WORKER}:8000"]


class Cluster:
    """Two nodes, each with a loopback address of its own, made by `ray start`."""

    def __init__(self, home):
        # With this file there, Ray does not ask cloud metadata services where it runs.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        self._home = home
        self._nodes = {}
        self._env = os.environ | {
            "HOME": str(home),
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
            "RAY_TMPDIR": str(home),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
            "RAY_ADDRESS": ADDRESS,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": "fake-ray-token",
        }

    def add(self, node, *flags):
        command = [sys.executable, "-u", "-m", "ray.scripts.scripts", "start", "--block", *flags]
        command += [f"--node-ip-address={node}", "--num-cpus=1", "--num-gpus=0"]
        log = self._home / f"{node}.log"
        with log.open("w") as output:
            started = self._nodes[node] = psutil.Popen(
                [*command, "--object-store-memory=80000000"],
                env=self._env,
                stdout=output,
                stderr=output,
            )
        eventually(lambda: "runtime started" in log.read_text() or started.poll() is not None, 120)
        assert started.poll() is None, log.read_text()

    def kill(self, *nodes):
        for node in nodes or list(self._nodes):
            top = self._nodes.pop(node)
            with suppress(psutil.NoSuchProcess):
                for process in [top, *top.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
            top.wait()

    def server_on(self, node):
        [server] = [
            process
            for process in self._nodes[node].children(recursive=True)
            if process.name().startswith("ray::_NodeSer")
        ]
        return server

    def run(self, *arguments, status=0, cwd=None):
        ended = subprocess.run(
            [sys.executable, "-m", "recordfeed_server", "cluster", *map(str, arguments)],
            env=self._env | {"RECORDFEED_TOKEN": TOKEN},
            cwd=cwd,
            capture_output=True,
            text=True,
        )
        assert ended.returncode == status and "Traceback" not in ended.stderr, ended.stderr
        return ended.stderr if status == 2 else ended.stdout


@pytest.fixture
def cluster():
    if not find_spec("ray"):
        pytest.skip("Ray is not installed")
    home = Path(tempfile.mkdtemp(prefix="ray"))  # short, since Unix sockets' paths start with it
    with isolated():
        cluster = Cluster(home)
        try:
            cluster.add(HEAD, "--head", "--include-dashboard=false", "--disable-usage-stats")
            cluster.add(WORKER, f"--address={ADDRESS}")
            yield cluster
        finally:
            cluster.kill()
            shutil.rmtree(home, ignore_errors=True)


def is_ready(url):
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/readyz", trust_env=False).is_success


def test_a_cluster_from_up_to_down(cluster, tmp_path):
    write_rank_data(root := tmp_path / "data")
    assert "did not start: ROOT is not a folder" in cluster.run("up", tmp_path / "no", status=2)
    assert cluster.run("up", "data", cwd=tmp_path).split() == URLS
    assert cluster.run("status").split() == [HEAD, "ready", URLS[0], WORKER, "ready", URLS[1]]
    assert "other settings" in cluster.run("up", root, "--threads", 1, status=2)
    assert httpx.get(f"{URLS[0]}/v1/streams", trust_env=False).status_code == 401

    crashed = cluster.server_on(WORKER)
    crashed.kill()
    eventually(lambda: not crashed.is_running())
    eventually(lambda: is_ready(URLS[1]), 60)
    assert cluster.run("up", root).split() == URLS

    def kill_a_node():
        assert [scrape(url, TOKEN)["open_streams"] for url in URLS] == [2, 2]
        cluster.kill(WORKER)

    check_ranks_survive(recordfeed.Client(URLS, TOKEN), root, kill_a_node)
    assert not is_ready(URLS[1])

    assert "Servers stopped" in cluster.run("down")
    assert not is_ready(URLS[0])
    assert cluster.run("status", status=1).split()[:2] == [HEAD, "absent"]
