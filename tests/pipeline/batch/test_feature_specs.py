"""`key`, `default`, `length`, `cast` and `decode` in every kind, in requests and in streams."""

import numpy as np
import pytest

import recordfeed
from recordfeed_engine.core.tensors import protobuf_messages
from tests.support.features import exact
from tests.support.records import example, write_records

KINDS = ["dense", "padded", "ragged", "sparse"]


@pytest.fixture(params=["request", "stream"])
def parse(request, client, folder):
    """Parses the feature `x`, which is stored under another key."""

    def run(stored, spec, is_list=False):
        records = [
            b""
            if each is None
            else example(lists={"stored": each})
            if is_list
            else example(stored=each)
            for each in stored
        ]
        options = {"sequence_features" if is_list else "features": {"x": spec | {"key": "stored"}}}
        if request.param == "request":
            return client.parse(records, **options)["x"]
        write_records(folder / "part", records)
        [batch] = client.stream(folder.name, shuffle=False, num_epochs=1, **options)
        return batch["x"]

    return run


def laid_out(items, kind, is_list):
    """Three records that hold `items` in order; the last holds the last item."""
    if kind == "dense" and not is_list:
        return [[item] for item in items[-3:]]
    rows = [items[:3], items[3:4], items[4:]]
    return [[[item] for item in row] for row in rows] if is_list else rows


def real_values(feature):
    if isinstance(feature, recordfeed.Padded):
        return np.concatenate([row[:n] for row, n in zip(*vars(feature).values(), strict=True)])
    return feature if isinstance(feature, np.ndarray) else feature.values


def assert_blames(parse, arguments, record, words):
    with pytest.raises(recordfeed.Error) as caught:
        parse(*arguments)
    error = caught.value
    assert (error.code, error.details["feature"]) == ("invalid_argument", "x"), error
    assert error.details["record"] == record and f"record {record}" in error.message, error
    assert "'x' (key 'stored')" in error.message and words in error.message


def serialized(array):
    shape = {"dim": [{"size": size} for size in array.shape]}
    number = {"float32": 1, "int16": 5}[array.dtype.name]
    proto = protobuf_messages.TensorProto(
        dtype=number, tensor_shape=shape, tensor_content=array.tobytes()
    )
    return proto.SerializeToString()


every_kind = pytest.mark.parametrize("kind", KINDS)
either_section = pytest.mark.parametrize("is_list", [False, True], ids=["feature", "list"])


@every_kind
@either_section
def test_cast(parse, kind, is_list):
    spec = {"dtype": "int64", "kind": kind, "cast": "uint16"}
    items = [1, 2, 3, 0, 300, 65535]
    found = real_values(parse(laid_out(items, kind, is_list), spec, is_list))
    assert exact(found) == exact(np.array(items[-len(found) :], np.uint16)) and len(found) >= 3
    for outside in (65536, -1):
        stored = laid_out([*items[:-1], outside], kind, is_list)
        assert_blames(parse, (stored, spec, is_list), 2, f"{outside}, out of range for uint16")


@pytest.mark.parametrize(
    ("cast", "fitting", "outside"),
    [
        ("int8", [-128, 127], [-129, 128]),
        ("int32", [-(2**31), 2**31 - 1], [2**31, -(2**31) - 1]),
        ("uint64", [0, 2**63 - 1], [-1]),
        ("float16", [65504, -65504], [65520]),
        ("float16", [65504.0, float("inf")], [1e5]),
        ("int64", [-(2.0**63), 2.0**62], [2.0**63, float("nan"), float("inf")]),
        ("uint8", [0.0, 255.0], [256.0, -1.0]),
    ],
)
def test_the_edges_of_a_cast(parse, cast, fitting, outside):
    spec = {"dtype": "int64" if isinstance(fitting[0], int) else "float32", "cast": cast}
    assert exact(parse([[each] for each in fitting], spec)) == exact(np.array(fitting, cast))
    for value in outside:
        assert_blames(parse, ([fitting[:1], [value]], spec), 1, f"out of range for {cast}")


@pytest.mark.parametrize("kind", KINDS[:3])
@either_section
@pytest.mark.parametrize("form", ["raw", "tensor"])
@pytest.mark.parametrize("shape", [[2, 3], [-1, 3], None], ids=str)
def test_decode(parse, kind, is_list, form, shape):
    arrays = np.arange(36, dtype=np.int16).reshape(6, 2, 3)
    write = serialized if form == "tensor" else np.ndarray.tobytes
    items = list(map(write, arrays))
    decode = {form: "int16", "shape": shape}
    spec = {"dtype": "string", "kind": kind, "decode": decode, "cast": "float32"}
    parsed = parse(laid_out(items, kind, is_list), spec, is_list)
    found = real_values(parsed)
    expected = arrays.reshape(6, 6) if (form, shape) == ("raw", None) else arrays
    assert exact(found) == exact(expected[-len(found) :].astype(np.float32)) and len(found) >= 3
    if isinstance(parsed, recordfeed.Padded):
        assert not parsed.values[1, 1:].any()

    odd = write(np.zeros((3, 3), np.int16))
    words = "has 18 bytes" if form == "raw" else "holds a tensor of int16[3, 3], not int16[2, 3]"
    stored = laid_out([*items[:-1], odd], kind, is_list)
    assert_blames(parse, (stored, spec, is_list), 2, words)
    stored[0], stored[2] = stored[2][-1:], stored[0]  # now it is the batch's very first value
    assert_blames(parse, (stored, spec, is_list), 0, words)


@pytest.mark.parametrize(
    ("stored", "words"),
    [
        (b"\xff\xff", "is not a serialized tensor"),
        (b"", "is not a serialized tensor"),
        (serialized(np.zeros(1, np.float32)), "holds a tensor of float32[1], not int16[2]"),
        (serialized(np.zeros(2, np.int16))[:-1], "is not a serialized tensor"),
        (
            protobuf_messages.TensorProto(
                dtype=5, tensor_shape={"dim": [{"size": 2**50}]}
            ).SerializeToString(),
            f"holds a tensor of int16[{2**50}]",
        ),
    ],
)
def test_a_string_that_is_not_the_tensor(parse, stored, words):
    sound = [serialized(np.ones(2, np.int16))]
    for shape in ([2], None):
        spec = {"dtype": "string", "decode": {"tensor": "int16", "shape": shape}}
        assert_blames(parse, ([sound, [stored], sound], spec), 1, words)


def test_a_string_default_is_decoded_too(parse):
    spec = {"dtype": "string", "default": b"\xff\x01", "decode": {"raw": "uint8"}}
    assert parse([[b"ab"], None], spec).tolist() == [[97, 98], [255, 1]]
    padded = parse([[b"ab"], None], spec | {"kind": "padded"})
    assert padded.values.tolist() == [[[97, 98]], [[255, 1]]]


@either_section
@pytest.mark.parametrize(
    ("dtype", "items", "default", "zero"),
    [
        ("int64", [1, 2, 3], -1, 0),
        ("float32", [0.5, 1.5, 2.5], 9.0, 0.0),
        ("string", [b"a", b"bc", b"\xff"], b"\0pad", b""),
    ],
)
def test_length_pads_and_cuts(parse, is_list, dtype, items, default, zero):
    rows = [items, items[:1], None]
    stored = [row and [[item] for item in row] for row in rows] if is_list else rows
    for given, pad in ((None, zero), (default, default)):
        spec = {"dtype": dtype, "kind": "padded", "default": given}
        for length, lengths in ((None, [3, 1, 0]), (2, [2, 1, 0]), (4, [3, 1, 0])):
            parsed = parse(stored, spec | {"length": length}, is_list)
            expected = [[*(row or []), *[pad] * 4][: length or 3] for row in rows]
            assert (parsed.values.tolist(), parsed.lengths.tolist()) == (expected, lengths)


def test_length_counts_rows_of_the_shape(parse):
    spec = {"dtype": "int64", "kind": "padded", "shape": [2], "length": 2, "default": [8, 9]}
    parsed = parse([[1, 2, 3, 4, 5, 6], [1, 2]], spec)
    assert parsed.values.tolist() == [[[1, 2], [3, 4]], [[1, 2], [8, 9]]]
    assert_blames(parse, ([[1, 2], [1, 2, 3]], spec), 1, "do not fill rows of [2]")


def test_a_step_that_is_cut_off_is_not_blamed_for_another_features_fault(client):
    lists = {"cut": {"dtype": "int64", "length": 1}, "wrong": "int64"}
    record = example(lists={"cut": [[1], [1, 2]], "wrong": [[0.5]]})
    with pytest.raises(recordfeed.Error, match="feature list 'wrong' holds float32 in step 0"):
        client.parse([record], sequence_features=lists)


@pytest.mark.parametrize("default", [7, [7], [7] * 4, [[7, 7], [7, 7]], np.full((2, 2), 7)])
def test_a_dense_default(parse, default):
    spec = {"dtype": "int64", "shape": [2, 2], "default": default}
    no_kind = b""
    parsed = parse([[1, 2, 3, 4], None, no_kind], spec)
    assert parsed.reshape(3, 4).tolist() == [[1, 2, 3, 4], [7] * 4, [7] * 4]
    assert_blames(parse, ([None, [1, 2, 3]], spec), 1, "has 3 values but the shape [2, 2] needs 4")


@either_section
def test_with_no_default_a_dense_feature_is_required(parse, is_list):
    stored = [[[1]] if is_list else [1], None]
    assert_blames(parse, (stored, {"dtype": "int64"}, is_list), 1, "required but missing")
    parsed = parse(stored, {"dtype": "int64", "default": 5}, is_list)
    assert (parsed.values if is_list else parsed).ravel().tolist() == [1, 5]


@every_kind
@either_section
def test_the_wrong_type(parse, kind, is_list):
    stored = [[[1]], [[0.5]]] if is_list else [[1], [0.5]]
    assert_blames(parse, (stored, {"dtype": "int64", "kind": kind}, is_list), 1, "holds float32")


def test_one_key_may_feed_several_outputs(client):
    specs = {kind: {"dtype": "int64", "kind": kind, "key": "x"} for kind in KINDS}
    parsed = client.parse([example(x=[4]), example(x=[5])], specs)
    assert [real_values(parsed[kind]).tolist() for kind in KINDS] == [[4, 5]] * 4


@every_kind
@either_section
def test_a_rank_with_no_records_gets_empty_tensors_of_the_right_type(client, folder, kind, is_list):
    values = {"n": [1], "t": [serialized(np.ones(2, np.int16))], "r": [b"ab"]}
    write_records(folder / "part", [example(values, {k: [v] for k, v in values.items()})])
    specs = {"n": {"dtype": "int64", "kind": kind, "cast": "int8"}}
    if kind != "sparse":
        specs["t"] = {"dtype": "string", "kind": kind, "decode": {"tensor": "int16", "shape": [2]}}
        specs["r"] = {"dtype": "string", "kind": kind, "decode": {"raw": "int8", "shape": [2]}}
    options = {"sequence_features" if is_list else "features": specs}
    [full], [empty] = (
        client.stream(folder.name, num_epochs=1, rank=rank, world_size=2, **options)
        for rank in (0, 1)
    )
    for name in specs:
        some, none = (getattr(batch[name], "values", batch[name]) for batch in (full, empty))
        assert (none.size, none.dtype, none.ndim) == (0, some.dtype, some.ndim)


def test_skipping_drops_only_the_records_that_cannot_be_converted(client, folder):
    stored = [(0, b"abc"), (1, b"ab"), (300, b"ab"), (3, b"cd"), (4, b"ef")]
    write_records(folder / "part", [example(n=[n], raw=[raw]) for n, raw in stored])
    specs = {
        "raw": {"dtype": "string", "decode": {"raw": "uint8"}},
        "n": {"dtype": "int64", "cast": "uint8"},
    }
    options = {"shuffle": False, "num_epochs": 1, "on_error": "skip"}
    [batch] = client.stream(folder.name, features=specs, **options)
    assert (batch["n"].tolist(), batch["raw"].tobytes(), batch.skipped) == ([1, 3, 4], b"abcdef", 2)


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"dtype": "int32"}, "see cast"),
        ({"length": 3}, "length applies only to padded"),
        ({"kind": "padded", "length": 0}, "at least 1"),
        ({"kind": "ragged", "default": 0}, "takes no default"),
        ({"kind": "sparse", "shape": [2]}, "no shape"),
        ({"shape": [-1]}, "padded or ragged"),
        ({"shape": [0]}, "size of 0"),
        ({"shape": [3], "default": [1, 2]}, "shape [2], not [3]"),
        ({"default": 0.5}, "not a value of type int64"),
        ({"default": 2**63}, "out of range"),
        ({"dtype": "float32", "default": 1e39}, "out of range"),
        ({"cast": "string"}, "numeric"),
        ({"decode": {"raw": "uint8"}}, "only to strings"),
        ({"dtype": "string", "cast": "int32"}, "decode before cast"),
        ({"dtype": "string", "decode": {}}, "exactly one of raw and tensor"),
        ({"dtype": "string", "decode": {"raw": "uint8", "tensor": "uint8"}}, "exactly one"),
        ({"dtype": "string", "decode": {"raw": "uint8", "shape": [-1, -1]}}, "only one size"),
        ({"dtype": "string", "decode": {"raw": "uint8", "shape": [1] * 17}}, "16 dimensions"),
        ({"defualt": 0}, "the nearest is 'default'"),
    ],
)
def test_a_spec_that_makes_no_sense(client, spec, words):
    with pytest.raises(recordfeed.Error, match=r"invalid_argument: features.*x") as caught:
        client.parse([], {"x": {"dtype": "int64"} | spec})
    assert words in caught.value.message


def test_the_most_dimensions_that_a_spec_can_have(parse):
    decode = {"raw": "uint8", "shape": [1] * 16}
    spec = {"dtype": "string", "kind": "padded", "shape": [1] * 32, "decode": decode}
    assert parse([[b"a"]], spec).values.shape == (1,) * 50
