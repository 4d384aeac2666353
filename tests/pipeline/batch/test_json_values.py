"""Numeric tensors as JSON, which is written a run of rows at a time."""

import json
import math

import numpy as np
import pytest

from recordfeed_engine.batch.messages.json_format import admitted_json, tensors_json
from recordfeed_engine.core.errors import ResourceExhausted
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.core.memory import Allowance, Budget, Meter
from recordfeed_engine.core.tensors.types import Strings

RUN = 1 << 15
SHAPES = [(), (RUN,), (RUN + 1,), (3, RUN + 1), (RUN, 3), (2, 5, 9000), (1, 1, 2 * RUN)]
EMPTY = [(0,), (0, 5), (2, 0, 3), (RUN + 1, 0), (2, RUN + 1, 0)]


@pytest.mark.parametrize("shape", SHAPES + EMPTY, ids=str)
def test_any_shape(shape):
    array = np.arange(math.prod(shape)).reshape(shape)
    assert json.loads(tensors_json(array))["values"] == array.tolist()


def test_every_float16_has_its_shortest_spelling():
    array = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    words = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
    expected = [words.get(text) or float(text) for text in map(str, array)]
    assert json.loads(tensors_json(array))["values"] == expected


@pytest.mark.parametrize("tensor", [np.full(500_000, -100), Strings.of([b"\0" * 100] * 4000)])
def test_text_is_charged_to_memory_but_not_to_the_batch_limit(tensor):
    def render(memory):
        meter = Meter(Limits(max_batch_bytes=1000), Allowance(Budget(memory), "text"))
        return admitted_json(tensor, meter), meter

    text, meter = render(1 << 30)
    assert 2_000_000 < len(text) <= meter.total < len(text) + 10_000
    with pytest.raises(ResourceExhausted):
        render(len(text))


def spelled(array):
    return tensors_json(array).partition(b'"values":')[2][:-1].decode()


def test_a_float32_has_its_shortest_spelling():
    edges = (np.arange(255)[:, None] << 23) + np.array([0, 1, 2, (1 << 23) - 1])
    random = np.random.default_rng(0).integers(255 << 23, size=50_000)
    array = np.append(edges, random).astype(np.uint32).view(np.float32)
    array = np.concatenate([array, -array, np.arange(5000, dtype=np.float32) / 100])
    assert json.loads(spelled(array)) == [float(str(value)) for value in array]


def test_numbers_are_spelled_as_they_always_were():
    floats = (
        "[0.0,-0.0,1.0,-2.5,1500.0,0.0001,0.0000015,1e-7,1.5e-7,1500000000000.0,1e+13,"
        '1.5e+15,3.4028235e+38,1e-45,"NaN","Infinity","-Infinity"]'
    )
    assert spelled(np.array(list(map(float, json.loads(floats))), np.float32)) == floats
    for text, dtype in {
        "[[0,9,10],[-1,-9223372036854775808,9223372036854775807]]": np.int64,
        "[[[255]],[[0]]]": np.uint8,
        "[18446744073709551615]": np.uint64,
        "[true,false]": np.bool_,
        "[0.1,1.5e-6,1e+16]": np.float64,
    }.items():
        assert spelled(np.array(json.loads(text), dtype)) == text
        assert spelled(np.array([json.loads(text)] * 300, dtype)) == f"[{','.join([text] * 300)}]"
