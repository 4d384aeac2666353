import json
import socket
import subprocess
import sys
from itertools import count, islice

import numpy as np
import pytest

import recordfeed
from recordfeed._core import attempts
from tests.support import scripted
from tests.support.awaited import Awaited
from tests.support.http import Server, eventually
from tests.support.order import epoch_order
from tests.support.records import example, write_ids, write_records

ID = {"features": {"id": "int64"}}
both_transports = pytest.mark.parametrize("transport", ["http", "ws"])


@pytest.fixture
def client(connect, server):
    return connect(server.url)


def ids(batches):
    return [n for batch in batches for n in batch["id"].tolist()]


@both_transports
def test_arrays_are_writable_aligned_and_never_recycled_while_held(client, folder, transport):
    records = [example(id=[n], wide=[float(n)] * 20_001, text=[b"%d\0" % n]) for n in range(60)]
    write_records(folder / "data", records)
    features = {
        "id": {"dtype": np.int64, "cast": "uint8"},
        "text": "bytes",
        "wide": {"dtype": "float", "shape": [20_001]},
    }
    kept = []
    for batch in client.stream(
        folder.name,
        features=features,
        batch_size=3,
        num_epochs=1,
        shuffle=False,
        transport=transport,
    ):
        assert list(batch) == ["id", "text", "wide"] and batch.size == 3
        assert all(array.flags.writeable and array.flags.aligned for array in batch.values())
        assert batch["text"].tolist() == [b"%d\0" % n for n in batch["id"]]
        kept += [batch["wide"][0, -2:]] * (batch.index % 2)
    assert np.array_equal(kept, [[n, n] for n in range(3, 60, 6)])


@both_transports
def test_state_is_that_of_the_last_batch_yielded_not_prefetched(server, client, folder, transport):
    write_ids(folder, [200])
    options = {
        "batch_size": 10,
        "file_buffer_size": 16,
        "num_epochs": 2,
        "transport": transport,
        **ID,
    }
    unbroken = list(client.stream(folder.name, **options))
    stream = client.stream(folder.name, **options)
    for index, _ in enumerate(stream):
        if index == 2 and isinstance(stream, recordfeed.Stream):
            eventually(lambda: stream._prefetcher._items.qsize() >= 8)
        resumed = client.stream(folder.name, **options)
        resumed.load_state_dict(json.loads(json.dumps(stream.state_dict())))
        rest = [batch for batch in resumed]  # noqa: C416
        assert ids(rest) == ids(unbroken[index + 1 :])
        assert [batch.index for batch in rest] == list(range(index + 1, 40))


def test_passes(client, folder):
    files = write_ids(folder, [25])
    stream = client.stream(folder.name, batch_size=10, num_epochs=1, **ID)
    assert ids(islice(stream, 1)) + ids(stream) == epoch_order(files, 0)
    assert stream.end == {"reason": "exhausted", "skipped": 0, "dropped": 0}
    assert ids(stream) == epoch_order(files, 1)
    between_passes = stream.state_dict()
    stream.set_epoch(7)
    assert ids(islice(stream, 1)) == epoch_order(files, 7)[:10]
    within_a_pass = stream.state_dict()
    stream.set_epoch(7)
    assert ids(stream) == epoch_order(files, 7)
    stream.load_state_dict(between_passes)
    assert ids(stream) == epoch_order(files, 2)
    stream.load_state_dict(within_a_pass)
    stream.set_epoch(7)
    assert ids(stream) == epoch_order(files, 7)[10:]


def test_an_endless_stream_with_max_batches_goes_on_in_the_next_pass(client, folder):
    files = write_ids(folder, [10])
    stream = client.stream(
        folder.name, batch_size=2, max_batches=2, step_offset=1, step_stride=2, **ID
    )
    steps = np.reshape(epoch_order(files, 0) + epoch_order(files, 1), (-1, 2))
    assert ids(islice(stream, 1)) + ids(stream) + ids(stream) == steps[1:8:2].ravel().tolist()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": {"i": "7"}, "num_epochs": "3"},
        {"batch_size": 8, "world_size": 4, "rank": 3, "drop_remainder": True},
        {"batch_size": 5, "step_offset": 2, "step_stride": 3},
        {"batch_size": 5, "shard_index": 1, "num_shards": 2},
        {"batch_size": 5, "max_batches": 4},
        {"num_epochs": 0, "max_batches": 9},
    ],
)
def test_len_is_the_number_of_batches(client, folder, options):
    write_ids(folder, [10, 10, 83])
    stream = client.stream(folder.name, **{"num_epochs": 1} | options)
    assert len(stream) == sum(1 for _ in stream) > 0


def test_an_endless_stream_has_no_len(client):
    with pytest.raises(TypeError, match="endless"):
        len(client.stream("anything"))


def test_a_killed_server_is_resumed_with_no_gap_or_repeat(tmp_path):
    files = write_ids(tmp_path, [3000, 2000], padding=5000)
    options = {"batch_size": 50, "file_buffer_size": 100, "num_epochs": 3, "prefetch": 1}
    options |= {
        "features": {"id": "int64", "pad": "string"},
        "step_offset": 1,
        "step_stride": 2,
        "max_batches": 140,
    }
    received = []
    with Server(tmp_path) as server, Awaited(server.url) as awaited:
        streams = [
            client.stream(".", transport=transport, **options)
            for client in (recordfeed.Client(server.url), awaited)
            for transport in ("http", "ws")
        ]
        for step in zip(*streams, strict=True):
            received.append([batch["id"].tolist() for batch in step])
            if step[0].index in (11, 151):
                server.kill()
                server.start()
        assert server.log().count("resumed=True") >= 4
    everything = [n for epoch in range(3) for n in epoch_order(files, epoch, file_buffer_size=100)]
    assert received == [
        [step] * 4 for step in np.reshape(everything, (-1, 50))[1::2][:140].tolist()
    ]


def test_a_lost_server_is_given_up_after_retry_seconds(connect):
    with scripted.Scripted(scripted.stream(scripted.batch(0)), *[scripted.stream()] * 99) as server:
        batches = iter(connect(server.url, retry_seconds=0.2).stream("."))
        next(batches)
        with pytest.raises(recordfeed.Error, match=f"unavailable: lost {server.url}"):
            list(batches)


@pytest.mark.timeout(30)
def test_a_server_that_was_never_reached_is_named_without_a_long_wait(connect, monkeypatch):
    monkeypatch.setattr(attempts, "monotonic", count().__next__)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(recordfeed.Error, match=f"cannot reach {url}"):
            next(iter(connect(url).stream("data")))


@both_transports
def test_errors_carry_the_servers_code_and_details(client, transport):
    with pytest.raises(recordfeed.Error) as failure:
        next(iter(client.stream("data", batch_sise=3, transport=transport)))
    assert (failure.value.code, failure.value.details["option"]) == (
        "invalid_argument",
        "batch_sise",
    )


@both_transports
def test_break_lets_the_trainer_exit_and_the_server_free_the_stream(server, folder, transport):
    write_ids(folder, [1000])
    program = f"""
import sys, recordfeed
stream = recordfeed.Client({server.url!r}).stream({folder.name!r}, transport={transport!r})
for batch in stream:
    break
print("left", flush=True)
sys.stdin.read()
held = iter(stream)
next(held)
"""
    with subprocess.Popen(
        [sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as trainer:
        assert trainer.stdout.readline() == b"left\n"
        eventually(lambda: not server.open_streams(folder.name))
        trainer.stdin.close()
        assert trainer.wait(20) == 0


def test_ragged_and_sparse_helpers(client, folder):
    lists = [{"t": [[1, 2], [3]]}, {"t": []}, {"t": [[4, 5, 6]]}]
    write_records(
        folder / "data", [example({"s": [b"x"] * n or None}, each) for n, each in enumerate(lists)]
    )
    specs = {
        "features": {"s": {"dtype": "string", "kind": "ragged"}},
        "sequence_features": {
            "t": {"dtype": "int64", "kind": "ragged"},
            "p": {"dtype": "int64", "kind": "sparse", "key": "t"},
        },
    }
    [batch] = client.stream(folder.name, num_epochs=1, shuffle=False, **specs)
    assert [[step.tolist() for step in row] for row in batch["t"]] == [each["t"] for each in lists]
    assert batch["t"][-1][0].tolist() == [4, 5, 6] and len(batch["t"]) == 3
    assert batch["s"].to_padded().tolist() == [[b"", b""], [b"x", b""], [b"x", b"x"]]
    padded = [[[1, 2, -1], [3, -1, -1]], [[-1] * 3] * 2, [[4, 5, 6], [-1] * 3]]
    assert batch["t"].to_padded(-1).tolist() == batch["p"].to_padded(-1).tolist() == padded


def test_a_rank_with_no_records_still_gets_its_last_batch(client, folder):
    write_ids(folder, [9])
    features = {
        "id": "int64",
        "pad": "string",
        "r": {"dtype": "int64", "kind": "sparse", "key": "id"},
    }
    batches = list(
        client.stream(
            folder.name, batch_size=2, rank=3, world_size=4, num_epochs=1, features=features
        )
    )
    assert [batch.size for batch in batches] == [2, 0]
    assert batches[1]["id"].shape == batches[1]["pad"].shape == (0,)


def test_a_state_does_not_decide_which_features_are_read(client, folder):
    write_records(folder / "part", [example(fare=[n], tips=[n], tolls=[0.5]) for n in range(9)])

    def resumed(state, features):
        stream = client.stream(folder.name, features=features, batch_size=3, shuffle=False)
        stream.load_state_dict(state)
        return next(iter(stream)), stream.state_dict()

    _, state = resumed(client.stream("any").state_dict(), ["fare"])
    state["specs"]["features"]["fare"]["cast"] = "int8"  # shows that it is not inferred again
    released = {name: value for name, value in state.items() if name != "inferred_for"}
    for saved, features, names in [
        (state, ["fare", "tips"], {"fare", "tips"}),
        (state, "tips,tolls", {"tips", "tolls"}),
        (state, "auto", {"fare", "tips", "tolls"}),
        (released, ["fare", "tips"], {"fare", "tips"}),
        (released, ["fare"], {"fare"}),
    ]:
        batch, _ = resumed(saved, features)
        assert (set(batch), batch.index) == (names, 1)
        assert "fare" not in names or batch["fare"].dtype == np.int8
    assert list(resumed(resumed(state, "auto")[1], ["tips"])[0]) == ["tips"]


def test_moving_a_stream_ends_its_iteration_with_an_error(client, folder):
    write_ids(folder, [100])
    stream = client.stream(folder.name, **ID)
    for interrupt in (stream.close, lambda: stream.set_epoch(3), lambda: next(iter(stream))):
        next(batches := iter(stream))
        interrupt()
        with pytest.raises(recordfeed.Error, match="closed, moved or iterated anew"):
            next(batches)


@both_transports
def test_a_queue_gives_a_batch_again_if_its_loop_was_left(client, folder, transport):
    write_ids(folder, [50])
    options = {"file_pattern": folder.name, "batch_size": 10, "num_epochs": 1, **ID}
    with client.queue(folder.name, transport=transport, **options) as queue:
        assert [batch.index for batch in islice(queue, 2)] == [0, 1]
        assert sorted(batch.index for batch in queue) == [1, 2, 3, 4]
        assert queue.status()["state"] == "finished"
        queue.delete()
        with pytest.raises(recordfeed.Error, match="not_found"):
            queue.status()
