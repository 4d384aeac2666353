import os
import shutil
import subprocess
import sys

import pytest
from websockets.exceptions import InvalidStatus

import recordfeed
from recordfeed_server.settings import Settings
from tests.support.http import Server, error_of
from tests.support.records import write_ids

TOKEN = "a-secret-for-this-test"


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    root = tmp_path_factory.mktemp("guarded")
    write_ids(root, [5])
    with Server(root, env={"RECORDFEED_TOKEN": TOKEN + "\n"}) as server:
        yield server
        assert TOKEN not in server.log()


def refused_socket(server, **options):
    with pytest.raises(InvalidStatus) as refusal, server.socket(**options):
        pass
    return refusal.value.response.status_code


@pytest.mark.parametrize(
    "header", [None, "Bearer", "Bearer wrong", f"Basic {TOKEN}", f"Bearer {TOKEN}x", b"Bearer \xe9"]
)
def test_the_token_guards_every_route_but_probes_and_pages(guarded, header):
    headers = {"Authorization": header} if header else {}
    public = set()
    for path, methods in guarded.http.get("/openapi.json").json()["paths"].items():
        for method in methods:
            if guarded.http.request(method, path, headers=headers).status_code != 401:
                public.add(path)
    assert public <= {"/", "/healthz", "/readyz"} <= public | {"/"}
    assert (
        refused_socket(guarded, additional_headers={} if isinstance(header, bytes) else headers)
        == 401
    )


@pytest.mark.parametrize("transport", ["http", "ws"])
def test_the_client_sends_its_token(guarded, transport):
    options = {"num_epochs": 1, "transport": transport}
    assert next(iter(recordfeed.Client(guarded.url, TOKEN).stream(".", **options))).size == 5
    with pytest.raises(recordfeed.Error, match="unauthenticated"):
        next(iter(recordfeed.Client(guarded.url).stream(".", **options)))


def test_another_address_needs_a_token_or_no_auth(tmp_path):
    command = [sys.executable, "-m", "recordfeed_server", "serve", tmp_path, "--host", "0.0.0.0"]
    refused = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert refused.returncode == 2 and "RECORDFEED_TOKEN, or pass --no-auth" in refused.stderr
    assert Settings(host="0.0.0.0", no_auth=True).token is None
    assert Settings(host="0.0.0.0", token="x").no_auth is False


@pytest.mark.parametrize(
    "origin", ["https://other.example", "null", "http://127.0.0.1:1", "http://localhost"]
)
def test_another_sites_page_is_refused(server, origin):
    error_of(server.http.post("/v1/shuffle", json={"value": [1]}, headers={"Origin": origin}), 403)
    assert refused_socket(server, origin=origin) == 403


def test_this_sites_page_is_served_and_another_sites_image_tag_is_not(server):
    assert server.http.get("/v1/streams", headers={"Origin": server.url}).status_code == 200
    error_of(server.http.get("/v1/streams", headers={"Sec-Fetch-Site": "cross-site"}), 403)


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:9", 200),
        ("[::1]:9", 200),
        ("127.0.0.1", 200),
        ("other.example", 403),
        ("localhost.other.example", 403),
        ("127.0.0.1.other.example", 403),
    ],
)
def test_a_tokenless_server_refuses_foreign_host_names(server, guarded, host, status):
    assert server.http.get("/v1/streams", headers={"Host": host}).status_code == status
    assert guarded.http.get("/healthz", headers={"Host": host}).status_code == 200


def test_nothing_outside_root_is_read_or_revealed(server, folder, tmp_path):
    write_ids(tmp_path, [3])
    (folder / "file").symlink_to(tmp_path / "part-00000")
    (folder / "dir").symlink_to(tmp_path)
    (folder / "dangling").symlink_to(tmp_path / "absent")
    up = os.path.relpath(tmp_path, server.root)
    for pattern in (
        up,
        f"{up}/*",
        f"{folder.name}/../{up}",
        "*/../..",
        str(tmp_path),
        f"{server.root}/{up}",
        f"{server.root}x",
        "file:///etc",
    ):
        error = server.error(403, file_pattern=pattern)
        assert str(tmp_path) not in error["message"] and str(server.root) not in error["message"]
    for name in (
        "",
        "file",
        "dangling",
        "dir",
        "dir/part-00000",
        "dir/absent",
        "dir/*",
        "*",
        "**/x",
        "dir/part@2",
    ):
        error = server.error(403, "/v1/files", file_pattern=f"{folder.name}/{name}")
        assert "--follow-symlinks" in error["message"] and str(tmp_path) not in error["message"]
    with Server(folder, "--follow-symlinks") as following:
        assert sorted(following.ids(file_pattern="dir/*")) == [0, 1, 2]
        following.error(403, file_pattern="..")
    shutil.rmtree(folder)


def test_links_within_root_are_followed_and_cycles_end(server, folder):
    write_ids(folder / "real", [3])
    (folder / "real/loop").symlink_to(folder / "real")
    (folder / "latest").symlink_to("real")
    assert sorted(server.ids(file_pattern=f"{folder.name}/latest")) == [0, 1, 2]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_tls(tmp_path):
    write_ids(tmp_path / "data", [500], padding=3000)
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = (
        "openssl req -x509 -newkey rsa:2048 -nodes "
        "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(
        [*request.split(), "-out", cert, "-keyout", key], check=True, capture_output=True
    )
    with Server(tmp_path / "data", "--tls-cert", cert, "--tls-key", key) as server:
        client = recordfeed.Client(server.url, ca_file=str(cert))
        for transport in ("http", "ws"):
            assert (
                sum(batch.size for batch in client.stream(".", num_epochs=3, transport=transport))
                == 1500
            )
        with pytest.raises(recordfeed.Error, match="CERTIFICATE_VERIFY_FAILED"):
            recordfeed.Client(server.url).files(".")
