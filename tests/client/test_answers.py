"""What the clients make of each answer that a server, or a proxy before it, can give."""

import base64
import gc
import itertools
import sys
import threading
import warnings
import weakref

import pytest

import recordfeed
from recordfeed._core import attempts
from tests.support.scripted import Answer, Scripted, batch, end, refusal, reply, stream

SUSPECT = [{"code": "missing_shards", "message": "part 3 of 4 is absent"}]
SPECS = {"features": {"id": {"dtype": "int64"}}, "sequence_features": {}}


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    """Pauses take no time, and each look at the clock finds it a second later."""
    monkeypatch.setattr(attempts, "monotonic", itertools.count(1).__next__)
    for name in ("_FIRST_PAUSE", "_INDEX_PAUSE"):
        monkeypatch.setattr(attempts, name, 0)


def indices(batches):
    return [each.index for each in batches]


def building(progress):
    return refusal(503, "unavailable", progress=progress)


def test_an_index_is_awaited_on_its_own_server_while_it_advances(connect, caplog):
    waits = [building(n / 100) for n in range(100)]
    script = [*waits, stream(batch(0), end()), *waits[:3], reply(files=[])]
    with Scripted(*script) as first, Scripted() as second:
        client = connect([first.url, second.url], retry_seconds=0)
        assert indices(client.stream("data")) == [0]
        assert [each.getMessage()[-3:] for each in caplog.records] == [
            f"{n:2}%" for n in range(0, 100, 10)
        ]
        assert client.files("data") == {"files": []}
    assert not second.seen


def test_an_index_that_stands_still_is_given_up(connect):
    with Scripted(*[building(0.5)] * 50) as server, pytest.raises(recordfeed.Error) as caught:
        connect(server.url, retry_seconds=0).files("data")
    assert (caught.value.code, caught.value.details["progress"]) == ("unavailable", 0.5)


def test_progress_that_only_goes_back_and_forth_is_no_advance(connect):
    script = [building(0.5), building(0.25)] * 25
    with Scripted(*script) as server, pytest.raises(recordfeed.Error, match="unavailable"):
        connect(server.url, retry_seconds=0).files("data")


def test_a_terminal_gets_one_line_that_is_then_cleared(connect, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with Scripted(building(0.25), building(0.5), reply()) as server:
        connect(server.url).schema("data")
    line = "\rrecordfeed: the server is building an index: {}%\x1b[K"
    assert capsys.readouterr().err == line.format(25) + line.format(50) + "\r\x1b[K"


def test_each_warning_is_raised_once_and_not_on_the_receiving_thread(connect):
    late = [{"code": "no_records", "message": "there are none"}]
    script = [
        reply(**SPECS, warnings=SUSPECT),
        stream(batch(0, warnings=SUSPECT)),
        stream(batch(1, warnings=SUSPECT), end(warnings=late)),
    ]
    shown = []
    with Scripted(*script) as server, warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda w, *_: shown.append((w, threading.current_thread().name))
        assert indices(connect(server.url).stream("data", features="auto")) == [0, 1]
    assert [(type(w), w.code) for w, _ in shown] == [
        (recordfeed.Warning, code) for code in ("missing_shards", "no_records")
    ]
    assert str(shown[0][0]) == "missing_shards: part 3 of 4 is absent"
    assert "recordfeed" not in {thread for _, thread in shown}


def test_a_warning_points_at_the_users_line():
    with Scripted(stream(batch(0, warnings=SUSPECT))) as server, pytest.warns() as caught:
        next(iter(recordfeed.Client(server.url).stream("data", max_batches=1)))
    assert [each.filename for each in caught] == [__file__]


def test_the_edition_goes_with_each_reconnection_of_its_own_pass(connect):
    script = [stream(batch(0, edition="a")), stream(batch(1, edition="b"), end())]
    with Scripted(*script, stream(batch(1, edition="b"), end()), stream(end())) as server:
        batches = connect(server.url).stream("data", num_epochs=1)
        assert indices(itertools.islice(batches, 2)) == [0, 1]
        assert "b" not in batches.state_dict().values()
        assert indices(iter(batches)) == [1] and not indices(iter(batches))
    assert [seen.body["_edition"] for seen in server.seen] == ["", "a", "b", ""]


def test_the_end_is_kept(connect):
    counts = {"skipped": 1, "dropped": 2, "too_long": 3, "truncated": 4}
    with Scripted(stream(end("source_exhausted", source="7", **counts))) as server:
        batches = connect(server.url).stream(sources={"7": {"file_pattern": "a"}})
        assert not indices(batches)
    assert batches.end == {"reason": "source_exhausted", "source": "7", **counts}


@pytest.mark.parametrize(
    "origin", [{"sources": {"a": {"tfds": "a"}}}, {"tfds": "a", "split": "train"}], ids=str
)
def test_specs_are_inferred_for_any_origin(connect, origin):
    with Scripted(reply(**SPECS), stream(end())) as server:
        batches = connect(server.url).stream(features=["id"], **origin)
        assert not indices(batches)
    assert server.seen[0].body == origin | {"features": ["id"]}
    assert server.seen[1].body["features"] == SPECS["features"]
    assert batches.state_dict()["specs"] == SPECS


@pytest.mark.parametrize("status", [408, 429, 500, 502, 503, 504, 520])
def test_a_proxys_passing_trouble_is_waited_out(connect, status):
    pages = [Answer(status, b"<html>"), Answer(status, b'{"error": {"code": "Busy"}}')]
    with Scripted(*pages, stream(batch(0), end())) as proxy:
        assert indices(connect(proxy.url).stream("data")) == [0]


@pytest.mark.parametrize(
    ("status", "code", "words"),
    [
        (401, "unauthenticated", "401 Unauthorized"),
        (403, "permission_denied", "403 Forbidden"),
        (413, "too_large", "the proxy's limit"),
        (301, "invalid_argument", "redirect to 'https://elsewhere/v1/files'"),
        (307, "invalid_argument", "redirect to 'https://elsewhere/v1/files'"),
        (200, "internal", "did not answer as recordfeed does"),
    ],
)
def test_a_proxys_refusal_is_named(connect, status, code, words):
    page = Answer(status, b"<html>", {"Location": "https://me:secret@elsewhere/v1/files?secret"})
    with Scripted(page) as proxy, pytest.raises(recordfeed.Error, match=words) as caught:
        connect(proxy.url).files("data")
    assert caught.value.code == code and len(proxy.seen) == 1


def test_a_full_replica_is_passed_over_and_a_lone_one_is_waited_for(connect):
    full = refusal(429, "resource_exhausted")
    with Scripted(full) as first, Scripted(stream(batch(0), end())) as second:
        assert indices(connect([first.url, second.url], retry_seconds=0).stream("data")) == [0]
    with Scripted(full, stream(batch(0)), *[full] * 30, stream(batch(1), end())) as lone:
        assert indices(connect(lone.url).stream("data")) == [0, 1]
    with Scripted(*[full] * 30) as lone, pytest.raises(recordfeed.Error, match="resource_exh"):
        indices(connect(lone.url).stream("never fits"))


def test_a_queue_works_behind_a_proxy_that_chunks_or_closes(connect):
    script = [
        Answer(body=batch(0), chunked=True),
        Answer(body=batch(1), headers={"Connection": "close"}),
        Answer(body=batch(2, warnings=SUSPECT)),
        Answer(204),
    ]
    with Scripted(*script) as proxy, pytest.warns(recordfeed.Warning):
        batches = list(connect(proxy.url, retry_seconds=0).queue("work"))
    assert [each["id"].tolist() for each in batches] == [[0], [1], [2]]
    assert batches[0]["id"].flags.writeable and proxy.seen[-1].path.endswith("&ack=2")


def test_a_login_in_the_url_is_sent_and_never_shown(connect):
    with Scripted(reply(), reply(), Answer(403)) as proxy:
        url = proxy.url.replace("//", "//me:s%40cret@") + "/feed/"
        connect(url).files("data")
        connect(url, "token").files("data")
        with pytest.raises(recordfeed.Error, match=f"{proxy.url}/feed answered 403"):
            connect(url).files("data")
    sent = [(seen.path, seen.headers["Authorization"]) for seen in proxy.seen[:2]]
    basic = f"Basic {base64.b64encode(b'me:s@cret').decode()}"
    assert sent == [("/feed/v1/files", basic), ("/feed/v1/files", "Bearer token")]
    for wrong in (url, "ftp://me:secret@host", "me:secret@host:x", "http://me:1/secret@host"):
        with pytest.raises(recordfeed.Error) as caught:
            connect(wrong).files("data")
        assert "cret" not in str(caught.value) and "me:" not in str(caught.value)


def test_a_refused_request_is_freed_without_the_collector():
    class Specs(dict):
        pass

    specs = Specs()
    alive = weakref.ref(specs)
    gc.disable()
    try:
        with Scripted(refusal(400, "invalid_argument")) as server:
            try:
                recordfeed.Client(server.url).parse([b""], specs)
            except recordfeed.Error:
                del specs
        assert alive() is None
    finally:
        gc.enable()
