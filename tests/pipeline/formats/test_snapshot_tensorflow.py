"""Real TensorFlow at the other end."""

import collections
import json

import numpy as np
import pytest

from recordfeed_engine.batch.messages.json_format import tensors_json
from recordfeed_engine.core.errors import InvalidArgument
from recordfeed_engine.core.tensors.types import Strings
from tests.support.records import write_ids
from tests.support.snapshots import (
    EVERY_KIND,
    FIXTURES,
    FORMS,
    data_files,
    expected,
    features_of,
    read,
    write,
    write_mixed,
)


def as_on_the_wire(tf, value):
    if isinstance(value, tf.RaggedTensor):
        value = {"values": value.flat_values, "row_splits": list(value.nested_row_splits)}
    elif isinstance(value, tf.SparseTensor):
        value = {part: getattr(value, part) for part in ("indices", "values", "dense_shape")}
    if isinstance(value, dict):
        return {name: as_on_the_wire(tf, part) for name, part in value.items()}
    if isinstance(value, list):
        return [as_on_the_wire(tf, part) for part in value]
    array = np.asarray(value.numpy(), object if value.dtype == tf.string else None)
    if value.dtype == tf.string:
        tensor = Strings.of(array.ravel().tolist(), array.shape)
    return json.loads(tensors_json(tensor if value.dtype == tf.string else array))


def loaded(tf, folder, compression=""):
    dataset = tf.data.Dataset.load(str(folder), compression=compression or None)
    elements = [as_on_the_wire(tf, element) for element in dataset]
    assert dataset.cardinality() == len(elements)
    return elements


@pytest.mark.parametrize("version, compression", FORMS)
def test_load_reads_what_we_write(tf, version, compression, tmp_path):
    write_mixed(tmp_path, largest_text=700_000)
    folder = write(tmp_path, "out", EVERY_KIND, version, compression)
    assert data_files(folder)[0].stat().st_size > 262_144
    assert loaded(tf, folder, compression) == features_of(read(tmp_path, **EVERY_KIND))


@pytest.mark.parametrize("name, compression", [("recordfeed_1", "SNAPPY"), ("recordfeed_2", "")])
def test_load_reads_the_pinned_snapshots(tf, name, compression):
    assert loaded(tf, FIXTURES / name, compression) == expected(name)


@pytest.mark.parametrize("version, compression", FORMS[:-1])
@pytest.mark.parametrize("records", [0, 1])
def test_load_reads_empty_snapshots_and_batches(tf, version, compression, records, tmp_path):
    write_mixed(tmp_path, records)
    options = EVERY_KIND | {"rank": 1, "world_size": 2}
    folder = write(tmp_path, "out", options, version, compression)
    assert loaded(tf, folder, compression) == features_of(read(tmp_path, **options))


@pytest.mark.filterwarnings("ignore:Encoding a StructuredValue")
def test_named_tuples_none_members_and_zlib(tf, tmp_path):
    pair = collections.namedtuple("Pair", "z a")
    dataset = tf.data.Dataset.range(3).map(lambda n: (pair(n, -n), None, {"k": n > 0}))
    dataset.save(str(tmp_path / "s"), compression="ZLIB")
    [batch] = features_of(read(tmp_path, snapshot_path="s"))
    values = {name: tensor["values"] for name, tensor in batch.items()}
    assert values == {"0/z": [0, 1, 2], "0/a": [0, -1, -2], "2/k": [False, True, True]}


def test_shards_take_turns_whatever_the_core_count(tf, tmp_path):
    tf.data.Dataset.range(23).save(str(tmp_path / "s"), shard_func=lambda n: n % 5)
    assert read(tmp_path, snapshot_path="s")[0]["features"]["0"]["values"] == list(range(23))


def test_twice_batched_composites(tf, tmp_path):
    def members(n):
        row = tf.range(n % 3)
        ragged = tf.RaggedTensor.from_row_lengths(row, [n % 3, 0])
        return {"ragged": ragged, "sparse": tf.sparse.from_dense(row)}

    dataset = tf.data.Dataset.range(8).map(members).batch(2).batch(2)
    dataset.save(str(tmp_path / "s"))
    wanted = [as_on_the_wire(tf, element) for element in dataset]
    assert features_of(read(tmp_path, snapshot_path="s", batched=True)) == wanted


def test_an_unknown_rank_is_found_in_the_elements(tf, tmp_path):
    def save(name, make):
        unknown = tf.data.Dataset.range(3).map(lambda n: tf.numpy_function(make, [n], tf.int64))
        unknown.save(str(tmp_path / name))

    save("grid", lambda n: np.full((2, n), n))
    [batch] = features_of(read(tmp_path, snapshot_path="grid"))
    splits = [level["values"] for level in batch["0"]["row_splits"]]
    assert splits == [[0, 2, 4, 6], [0, 0, 0, 1, 2, 4, 6]]
    save("ranks", lambda n: np.full((1,) * n, n))
    with pytest.raises(InvalidArgument, match="varies in rank"):
        read(tmp_path, snapshot_path="ranks")
    stored = features_of(read(tmp_path, snapshot_path="ranks", batched=True))
    assert [element["0"]["values"] for element in stored] == [0, [1], [[2]]]


def test_a_record_of_megabytes_in_one_snappy_block(tf, tmp_path):
    dataset = tf.data.Dataset.range(2).map(lambda n: tf.range(400_000, dtype=tf.int64) + n)
    dataset.save(str(tmp_path / "s"), compression="SNAPPY")
    [batch] = features_of(read(tmp_path, snapshot_path="s"))
    assert batch["0"]["values"] == [list(range(400_000)), list(range(1, 400_001))]


def test_an_unsupported_member_is_named_with_its_type(tf, tmp_path):
    makers = {
        "DT_COMPLEX64": lambda n: tf.cast(n, tf.complex64),
        "OptionalSpec": tf.experimental.Optional.from_value,
    }
    for kind, make in makers.items():
        dataset = tf.data.Dataset.range(2).map(lambda n, make=make: {"a": {"odd": make(n)}})
        dataset.save(str(tmp_path / kind))
        with pytest.raises(InvalidArgument, match=f"'a/odd' has the type '{kind}'"):
            read(tmp_path, snapshot_path=kind)


def test_saving_over_ours_makes_it_tensorflows(tf, tmp_path):
    write_ids(tmp_path, [3])
    folder = write(tmp_path, "out", {"file_pattern": "part-*", "num_epochs": 1})
    tf.data.Dataset.range(4).save(str(folder))
    [batch] = features_of(read(tmp_path, snapshot_path="out"))
    assert batch["0"]["values"] == [0, 1, 2, 3]
