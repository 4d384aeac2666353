"""The same answers as real TensorFlow, over random schemas and records."""

import math
import random
from collections import Counter

import numpy as np
import pytest

import recordfeed
from tests.support.features import exact

KEYS = ["a", "b", "s", "shape", "label", "image/encoded", "eight___", "größe", "k" * 130, "a b"]
KINDS = {"int64": "int64_list", "float32": "float_list", "string": "bytes_list"}
EDGES = {
    "int64": [0, 1, -1, 127, 128, 2**56 - 1, 2**56, 2**63 - 1, -(2**63)],
    "float32": [0.0, -0.0, math.nan, math.inf, -math.inf, 3.4028234e38, 1.1754944e-38, 0.1],
    "string": [b"", b"\0", b"text", b"\xff\xfe", "é\u2028".encode(), b"x" * 200, b'"\\\n'],
}
NUMPY = {"int64": np.int64, "float32": np.float32, "string": object}


def values(rng, dtype, count):
    ordinary = {
        "int64": lambda: rng.getrandbits(rng.randrange(1, 63)),
        "float32": lambda: rng.gauss(0, 100),
        "string": lambda: rng.randbytes(rng.randrange(9)),
    }[dtype]
    return [rng.choice(EDGES[dtype]) if rng.random() < 0.3 else ordinary() for _ in range(count)]


def array(rng, dtype, shape):
    return np.array(values(rng, dtype, math.prod(shape)), NUMPY[dtype]).reshape(shape)


def schema(rng, kinds):
    """Specs, in the order in which the ops take them."""
    specs = {}
    for key in rng.sample(KEYS, rng.randint(1, 6)):
        kind, dtype = rng.choice(kinds), rng.choice(list(KINDS))
        spec = specs[key] = {"dtype": dtype, "kind": kind}
        if kind in ("dense", "padded"):
            spec["shape"] = rng.choice([[], [], [1], [3], [2, 2], [1, 2, 20]])
    return specs


def with_defaults(rng, specs):
    for spec in specs.values():
        if spec["kind"] == "padded":
            spec["default"] = array(rng, spec["dtype"], [])
        elif spec["kind"] == "dense" and rng.random() < 0.6:
            spec["default"] = array(rng, spec["dtype"], spec["shape"])
    return specs


def records(tf, rng, context, lists=None):
    """One batch in four may hold a record that does not fit."""
    mistakes = rng.choice([0, 0, 0, 0.04])

    def fill(feature, spec, rows):
        dtype = rng.choice(list(KINDS)) if rng.random() < mistakes else spec["dtype"]
        count = rows * math.prod(spec.get("shape", [])) + (rng.random() < mistakes)
        stored = getattr(feature, KINDS[dtype])
        stored.SetInParent()
        stored.value.extend(values(rng, dtype, count))

    def present(spec):
        required = spec["kind"] == "dense" and "default" not in spec
        return rng.random() >= (mistakes if required else 0.25)

    def one():
        message = tf.train.SequenceExample()
        message.context.feature["not asked for"].int64_list.value.append(1)
        for key, spec in context.items():
            if present(spec):
                rows = 1 if spec["kind"] == "dense" else rng.choice([0, 1, 2, 5, 30])
                fill(message.context.feature[key], spec, rows)
        for key, spec in (lists or {}).items():
            if present(spec):
                steps = message.feature_lists.feature_list[key].feature
                for _ in range(rng.randrange(4)):
                    fill(steps.add(), spec, 1 if "shape" in spec else rng.randrange(4))
        return message.SerializeToString(deterministic=True)

    return [one() for _ in range(rng.choice([1, 2, 7, 40]))]


def of_kind(specs, *kinds):
    return {key: spec for key, spec in specs.items() if spec["kind"] in kinds}


def op_arguments(tf, rng, specs, prefix):
    sparse, ragged = of_kind(specs, "sparse"), of_kind(specs, "ragged")
    dense, is_list = of_kind(specs, "dense", "padded"), prefix == "feature_list_"

    def types(group):
        return [tf.as_dtype(spec["dtype"]) for spec in group.values()]

    arguments = {
        "sparse_keys": list(sparse),
        "sparse_types": types(sparse),
        "dense_keys": list(dense),
        "dense_shapes": [
            [None] * (spec["kind"] == "padded" and not is_list) + spec["shape"]
            for spec in dense.values()
        ],
        "ragged_keys": list(ragged),
        "ragged_value_types": types(ragged),
        "ragged_split_types": [rng.choice([tf.int32, tf.int64]) for _ in ragged],
    }
    if is_list:
        arguments["dense_types"] = types(dense)
        arguments["dense_missing_assumed_empty"] = [s["kind"] == "padded" for s in dense.values()]
    else:
        arguments["dense_defaults"] = [
            spec.get("default", np.empty(0, NUMPY[spec["dtype"]])) for spec in dense.values()
        ]
    return {prefix + name: value for name, value in arguments.items()}


def as_inputs(tf, arguments):
    """TensorFlow cannot tell the type of an empty list."""

    def converted(name, value):
        if name.endswith("_keys"):
            return tf.constant(value, tf.string)
        if name.endswith("_defaults"):
            return [tf.constant(x, tf.string if x.dtype == object else None) for x in value]
        return tf.constant(value, tf.bool) if name.endswith("_empty") else value

    return {name: converted(name, value) for name, value in arguments.items()}


def compare(tf, cases, least_refused=5):
    """Each case is (theirs, ours). Both refuse it, or both give the same tensors."""
    outcomes = Counter()
    for seed, (theirs, ours) in enumerate(cases):
        try:
            expected = exact(theirs())
        except tf.errors.InvalidArgumentError:
            with pytest.raises(recordfeed.Error, match=r"invalid_argument: record \d+: feature"):
                ours()
            outcomes["refused"] += 1
        else:
            assert exact(ours()) == expected, f"seed {seed}"
            outcomes["same"] += 1
    assert outcomes["same"] > 100 and outcomes["refused"] >= least_refused, outcomes


def test_parse_example_v2(tf, client):
    def case(seed):
        rng = random.Random(seed)
        specs = with_defaults(rng, schema(rng, ["dense", "padded", "sparse", "ragged"]))
        batch, arguments = records(tf, rng, specs), op_arguments(tf, rng, specs, "")
        serialized = batch[0] if seed % 7 == 0 else batch
        arguments["num_sparse"] = len(arguments["sparse_keys"])
        types = [spec["dtype"] for spec in of_kind(specs, "dense", "padded").values()]
        return (
            lambda: tf.raw_ops.ParseExampleV2(
                serialized=serialized, names=[], **as_inputs(tf, arguments)
            )._asdict(),
            lambda: client.parse(serialized, op="ParseExampleV2", Tdense=types, **arguments),
        )

    compare(tf, map(case, range(250)))


def test_parse_sequence_example_v2(tf, client):
    def case(seed):
        rng = random.Random(seed)
        context = with_defaults(rng, schema(rng, ["dense", "sparse", "ragged"]))
        lists = schema(rng, ["dense", "padded", "sparse", "ragged"])
        batch, arguments = records(tf, rng, context, lists), {}
        arguments |= op_arguments(tf, rng, context, "context_")
        arguments |= op_arguments(tf, rng, lists, "feature_list_")
        for group in ("context_sparse", "feature_list_sparse", "feature_list_dense"):
            arguments[f"N{group}"] = len(arguments[f"{group}_keys"])
        # With a scalar input TensorFlow leaves the outer splits uninitialised.
        scalar = seed % 3 == 0 and not of_kind(context, "ragged") and not of_kind(lists, "ragged")
        serialized = batch[0] if scalar else batch
        types = [spec["dtype"] for spec in of_kind(context, "dense").values()]
        return (
            lambda: tf.raw_ops.ParseSequenceExampleV2(
                serialized=serialized, debug_name=[], **as_inputs(tf, arguments)
            )._asdict(),
            lambda: client.parse(
                serialized, op="ParseSequenceExampleV2", Tcontext_dense=types, **arguments
            ),
        )

    compare(tf, map(case, range(250)))


def tf_features(tf, specs, are_lists=False):
    def feature(spec):
        dtype, shape, default = tf.as_dtype(spec["dtype"]), spec.get("shape"), spec.get("default")
        if spec["kind"] == "sparse":
            return tf.io.VarLenFeature(dtype)
        if spec["kind"] == "ragged":
            return tf.io.RaggedFeature(dtype, row_splits_dtype=tf.int64)
        if spec["kind"] == "dense" and not are_lists:
            return tf.io.FixedLenFeature(shape, dtype, default)
        return tf.io.FixedLenSequenceFeature(shape, dtype, spec["kind"] == "padded", default)

    return {key: feature(spec) for key, spec in specs.items()}


def test_feature_specs_are_parse_example(tf, client):
    def case(seed):
        rng = random.Random(seed)
        specs = with_defaults(rng, schema(rng, ["dense", "padded", "sparse", "ragged"]))
        batch = records(tf, rng, specs)

        def ours():
            parsed = client.parse(batch, specs)
            return parsed | {key: parsed[key].values for key in of_kind(specs, "padded")}

        return lambda: tf.io.parse_example(batch, tf_features(tf, specs)), ours

    compare(tf, map(case, range(200)))


def test_feature_specs_are_parse_sequence_example(tf, client):
    def case(seed):
        rng = random.Random(seed)
        context = with_defaults(rng, schema(rng, ["dense", "sparse", "ragged"]))
        lists = schema(rng, ["dense", "padded", "sparse", "ragged"])
        batch = records(tf, rng, context, lists)
        renamed = {f"{key} list": spec | {"key": key} for key, spec in lists.items()}

        def theirs():
            parsed, steps, lengths = tf.io.parse_sequence_example(
                batch, tf_features(tf, context), tf_features(tf, lists, True)
            )
            return parsed | {
                f"{key} list": recordfeed.Padded(each, lengths[key]) if key in lengths else each
                for key, each in steps.items()
            }

        return theirs, lambda: client.parse(batch, context, sequence_features=renamed)

    compare(tf, map(case, range(200)))


NUMERIC = ["bool", "float16", "bfloat16", "float32", "float64"]
NUMERIC += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def any_bits(tf, rng, dtype, shape):
    if dtype == "string":
        return array(rng, dtype, shape)
    numpy = np.dtype(tf.as_dtype(dtype).as_numpy_dtype)
    raw = np.frombuffer(rng.randbytes(math.prod(shape) * numpy.itemsize), np.uint8)
    return (raw > 127 if dtype == "bool" else raw.view(numpy)).reshape(shape)


@pytest.mark.parametrize("dtype", [*NUMERIC, "string"])
def test_random_shuffle(tf, client, dtype):
    rng = random.Random(dtype)
    for shape in ([], [0], [1], [2], [5], [1000], [1, 4], [9, 0], [0, 3], [6, 3], [7, 2, 1, 3]):
        value = any_bits(tf, rng, dtype, shape)
        seeds = {"seed": rng.choice(EDGES["int64"]), "seed2": rng.getrandbits(64) - 2**63}
        tensor = tf.constant(value, tf.as_dtype(dtype))
        expected = tf.raw_ops.RandomShuffle(value=tensor, **seeds)
        assert exact(client.shuffle(value, **seeds)) == exact(expected), (shape, seeds)


@pytest.mark.parametrize("dtype", NUMERIC)
def test_decode_and_cast_are_decode_raw_parse_tensor_and_cast(tf, client, dtype):
    rng, kind = random.Random(dtype), tf.as_dtype(dtype)
    arrays = [any_bits(tf, rng, dtype, [2, 3]) for _ in range(5)]
    whole, fractions = [rng.randrange(128) for _ in range(30)], [0.0, 0.4, 0.9, 1.5, 99.99]

    def record(each):
        serialized = tf.io.serialize_tensor(each).numpy()
        typed = tf.make_tensor_proto(each.ravel()[0], kind, [2, 3]).SerializeToString()
        message = tf.train.Example()
        for key, stored in (("raw", each.tobytes()), ("tensor", serialized), ("typed", typed)):
            message.features.feature[key].bytes_list.value.append(stored)
        message.features.feature["whole"].int64_list.value.extend(whole)
        message.features.feature["fractions"].float_list.value.extend(fractions)
        return message.SerializeToString()

    batch, text = list(map(record, arrays)), {"dtype": "string"}
    specs = {
        "raw": text | {"decode": {"raw": kind, "shape": [2, 3]}},
        "tensor": text | {"decode": {"tensor": kind}},
        "typed": text | {"decode": {"tensor": kind, "shape": [2, 3]}},
        "whole": {"dtype": "int64", "shape": [30], "cast": kind},
        "fractions": {"dtype": "float32", "shape": [5], "cast": kind},
    }
    stored = tf.io.parse_example(
        batch, tf_features(tf, {k: {"kind": "dense", "shape": []} | s for k, s in specs.items()})
    )
    expected = {
        "raw": tf.reshape(tf.io.decode_raw(stored["raw"], kind), [5, 2, 3])
        if dtype not in ("uint32", "uint64")  # which decode_raw lacks
        else np.stack(arrays),
        **{
            key: np.stack([tf.io.parse_tensor(each, kind) for each in stored[key]])
            for key in ("tensor", "typed")
        },
        **{key: tf.cast(stored[key], kind) for key in ("whole", "fractions")},
    }
    assert exact(client.parse(batch, specs)) == exact(expected)
