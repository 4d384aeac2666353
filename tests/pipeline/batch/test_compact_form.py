"""What the server sends in the compact form, the client restores bit for bit."""

import json

import numpy as np
import pytest
import safetensors
from hypothesis import given
from hypothesis import strategies as st

from recordfeed._core.safetensors import Decoder
from recordfeed_engine.batch.messages.formats import format_named
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.core.tensors.dtypes import BY_NUMPY
from recordfeed_engine.core.tensors.records import Records
from recordfeed_engine.core.tensors.types import Features, Slab, SlabLayout, Strings
from recordfeed_engine.options.features import columns_of
from recordfeed_engine.options.stream import StreamOptions
from recordfeed_engine.order.reference_kernels import COLUMNS, LENGTH
from recordfeed_engine.stream.packing import Packer, cut_into_batches
from tests.support.records import example

FIELDS = {"type": "batch", "index": 0, "epoch": 0, "size": 1, "skipped": 0, "cursor": ""}


def message_of(features, compact):
    encoding = format_named("safetensors", compact)
    return b"".join(encoding.message(FIELDS, encoding.render(features, lambda _: None)))


def sent(features, decoder=None):
    """Checks that both forms decode alike, and gives the compact one's header."""
    features = features if isinstance(features, Features) else Features(features)
    plain, compact = message_of(features, False), message_of(features, True)
    expected = Decoder().decode(np.frombuffer(bytearray(plain), np.uint8))
    restored = (decoder or Decoder()).decode(np.frombuffer(bytearray(compact), np.uint8))
    assert list(restored) == list(expected)
    for name, array in restored.items():
        assert (array.dtype, array.shape) == (expected[name].dtype, expected[name].shape)
        assert array.flags.writeable and array.flags.aligned and array.flags.c_contiguous
        assert array.tolist() == expected[name].tolist()
    safetensors.deserialize(compact)
    return json.loads(compact[8 : 8 + int.from_bytes(compact[:8], "little")])


@pytest.mark.parametrize(
    ("low", "high", "travels_as"),
    [
        (0, 255, "U8"),
        (-128, 127, "I8"),
        (0, 256, "U16"),
        (0, 65535, "U16"),
        (-129, 0, "I16"),
        (-100, 50256, "U16"),
        (-128, 65407, "U16"),
        (-128, 65408, "I32"),
        (-129, 32768, "I32"),
        (0, 65536, "U32"),
        (0, 2**32 - 1, "U32"),
        (-(2**31), 2**31 - 1, "I32"),
        (-1, 2**31, "I64"),
        (0, 2**32, "I64"),
        (-(2**63), 0, "I64"),
    ],
)
@pytest.mark.parametrize("place", [0, 1000])
def test_integers_travel_in_the_narrowest_type(low, high, travels_as, place):
    values = np.zeros(3 * 1003, np.int64)
    values[place], values[place + 2] = low, high
    assert sent({"a": values.reshape(51, 59)})["a"]["dtype"] == travels_as


@given(st.sampled_from(["i8", "i4", "u8", "u4", "i2"]), st.integers(0, 63), st.integers(0, 63))
def test_any_integers_are_restored(dtype, negative_bits, positive_bits):
    values = np.random.default_rng(0).integers(1 - 2**negative_bits, 2**positive_bits, 4097)
    sent({"a": values.astype(dtype), "b": values[::-1].astype(dtype)})


def test_one_decoder_follows_a_table_whose_range_changes():
    layout = SlabLayout(BY_NUMPY[np.dtype("i8")], {"a": (), "b": (), "c": (3,)})
    decoder, kinds = Decoder(), []
    for low, high in [(0, 9), (0, 60000), (-100, 60000), (0, 60000), (0, 2**40), (0, 9)]:
        values = np.linspace(low, high, 5 * 2100).astype(np.int64)
        text = {"text": Strings.of([b"ab"] * 2100)}
        features = Features(text, [Slab(layout, 2100, values)], ["a", "text", "b", "c"])
        kinds.append(sent(features, decoder)["c"]["dtype"])
    assert kinds == ["U8", "U16", "U16", "U16", "I64", "U8"]


def packed(rows, length=512, scalars=()):
    """`rows` gives the lengths of each row's records. A negative one is of a record at fault."""
    lengths = np.array([each for row in rows for each in row], np.int64)
    features = {"tokens": {"dtype": "int64", "kind": "ragged"}} | dict(scalars)
    options = {"file_pattern": ".", "features": features, "pack": {"length": length}}
    options = StreamOptions.read(options, Limits())
    packer = Packer(options.pack, columns_of(options.features, {}, Limits()))
    records = [
        example(tokens=[50_000 - n] * abs(size) or None, label=[n - 3], weight=[n / 3])
        for n, size in enumerate(lengths.tolist())
    ]
    parsed, _ = packer.parser.parse(Records.of(records), lambda _: None)
    pieces = np.zeros((len(lengths), COLUMNS), np.int64)
    pieces[:, LENGTH] = abs(lengths)
    owners = np.where(lengths < 0, -1, np.arange(len(lengths)))
    splits = np.cumsum([0, *map(len, rows)])
    return packer.pack(parsed, pieces, owners, splits, lambda _: None)


SCALARS = {
    "label": "int64",
    "weight": "float32",
    "half": {"key": "weight", "dtype": "float32", "cast": "bfloat16"},
    "flag": {"key": "label", "dtype": "int64", "cast": "bool"},
    "short": {"key": "label", "dtype": "int64", "cast": "int16"},
}


def test_what_is_repeated_for_each_token_travels_once_for_each_segment():
    header = sent(packed([[500, 12], [1, 1, 300]] * 4, scalars=SCALARS))
    by_segment = (*SCALARS, "segment_ids", "positions", "segment_ids:lengths")
    assert [header[name]["shape"] for name in by_segment] == [[24]] * len(by_segment)
    assert (header["tokens"]["dtype"], header["segment_ids"]["dtype"]) == ("U16", "U8")


def test_padding_and_faulty_records_are_in_no_segment():
    rows = packed([[2, 0, -1, 3], []], length=7, scalars=SCALARS)
    assert rows["segment_ids"].tolist() == [[1, 1, 0, 3, 3, 3, 0], [0] * 7]
    assert rows["positions"].tolist() == [[0, 1, 0, 0, 1, 2, 0], [0] * 7]
    assert rows["label"].tolist() == [[-3, -3, 0, 0, 0, 0, 0], [0] * 7]


@given(st.lists(st.lists(st.integers(-3, 40), max_size=12), max_size=8), st.integers(0, 8))
def test_any_rows_are_restored_however_they_are_cut(rows, first):
    whole, first = packed(rows, scalars=SCALARS), min(first, len(rows))
    batches = cut_into_batches(whole, [first, len(rows) - first])
    for batch in whole, *batches:
        sent(batch)
    for name, array in whole.items():
        parts = [batch[name] for batch in batches]
        assert np.array_equal(np.concatenate(parts), array)


def test_a_feature_may_have_the_name_of_the_lengths():
    taken = {"segment_ids:lengths": {"key": "label", "dtype": "int64"}}
    assert sent(packed([[300]], scalars=taken))["positions"]["restore"]["count"] not in taken


def test_a_kept_batch_is_not_overwritten_by_later_ones():
    decoder = Decoder()
    messages = [message_of(Features({"a": np.full(50_000, n)}), True) for n in range(4)]
    kept = [decoder.decode(np.frombuffer(each, np.uint8))["a"][-5:] for each in messages]
    assert [each.tolist() for each in kept] == [[n] * 5 for n in range(4)]
