"""A server without a token, and the other accounts on its host."""

import http.client
import os
import socket
import stat

import httpx
import pytest

import recordfeed
from recordfeed_server.accounts import Accounts
from tests.support.asgi import in_process
from tests.support.http import Server
from tests.support.records import write_ids

OTHER_ACCOUNT = 54321
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another account")


def socket_of(uid):
    os.seteuid(uid)
    try:
        return socket.socket()
    finally:
        os.seteuid(0)


def status_for(uid, server, path, headers=None):
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    with socket_of(uid) as connection.sock:
        connection.sock.connect(("127.0.0.1", server.port))
        connection.request("GET", path, headers=headers or {})
        with connection.getresponse() as response:
            return response.status


@needs_root
def test_another_account_is_refused_all_but_the_probes(server):
    upgrade = {
        "Connection": "Upgrade",
        "Upgrade": "websocket",
        "Sec-WebSocket-Version": "13",
        "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==",
    }
    for uid, plain, upgraded in ((0, 200, 101), (OTHER_ACCOUNT, 401, 401)):
        assert status_for(uid, server, "/v1/streams") == plain
        assert status_for(uid, server, "/v1/batches", upgrade) == upgraded
        assert status_for(uid, server, "/healthz") == 200


@needs_root
def test_a_proxys_header_changes_nobodys_account(server):
    with socket.create_connection(("127.0.0.1", server.port)) as owners:
        forwarded = {"X-Forwarded-For": f"127.0.0.1:{owners.getsockname()[1]}"}
        assert status_for(OTHER_ACCOUNT, server, "/v1/streams", forwarded) == 401
        assert status_for(0, server, "/v1/streams", {"X-Forwarded-For": "192.0.2.1"}) == 200


@needs_root
def test_no_auth_or_the_token_admits_another_account(tmp_path):
    with Server(tmp_path, "--no-auth") as server:
        assert status_for(OTHER_ACCOUNT, server, "/v1/streams") == 200
    with Server(tmp_path, env={"RECORDFEED_TOKEN": "fake"}) as server:
        token = {"Authorization": "Bearer fake"}
        assert status_for(OTHER_ACCOUNT, server, "/v1/streams", token) == 200


@needs_root
def test_the_owner_need_not_be_root_and_a_closed_socket_is_nobodys(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener, socket_of(OTHER_ACCOUNT) as client:
        client.connect(listener.getsockname())
        ends = client.getsockname(), listener.getsockname()
        assert not Accounts().is_owner_or_root(*ends)
        monkeypatch.setattr(os, "geteuid", lambda: OTHER_ACCOUNT)
        assert Accounts().is_owner_or_root(*ends)
        client.close()
        assert not Accounts().is_owner_or_root(*ends)


def test_the_owner_is_known_over_ipv6(tmp_path):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("there is no IPv6 loopback")
    with Server(tmp_path, "--host", "::1") as server:
        assert httpx.get(f"{server.url}/v1/streams", trust_env=False).status_code == 200


@pytest.mark.parametrize("url", ["http://localhost:8", "http://127.0.0.1:8"])
async def test_a_caller_in_the_same_process_is_admitted(tmp_path, url):
    async with in_process(tmp_path, url) as client:
        assert (await client.get("/v1/streams")).status_code == 200


@pytest.mark.parametrize("token", ["clé", "voilà", "鍵"])
async def test_a_token_may_have_any_letters(tmp_path, token):
    write_ids(tmp_path, [5])
    with Server(tmp_path, env={"RECORDFEED_TOKEN": token}) as server:
        as_curl = {"Authorization": f"Bearer {token}".encode()}
        assert server.http.get("/v1/streams", headers=as_curl).status_code == 200
        assert len(recordfeed.Client(server.url, token).files(".")["files"]) == 1
        async with recordfeed.AsyncClient(server.url, token) as client:
            assert len((await client.files("."))["files"]) == 1


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_snapshots_are_kept_from_other_accounts(tmp_path):
    write_ids(tmp_path / "data", [5])
    state = tmp_path / "state"
    with Server(tmp_path / "data", "--state-dir", state) as server:
        recordfeed.Client(server.url).snapshot("kept", ".", num_epochs=1)
    assert mode_of(state) == mode_of(state / "snapshots") == 0o700


def test_an_open_state_folder_is_closed_at_the_start(tmp_path):
    default, chosen = tmp_path / "recordfeed", tmp_path / "chosen"
    for folder in (tmp_path / "data", default, chosen, chosen / "index", chosen / "snapshots"):
        folder.mkdir()
        folder.chmod(0o755)
    with Server(tmp_path / "data", env={"XDG_STATE_HOME": str(tmp_path)}):
        assert mode_of(default) == 0o700
    with Server(tmp_path / "data", "--state-dir", chosen):
        assert mode_of(chosen / "index") == mode_of(chosen / "snapshots") == 0o700
        assert mode_of(chosen) == 0o755  # it may be a folder with other uses
