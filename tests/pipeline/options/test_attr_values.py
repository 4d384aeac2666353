"""Every option takes plain JSON or AttrValue JSON."""

import base64
import json

import pytest

from recordfeed_engine.core.errors import InvalidArgument, TooLarge
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.options.stream import StreamOptions
from tests.support.http import error_of, ids_in
from tests.support.records import example, write_ids, write_records


def b64(text):
    return base64.b64encode(text if isinstance(text, bytes) else text.encode()).decode()


def read(**options):
    return StreamOptions.read(options, Limits())


def refusal(**options):
    with pytest.raises(InvalidArgument) as caught:
        read(**options)
    return caught.value


@pytest.mark.parametrize(
    ("option", "expected", "spellings"),
    [
        ("batch_size", 64, [64, 64.0, "64", {"i": 64}, {"i": "64"}]),
        ("file_random_seed", -(2**63), [-(2**63), {"i": str(-(2**63))}]),
        ("file_random_seed", 2**63 - 1, [{"i": 2**63 - 1}, {"i": str(2**63 - 1)}]),
        ("file_shuffle_shift_ratio", 0.5, [0.5, {"f": 0.5}, {"f": "0.5"}]),
        ("file_shuffle_shift_ratio", 1.0, [1, {"i": 1}, {"i": "1"}, {"f": 1}]),
        ("shuffle", False, [False, "false", {"b": False}]),
        ("compression_type", "GZIP", ["gzip", {"s": "GZIP"}, {"s": "gzip"}, {"s": b64("GZIP")}]),
        ("compression_type", "ZLIB", [{"s": "ZLIB"}, {"s": "zlib"}, {"s": b64("zlib")}]),
        ("compression_type", "", ["", {"s": ""}, None]),
        ("on_error", "skip", [{"s": "skip"}, {"s": b64("skip")}]),
        ("on_error", "fail", [{"s": "fail"}]),
        ("format", "json", [{"s": "json"}]),
        ("file_pattern", "größe/*", [{"s": "größe/*"}, {"s": b64("größe/*")}]),
        ("file_pattern", "dHJhaW4=", ["dHJhaW4="]),  # a plain string is always literal
        ("file_pattern", "YR==", [{"s": "YR=="}]),  # base64 of "a", but not the canonical one
        ("file_pattern", "dHJhaW4", [{"s": "dHJhaW4"}]),  # nor is this, with no padding
        ("file_pattern", "AAAA", [{"s": "AAAA"}]),  # it would not be printable
        ("file_pattern", "file", ["file", {"s": b64("file")}]),
        ("file_pattern", ("a*", "b*"), [["a*", "b*"], {"list": {"s": ["a*", b64("b*")]}}]),
    ],
)
def test_spellings_of_one_value(option, expected, spellings):
    for spelling in spellings:
        bound = {option: {"placeholder": "x"}, "bindings": {"x": spelling}}
        for options in ({option: spelling}, bound)[: 1 if spelling is None else 2]:
            found = getattr(read(**options), option)
            assert (found, type(found)) == (expected, type(expected)), options


@pytest.mark.parametrize(
    ("option", "value", "words"),
    [
        ("batch_size", {"i": 1, "f": 1.0}, "exactly one kind"),
        ("batch_size", {"i": 1, "other": 1}, "exactly one kind"),
        ("batch_size", {}, "whole number"),
        ("batch_size", {"f": 64.0}, "kind i, not f"),
        ("batch_size", {"s": "64"}, "kind i, not s"),
        ("batch_size", {"list": {}}, "kind i, not list"),
        ("batch_size", {"list": {"i": [1]}}, "kind i, not list.i"),
        ("batch_size", {"i": 1.5}, "whole number"),
        ("batch_size", {"i": True}, "whole number"),
        ("batch_size", {"i": None}, "whole number"),
        ("batch_size", {"i": "0"}, "at least 1"),
        ("file_random_seed", {"i": str(2**63)}, "at most"),
        ("file_random_seed", 2.0**60, "whole number"),
        ("shuffle", {"b": "false"}, "kind b"),
        ("shuffle", {"i": 0}, "kind b or s, not i"),
        ("file_shuffle_shift_ratio", {"f": "half"}, "kind f"),
        ("file_shuffle_shift_ratio", {"f": "NaN"}, "should be"),
        ("file_shuffle_shift_ratio", {"b": True}, "kind f or i, not b"),
        ("compression_type", {"s": 5}, "kind s"),
        ("compression_type", {"type": "DT_INT64"}, "kind s, not type"),
        ("file_pattern", {"s": "file"}, "'file' could be that text or base64 for '~)^'"),
        ("file_pattern", {"list": {"s": ["a*"], "i": [1]}}, "exactly one kind"),
        ("file_pattern", {"list": {"s": "a*"}}, "JSON array"),
        ("file_pattern", {"list": ["a*"]}, "a list maps"),
        ("file_pattern", {"list": {"list": []}}, "a list maps"),
        ("batch_size", {"placeholder": "x"}, "'x' is not in bindings"),
        ("batch_size", {"placeholder": ["x"]}, "not in bindings"),
        ("parse", {"s": "ParseExampleV2"}, "kind func, not s"),
        ("parse", {"func": "ParseExampleV2"}, "a func is"),
        ("parse", {"func": {"name": "ParseExample"}}, "ParseExampleV2"),
    ],
)
def test_a_value_that_does_not_fit_names_its_option(option, value, words):
    error = refusal(**{option: value})
    assert error.message.startswith(f"{option}: ") and words in error.message
    assert error.details["option"] == option


@pytest.mark.parametrize(
    ("typed", "nearest"),
    [("batchsize", "batch_size"), ("batchSize", "batch_size"), ("file-pattern", "file_pattern")],
)
def test_an_unknown_option_suggests_the_nearest(typed, nearest):
    assert f"{typed!r}; the nearest is {nearest!r}" in refusal(**{typed: 1}).message


def test_attrs_that_start_with_an_underscore_are_ignored():
    assert read(_output_shapes={"list": {"shape": [{"unknownRank": True}]}}, _class=7) == read()


def test_placeholders_chain_but_do_not_loop():
    chain = {"a": {"placeholder": "b"}, "b": {"i": "5"}}
    assert read(batch_size={"placeholder": "a"}, bindings=chain).batch_size == 5
    loop = chain | {"b": {"placeholder": "a"}}
    assert "bound to itself" in refusal(batch_size={"placeholder": "a"}, bindings=loop).message


def test_a_binding_may_have_the_name_of_a_kind():
    assert read(batch_size={"placeholder": "i"}, bindings={"i": 3}).batch_size == 3


def parse(server, records, options, op=None):
    body = {"op": op, "serialized": list(map(b64, records)), "options": options}
    return server.http.post("/v1/parse", content=json.dumps(body))


def test_a_feature_may_have_the_name_of_a_kind(server):
    for name in ("s", "shape", "list", "placeholder", "dtype", "_private"):
        answer = parse(server, [example({name: [7]})], {"features": {name: "int64"}}).json()
        assert answer["features"][name]["values"] == [7]


SHAPE = {"dim": [{"size": "2"}, {"size": 2}]}


@pytest.mark.parametrize(
    ("dtype", "tensor", "expected"),
    [
        ("DT_INT64", {"int64Val": ["1", 2, "3", "-4"]}, [1, 2, 3, -4]),
        ("DT_INT64", {"int64_val": [1, 2]}, [1, 2, 2, 2]),
        ("DT_INT64", {}, [0, 0, 0, 0]),
        ("DT_FLOAT", {"floatVal": [0.5, "NaN", "-Infinity"]}, [0.5, "NaN", *["-Infinity"] * 2]),
        ("DT_FLOAT", {"tensorContent": b64(b"\0\0\x80\x3f" * 4)}, [1.0] * 4),
        ("DT_FLOAT", {"tensor_content": b64(bytes(16))}, [0.0] * 4),
        ("DT_STRING", {"stringVal": [b64("a"), b64(b"\xff")]}, ["a", *[{"b64": "/w=="}] * 3]),
        ("DT_STRING", {"tensorContent": b64(b"\1\0\2\1abcd")}, ["a", "", "bc", "d"]),
        ("DT_STRING", {}, [""] * 4),
    ],
)
@pytest.mark.parametrize("shape_field", ["tensorShape", "tensor_shape"])
def test_type_shape_and_tensor(server, dtype, tensor, expected, shape_field):
    default = {"tensor": {"dtype": dtype, shape_field: SHAPE} | tensor}
    spec = {"dtype": {"type": dtype}, "shape": {"shape": SHAPE}, "default": default}
    found = parse(server, [b""], {"features": {"x": spec}}).json()["features"]["x"]
    assert (found["dtype"], found["values"]) == (dtype, [[expected[:2], expected[2:]]])


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"dtype": {"type": "DT_VARIANT"}}, "DT_VARIANT"),
        ({"dtype": {"type": 8}}, "DT_COMPLEX64"),
        ({"shape": {"shape": {"unknownRank": True}}}, "unknown rank"),
        ({"shape": {"shape": {"dims": [{}]}}}, "dims"),
        ({"shape": {"list": {"i": [-2]}}}, "negative"),
        ({"default": {"tensor": {"dtype": "DT_FLOAT"}}}, "float32, not int64"),
        ({"default": {"tensor": {"dtype": "DT_INT64", "floatVal": [1]}}}, "int64_val"),
        ({"default": {"tensor": {"dtype": "DT_INT64", "int64Val": [1, 2]}}}, "2 values"),
        ({"default": {"tensor": {"dtype": "DT_INT64", "tensorContent": "AAAA"}}}, "3 bytes"),
        ({"default": {"tensor": {"dtype": "DT_INT64", "int64Val": [str(2**63)]}}}, "range"),
        ({"default": {"tensor": {"dtype": float("inf")}}}, "infinity"),
        ({"default": {"tensor": [1]}}, "JSON object"),
        ({"default": {"tensor": {"dtype": [], "tensorShape": 1}}}, "default"),
        ({"default": {"tensor": {"dtype": "DT_INT64", "tensorShape": {"dim": [None]}}}}, "default"),
    ],
)
def test_a_bad_type_shape_or_tensor(server, spec, words):
    response = parse(server, [b""], {"features": {"x": {"dtype": "int64"} | spec}})
    assert words in error_of(response, 400)["message"]


def test_a_short_tensor_cannot_declare_any_size():
    huge = {"dtype": "DT_INT64", "tensorShape": {"dim": [{"size": 2**40}]}, "int64Val": [1]}
    with pytest.raises(TooLarge, match="max-tensor-bytes"):
        read(features={"x": {"dtype": "int64", "default": {"tensor": huge}}})


@pytest.mark.parametrize("empty", [[], {"list": {}}, {"list": {"i": []}}, {"list": {"s": []}}])
def test_an_empty_list_is_one_of_any_kind(server, empty):
    names = ("sparse_keys", "sparse_types", "dense_shapes", "dense_defaults", "names")
    outputs = parse(server, [b""], dict.fromkeys(names, empty), "ParseExampleV2").json()["outputs"]
    assert list(outputs.values()) == [[]] * 6
    spec = {"dtype": "int64", "shape": empty, "default": 1}
    assert parse(server, [b""], {"features": {"x": spec}}).json()["features"]["x"]["values"] == [1]


@pytest.mark.parametrize(
    "options",
    [
        {"features": {"\ud800": "int64"}},
        {"features": {"\ud800": {"dtype": "int64", "key": "x"}}},
        {"features": {"x": {"dtype": "int64", "key": "\ud800"}}},
        {"features": {"x": {"dtype": "string", "default": "\ud800"}}},
        {"features": ["\ud800"]},
        {"sparse_keys": ["\ud800"], "sparse_types": ["int64"]},
        {"dense_keys": ["x"], "dense_shapes": [[]], "dense_defaults": ["\udc80"]},
    ],
)
def test_half_a_surrogate_pair_is_refused(server, options):
    op = None if "features" in options else "ParseExampleV2"
    assert error_of(parse(server, [example(x=[1])], options, op), 400)["message"]


def test_a_query_string_is_read_by_each_options_type(server, folder):
    write_ids(folder, [9], "GZIP", padding=1)
    common = {"file_pattern": folder.name, "num_epochs": "1", "shuffle": "false"}
    for more in (
        {"batch_size": "4", "features": "id,pad", "compression_type": "gzip"},
        {"batch_size": '{"i": 4}', "features": '["id"]', "compression_type": '{"s": "GZIP"}'},
        {"batch_size": '{"placeholder": "n"}', "bindings": '{"n": 4}', "features": "auto"},
        {"batch_size": "4", "features": '{"id": "int64"}', "file_shuffle_shift_ratio": "0.5"},
    ):
        lines = server.http.get("/v1/batches", params=common | more).content.splitlines()
        messages = list(map(json.loads, lines))
        assert ids_in(messages) == list(range(9)) and messages[0]["size"] == 4, more


def test_other_routes_take_attr_values(server, folder):
    write_ids(folder, [3])
    pattern = {"file_pattern": {"placeholder": "p"}, "bindings": {"p": {"s": b64(folder.name)}}}
    files = server.http.post("/v1/files", json=pattern | {"count": {"b": True}}).json()
    assert files["records"] == 3
    assert "id" in server.http.post("/v1/schema", json=pattern).json()["features"]
    options = {"seed": {"placeholder": "s"}, "seed2": {"i": "9"}, "bindings": {"s": 7}}
    answer = server.http.post("/v1/shuffle", json={"value": list(range(10)), "options": options})
    assert answer.json()["output"]["values"] == [1, 9, 8, 2, 0, 7, 3, 6, 4, 5]


class TestTheParseOption:
    ATTRS = {
        "context_dense_keys": {"list": {"s": [b64("id")]}},
        "context_dense_shapes": {"list": {"shape": [{}]}},
        "Tcontext_dense": {"placeholder": "types"},
        "feature_list_ragged_keys": ["words"],
        "feature_list_ragged_value_types": ["string"],
        "feature_list_ragged_split_types": {"list": {"type": ["DT_INT32"]}},
    }

    def options(self, folder, **attrs):
        func = {"name": "ParseSequenceExampleV2", "attr": self.ATTRS | attrs}
        return {
            "file_pattern": folder.name,
            "parse": {"func": func},
            "bindings": {"types": ["int64"]},
            "shuffle": False,
            "num_epochs": 1,
        }

    def test_outputs_are_named_by_their_keys(self, client, folder):
        words = {"words": [[b"a", b"b"], [b"c"]]}
        write_records(folder / "part", [example(id=[5], lists=words), example(id=[6])])
        [batch] = client.stream(**self.options(folder))
        assert batch["id"].tolist() == [5, 6]
        assert [splits.tolist() for splits in batch["words"].row_splits] == [[0, 2, 2], [0, 2, 3]]
        assert batch["words"].row_splits[0].dtype == "int32"

    def test_a_misfit_names_the_feature_and_the_record(self, server, folder):
        write_records(folder / "part", [example(id=[5]), example(id=[0.5])])
        error = server.error(400, **self.options(folder))
        assert (error["feature"], error["record"]) == ("id", 1)

    @pytest.mark.parametrize(
        ("attrs", "words"),
        [
            ({"context_dense_key": []}, "the nearest is 'context_dense_keys'"),
            ({"Ncontext_sparse": 1}, "Ncontext_sparse"),
            ({"feature_list_ragged_keys": ["id"]}, "two outputs are named 'id'"),
        ],
    )
    def test_bad_attrs(self, server, folder, attrs, words):
        error = server.error(400, **self.options(folder, **attrs))
        assert error["message"].startswith("parse: ") and words in error["message"]

    def test_it_excludes_features(self, server, folder):
        error = server.error(400, **self.options(folder), features="auto")
        assert "one or the other" in error["message"]
