"""The spec fields that finish a tensor: nesting, stored shapes, inflation, ids and images."""

import gzip
import random
import zlib

import numpy as np
import pytest

import recordfeed
from recordfeed_engine.core.tensors.protobuf_messages import TensorProto
from recordfeed_engine.core.tensors.tensor_proto import tensor_fields
from tests.support.features import exact
from tests.support.pictures import array_of, assert_close, box_resized, make, opened
from tests.support.records import example, write_records

ONCE = {"shuffle": False, "num_epochs": 1}
AUGMENTED = {"image": "rgb", "size": [8, 8], "crop": "random", "flip": True, "box": True}


@pytest.fixture(params=["request", "stream"])
def parse(request, client, folder):
    """Parses `x`, through JSON or safetensors, from records given as their features or lists."""

    def run(stored, spec, is_list=False):
        records = [example(lists=each) if is_list else example(each) for each in stored]
        options = {"sequence_features" if is_list else "features": {"x": spec}}
        if request.param == "request":
            return client.parse(records, **options)
        write_records(folder / "part", records)
        [batch] = client.stream(folder.name, **ONCE, **options)
        return batch

    return run


def assert_blames(parse, arguments, record, words):
    with pytest.raises(recordfeed.Error) as caught:
        parse(*arguments)
    error = caught.value
    assert (error.code, error.details["feature"]) == ("invalid_argument", "x"), error
    assert error.details["record"] == record and words in error.message, error


def each_alone(values):
    return [{"x": [value]} for value in values]


def decoding(kind="dense", **decode):
    return {"dtype": "string", "kind": kind, "decode": decode}


def splits_of(ragged):
    return [level.tolist() for level in ragged.row_splits]


def test_bitcast(parse):
    found = parse(each_alone([-1, 5]), {"dtype": "int64", "bitcast": "uint64"})["x"]
    assert exact(found) == exact(np.array([2**64 - 1, 5], np.uint64))
    spec = {"dtype": "int64", "bitcast": "uint64", "cast": "uint8"}
    assert_blames(parse, (each_alone([5, -1]), spec), 1, f"{2**64 - 1}, out of range")


def test_row_lengths(parse):
    spec = {"dtype": "int64", "kind": "ragged", "shape": [2], "row_lengths": ["outer", "inner"]}
    first = {"x": [1, 2, 3, 4, 5, 6], "outer": [2, 0, 1], "inner": [1, 0, 2]}
    found = parse([first, {}, {"x": [7, 8], "outer": [1], "inner": [1]}], spec)["x"]
    assert found.values.tolist() == [[1, 2], [3, 4], [5, 6], [7, 8]]
    assert splits_of(found) == [[0, 3, 3, 4], [0, 2, 2, 3, 4], [0, 1, 1, 3, 4]]
    for key, lengths in [
        ("inner", [1, 1, 2]),
        ("inner", [4, -1, 0]),
        ("inner", [2**63 - 1, 2**63 - 1, 5]),
        ("outer", [2]),
        ("outer", None),
    ]:
        assert_blames(parse, ([first, first | {key: lengths}], spec), 1, f"lengths under '{key}'")
    assert_blames(parse, ([first, first | {"outer": [0.5]}], spec), 1, "'outer') holds float32")


def test_row_lengths_in_a_feature_list(parse):
    spec = {"dtype": "string", "kind": "ragged", "row_lengths": ["n"]}
    first = {"x": [[b"a", b"b"], [b"c"]], "n": [[1, 1], [0, 1]]}
    found = parse([first, {"x": [[b"d"]], "n": [[1]]}], spec, True)["x"]
    assert found.values.tolist() == [b"a", b"b", b"c", b"d"]
    assert splits_of(found) == [[0, 2, 3], [0, 2, 4, 5], [0, 1, 2, 2, 3, 4]]
    for lengths in ([[1], [1, 1]], [[1, 1]], [[1, 1], [1], [0]]):
        assert_blames(parse, ([first, first | {"n": lengths}, first], spec, True), 1, "under 'n'")


def serialized(array):
    return TensorProto(**tensor_fields(array)).SerializeToString()


@pytest.mark.parametrize("declared", [None, [-1, -1]], ids=str)
@pytest.mark.parametrize("form", ["shape_key", "tensor"])
def test_arrays_of_different_shapes_are_padded(parse, form, declared):
    arrays = [
        np.arange(1, 1 + h * w, dtype=np.int16).reshape(h, w) for h, w in [(1, 3), (2, 2), (0, 4)]
    ]
    write = serialized if form == "tensor" else np.ndarray.tobytes
    decode = {"tensor": "int16"} if form == "tensor" else {"raw": "int16", "shape_key": "s"}
    decode |= {"pad": True, "shape": declared}
    padded = np.array([np.pad(a, [(0, 2 - len(a)), (0, 4 - a.shape[1])]) for a in arrays])
    found = parse([{"x": [write(a)], "s": a.shape} for a in arrays], decoding(**decode))
    assert exact(found["x"]) == exact(padded)
    assert exact(found["x_shape"]) == exact(np.array([[1, 3], [2, 2], [0, 4]]))

    stored = [{"x": list(map(write, arrays[:2])), "s": [1, 3, 2, 2]}, {}]
    stored.append({"x": [write(arrays[2])], "s": [0, 4]})
    found = parse(stored, decoding("ragged", **decode))
    assert exact(found["x"].values) == exact(padded)
    assert splits_of(found["x"]) == splits_of(found["x_shape"]) == [[0, 2, 2, 3]]
    found = parse(stored, decoding("padded", **decode) | {"length": 1})
    assert found["x_shape"].values.tolist() == [[[1, 3]], [[0, 0]], [[0, 4]]]
    assert found["x"].values.tolist() == [[[[1, 2, 3, 0]]], [[[0] * 4]], [[[0] * 4]]]

    steps = [{"x": [[write(a)] for a in arrays], "s": [a.shape for a in arrays]}]
    assert exact(parse(steps, decoding(**decode), True)["x"].values[0]) == exact(padded)


def test_raw_bytes_are_padded_by_their_size(parse):
    spec = decoding(raw="uint8", shape=[-1, 2], pad=True) | {"cast": "int32"}
    found = parse(each_alone([b"ab", b"", b"cdef"]), spec)
    assert found["x"].tolist() == [[[97, 98], [0, 0]], [[0, 0]] * 2, [[99, 100], [101, 102]]]
    assert exact(found["x_shape"]) == exact(np.array([[1, 2], [0, 2], [2, 2]]))
    assert_blames(parse, (each_alone([b"ab", b"abc"]), spec), 1, "fill no uint8[-1, 2]")


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        ({"s": [3, 2]}, "has the shape [3, 2], but others in its batch have [2, 3]; decode.pad"),
        ({"s": [2, 2]}, "no uint8 array of its stored shape [2, 2]"),
        ({"s": [-2, -3]}, "stored shape [-2, -3]"),
        ({"s": [2**62 + 3, 2**2 + 2**62]}, "stored shape"),
        ({"s": [0, 2**40], "x": [b""]}, "stored shape"),
        ({"s": [6]}, "needs 2 sizes under 's', which has 1"),
        ({"s": None}, "which has 0"),
    ],
)
def test_a_stored_shape_that_does_not_fit(parse, odd, words):
    sound, spec = {"x": [b"abcdef"], "s": [2, 3]}, decoding(raw="uint8", shape_key="s")
    assert parse([sound], spec)["x"].shape == (1, 2, 3)
    assert_blames(parse, ([sound | odd, sound, sound], spec), 0, words)


def test_inflate(parse):
    stored = each_alone([zlib.compress(b"ab"), gzip.compress(b"cd")])
    assert parse(stored, decoding(inflate=True))["x"].tolist() == [b"ab", b"cd"]
    spec = decoding(inflate=True, raw="uint8", shape=[2])
    assert parse(stored, spec)["x"].tolist() == [[97, 98], [99, 100]]
    padded = parse([stored[0], {}], decoding("padded", inflate=True))["x"]
    assert padded.values.tolist() == [[b"ab"], [b""]]
    for odd, words in [
        (b"", "cut short"),
        (b"plain", "incorrect header"),
        (zlib.compress(b"ab")[:-1], "cut short"),
        (zlib.compress(b"abc"), "grows past 2 bytes (the size of uint8[2])"),
    ]:
        assert_blames(parse, ([*stored, {"x": [odd]}], spec), 2, words)


def test_an_inflate_bomb_costs_only_its_record(client, folder):
    bomb, sound = gzip.compress(bytes(1 << 20)) * 5000, zlib.compress(b"ab")
    write_records(folder / "part", [example(x=[each]) for each in (sound, bomb, sound)])
    options = ONCE | {"features": {"x": decoding(inflate=True, raw="uint8", pad=True)}}
    [batch] = client.stream(folder.name, on_error="skip", **options)
    assert (batch["x"].tobytes(), batch.skipped) == (b"abab", 1)
    with pytest.raises(recordfeed.Error, match=r"record 1 .*--max-tensor-bytes"):
        list(client.stream(folder.name, **options))


@pytest.mark.parametrize("buckets", [1, 1000, 2**62 + 1])
def test_buckets_are_tensorflows(client, tf, buckets):
    texts = [random.Random(size).randbytes(size) for size in range(301)]
    numbers = [0, -1, 7, 2**63 - 1, -(2**63), *(10**power for power in range(19))]
    spec = {"kind": "ragged", "hash_buckets": buckets}
    specs = {"s": spec | {"dtype": "string"}, "n": spec | {"dtype": "int64"}}
    found = client.parse([example(s=texts, n=numbers)], specs)
    for name, values in (("s", texts), ("n", list(map(str, numbers)))):
        assert exact(found[name].values) == exact(tf.strings.to_hash_bucket_fast(values, buckets))


@pytest.mark.parametrize(
    ("dtype", "words", "stranger"),
    [("string", [b"cat", b"", b"\xff", b"cats"], b"Hello"), ("int64", [7, -1, 0, 2**62], 12)],
)
def test_a_vocabulary(parse, dtype, words, stranger):
    spec, stored = {"dtype": dtype, "vocabulary": words}, each_alone([*words[::-1], stranger])
    assert exact(parse(stored, spec)["x"]) == exact(np.array([3, 2, 1, 0, -1]))
    bucket = parse(stored, {"dtype": dtype, "hash_buckets": 1000})["x"][-1]
    found = parse(stored, spec | {"hash_buckets": 1000, "cast": "int16"})["x"]
    assert exact(found) == exact(np.array([3, 2, 1, 0, 4 + bucket], np.int16))

    rows = [{"x": words[1:3]}, {}]
    assert parse(rows, spec | {"kind": "sparse"})["x"].values.tolist() == [1, 2]
    assert parse(rows, spec | {"kind": "padded"})["x"].values.tolist() == [[1, 2], [0, 0]]
    padded = parse(rows, spec | {"kind": "padded", "default": stranger})["x"]
    assert padded.values.tolist() == [[1, 2], [-1, -1]]


def test_a_large_vocabulary(client):
    words = [f"word{n}" for n in range(20_000)]
    record = example(x=[f"word{n}".encode() for n in range(0, 30_000, 7)])
    found = client.parse(
        [record], {"x": {"dtype": "string", "kind": "ragged", "vocabulary": words}}
    )
    assert found["x"].values.tolist() == [n if n < 20_000 else -1 for n in range(0, 30_000, 7)]


def test_images_of_different_sizes(parse):
    images = [make("png", 3, 5), make("jpeg", 4, 2), make("png", 3, 5, seed=1)]
    found = parse(each_alone(images), decoding(image="rgb", pad=True))
    assert found["x_shape"].tolist() == [[3, 5, 3], [4, 2, 3], [3, 5, 3]]
    for padded, image, (height, width, _) in zip(found["x"], images, found["x_shape"], strict=True):
        expected = np.pad(array_of(opened(image)), [(0, 4 - height), (0, 5 - width), (0, 0)])
        assert exact(padded) == exact(expected)
    stored = each_alone(images)
    assert_blames(parse, (stored, decoding(image="rgb")), 1, "decode.size resizes them")
    fixed = decoding(image="rgb", shape=[4, -1, 3])
    assert_blames(parse, (stored, fixed), 0, "has the shape [3, 5, 3], not [4, -1, 3]")


@pytest.mark.parametrize("is_list", [False, True], ids=["feature", "list"])
@pytest.mark.parametrize("kind", ["ragged", "padded"])
def test_all_the_frames_of_a_record_get_one_crop(parse, kind, is_list):
    clips = [[make("png", 30, 40, seed) for seed in range(count)] for count in (3, 1, 2)]
    stored = [{"x": [[frame] for frame in clip] if is_list else clip} for clip in clips]
    found = parse(stored, decoding(kind, **AUGMENTED), is_list)
    frames, boxes = found["x"].values, found["x_box"].values
    if kind == "padded":
        real = np.arange(3) < found["x"].lengths[:, None]
        assert not frames[~real].any() and not boxes[~real].any()
        frames, boxes = frames[real], boxes[real]
    assert [boxes.tolist().index(box) for box in boxes.tolist()] == [0, 0, 0, 3, 4, 4]
    for frame, box, image in zip(frames, boxes, (i for clip in clips for i in clip), strict=True):
        assert_close(frame, box_resized(opened(image), box, [8, 8]))
    stored[2]["x"][1] = [b"GIF89a"] if is_list else b"GIF89a"
    assert_blames(parse, (stored, decoding(kind, **AUGMENTED), is_list), 2, "cut short")


def test_a_mask_follows_its_image_and_a_view_does_not(client):
    records = [example(image=[make("jpeg", 30, 40)], mask=[make("png gray", 30, 40)])] * 4
    specs = {
        "image": decoding(**AUGMENTED),
        "mask": decoding(
            **AUGMENTED | {"image": "gray", "interpolation": "nearest", "size": [4, 4]}
        ),
        "other": decoding(**AUGMENTED, view=1) | {"key": "image"},
    }
    found = client.parse(records, specs)
    assert exact(found["image_box"]) == exact(found["mask_box"])
    assert (found["image_box"] != found["other_box"]).any(axis=1).all()


def test_a_default_image_stands_in_for_a_missing_one(parse):
    stored, default = make("png", 2, 2), make("bmp", 2, 2, seed=1)
    found = parse([{"x": [stored]}, {}], decoding(image="rgb") | {"default": default})["x"]
    assert exact(list(found)) == exact([array_of(opened(stored)), array_of(opened(default))])


def test_an_empty_rank_has_every_output(client, folder):
    write_records(folder / "part", [example(x=[make("png", 3, 3)], raw=[b"ab"], s=[1, 2], n=[1])])
    specs = {
        "x": decoding(**AUGMENTED),
        "whole": decoding("ragged", image="gray16", pad=True) | {"key": "x", "row_lengths": ["n"]},
        "raw": decoding(raw="int8", shape=[-1, -1], shape_key="s", pad=True),
        "n": {"dtype": "int64", "vocabulary": [1], "hash_buckets": 3},
    }
    [full], [empty] = (
        client.stream(folder.name, features=specs, num_epochs=1, rank=rank, world_size=2)
        for rank in (0, 1)
    )
    assert set(empty) == {"x", "x_box", "whole", "whole_shape", "raw", "raw_shape", "n"}
    for name in full:
        some, none = (getattr(batch[name], "values", batch[name]) for batch in (full, empty))
        assert (len(none), none.dtype, none.ndim) == (0, some.dtype, some.ndim)
    assert empty["x"].shape == (0, 8, 8, 3)


@pytest.mark.parametrize("other", ["x_box", "x_shape", "x_box:values"])
def test_an_added_output_may_not_take_anothers_name(client, other):
    with pytest.raises(recordfeed.Error, match=other):
        client.parse([], {"x": decoding("ragged", **AUGMENTED, pad=True), other: "int64"})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"features": {"Landcover": "int64"}}, "missing; the nearest stored key is 'landcover'"),
        ({"features": {"land_cover": "int64"}}, "missing; the nearest stored key is 'landcover'"),
        (
            {"features": {"steps": "int64"}},
            "'steps' is stored as a feature list, for sequence_features",
        ),
        ({"sequence_features": {"landcover": "int64"}}, "'landcover' is stored as a feature, for"),
        ({"features": {"rainfall": "int64"}}, '"kind": "ragged"'),
        ({"features": {"band_2": "int64"}}, '"kind": "ragged"'),  # which the other record has
    ],
)
def test_a_missing_key_names_the_one_that_was_meant(client, options, words):
    records = [example({"landcover": [1], f"band_{n}": [1]}, {"steps": [[1]]}) for n in (1, 2)]
    with pytest.raises(recordfeed.Error) as caught:
        client.parse(records, **options)
    assert words in caught.value.message
    assert ("ragged" in caught.value.message) == ("ragged" in words)


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"dtype": "int64", "bitcast": "uint32"}, "of the same size"),
        ({"dtype": "int64", "row_lengths": ["n"]}, "needs the kind ragged"),
        ({"dtype": "float32", "hash_buckets": 2}, "only to strings and integers"),
        ({"dtype": "string", "hash_buckets": 0}, "at least 1"),
        ({"dtype": "string", "vocabulary": ["a", "b", "a"]}, "b'a' more than once"),
        ({"dtype": "string", "vocabulary": "words.txt"}, "a flat list"),
        ({"dtype": "int64", "vocabulary": ["a"]}, "not a value of type int64"),
        (decoding(raw="uint8") | {"hash_buckets": 2}, "cannot be combined with decode"),
        (decoding(inflate=True) | {"cast": "uint8"}, "decode before cast"),
        (decoding(raw="uint8", shape_key="s") | {"default": ""}, "takes no default"),
        (decoding(tensor="uint8", shape_key="s"), "only to raw"),
        (decoding(raw="uint8", image="rgb"), "exactly one"),
        (decoding(raw="uint8", flip=True), "decode.flip applies only to an image"),
        (decoding(image="jpeg"), "'rgb', 'gray'"),
        (decoding(image="rgb", size=224), "[height, width]"),
        (decoding(image="rgb", crop="center"), "needs decode.size"),
        (decoding(image="rgb", size=[2, 2], resize=4), 'needs the crop "center"'),
        (decoding(image="rgb", size=[2, 2], scale=[0.5, 1]), 'need the crop "random"'),
        (decoding(**AUGMENTED, scale=[1, 0.5]), "[least, most]"),
        (decoding(**AUGMENTED, ratio=[0, 1]), "[least, most]"),
        (decoding(image="rgb", shape=[2, 2, 1]), "[height, width, 3] for rgb"),
    ],
)
def test_a_spec_that_makes_no_sense(client, spec, words):
    with pytest.raises(recordfeed.Error, match=r"invalid_argument: features.*x") as caught:
        client.parse([], {"x": spec})
    assert words in caught.value.message


def test_attr_values_spell_the_same_spec(client):
    spelled = {
        "image": {"s": "rgb"},
        "size": {"list": {"i": ["8", "8"]}},
        "crop": {"s": "cmFuZG9t"},
        "scale": {"list": {"f": [0.08, 1]}},
        "flip": {"b": True},
        "box": {"b": True},
    }
    records = [example(x=[make("png", 20, 20)])] * 3
    found, expected = (
        client.parse(records, {"x": decoding(**each)}) for each in (spelled, AUGMENTED)
    )
    assert exact(dict(found)) == exact(dict(expected))


def test_a_snapshot_keeps_the_added_outputs(client, folder):
    images = [make("png", 3 + n, 9 - n) for n in range(5)]
    write_records(folder / "part", [example(x=[image], n=[0, 1]) for image in images])
    whole = decoding("ragged", image="gray16", pad=True) | {"key": "x", "row_lengths": ["n"]}
    padded = decoding(image="rgb", pad=True) | {"key": "x"}
    options = ONCE | {"features": {"x": decoding(**AUGMENTED), "whole": whole, "padded": padded}}
    client.snapshot(folder.name, folder.name, batch_size=2, **options)
    saved = client.stream(snapshot=folder.name, **ONCE)
    live = client.stream(folder.name, batch_size=2, **options)
    assert exact(list(map(dict, saved))) == exact(list(map(dict, live)))
    client.delete_snapshot(folder.name)
