"""/v1/batches over HTTP and WebSocket, as a program without our client sees it."""

import json
import socket

import pytest
import safetensors.numpy
from websockets.exceptions import ConnectionClosed

from tests.support.http import error_of, eventually, ids_in, safetensors_messages, stalled
from tests.support.order import epoch_order
from tests.support.records import example, write_ids, write_records

ID = {"features": {"id": "int64"}, "num_epochs": 1}


def over_websocket(server, **options):
    with server.socket() as connection:
        connection.send(json.dumps(options))
        return list(connection)


def test_get_post_and_websocket_send_the_same_bytes(server, folder):
    files = write_ids(folder, [40, 30])
    options = {"file_pattern": folder.name, "batch_size": 16, "file_buffer_size": 5, **ID}
    posted = server.http.post("/v1/batches", json=options)
    assert posted.headers["content-type"] == "application/x-ndjson"
    query = options | {"features": json.dumps(ID["features"]), "batch_size": '{"i": "16"}'}
    assert server.http.get("/v1/batches", params=query).content == posted.content
    assert over_websocket(server, **options) == posted.text.splitlines()
    assert over_websocket(server, format="safetensors", **options) == list(
        safetensors_messages(server, **options)
    )
    *batches, end = map(json.loads, posted.text.splitlines())
    assert ids_in(batches) == epoch_order(files, file_buffer_size=5)
    assert end == {
        "type": "end",
        "reason": "exhausted",
        "cursor": end["cursor"],
        "batches": 5,
        "records": 70,
        "skipped": 0,
        "dropped": 0,
    }


def test_every_kind_in_both_formats(server, folder):
    records = [
        example(
            {"n": [1], "x": [0.5, float("nan")], "s": [b"a", b"\xff"]}, {"t": [[1, 2], [3, 4]]}
        ),
        example({"n": [2], "x": [float("-inf")]}, {"t": [[5, 6]]}),
    ]
    write_records(folder / "data", records)
    features = {
        "n": "int64",
        "x": {"dtype": "float32", "kind": "padded"},
        "s": {"dtype": "string", "kind": "ragged"},
        "sparse": {"dtype": "string", "kind": "sparse", "key": "s"},
    }
    lists = {
        "t": {"dtype": "int64", "shape": [2]},
        "r": {"dtype": "int64", "kind": "ragged", "key": "t"},
    }
    options = {
        "file_pattern": folder.name,
        "shuffle": False,
        "num_epochs": 1,
        "features": features,
        "sequence_features": lists,
    }
    got = server.messages(**options)[0]["features"]
    assert got["n"] == {
        "dtype": "DT_INT64",
        "tensor_shape": [2],
        "tensor_size_bytes": 16,
        "values": [1, 2],
    }
    assert got["x"]["values"]["values"] == [[0.5, "NaN"], ["-Infinity", 0.0]]
    assert got["s"]["values"]["values"] == ["a", {"b64": "/w=="}]
    message = next(safetensors_messages(server, **options))
    tensors = {name: array.tolist() for name, array in safetensors.numpy.load(message).items()}
    assert len(tensors.pop("x:values")) == 2
    assert tensors == {
        "n": [1, 2],
        "x:lengths": [2, 1],
        "s:values:sizes": [1, 1], "s:values:bytes": [97, 255], "s:row_splits:0": [0, 2, 2],
        "sparse:values:sizes": [1, 1], "sparse:values:bytes": [97, 255],
        "sparse:indices": [[0, 0], [0, 1]], "sparse:dense_shape": [2, 2],
        "t:values": [[[1, 2], [3, 4]], [[5, 6], [0, 0]]], "t:lengths": [2, 1],
        "r:values": [1, 2, 3, 4, 5, 6], "r:row_splits:0": [0, 2, 3], "r:row_splits:1": [0, 2, 4, 6],
    }  # fmt: skip
    header = json.loads(message[8 : 8 + int.from_bytes(message[:8], "little")])
    kinds = {
        "n": "dense",
        "x": "padded",
        "s": "ragged",
        "sparse": "sparse",
        "t": "padded",
        "r": "ragged",
    }
    assert json.loads(header["__metadata__"]["layout"]) == kinds


@pytest.mark.parametrize(
    "features",
    [
        {"a": "string", "a:sizes": "int64"},
        {"__metadata__": "int64"},
        {"a": {"dtype": "int64", "kind": "ragged"}, "a:values": "int64"},
    ],
)
def test_output_names_that_would_collide_are_refused(server, folder, features):
    write_ids(folder, [1])
    assert "collides" in server.error(400, file_pattern=folder.name, features=features)["message"]


def test_max_batches_ends_an_endless_stream_and_its_cursor_goes_on(server, folder):
    files = write_ids(folder, [5])
    options = {
        "file_pattern": folder.name,
        "features": ID["features"],
        "batch_size": 4,
        "max_batches": 2,
    }
    first = server.messages(**options)
    second = server.messages(cursor=first[-1]["cursor"], **options)
    assert first[-1]["reason"] == "max_batches" and [m["index"] for m in second[:2]] == [2, 3]
    assert ids_in(first + second) == [n for e in range(4) for n in epoch_order(files, e)][:16]


def test_one_file_for_eight_ranks(server, folder):
    write_ids(folder, [64])
    ranks = [
        server.ids(file_pattern=folder.name, rank=r, world_size=8, batch_size=8) for r in range(8)
    ]
    assert {len(ids) for ids in ranks} == {8} and sorted(sum(ranks, [])) == list(range(64))  # noqa: RUF017


@pytest.mark.parametrize(("drop", "steps", "dropped"), [(False, 4, 0), (True, 3, 7)])
def test_uneven_files_give_every_rank_the_same_steps(server, folder, drop, steps, dropped):
    write_ids(folder, [10, 10, 83])
    options = {
        "file_pattern": folder.name,
        "world_size": 4,
        "batch_size": 8,
        "drop_remainder": drop,
        **ID,
    }
    ranks = [server.messages(rank=rank, **options) for rank in range(4)]
    assert {(each[-1]["batches"], each[-1]["dropped"]) for each in ranks} == {(steps, dropped)}
    assert len({n for each in ranks for n in ids_in(each)}) == 103 - dropped


def test_files_of_one_class_each_are_mixed(server, folder):
    write_ids(folder, [1000] * 10)
    *batches, _ = server.messages(
        file_pattern=folder.name, file_buffer_size=1000, batch_size=100, **ID
    )
    assert min(len({n // 1000 for n in ids_in([batch])}) for batch in batches) >= 9


def test_a_window_holds_batches_back_until_they_are_acknowledged(server, folder):
    write_ids(folder, [6])
    with server.socket() as connection:
        connection.send(
            json.dumps({"file_pattern": folder.name, "batch_size": 1, "window": 2, **ID})
        )
        for expected, ack in (([0, 1], 0), ([2], 2), ([3, 4], 4)):
            assert [json.loads(connection.recv(10))["index"] for _ in expected] == expected
            with pytest.raises(TimeoutError):
                connection.recv(0.2)
            connection.send(json.dumps({"ack": ack}))
        assert [json.loads(connection.recv(10))["type"] for _ in range(2)] == ["batch", "end"]
        connection.send('{"ack": 5}')
        assert list(connection) == []


@pytest.mark.parametrize(
    "sent",
    [
        ["not json"],
        ["[]"],
        [b"\xff"],
        ['{"file_patern": "x"}'],
        ['{"format": 3}'],
        ['{"stream": 1}'],
        ["OPTIONS", '{"ack": "x"}'],
    ],
)
def test_a_websocket_error_is_a_message_and_then_a_close(server, folder, sent):
    write_ids(folder, [6])
    with server.socket() as connection:
        for message in sent:
            connection.send(
                json.dumps({"file_pattern": folder.name, "window": 1})
                if message == "OPTIONS"
                else message
            )
        while (message := json.loads(connection.recv(10)))["type"] == "batch":
            pass
        assert message["error"]["code"] == "invalid_argument"
        with pytest.raises(ConnectionClosed) as closed:
            connection.recv(10)
    assert closed.value.rcvd.code == 1008


@pytest.mark.parametrize("transport", ["http", "ws"])
def test_a_stalled_client_stops_only_its_own_stream_and_leaving_frees_it(
    server, client, folder, transport
):
    write_ids(folder, [2000], padding=300)

    batches = iter(client.stream(folder.name, batch_size=1000, transport=transport))
    next(batches)
    [sent] = stalled(lambda: server.open_streams(folder.name))
    assert sent < 100
    assert len(server.ids(file_pattern=folder.name + "/")) == 2000
    assert [next(batches).index for _ in range(sent + 20)] == list(range(1, sent + 21))
    batches.close()
    eventually(lambda: not server.open_streams(folder.name))


def test_a_client_that_leaves_before_the_first_batch_frees_its_stream(server, folder):
    write_ids(folder, [1])
    slow = f"file_pattern={folder.name}&batch_size=1000000"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(f"GET /v1/batches?{slow} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        eventually(lambda: server.open_streams(folder.name))
    eventually(lambda: not server.open_streams(folder.name))


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"batchsize": 1}, "nearest is 'batch_size'"),
        ({"batch_size": 0}, "batch_size: it must be at least 1"),
        ({"batch_size": 1.5}, "not a whole number"),
        ({"batch_size": True}, "not a whole number"),
        ({"rank": 2, "world_size": 2}, "rank must be less than world_size"),
        ({"file_parallelism": 257}, "at most 256"),
        ({"file_shuffle_shift_ratio": 1.5}, "less than or equal to 1"),
        ({"file_shuffle_shift_ratio": "NaN"}, "file_shuffle_shift_ratio"),
        ({"format": "xml"}, "one of ['json', 'safetensors']"),
        ({"features": {"a": "int65"}}, "features.a.dtype: 'int65' is not a supported type"),
        ({"features": {"a": {"dtype": "int64", "knd": "ragged"}}}, "nearest is 'kind'"),
        ({"features": {"\ud800": "int64"}}, "not valid Unicode"),
        ({"features": {"a": {"dtype": "string", "default": "\ud800"}}}, "not valid Unicode"),
        ({"file_pattern": "\ud800"}, "not valid Unicode"),
        ({"file_pattern": None}, "file_pattern"),
        ({"file_pattern": "a\0b"}, "NUL"),
    ],
)
def test_a_bad_option_is_named(server, folder, options, said):
    write_ids(folder, [1])
    response = server.http.post(
        "/v1/batches", content=json.dumps({"file_pattern": folder.name} | options)
    )
    assert said in error_of(response, 400)["message"]


CLEAN = (
    '{\n "file_pattern": "%s",\n "batch_size": 64,\n'
    ' "compression_type": "GZIP",\n "shuffle": false,\n "num_epochs": 1\n}\n'
)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("64,", '"64",'),
        lambda text: text.replace("64,", "64.0,"),
        lambda text: text.replace("64,", '" 64.0",'),
        lambda text: text.replace("GZIP", "gzip"),
        lambda text: text.replace('"GZIP"', '{"s": "GZIP"}'),
        lambda text: text.replace("false", '"False"'),
        lambda text: text.replace("{", '{"cursor": null, "_comment": "mine",'),
    ],
)
def test_a_body_as_people_save_it_gives_the_clean_result(server, folder, saved):
    write_ids(folder, [100], "GZIP")
    clean, variant = (
        server.http.post("/v1/batches", content=form(CLEAN % folder.name)) for form in (str, saved)
    )
    assert variant.status_code == 200 and variant.content == clean.content


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("", "not JSON"),
        ("{'a': 1}", "line 1 column 2"),
        (b'{"a": "\xe9"}', "utf-8"),
        ("[]", "JSON object"),
        ('{"rank": 1, "rank": 2}', "twice"),
    ],
)
def test_a_body_that_cannot_be_read_says_why(server, body, said):
    assert said in error_of(server.http.post("/v1/batches", content=body), 400)["message"]


def test_unknown_routes_and_methods_have_the_error_shape(server):
    error_of(server.http.get("/v2/anything"), 404)
    error_of(server.http.put("/v1/batches"), 405)
    assert server.http.get("/healthz").status_code == server.http.get("/readyz").status_code == 200
