"""What `Writer` stores: TensorFlow and a stream read it back, and it refuses what would change."""

import datetime
import decimal
import gzip
import sys
import warnings
import zlib

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import recordfeed
from tests.support.records import example, frame


def stored(prefix, fill, **options):
    with recordfeed.Writer(prefix, overwrite=True, **options) as writer:
        fill(writer)
    return b"".join(path.read_bytes() for path in writer.paths)


def by_batch(prefix, columns):
    return stored(prefix, lambda writer: writer.write_batch(columns))


def by_row(prefix, rows):
    return stored(prefix, lambda writer: list(map(writer.write, rows)))


def frames(*records):
    return b"".join(frame(example(dict(sorted(record.items())))) for record in records)


@pytest.mark.parametrize("compression", [None, "gzip", "zlib"])
def test_tensorflow_reads_every_value(tf, tmp_path, compression):
    random = np.random.default_rng(0)
    ids = random.integers(-(2**63), 2**63, 3000)
    pictures = [random.bytes(size) for size in random.integers(0, 3000, 3000)]
    with recordfeed.Writer(tmp_path / "train", "3MiB", compression) as writer:
        for _ in range(2):  # the second takes the quick way
            writer.write({"tokens": [5, -6, 2**62], "yes": True, "text": "héllo", "x": 0.1})
        writer.write({"tokens": [], "text": ["", b"\xff"], "x": np.eye(2), "absent": None})
        writer.write({"user": 1}, sequence_features={"item": [[3], [], [4, 5]], "no": []})
        writer.write_batch({"id": ids, "picture": pictures})
        writer.write_record(b"anything")
    ending = {None: "", "gzip": ".gz", "zlib": ".zlib"}[compression]
    names = [f"train-0000{n}-of-00002.tfrecord{ending}" for n in range(2)]
    assert sorted(path.name for path in tmp_path.iterdir()) == names
    dataset = tf.data.TFRecordDataset(list(map(str, writer.paths)), (compression or "").upper())
    [records] = dataset.batch(10_000).as_numpy_iterator()
    assert len(records) == writer.records == 3005 and records[-1] == b"anything"

    specs = {"tokens": tf.int64, "yes": tf.int64, "text": tf.string, "x": tf.float32}
    parsed = tf.io.parse_example(records[:3], {k: tf.io.RaggedFeature(t) for k, t in specs.items()})
    assert {key: values.to_list() for key, values in parsed.items()} == {
        "tokens": [[5, -6, 2**62]] * 2 + [[]],
        "yes": [[1], [1], []],
        "text": [["héllo".encode()]] * 2 + [[b"", b"\xff"]],
        "x": [[np.float32(0.1)]] * 2 + [[1, 0, 0, 1]],
    }
    assert "absent" not in tf.train.Example.FromString(records[2]).features.feature
    ragged = tf.io.RaggedFeature(tf.int64)
    context, lists = tf.io.parse_single_sequence_example(
        records[3], {"user": ragged}, {"item": ragged, "no": ragged}
    )
    assert context["user"].numpy().tolist() == [1]
    assert (lists["item"].to_list(), lists["no"].to_list()) == ([[3], [], [4, 5]], [])
    specs = {"id": tf.int64, "picture": tf.string}
    specs = {key: tf.io.FixedLenFeature([], dtype) for key, dtype in specs.items()}
    parsed = tf.io.parse_example(records[4:-1], specs)
    assert parsed["id"].numpy().tolist() == ids.tolist()
    assert parsed["picture"].numpy().tolist() == pictures


VALUES = {
    "int64": (st.integers(-(2**63), 2**63 - 1), pa.int64()),
    "float32": (st.floats(width=32, allow_nan=False), pa.float32()),
    "string": (st.binary(max_size=200), pa.binary()),
}


@st.composite
def tables(draw):
    """Each column is its dtype and its rows. A row is None, one value or a list of values."""
    count, table = draw(st.integers(1, 8)), {}
    for key in draw(st.sets(st.text("abé/", min_size=1, max_size=3), min_size=1, max_size=4)):
        dtype = draw(st.sampled_from(list(VALUES)))
        value = VALUES[dtype][0]
        row = st.none() | draw(st.sampled_from([value, st.lists(value, min_size=1, max_size=20)]))
        table[key] = dtype, draw(st.lists(row, min_size=count, max_size=count))
    return table


@settings(max_examples=60)
@given(tables())
def test_generated_columns_come_through_a_stream_unchanged(client, folder, table):
    columns = {key: rows for key, (_, rows) in table.items()}
    records = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    arrow = {
        key: pa.array(
            rows, pa.list_(VALUES[dtype][1]) if list in map(type, rows) else VALUES[dtype][1]
        )
        for key, (dtype, rows) in table.items()
    }
    prefix = folder / "train"
    assert by_row(prefix, records) == by_batch(prefix, pa.table(arrow)) == by_batch(prefix, columns)

    specs = {key: {"dtype": dtype, "kind": "ragged"} for key, (dtype, _) in table.items()}
    options = {"shuffle": False, "num_epochs": 1, "allow": ["absent_feature"]}
    with warnings.catch_warnings(action="ignore", category=recordfeed.Warning):
        [batch] = client.stream(folder.name, features=specs, **options)
    for key, rows in columns.items():
        expected = [[] if row is None else row if type(row) is list else [row] for row in rows]
        assert [row.tolist() for row in batch[key]] == expected


@pytest.mark.parametrize("kind", ["ragged", "padded", "sparse"])
def test_a_streams_batch_is_written_without_its_padding(client, folder, tmp_path, kind):
    rows = [
        {"id": n, "t": list(range(n + 1)), "s": ["a"] * (3 - n), "m": np.eye(2)} for n in range(3)
    ]
    original = by_row(folder / "train", rows)
    features = {
        "id": "int64",
        "t": {"dtype": "int64", "kind": kind},
        "s": {"dtype": "string", "kind": kind},
        "m": {"dtype": "float32", "shape": [2, 2]},
    }
    [batch] = client.stream(folder.name, features=features, shuffle=False, num_epochs=1)
    assert by_batch(tmp_path / "copy", batch) == original


def test_an_empty_array_does_not_settle_the_type(client, folder):
    by_row(folder / "a", [{"t": np.array(row)} for row in ([], [1], [])])
    features = {"t": {"dtype": "int64", "kind": "ragged"}}
    [batch] = client.stream(folder.name, features=features, shuffle=False, num_epochs=1)
    assert [row.tolist() for row in batch["t"]] == [[], [1], []]


def test_feature_lists_of_each_kind(tmp_path):
    lists = {"f": [[0.5, 1.0], [2.0]], "i": [[-1], [2]], "s": [[b"a", b""], [b"c"]]}
    given = lists | {"i": np.array([-1, 2])}
    written = stored(tmp_path / "a", lambda writer: writer.write({}, given))
    assert written == frame(example({}, lists))


def test_the_copies_that_fill_a_last_batch_are_left_out(tmp_path):
    batch = recordfeed.Batch(id=np.array([7, 8, 7]), _valid=np.array([True, True, False]))
    batch.size = 2
    assert by_batch(tmp_path / "a", batch) == frames({"id": [7]}, {"id": [8]})


def test_structs_and_maps_become_outer_slash_inner(tmp_path):
    rows = [
        {"a": {"b": 1, "c": {"d": "x"}}, "turns": [{"by": "u", "n": 1}, {"by": "m", "n": 2}]},
        {"a": None, "turns": None},
        {"a": {"b": None, "c": {"d": "y"}}, "turns": [{"by": "u", "n": 3}]},
    ]
    expected = frames(
        {"a/b": [1], "a/c/d": [b"x"], "turns/by": [b"u", b"m"], "turns/n": [1, 2]},
        {},
        {"a/c/d": [b"y"], "turns/by": [b"u"], "turns/n": [3]},
    )
    assert by_row(tmp_path / "a", rows) == expected
    assert by_batch(tmp_path / "a", pa.Table.from_pylist(rows)) == expected


@pytest.mark.parametrize(
    "column, values",
    [
        (np.array([1, 255], np.uint8), [[1], [255]]),
        (np.arange(8, dtype=">i4").reshape(2, 2, 2).T[:, 0], [[0, 4], [1, 5]]),
        (np.array([0.5, 2], np.float16), [[0.5], [2.0]]),
        (np.array(["a", "é"]), [[b"a"], ["é".encode()]]),
        (np.ma.masked_equal([1, -9], -9), [[1], None]),
        ([1, 2.5], [[1.0], [2.5]]),
        ([np.ones((2, 1), np.int8), np.zeros(1, np.int64)], [[1, 1], [0]]),
        ([[[1, 2], [3, 4]], [[5, 6, 7]]], [[1, 2, 3, 4], [5, 6, 7]]),
        ([1e30, 3.0], [[1e30], [3.0]]),
        ([0.5, 2.0**24 + 1], [[0.5], [2.0**24]]),
        (pa.array(["x", "b", None, "b"]).dictionary_encode()[1:3], [[b"b"], None]),
        (pa.array(["x", None, "b"], pa.string_view())[1:], [None, [b"b"]]),
        (pa.array([[0, 0], None, [1, 2]], pa.list_(pa.int8(), 2))[1:], [None, [1, 2]]),
        (pa.chunked_array([[[True]], [[False, True]]]), [[1], [0, 1]]),
        (pa.array([False] * 9 + [None, True, False])[9:], [None, [1], [0]]),
        (pa.nulls(2), [None, None]),
    ],
)
def test_columns_as_libraries_give_them(tmp_path, column, values):
    expected = frames(*({} if row is None else {"x": row} for row in values))
    assert by_batch(tmp_path / "a", {"x": column}) == expected


def test_data_frames(tmp_path):
    pandas, polars = pytest.importorskip("pandas"), pytest.importorskip("polars")
    columns = {"id": [2**60 + 1, None], "x": [None, 0.5], "s": ["a", None], "t": [[1, 2], [3]]}
    expected = frames({"id": [2**60 + 1], "s": [b"a"], "t": [1, 2]}, {"x": [0.5], "t": [3]})
    assert by_batch(tmp_path / "a", polars.DataFrame(columns)) == expected
    table = pandas.DataFrame(columns | {"id": pandas.array(columns["id"], "Int64")})
    for each in (table, table.set_index("id"), table.astype({"s": "category"}).set_axis([5, 3])):
        assert by_batch(tmp_path / "a", each) == expected
    with pytest.raises(recordfeed.Error, match=r"row 0: the feature 'id' holds whole numbers"):
        by_batch(tmp_path / "a", pandas.DataFrame({"id": [2**24 + 1, None]}))


@pytest.mark.parametrize(
    "good, bad, reason",
    [
        (1, 1.5, "is float32, but was int64"),
        (1.5, 1, "is int64, but was float32"),
        ("1", 1, "is int64, but was string"),
        (1, 2**63, "past the range of int64"),
        (1, -(2**63) - 1, "past the range of int64"),
        ([1], [1, 10**400], "past the range of int64"),
        ([1.5], [0.5, 2**64], "past the range of int64"),
        (1, np.uint64(2**63), "past the range of int64"),
        (np.ones(1, np.uint64), np.full(1, 2**63, np.uint64), "past the range of int64"),
        (1.5, 1e39, "past the range of float32"),
        (1.0, 2.0**24 + 1, "would make 16777217 into 16777216"),
        ([1], [1, None], "null inside a list"),
        ([1], [1, "a"], "has text where it had a number"),
        ([[1]], [[1], [2, 3]], "lists of differing lengths"),
        ("a", "\ud800", "lone surrogate"),
        (1, {1, 2}, "type set"),
        (1, 1j, "type complex"),
        (1, datetime.date(2020, 1, 1), "type date"),
        (1, np.timedelta64(1, "s"), "type timedelta64"),
        (1.5, decimal.Decimal(1), "type Decimal"),
    ],
)
def test_what_an_example_cannot_hold_is_named_and_loses_nothing(tmp_path, good, bad, reason):
    def fill(writer):
        writer.write({"x": good})
        with pytest.raises(recordfeed.Error, match=f"row 1: the feature 'x' .*{reason}") as raised:
            writer.write({"new": 1, "x": bad})
        assert (raised.value.code, raised.value.details) == ("invalid_argument", {"feature": "x"})
        with pytest.raises(recordfeed.Error, match=rf"row 2 \(row 1 of this batch\).*{reason}"):
            writer.write_batch({"new": [1, 2], "x": [None, bad]})
        writer.write({"new": "text"})

    assert stored(tmp_path / "a", fill) == by_row(tmp_path / "b", [{"x": good}, {"new": "text"}])


@pytest.mark.parametrize(
    "columns, message",
    [
        ({"a": [1], "b": [1, 2]}, "'a' has 1 rows and 'b' has 2"),
        ({"text": "abc"}, "`write` takes one record"),
        ([{"a": 1}], "a batch is a dict of columns"),
        ({0: [1]}, "a name must be Unicode text"),
        ({"a/b": [1], "a": [{"b": 2}]}, "'a/b' is given twice"),
        (pa.table({"t": pa.array([None, 1], pa.timestamp("s"))}), r"row 1.*'t'.*timestamp"),
        (pa.table({"t": [[1], [None]]}), "row 1.*null inside a list"),
        (pa.table({"t": pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8()))}), "type map"),
    ],
)
def test_batches_that_are_refused(tmp_path, columns, message):
    with pytest.raises(recordfeed.Error, match=message):
        by_batch(tmp_path / "a", columns)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "compression, inflate", [(None, bytes), ("gzip", gzip.decompress), ("zlib", zlib.decompress)]
)
def test_shards_depend_on_the_records_and_not_on_how_they_came(tmp_path, compression, inflate):
    values = [bytes([n % 251]) * (n * 37 % 20_000) for n in range(900)]
    values[400] = bytes(4 << 20)

    def shards(name, fill):
        stored(tmp_path / name, fill, shard_bytes=3 << 20, compression=compression)
        return [path.read_bytes() for path in sorted(tmp_path.glob(f"{name}-*"))]

    found = shards("a", lambda writer: writer.write_batch({"x": values}))
    assert found == shards("b", lambda writer: [writer.write({"x": each}) for each in values])
    plain = list(map(inflate, found))
    assert b"".join(plain) == frames(*({"x": [value]} for value in values))
    assert [shard for shard in plain if len(shard) > 3 << 20] == [frames({"x": [values[400]]})]


def test_a_numeric_column_runs_no_python_for_each_row(tmp_path):
    def calls(count):
        numbers = np.arange(count)
        columns = {"a": numbers, "b": [0.5, None] * (count // 2), "c": pa.array(numbers)}
        columns |= {"d": [[1, 2]] * count, "e": list(numbers.reshape(-1, 1))}
        lines = []

        def trace(*_):
            lines.append(None)
            return trace

        with recordfeed.Writer(tmp_path / "a", overwrite=True) as writer:
            sys.settrace(trace)
            try:
                writer.write_batch(columns)
            finally:
                sys.settrace(None)
        return len(lines)

    calls(2)
    assert calls(10_000) < calls(10) + 1000
