import hashlib
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import recordfeed
from benchmarks.network import Proxy
from benchmarks.seaweed import Seaweed
from tests.support import engine
from tests.support.http import Server, eventually
from tests.support.network import isolated, require
from tests.support.records import write_ids

PREFIX = "my data/100%#é"
ROOT = f"s3://bucket/{PREFIX}"
IDS = {"num_epochs": 1, "features": {"id": "int64"}}
IN_ORDER = IDS | {"shuffle": False, "features": {"id": "int64", "pad": "string"}, "prefetch": 1}
SMALL_MEMORY = ("--memory-limit", "192MiB")


@pytest.fixture(scope="module")
def store():
    pytest.importorskip("obstore")
    require("weed")
    with isolated(), Seaweed() as running:
        yield running


@pytest.fixture(scope="module")
def served(store):
    with Proxy(store.port) as proxy, Server(ROOT, *SMALL_MEMORY, env=store.env(proxy.url)) as s3:
        yield proxy, s3
        assert "Traceback" not in s3.log()


@pytest.fixture
def proxy(served):
    proxy, _ = served
    proxy.requests.clear()
    yield proxy
    proxy.down, proxy.before_answer = False, lambda request: None


@pytest.fixture
def s3(served):
    return served[1]


@pytest.fixture
def upload(store, tmp_path):
    def upload(name, **layout):
        write_ids(tmp_path / name, **layout)
        store.upload(tmp_path / name, f"{PREFIX}/{name}")
        return tmp_path / name

    return upload


@pytest.fixture(scope="module")
def large(store, tmp_path_factory):
    """60 MB in one object: far more than the server and the client read ahead in SMALL_MEMORY."""
    folder = tmp_path_factory.mktemp("large")
    write_ids(folder, [2000], padding=10_000)
    store.upload(folder, f"{PREFIX}/large")
    return (folder / "part-00000").read_bytes()


def ids_of(batches):
    return [n for batch in batches for n in batch["id"].tolist()]


def check_manifest(s3, manifest):
    def check(entry):
        client = recordfeed.Client(s3.url, retry_seconds=0)
        stream = client.stream(
            "real/" + entry["file_pattern"],
            num_epochs=1,
            batch_size=500,
            allow=[
                "missing_shards",
                "mixed_splits",
            ],  # the sets are excerpts, with all their splits
        )
        digests = [hashlib.sha256(each).digest() for batch in stream for each in batch["records"]]
        assert hashlib.sha256(b"".join(sorted(digests))).hexdigest() == entry["records_sha256"]

    with ThreadPoolExecutor(4) as pool:  # so that the pauses after cut reads overlap
        list(pool.map(check, manifest.values()))


def test_real_sets_give_their_hashes_also_when_every_third_read_is_cut(
    store, proxy, s3, real_data, manifest
):
    store.upload(real_data, f"{PREFIX}/real")
    check_manifest(s3, manifest)
    cuts = []

    def cut_some(request):
        if b"range: bytes" in request.lower():
            cuts.append(1001 if len(cuts) % 3 == 0 else None)
            return cuts[-1]

    proxy.before_answer = cut_some
    check_manifest(s3, manifest)
    assert cuts.count(1001) > 20


def test_over_a_thousand_objects_have_the_order_and_cursors_of_the_files_on_disk(upload, proxy, s3):
    folder = upload("many", sizes=[2, 0, 3] * 370)
    options = {"file_pattern": "many/part-*", "batch_size": 100}
    assert len(recordfeed.Client(s3.url).files("many")["files"]) == 1110
    assert len(proxy.requests) <= 5 and any(b"continuation-token" in r for r in proxy.requests)

    on_disk, _ = engine.stream(folder.parent, **options)
    batches = list(recordfeed.Client(s3.url).stream(**IDS, **options))
    assert ids_of(batches) == engine.ids_of(on_disk) and len(ids_of(batches)) == 1850
    assert [batch.cursor for batch in batches] == [batch["cursor"] for batch in on_disk]
    assert s3.ids(**options, cursor=on_disk[15]["cursor"]) == engine.ids_of(on_disk[16:])


def test_patterns_match_as_on_disk(store, upload, s3):
    upload("tree/a b", sizes=[1, 1])
    upload("tree/[x]%20+", sizes=[1])
    upload("tree/_temporary", sizes=[1])
    others = {"tree/": b"placeholder", "tree/empty/": b"", "tree/empty_$folder$": b"folder"}
    for key, body in (others | {"tree/info.json": b"{}"}).items():
        store.request("PUT", f"{PREFIX}/{key}", body)
    everything = ["tree/[x]%20+/part-00000", "tree/a b/part-00000", "tree/a b/part-00001"]
    for pattern, expected in {
        "tree": everything,
        "tree/": everything,
        "tree/**/part-*": everything,
        f"{ROOT}/tree/*/*1": everything[2:],
        "tree/[x]%20+/part-00000": everything[:1],
    }.items():
        files = recordfeed.Client(s3.url).files(pattern)["files"]
        assert [file["path"] for file in files] == expected
    for absent in ("tre", "tree/empty", "tree/a\nb", "x" * 100_000):
        assert s3.error(404, file_pattern=absent)["code"] == "not_found"
    for outside in ("../x", "s3://bucket/other"):
        assert s3.error(403, file_pattern=outside)["code"] == "permission_denied"


def unread_bytes(port):
    """What waits in the kernel, on both ends of all connections to this port."""
    sockets = [line.split() for line in Path("/proc/thread-self/net/tcp").read_text().splitlines()]
    queues = [each[4] for each in sockets if f"0100007F:{port:04X}" in each[1:3]]
    return sum(int(size, 16) for both in queues for size in both.split(":"))


def test_a_paused_consumer_holds_no_request_open(large, proxy, s3):
    batches = iter(recordfeed.Client(s3.url, retry_seconds=0).stream("large", **IN_ORDER))
    first, counts = next(batches), []

    def settled():
        """An answer that was held open would stay unread."""
        stalled = unread_bytes(urlsplit(s3.url).port) and not unread_bytes(urlsplit(proxy.url).port)
        counts.append(stalled and len(proxy.requests))
        return stalled and counts[-5:] == [len(proxy.requests)] * 5

    eventually(settled)
    assert ids_of([first, *batches]) == list(range(2000))
    assert len(proxy.requests) > counts[-1]
    ranges = re.findall(rb"range: bytes=(\d+)-(\d+)", b"".join(proxy.requests).lower())
    sizes = [int(last) + 1 - int(start) for start, last in ranges]
    assert max(sizes) <= 2 << 20
    assert 0 < sum(sizes) - len(large) < 200_000  # a look at the first records, then each byte once


@pytest.mark.parametrize("change", ["replace", "replace during a cut", "delete"])
def test_a_changed_object_is_an_error_that_is_not_retried(store, large, proxy, s3, change):
    key, same_size = f"{PREFIX}/{change}/part-00000", large[:-1] + bytes([large[-1] ^ 1])
    store.request("PUT", key, large)

    def cut_then_replace(request):
        if b"range: bytes=0-" in request.lower():
            return 5000
        if b"range: bytes" in request.lower():  # for the rest of the body that was cut
            store.request("PUT", key, same_size)
            proxy.before_answer = lambda request: None

    if change == "replace during a cut":
        proxy.before_answer = cut_then_replace
    with pytest.raises(recordfeed.Error) as raised:
        for batch in recordfeed.Client(s3.url).stream(change, **IN_ORDER):
            if batch.index == 0:
                store.request(*(("DELETE", key) if change == "delete" else ("PUT", key, same_size)))
    assert raised.value.code == "data_loss" and "replaced or deleted" in raised.value.message
    assert raised.value.details == {"file": f"{change}/part-00000"}


def test_an_outage_is_unavailable_even_when_skipping_and_the_stream_resumes(large, proxy, s3):
    stream = recordfeed.Client(s3.url, retry_seconds=0).stream("large", on_error="skip", **IN_ORDER)
    batches = iter(stream)
    received = [next(batches)]
    proxy.down = True
    with ThreadPoolExecutor(1) as pool:  # both sit out the server's retries together
        listing = pool.submit(s3.error, 503, file_pattern=".")
        with pytest.raises(recordfeed.Error) as raised:
            for batch in batches:
                received.append(batch)
    assert raised.value.code == "unavailable" and "127.0.0.1" not in raised.value.message
    assert listing.result()["code"] == "unavailable"
    proxy.down = False
    assert ids_of([*received, *stream]) == list(range(2000))


def test_a_gs_root_is_read_through_the_xml_api(store, upload):
    upload("google", sizes=[5, 6])
    env = {
        "GOOGLE_BASE_URL": store.url,
        "GOOGLE_BEARER_TOKEN": "fake",
        "GOOGLE_SKIP_SIGNATURE": "true",
    }
    with Server("GS://bucket/", env=env) as server:
        assert server.ids(file_pattern=f"{PREFIX}/google", shuffle=False) == list(range(11))


def test_a_wrong_key_stops_the_start_with_its_cause(store):
    command = [sys.executable, "-m", "recordfeed_server", "serve", "s3://bucket", "--port", "0"]
    env = os.environ | store.env() | {"AWS_SECRET_ACCESS_KEY": "wrong"}
    ended = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert ended.returncode == 2 and "Traceback" not in ended.stderr
    assert "credentials read ROOT (403 SignatureDoesNotMatch)" in ended.stderr
