"""TensorFlow's recorded answers, through the HTTP routes."""

import base64
import json
from pathlib import Path

import pytest

from recordfeed_engine.batch.parsing.index import entries_of, read_message
from tests.support.http import error_of

VECTORS = Path(__file__).parents[2] / "fixtures" / "conformance"
CASES = {
    f"{file.stem}-{case['name']}": case
    for file in sorted(VECTORS.glob("*.jsonl"))
    for case in map(json.loads, file.read_bytes().splitlines())
}


def exactly(value):
    """Python holds -0.0 equal to 0.0, and 1 to True; their JSON differs."""
    return json.dumps(value, sort_keys=True)


def test_all_vectors_are_here():
    assert len(CASES) == 306


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"parse_example-same_key_sparse_twice"}))
def test_vector(server, name):
    case = CASES[name]
    response = server.http.post(case["route"], json=case["request"])
    expected = case.get("canonical_response") or case.get("response") or {"error": case["error"]}
    if "error" in expected:
        message = error_of(response, 400)["message"]
        assert all(word in message for word in expected["error"]["mentions"]), message
    elif case["name"].startswith("malformed_") and response.status_code != 200:
        assert "not a well-formed" in error_of(response, 400)["message"]
    else:
        assert exactly(response.json()) == exactly(expected)


def test_a_key_asked_for_twice_gives_its_values_where_tensorflow_gives_none(server):
    request = CASES["parse_example-same_key_sparse_twice"]["request"]
    outputs = server.http.post("/v1/parse", json=request).json()["outputs"]
    first, second, scores = (tensor["values"] for tensor in outputs["sparse_values"])
    stored = entries_of(read_message(base64.b64decode(request["serialized"][0]), False), False)
    assert first == second == list(stored[b"item_ids"].int64_list.value) != []
    assert len(scores) == 2
