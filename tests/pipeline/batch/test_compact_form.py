"""What the server sends in the compact form, the client restores bit for bit."""

import json

import ml_dtypes
import numpy as np
import pytest
import safetensors
from hypothesis import given
from hypothesis import strategies as st

from recordfeed._core.safetensors import Decoder
from recordfeed_engine.batch.messages.formats import format_named
from recordfeed_engine.core.tensors.dtypes import BY_NUMPY
from recordfeed_engine.core.tensors.types import Features, Slab, SlabLayout, Strings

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


def packed(lengths, seed=0):
    """Rows of 512, in which a length of 0 stands for some padding."""
    sizes = [length or 7 for length in lengths]
    padding = -sum(sizes) % 512 + 4096
    ids = np.repeat([*(n * bool(each) for n, each in enumerate(lengths, 1)), 0], [*sizes, padding])
    positions = np.concatenate([np.arange(size) for size in (*sizes, padding)]) * (ids > 0)
    arrays = {
        "tokens": np.random.default_rng(seed).integers(50_000, size=len(ids)),
        "weight": (ids / 3).astype(np.float32),
        "half": (ids / 3).astype(ml_dtypes.bfloat16),
        "is_odd": ids % 2 == 1,
        "segment_ids": ids.astype(np.int32),
        "positions": positions.astype(np.int32),
    }
    return {name: array.reshape(-1, 512) for name, array in arrays.items()}


def test_what_is_repeated_for_each_token_travels_once_for_each_segment():
    rows = packed([500, 12, 0, 1, 1, 300])
    other = {f"targets_{name}": array for name, array in packed([2000]).items()}
    header = sent(rows | other)
    assert {header[name]["shape"][0] for name in rows if name != "tokens"} == {7}
    assert header["targets_positions"]["shape"] == [2]
    assert header["tokens"]["dtype"] == "U16"


@given(st.lists(st.integers(0, 40), max_size=300), st.data())
def test_any_rows_are_restored_even_if_they_only_look_packed(lengths, data):
    rows = packed(lengths)
    sent(rows)
    flat = rows[data.draw(st.sampled_from(["segment_ids", "positions", "weight"]))].ravel()
    flat[data.draw(st.integers(0, len(flat) - 1))] = data.draw(st.integers(-2, 3000))
    sent(rows)


def test_a_feature_may_have_the_name_of_the_lengths():
    sent(packed([700]) | {"segment_ids:lengths": np.arange(3)})


def test_a_kept_batch_is_not_overwritten_by_later_ones():
    decoder = Decoder()
    messages = [message_of(Features({"a": np.full(50_000, n)}), True) for n in range(4)]
    kept = [decoder.decode(np.frombuffer(each, np.uint8))["a"][-5:] for each in messages]
    assert [each.tolist() for each in kept] == [[n] * 5 for n in range(4)]
