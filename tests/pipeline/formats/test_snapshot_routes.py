"""Snapshots on a real server: names, status, deletion, killed writers and full disks."""

import os
import random
import subprocess
import time

import psutil
import pytest

import recordfeed
from recordfeed_server.settings import Settings
from tests.support.http import Server, error_of, eventually
from tests.support.records import flip_bit, write_ids
from tests.support.snapshots import EVERY_KIND, copied, write_mixed

pytestmark = pytest.mark.filterwarnings("ignore:absent_feature", "ignore:no_records")
IDS = {"file_pattern": "part-*", "num_epochs": 1, "features": {"id": "int64", "pad": "string"}}
RECORDS = 4000
ENDLESS = IDS | {"num_epochs": 1 << 40, "features": {"id": "int64"}, "batch_size": 1}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    write_ids(root, [RECORDS // 2] * 2, padding=3000)
    write_mixed(root)
    copied("snapshot_default", root)
    copied("save_empty", root)
    return root


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    return tmp_path_factory.mktemp("home") / "state"


@pytest.fixture(scope="module")
def server(root, state):
    with Server(root, "--state-dir", state) as running:
        assert running.http.get("/v1/snapshots").json() == {"snapshots": []}
        assert not state.exists()
        yield running
        assert "Traceback" not in running.log()


def start(server, name, options):
    response = server.http.post("/v1/snapshots", json={"name": name, "options": options})
    assert response.status_code == 202, response.text
    return response.json()


def ids(client, name):
    stream = client.stream(snapshot=name, num_epochs=1, shuffle=False)
    return sorted(n for batch in stream for n in batch["id"].tolist())


def test_status_and_listing(server, client, state):
    status = client.snapshot("kinds", compression="snappy", **EVERY_KIND)
    facts = {"state": "ready", "batches": 3, "records": 10, "compression": "SNAPPY", "version": 2}
    assert status.items() >= facts.items()
    pair = {"dtype": "DT_FLOAT", "tensor_shape": [4, 2], "tensor_size_bytes": 32, "total_bytes": 80}
    assert status["tensors"]["pair"] == pair
    assert (state / status["path"] / "snapshot.metadata").is_file()
    assert status in server.http.get("/v1/snapshots").json()["snapshots"]
    batch = next(iter(client.stream(snapshot="kinds", shuffle=False)))
    assert batch["padded"].lengths.tolist() == [0, 1, 2, 3] and batch["pair"].shape == (4, 2)
    assert server.error(409, "/v1/snapshots", name="kinds", options=IDS)["code"] == "conflict"


@pytest.mark.parametrize(
    "options",
    [
        {"snapshot": "lengths"},
        {"snapshot": "lengths", "batched": False, "batch_size": 2},
        {"snapshot": "lengths", "world_size": 2, "rank": 1},
        {"snapshot_path": "snapshot_default", "batch_size": 2},
        {"snapshot_path": "snapshot_default", "batched": {"b": True}, "num_shards": 2},
        {"snapshot_path": "save_empty"},
    ],
)
def test_len(server, client, options):
    server.http.post("/v1/snapshots", json={"name": "lengths", "options": EVERY_KIND})
    client.snapshot("lengths")
    stream = client.stream(num_epochs=3, **options)
    assert len(stream) == sum(1 for _ in stream)


@pytest.mark.parametrize("name", ["..", "../out", "a/b", ".hidden", "", "a\0"])
def test_a_name_cannot_leave_the_state_folder(server, name):
    server.error(400, "/v1/snapshots", name=name, options=IDS)
    server.error(400, snapshot=name)


def test_bad_requests_leave_nothing(server, state):
    for status, options in [(400, {"num_epochs": 0}), (404, {"file_pattern": "nothing"})]:
        server.error(status, "/v1/snapshots", name="bad", options=IDS | options)
    error_of(server.http.get("/v1/snapshots/bad"), 404)
    error_of(server.http.delete("/v1/snapshots/bad"), 404)
    assert not list(state.rglob("*bad*"))


def test_a_failure_is_kept_until_the_name_is_used_again(server, client, root, state):
    write_ids(root / "damaged", [1000])
    flip_bit(root / "damaged/part-00000", -5)
    with pytest.raises(recordfeed.Error, match="checksum"):
        client.snapshot("retry", **IDS | {"file_pattern": "damaged"})
    assert client.snapshot("retry", wait=False)["error"]["code"] == "data_loss"
    assert "checksum" in server.error(409, snapshot="retry")["message"]
    assert not list(state.rglob("*retry*"))
    status = client.snapshot("retry", **IDS | {"file_pattern": "damaged", "on_error": "skip"})
    assert (status["records"], status["skipped"]) == (999, 1)


def test_deleting_stops_a_writer(server, client, state):
    assert start(server, "slow", ENDLESS)["state"] == "writing"
    eventually(lambda: client.snapshot("slow", wait=False)["records"])
    server.error(409, snapshot="slow")
    server.error(409, "/v1/snapshots", name="slow", options=IDS)
    client.delete_snapshot("slow")
    assert not list(state.rglob("*slow*")) and not server.open_streams()


def test_a_deleted_snapshot_is_read_to_the_end(server, client):
    client.snapshot("doomed", **IDS)
    batches = iter(client.stream(snapshot="doomed", num_epochs=4, shuffle=False))
    seen = next(batches)["id"].tolist()
    client.delete_snapshot("doomed")
    client.snapshot("doomed", **EVERY_KIND)
    assert server.open_streams()
    seen += [n for batch in batches for n in batch["id"].tolist()]
    assert sorted(seen) == sorted(4 * list(range(RECORDS)))

    def held():
        descriptors = f"/proc/{server.process.pid}/fd"
        links = (os.path.realpath(f"{descriptors}/{n}") for n in os.listdir(descriptors))
        return [link for link in links if ".snapshot" in link]

    if psutil.LINUX:  # its disk space comes back
        eventually(lambda: not held(), 5)


def test_a_killed_writer_leaves_all_or_nothing(root, tmp_path):
    chance, kept = random.Random(7), {}
    with Server(root, "--state-dir", tmp_path) as server:
        client = recordfeed.Client(server.url)
        began = time.monotonic()
        kept["first"] = client.snapshot("first", **IDS)
        seconds = time.monotonic() - began
        for round in range(3):
            for n in range(3):
                start(server, f"try-{round}-{n}", IDS)
                time.sleep(chance.uniform(0, seconds))
            start(server, "never", ENDLESS)
            server.kill()
            assert list(tmp_path.glob("snapshots/.never*"))
            server.start()
            listed = server.http.get("/v1/snapshots").json()["snapshots"]
            found = {status["name"]: status for status in listed}
            assert found.items() >= kept.items() and "never" not in found
            assert sorted(os.listdir(tmp_path / "snapshots")) == sorted(found)
            for name in found.keys() - kept.keys():
                assert ids(client, name) == list(range(RECORDS))
            kept = found


def test_servers_can_share_a_state_folder(server, client, root, state):
    start(server, "shared", ENDLESS | {"batch_size": 2})
    with Server(root, "--state-dir", state) as second:
        second.error(409, "/v1/snapshots", name="shared", options=IDS)
        assert list(state.glob("snapshots/.shared*"))
    client.delete_snapshot("shared")


def test_a_full_disk(root, tmp_path):
    mount = f'mount -t tmpfs -o size=2m none "{tmp_path}" && exec "$@"'
    prefix = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if not psutil.LINUX or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("a small filesystem cannot be mounted here")
    with Server(root, "--state-dir", tmp_path, prefix=prefix) as server:
        client = recordfeed.Client(server.url)
        with pytest.raises(recordfeed.Error, match="No space left") as caught:
            client.snapshot("big", **IDS)
        assert caught.value.code == "resource_exhausted" and str(tmp_path) not in str(caught.value)
        assert os.listdir(f"/proc/{server.process.pid}/root{tmp_path}/snapshots") == []
        client.snapshot("big", **IDS | {"features": {"id": "int64"}})
        assert ids(client, "big") == list(range(RECORDS))


def test_the_default_state_folder_is_never_under_root(tmp_path, monkeypatch):
    monkeypatch.delenv("RECORDFEED_STATE_DIR", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    folders = {Settings(root=str(tmp_path / name)).state_folder() for name in ("a", "a/", "b")}
    assert len(folders) == 2 and all(each.is_relative_to(tmp_path / "state") for each in folders)
    assert Settings(root=str(tmp_path)).state_folder() is None
