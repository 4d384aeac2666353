import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

import recordfeed
from tests.support.http import Server, eventually
from tests.support.metrics import scrape
from tests.support.network import require
from tests.support.ranks import check_ranks_survive, write_rank_data

NGINX_CONF = Path(__file__).parents[2] / "docker/nginx.conf"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    write_rank_data(root := tmp_path_factory.mktemp("replicated"))
    return root


@pytest.fixture
def replicas(root):
    with Server(root) as first, Server(root) as second:
        yield first, second


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def nginx(folder, replicas):
    """With the settings that the project ships, on other ports."""
    site, port = NGINX_CONF.read_text(), free_port()
    for shipped, actual in {8000: port, 8001: replicas[0].port, 8002: replicas[1].port}.items():
        site = site.replace(f":{shipped};", f":{actual};")
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    scratch = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
    (folder / "nginx.conf").write_text(
        "daemon off; master_process off; pid nginx.pid; error_log stderr; events {}"
        f"http {{ access_log off; {scratch}\n{site} }}"
    )
    url = f"http://127.0.0.1:{port}"

    def is_ready():
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/readyz", trust_env=False).is_success

    with subprocess.Popen(["nginx", "-e", "stderr", "-p", folder, "-c", "nginx.conf"]) as process:
        try:
            eventually(is_ready)
            yield url
        finally:
            process.kill()


def failing(replicas, how):
    def fail():
        assert [scrape(replica.url)["open_streams"] for replica in replicas] == [2, 2]
        getattr(replicas[1].process, how)()

    return fail


def test_ranks_behind_nginx_survive_a_killed_replica(root, replicas, tmp_path):
    require("nginx")
    with nginx(tmp_path, replicas) as url:
        check_ranks_survive(recordfeed.Client(url), root, failing(replicas, "kill"))
    assert replicas[0].log().count("resumed=True") == 2


def test_ranks_are_spread_over_a_list_of_urls_and_leave_one_that_shuts_down(root, replicas):
    client = recordfeed.Client([replica.url for replica in replicas])
    check_ranks_survive(client, root, failing(replicas, "terminate"))
    assert replicas[0].log().count("resumed=True") == 2
    assert replicas[1].process.wait(10) == 0
    assert len(recordfeed.Client([replicas[1].url, replicas[0].url]).files(".")["files"]) == 4


def test_urls_may_come_as_the_text_that_cluster_up_prints(server):
    absent = f"127.0.0.1:{free_port()}"
    for urls in (f"{absent}\n{server.url}\n", f"{absent}, {server.url}", [f" {server.url}/\n"]):
        assert recordfeed.Client(urls).shuffle([7]).tolist() == [7]


def test_servers_that_were_never_reached_are_all_named():
    urls = [f"http://127.0.0.1:{free_port()}" for _ in range(2)]
    with pytest.raises(recordfeed.Error, match=f"cannot reach {urls[0]}, {urls[1]}"):
        recordfeed.Client(urls, retry_seconds=0).files(".")


def test_behind_nginx_six_consumers_get_each_record_once(replicas, tmp_path):
    require("nginx")
    options = {"file_pattern": ".", "features": ["id"], "num_epochs": 1}
    with nginx(tmp_path, replicas) as url, ThreadPoolExecutor(6) as consumers:
        queues = [recordfeed.Client(url).queue("scoring", **options) for _ in range(6)]
        shares = consumers.map(lambda queue: [n for batch in queue for n in batch["id"]], queues)
        ids = sorted(n for share in shares for n in share)
    assert ids == sorted(replicas[0].ids(file_pattern="."))
