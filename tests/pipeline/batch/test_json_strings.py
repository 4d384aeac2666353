"""The kernel that writes string tensors as JSON, against Python's own codecs."""

import base64
import json
import math
from itertools import product

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from recordfeed_engine.batch.messages.json_format import tensors_json
from recordfeed_engine.core.tensors.types import Features, Strings


def spelled(data):
    try:
        return data.decode()
    except UnicodeDecodeError:
        return {"b64": base64.b64encode(data).decode()}


def check(strings, shape):
    found = json.loads(tensors_json(Strings.of(strings, shape)).decode())
    expected = np.array(list(map(spelled, strings)), object).reshape(shape)
    assert found["values"] == expected.tolist()
    assert found["tensor_size_bytes"] == sum(map(len, strings))


@given(st.lists(st.integers(0, 3), max_size=4), st.data())
def test_any_strings_in_any_shape(shape, data):
    strings, count = st.binary(max_size=20) | st.text().map(str.encode), math.prod(shape)
    check(data.draw(st.lists(strings, min_size=count, max_size=count)), tuple(shape))


def test_every_edge_of_utf8():
    edges = (0x00, 0x7F, 0x80, 0x8F, 0x90, 0x9F, 0xA0, 0xBF, 0xC0)
    strings = [bytes(pair) for pair in product(range(256), repeat=2)]
    for more in (0, 2, 3):
        strings += [bytes(each) for each in product(range(0xBF, 256), *[edges] * more)]
    check(strings, (len(strings),))


def test_no_character_breaks_a_message_into_lines():
    text = "".join(chr(point) for point in range(0x110000) if not 0xD800 <= point < 0xE000)
    written = tensors_json(Features({"a\u2028name": Strings.of([text.encode()])})).decode()
    [line] = written.splitlines()
    assert json.loads(line)["a\u2028name"]["values"] == [text]
