"""Snapshots that TensorFlow wrote: whole, damaged, and through buffer, ranks and cursors."""

import random
import shutil

import pytest

from recordfeed_engine.core.errors import (
    DataLoss,
    Error,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    TooLarge,
)
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.files.reading import pool
from recordfeed_engine.formats.snapshots import sampling
from recordfeed_engine.formats.snapshots.messages import Metadata
from tests.support.records import flip_bit
from tests.support.snapshots import FIXTURES, copied, data_files, expected, features_of, read

NAMES = sorted(path.name.split(".")[0] for path in FIXTURES.glob("*.expected.json"))
FROM_TENSORFLOW = [name for name in NAMES if not name.startswith("recordfeed")]
FILLED = [name for name in NAMES if name != "save_empty"]


def rows(feature):
    """A feature as nested lists; a sparse one as its entries."""
    if "indices" in feature:
        return list(zip(feature["indices"]["values"], feature["values"]["values"], strict=True))
    if "row_splits" not in feature:
        return feature["values"]
    nested = feature["values"]["values"]
    for splits in reversed(feature["row_splits"]):
        cuts = splits["values"]
        nested = [nested[cuts[row] : cuts[row + 1]] for row in range(len(cuts) - 1)]
    return nested


def edit_metadata(folder, **fields):
    [path] = folder.rglob("snapshot.metadata")
    metadata = Metadata.FromString(path.read_bytes())
    for name, value in fields.items():
        setattr(metadata, name, value)
    path.write_bytes(metadata.SerializeToString())


def test_all_of_tensorflows_forms_are_here():
    assert len(FROM_TENSORFLOW) == 14


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("chunk", [None, 37])
def test_elements_come_as_stored(name, chunk, monkeypatch):
    if chunk:
        monkeypatch.setattr(pool, "SMALLEST_CHUNK", chunk)
        monkeypatch.setattr(pool, "LARGEST_CHUNK", chunk)
    assert features_of(read(FIXTURES, snapshot_path=name, batched=True)) == expected(name)


@pytest.mark.parametrize("name", FROM_TENSORFLOW)
def test_elements_are_stacked_into_batches(name):
    batches, elements = read(FIXTURES, snapshot_path=name, batch_size=3), expected(name)
    assert sum(batch["size"] for batch in batches) == len(elements)
    for start, batch in zip(range(0, len(elements), 3), batches, strict=True):
        group = elements[start : start + 3]
        assert batch["features"].keys() == group[0].keys()
        for member, feature in batch["features"].items():
            wanted = [rows(element[member]) for element in group]
            if "indices" in feature:
                wanted = [([n, *at], value) for n, row in enumerate(wanted) for at, value in row]
                shapes = [element[member]["dense_shape"]["values"] for element in group]
                largest = list(map(max, zip(*shapes, strict=True)))
                assert feature["dense_shape"]["values"] == [len(group), *largest]
            assert rows(feature) == wanted


def test_only_members_whose_shapes_vary_become_ragged():
    def kinds(name):
        features = read(FIXTURES, snapshot_path=name, batch_size=1)[0]["features"]
        return {member: len(feature.get("row_splits", [])) for member, feature in features.items()}

    assert kinds("distributed_snappy") == {"id": 0, "name": 0, "vec": 1}
    assert kinds("legacy_none") == {"0": 0, "1": 0}
    assert kinds("legacy_gzip_batched") == {"0": 1, "1": 1}  # told by its short last element


def test_an_element_unlike_the_sample_is_an_error_that_says_what_to_do(monkeypatch):
    monkeypatch.setattr(sampling, "_SAMPLE_BYTES", 0)
    with pytest.raises(InvalidArgument, match=r"record 2 .* member '0' is not dense.*`batched`"):
        read(FIXTURES, snapshot_path="legacy_gzip_batched")


def test_more_chunks_than_can_take_turns(tmp_path):
    chunks = copied("distributed_snappy", tmp_path) / "chunks"
    for index in range(2, 300):
        shutil.copy(chunks / f"chunk_0_{index % 2}_3", chunks / f"chunk_0_{index}_3")
    [batch] = features_of(read(tmp_path, snapshot_path="distributed_snappy", batch_size=900))
    ids = [element["id"]["values"] for element in expected("distributed_snappy")]
    turns = [ids[0:2], ids[2:4], ids[4:6]]
    assert batch["id"]["values"] == [n for lanes in (128, 22) for two in turns for n in two * lanes]


def test_size_is_the_common_first_dimension():
    def sizes(name):
        return [batch["size"] for batch in read(FIXTURES, snapshot_path=name, batched=True)]

    assert sizes("save_gzip_composite_batched") == [3, 1]
    assert sizes("save_none_dict") == [1] * 5


@pytest.mark.parametrize("name", FILLED)
@pytest.mark.parametrize("batched", [True, False])
def test_cursors_and_ranks(name, batched):
    options = {"snapshot_path": name, "batched": batched, "batch_size": 1, "num_epochs": 2}
    options |= {"shuffle": True, "file_buffer_size": 3}
    whole = read(FIXTURES, **options)
    assert len(whole) == 2 * len(expected(name))
    assert read(FIXTURES, cursor=whole[2]["cursor"], **options) == whole[3:]
    world = len(whole) - 1
    last = read(FIXTURES, rank=world - 1, world_size=world, **options)
    assert last[0]["features"] == whole[world - 1]["features"]
    assert last[1]["size"] == 0 and last[1]["features"].keys() == whole[0]["features"].keys()


@pytest.mark.parametrize("name", FILLED)
def test_a_cut_file_is_data_loss(name, tmp_path):
    file = data_files(copied(name, tmp_path))[0]
    whole = file.read_bytes()
    for size in [1, len(whole) - 1, *random.Random(0).sample(range(1, len(whole)), 4)]:
        file.write_bytes(whole[:size])
        with pytest.raises(DataLoss):
            read(tmp_path, snapshot_path=name)


def test_a_cut_between_any_two_records_is_data_loss(tmp_path):
    [file] = data_files(copied("save_none_ragged", tmp_path))
    whole, end = file.read_bytes(), 0
    while end < len(whole):
        file.write_bytes(whole[:end])
        with pytest.raises(DataLoss, match=r"inside element|declares 4|empty"):
            read(tmp_path, snapshot_path="save_none_ragged")
        end += 16 + int.from_bytes(whole[end : end + 8], "little")


def remove(pattern):
    def damage(folder):
        path = sorted(folder.glob(pattern))[0]
        shutil.rmtree(path) if path.is_dir() else path.unlink()

    return damage


@pytest.mark.parametrize(
    "name, damage, said",
    [
        ("save_none_dict", lambda f: edit_metadata(f, finalized=False), "not finalized"),
        ("legacy_none", lambda f: edit_metadata(f, finalized=False), "not finalized"),
        ("save_none_dict", lambda f: edit_metadata(f, num_elements=4), "declares 4"),
        ("save_none_dict", lambda f: edit_metadata(f, run_id="../x"), "run id"),
        ("save_none_dict", remove("snapshot.metadata"), "snapshot.metadata is missing"),
        ("save_none_dict", remove("[0-9]*"), "folder of its data"),
        ("save_none_dict", remove("*/*.shard"), "no shard"),
        ("save_snappy_sharded", remove("*/*.shard"), "declares 10"),
        ("save_snappy_sharded", lambda f: edit_metadata(f, num_elements=11), "declares 11"),
        ("snapshot_default", remove("*/*/*/*.snapshot"), "missing or empty"),
        ("save_checkpointed", remove("*/*/00000001.snapshot"), "00000001.snapshot' is missing"),
        ("legacy_snappy", remove("*/*/00000001.snapshot"), "00000001.snapshot' is missing"),
        ("distributed_snappy", remove("DONE"), "did not finish"),
        ("distributed_snappy", lambda f: (f / "ERROR").touch(), "did not finish"),
        ("distributed_snappy", remove("chunks/*"), "chunk 0 of stream 0"),
        (
            "distributed_snappy",
            lambda f: (f / "chunks/chunk_0_1_3").rename(f / "chunks/chunk_0_1_4"),
            "declares 4",
        ),
    ],
)
def test_what_tensorflow_passes_over_is_data_loss(name, damage, said, tmp_path):
    damage(copied(name, tmp_path))
    with pytest.raises(DataLoss, match=said) as caught:
        read(tmp_path, snapshot_path=name)
    assert str(tmp_path) not in str(caught.value.as_json())


def test_skipping_does_not_hide_a_wrong_count(tmp_path):
    edit_metadata(copied("save_snappy_sharded", tmp_path), num_elements=11)
    with pytest.raises(DataLoss, match="declares 11"):
        read(tmp_path, snapshot_path="save_snappy_sharded", on_error="skip")


def test_a_bad_checksum_loses_only_its_element(tmp_path):
    [file] = data_files(copied("save_none_ragged", tmp_path))
    whole, elements, start = file.read_bytes(), expected("save_none_ragged"), 0
    for record in range(3 * 5):
        file.write_bytes(whole)
        flip_bit(file, start + 13)
        batches = read(tmp_path, snapshot_path="save_none_ragged", batched=True, on_error="skip")
        assert features_of(batches) == elements[: record // 5] + elements[record // 5 + 1 :]
        assert batches[-1]["skipped"] == 1
        start += 16 + int.from_bytes(whole[start : start + 8], "little")


@pytest.mark.parametrize("name", FILLED)
@pytest.mark.filterwarnings("ignore:invalid escape sequence")
# From Python 3.12 on, protobuf's text parser sets this off when a string has a damaged escape.
@pytest.mark.filterwarnings("ignore:.*invalid (octal )?escape sequence:DeprecationWarning")
def test_changed_bytes_never_give_an_internal_error(name, tmp_path):
    folder, chance = copied(name, tmp_path), random.Random(name)
    files = [*data_files(folder)[:1] * 4, *folder.rglob("*.metadata"), *folder.glob("*.pb")]
    refused = 0
    for _ in range(40):
        whole = (file := chance.choice(files)).read_bytes()
        flip_bit(file, chance.randrange(len(whole)), chance.randrange(8))
        try:
            read(tmp_path, snapshot_path=name, batched=chance.random() < 0.5)
        except Error as error:
            assert error.code != "internal"
            refused += 1
        file.write_bytes(whole)
    assert refused


@pytest.mark.parametrize("name", ["save_none_dict", "save_snappy_sparse", "legacy_none"])
def test_an_element_past_the_limit_is_refused(name):
    with pytest.raises(TooLarge, match="max-record-bytes"):
        read(FIXTURES, Limits(max_record_bytes=40), snapshot_path=name)


@pytest.mark.parametrize(
    "options, kind, said",
    [
        ({"snapshot_path": "nowhere"}, NotFound, "no snapshot folder"),
        ({"snapshot_path": "distributed_snappy/chunks"}, NotFound, "is no snapshot"),
        ({"snapshot_path": "."}, InvalidArgument, "name one of"),
        ({"snapshot_path": "../snapshots"}, PermissionDenied, "outside ROOT"),
        ({"snapshot_path": "save_empty", "file_pattern": "*"}, InvalidArgument, "only one of"),
        ({"snapshot_path": "save_empty", "features": "auto"}, InvalidArgument, "parsed already"),
        ({"snapshot_path": "save_empty", "num_epochs": 0}, InvalidArgument, "endless"),
        ({"file_pattern": "*", "batched": True}, InvalidArgument, "only to a snapshot"),
    ],
)
def test_bad_options(options, kind, said):
    with pytest.raises(kind, match=said):
        read(FIXTURES, **options)
