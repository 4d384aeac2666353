"""Clients, proxies and machines as users have them."""

import json
import resource
import shutil
import socket
import subprocess
import sys

import httpx
import psutil
import pytest
from typer.testing import CliRunner

from recordfeed_engine.core.limits import GIB, MIB
from recordfeed_engine.core.machine import IS_FREE_THREADED, usable_memory
from recordfeed_server import server as server_module
from recordfeed_server.cli import build_cli
from recordfeed_server.settings import Settings
from tests.support.http import error_of, ids_in, stalled
from tests.support.network import isolated, require
from tests.support.records import write_ids

ID = {"features": {"id": "int64"}, "num_epochs": 1, "shuffle": False}


def exchange(server, *parts):
    """The response's head and body, up to where the server hangs up."""
    with socket.create_connection(("127.0.0.1", server.port), 10) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        for part in parts:
            connection.sendall(part)
        head, _, body = connection.makefile("rb").read().partition(b"\r\n\r\n")
    return head.lower(), body


@pytest.mark.parametrize(
    "flags", ["", "--http1.0", "--http2", "--http2 -H Transfer-Encoding:chunked"]
)
def test_plain_curl(server, folder, flags):
    require("curl")
    write_ids(folder, [3])
    body, url = json.dumps({"file_pattern": folder.name, **ID}), f"{server.url}/v1/batches"
    command = ["curl", "-sSf", "--noproxy", "*", *flags.split(), url, url, "-d", body]
    output = subprocess.check_output(command)
    assert ids_in(list(map(json.loads, output.splitlines()))) == [0, 1, 2] * 2


def test_a_declined_upgrade_keeps_its_body_wherever_the_packets_end(server):
    request = (
        b"POST /v1/shuffle HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade, close\r\n"
        b'Upgrade: h2c\r\nContent-Length: 14\r\n\r\n{"value": [7]}'
    )
    for parts in ([request], [bytes([byte]) for byte in request]):
        assert json.loads(exchange(server, *parts)[1])["output"]["values"] == [7]


@pytest.mark.parametrize("route", ["batches?num_epochs=1&", "records?", "files?"])
def test_http_1_0_gets_no_chunks(server, folder, route):
    write_ids(folder, [100], padding=2000)
    path = f"/v1/{route}file_pattern={folder.name}"
    head, body = exchange(server, f"GET {path} HTTP/1.0\r\n\r\n".encode())
    assert b"chunked" not in head and body == server.http.get(path).content


def test_a_dropped_upgrade_is_named(server):
    left = {"Sec-WebSocket-Key": "A" * 22 + "==", "Sec-WebSocket-Version": "13"}
    error = error_of(server.http.get("/v1/batches", headers=left), 400)
    assert "upgrade was dropped" in error["message"]


def test_a_pong_never_lands_inside_a_message(server, folder):
    write_ids(folder, [200], padding=20_000)
    options = {"file_pattern": folder.name, "batch_size": 200, "format": "safetensors"}
    with server.socket(max_queue=1) as connection:
        connection.send(json.dumps(options | {"max_batches": 6}))
        stalled(lambda: server.open_streams(folder.name))
        pongs = [connection.ping() for _ in range(3)]
        sizes = [len(message) for message in connection]
    assert len(sizes) == 7 and min(sizes[:-1]) > 10_000_000 and pongs[-1].is_set()


def test_every_address_means_both_families():
    if not socket.has_dualstack_ipv6():
        pytest.skip("this machine has no IPv6")
    with isolated(), server_module._listen("::", 0) as listener:
        for address in ("127.0.0.1", "::1"):
            socket.create_connection((address, listener.getsockname()[1]), 10).close()


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/memory.max": 2 * GIB, "a/b/memory.max": "max"}, 2 * GIB),
        ("0::/a", {"memory.max": 3 * GIB, "a/memory.max": 5 * GIB}, 3 * GIB),
        ("0::/a", {"a/memory.max": "max", "a/memory.high": GIB}, GIB),
        ("0::/a", {"a/memory.max": 2 * GIB, "a/memory.high": GIB}, GIB),
        ("0::/", {"memory.max": "max"}, None),
        ("3:cpu:/a\n4:memory:/elsewhere", {"memory/memory.limit_in_bytes": GIB}, GIB),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 9223372036854771712}, None),
    ],
)
def test_a_containers_memory_is_found(tmp_path, membership, files, expected):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    host = psutil.virtual_memory().total
    assert usable_memory(tmp_path, tmp_path / "membership") == min(host, expected or host)


@pytest.mark.parametrize(
    ("allowed", "limit"),
    [
        (8 * GIB, 4 * GIB),
        (64 * GIB, 16 * GIB),
        (2 * GIB, GIB if IS_FREE_THREADED else 1536 * MIB),
        (512 * MIB, 128 * MIB),
    ],
)
def test_the_default_limit_fits_the_container(monkeypatch, allowed, limit):
    monkeypatch.setattr("recordfeed_server.settings.usable_memory", lambda: allowed)
    assert Settings().memory_limit == limit and "memory_limit" not in Settings().model_fields_set
    assert Settings(memory_limit="8GiB").memory_limit == 8 * GIB


@pytest.mark.parametrize(("hard", "asked"), [(resource.RLIM_INFINITY, 10240), (500_000, 500_000)])
def test_the_descriptor_limit_that_is_asked_for_is_finite(monkeypatch, hard, asked):
    calls = []
    monkeypatch.setattr(resource, "getrlimit", lambda _: (256, hard))
    monkeypatch.setattr(resource, "setrlimit", lambda _, limits: calls.append(limits))
    server_module._allow_many_descriptors()
    assert calls == [(asked, hard)]


@pytest.mark.skipif(sys.platform != "linux", reason="renames Linux's constant")
def test_keepalive_is_set_under_macos_name_too(monkeypatch):
    idle = socket.TCP_KEEPIDLE
    monkeypatch.delattr(socket, "TCP_KEEPIDLE")
    monkeypatch.setattr(socket, "TCP_KEEPALIVE", idle, raising=False)
    with server_module._listen("127.0.0.1", 0) as listener:
        assert listener.getsockopt(socket.IPPROTO_TCP, idle) == 60


@pytest.mark.parametrize("command", ["up", "status", "down"])
def test_without_ray_a_cluster_command_still_has_its_help(monkeypatch, command):
    monkeypatch.setattr("recordfeed_server.commands.cluster.find_spec", lambda _: None)
    assert "--address" in CliRunner().invoke(build_cli(), ["cluster", command, "--help"]).output
    assert "`ray` extra" in CliRunner().invoke(build_cli(), ["cluster", command]).exception.message


def test_the_reference_works_offline_and_under_a_prefix(server):
    playwright = pytest.importorskip("playwright.sync_api")
    require("chromium")
    base, faults = "http://localhost/feed/", []

    def proxy(route):
        """Nothing but the prefix can be reached."""
        request = route.request
        if not request.url.startswith(base):
            faults.append(request.url)
            return route.abort()
        answer = httpx.request(
            request.method,
            f"{server.url}/{request.url.removeprefix(base)}",
            content=request.post_data,
            trust_env=False,
        )
        route.fulfill(status=answer.status_code, headers=dict(answer.headers), body=answer.content)

    quiet = "background-networking", "component-update", "sync", "quic"
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--no-first-run", *(f"--disable-{name}" for name in quiet)],
        ).new_page()
        page.on("pageerror", faults.append)
        page.route("**", proxy)
        page.goto(base + "docs")
        shuffle = page.locator("details", has_text="/v1/shuffle")
        shuffle.locator("summary").click()
        shuffle.get_by_role("button", name="Send").click()
        playwright.expect(shuffle.locator("pre")).to_contain_text("DT_INT64", timeout=30_000)
        assert "Records a batch" in page.text_content("#StreamOptions")
        paths = server.http.get("/openapi.json").json()["paths"]
        assert page.locator(".verb").count() == sum(map(len, paths.values())) and not faults
