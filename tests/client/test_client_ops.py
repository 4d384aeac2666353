"""`client.parse` and `client.shuffle`."""

import ml_dtypes
import numpy as np
import pytest

import recordfeed
from tests.support.features import exact
from tests.support.http import error_of
from tests.support.records import entry, example, field, ints

ORDER = [1, 9, 8, 2, 0, 7, 3, 6, 4, 5]  # TensorFlow's, for seeds 7 and 9
RECORDS = [example(id=[1], name=[b"\xff\0"], ids=[4, 5]), example(id=[2], name=["é".encode()])]


@pytest.fixture
def client(connect, server):
    return connect(server.url)


def test_parse_gives_arrays(client):
    parsed = client.parse(iter(RECORDS), {"id": np.int64, "name": "bytes"})
    names = np.array([b"\xff\0", "é".encode()], object)
    assert exact(parsed) == exact({"id": np.array([1, 2]), "name": names})
    assert parsed["id"].flags.writeable


def test_parse_infers_specs(client):
    parsed = client.parse(np.array(RECORDS, object), "auto")
    assert parsed.keys() == {"id", "name", "ids"}
    assert parsed["ids"].to_padded(-1).tolist() == [[4, 5], [-1, -1]]
    assert client.parse(RECORDS[0], ["id"])["id"].tolist() == [1]


def test_parse_as_an_op_takes_keys_as_bytes(client):
    record = field(1, field(1, field(1, b"\xff") + field(2, ints([3]))) + entry("id", ints([4])))
    keys, defaults = [b"\xff", b"id", "none"], [np.int64(0), 0, np.array([0.5], np.float32)]
    options = {"dense_keys": keys, "dense_defaults": defaults, "dense_shapes": [[], (), [1]]}
    outputs = client.parse([record], op="ParseExampleV2", **options)
    assert [each.tolist() for each in outputs["dense_values"]] == [[3], [4], [[0.5]]]


def test_parse_errors(client):
    with pytest.raises(recordfeed.Error, match="record 1: it is not a well-formed") as caught:
        client.parse([RECORDS[0], b"\x0a\x05"], {"id": "int64"})
    assert (caught.value.code, caught.value.details["record"]) == ("invalid_argument", 1)
    with pytest.raises(recordfeed.Error, match="a record is bytes, not str"):
        client.parse(["text"], "auto")
    with pytest.raises(recordfeed.Error, match="needs features"):
        client.parse(RECORDS)


@pytest.mark.parametrize(
    "value",
    [
        np.arange(10),
        np.arange(10, dtype=np.uint64) + np.uint64(2**64 - 10),
        np.arange(10) % 3 == 0,
        np.array([np.nan, np.inf, -np.inf, -0.0, 1e-45, 0.1, 3.4028235e38, 1, 2, 3], np.float32),
        np.linspace(0, 1, 10, dtype=np.float16),
        np.arange(60.0).reshape(3, 10, 2).transpose(1, 0, 2) / 7,
        np.array([[b"\0" * n, bytes([250 + n % 5])] for n in range(10)], object),
        np.empty((10, 0), np.int8),
    ],
    ids=lambda value: f"{value.dtype}{value.shape}",
)
def test_shuffle_keeps_the_type_and_every_value(client, value):
    assert exact(client.shuffle(value, 7, 9)) == exact(value[ORDER])


def test_shuffle_takes_lists_and_bfloat16(client):
    words = [b"a" + b"\0" * n for n in range(10)]
    assert client.shuffle(words, seed=7, seed2=9).tolist() == [words[n] for n in ORDER]
    assert client.shuffle(np.arange(10).astype(ml_dtypes.bfloat16), 7, 9).tolist() == ORDER


def test_with_no_seed_the_shuffle_is_random(client):
    first, second = (client.shuffle(range(100)).tolist() for _ in range(2))
    assert first != second and sorted(first) == sorted(second) == list(range(100))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ('{"value": [[1], [2, 3]]}', "differ in length"),
        ('{"value": [1, "a"]}', "'a' is not a value"),
        ('{"value": [null]}', "neither a string"),
        ('{"value": ["\\ud800"]}', "not valid Unicode"),
        ('{"value": [18446744073709551616]}', "out of range"),
        ('{"value": [256], "options": {"T": "uint8"}}', "out of range"),
        ('{"value": [1e39], "options": {"T": "bfloat16"}}', "out of range"),
        ('{"value": {"values": [1], "tensor_shape": [2]}}', "not [2]"),
        ('{"value": {"values": [1], "dtype": "int8"}, "options": {"T": "int64"}}', "T disagrees"),
        ("{}", "value: it is required"),
    ],
)
def test_shuffle_refuses(server, body, words):
    assert words in error_of(server.http.post("/v1/shuffle", content=body), 400)["message"]
