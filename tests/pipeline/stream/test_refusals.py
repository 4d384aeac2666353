"""Data that would be trained on wrongly is refused, unless it is allowed or a cursor is given."""

import gzip
import os

import pytest

from recordfeed_engine.core.errors import InvalidArgument
from tests.support.engine import ids_of, stream, with_engine
from tests.support.planning import planning_reads
from tests.support.records import example, frame, write_records

RAGGED = {"dtype": "int64", "kind": "ragged"}
LABEL = {"dtype": "int64", "default": 0}


def write(root, names):
    for number, name in enumerate(names.split()):
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        data = b"".join(frame(example(id=[10 * number + n])) for n in range(3))
        data = b"{}" if name.endswith(".json") else data
        path.write_bytes(gzip.compress(data) if name.endswith(".gz") else data)


def codes(batches):
    found = [warning["code"] for batch in batches for warning in batch.get("warnings", [])]
    return [code for code in found if code != "unused_records"]  # which ends most finite mixes


def check_refused(root, code, *words, **options):
    """It is refused; `allow` runs it with no warning; its cursor goes on without, and warns."""
    with pytest.raises(InvalidArgument) as raised:
        stream(root, **options)
    for word in (*words, f'add "{code}" to the option `allow`'):
        assert word in raised.value.message
    first, *rest = stream(root, allow=[code], batch_size=1, **options)[0]
    assert codes([first, *rest]) == []
    resumed, _ = stream(root, cursor=first["cursor"], batch_size=1, **options)
    assert (ids_of(resumed), set(codes(resumed))) == (ids_of(rest), {code})


TFDS = "s/{0}/s-{1}.tfrecord-00000-of-00001 s/{0}/dataset_info.json ".format


@pytest.mark.parametrize(
    ("code", "names", "pattern", "word"),
    [
        ("missing_shards", "a-0-of-4 a-1-of-4 a-3-of-4", "a-*", "number 2"),
        ("missing_shards", "d/a-00001-of-00002.gz", "d", "number 0"),
        ("mixed_shards", "a-0-of-1 a-0-of-2 a-1-of-2", "a-*", "-of-1 and -of-2"),
        ("mixed_splits", TFDS("1.0.0", "train") + TFDS("1.0.0", "test"), "s", "'test', 'train'"),
        ("mixed_splits", TFDS("1.0.0", "train") + TFDS("1.1.0", "train"), "s/*/*train*", "1.1.0"),
        ("duplicate_files", "a-0-of-2 a-1-of-2 a-0-of-2.gz a-1-of-2.gz", "a-*", "'a-0-of-2.gz'"),
        ("duplicate_files", "a-0-of-1.tfrecord a-0-of-1.rec", ".", "two endings"),
        ("duplicate_files", "train.tfrecord train.tfrecord.gz", "train*", "two endings"),
        ("duplicate_files", "a a.bak", "a,*.bak", "two endings"),
        ("duplicate_files", "d/a d/beam-temp-a-5f3c/9e1d.a", "d", "'beam-temp-a-5f3c'"),
        ("duplicate_files", "s/1.2.0/a s/1.2.0.incomplete_AB12/a", "s/*/a", "incomplete_AB12"),
        ("duplicate_files", "s/1.2.0/a s/incomplete.AB12CD_1.2.0/a", "s", "did not finish"),
    ],
)
def test_files_that_look_wrong(tmp_path, code, names, pattern, word):
    write(tmp_path, names)
    check_refused(tmp_path, code, word, file_pattern=pattern)
    source = with_engine(tmp_path, lambda engine: engine.catalog.source(pattern))
    assert [(each["code"], each["needs_allow"]) for each in source.warnings] == [(code, True)]


def test_two_names_of_one_file_and_the_source_that_has_them(tmp_path):
    write(tmp_path, "d/a e/a")
    os.link(tmp_path / "d/a", tmp_path / "d/b")
    options = {"file_pattern": None, "sources": {"web": "d", "code": "e"}}
    check_refused(tmp_path, "duplicate_files", "source 'web'", "are one file", **options)


@pytest.mark.parametrize(
    ("names", "pattern", "warned"),
    [
        ("a-0-of-4 a-1-of-4", "a-0-of-4,a-1-of-4", ["missing_shards"]),
        ("a a.gz", ["a", "a.gz"], ["duplicate_files"]),
        ("a-00000-of-00001 a-00000-of-00002 a-00001-of-00002", "a@1,a@2", ["mixed_shards"]),
        (
            TFDS("1.0.0", "train") + TFDS("1.0.0", "test"),
            "s/*/*train*,s/*/*test*",
            ["mixed_splits"],
        ),
        ("d/train-0 d/validation-0", "d", ["mixed_splits"]),
        ("train/0 test/0", "*/0", ["mixed_splits"]),
        ("train-0 validation-0", "train-*,validation-*", []),
        ("train_data/latest-0 train_data/contest-1", ".", []),
        ("part-0 part-1 part-7", ".", []),
        ("a.0 a.1 b-0-of-1.0 b-0-of-1.1 c-0-of-1-monday c-0-of-1-friday", ".", []),
        ("a-0-of-2-3fa9c1.rec a-1-of-2-77c0be.rec", "a-0*", []),
        ("en/1.0.0/s-train.tfrecord-0-of-1 de/2.0.0/s-train.tfrecord-0-of-1", ".", []),
        ("d/beam-temp-a/x", "d/beam-temp-a/*", []),
    ],
)
def test_sound_or_named_files_are_not_refused(tmp_path, names, pattern, warned):
    write(tmp_path, names)
    assert codes(stream(tmp_path, file_pattern=pattern)[0]) == warned


@pytest.mark.filterwarnings("error::recordfeed.Warning")
def test_what_is_allowed_gives_no_warning_through_the_clients_inference_or_length(client, folder):
    write(folder, "a-0-of-2")
    allowed = client.stream(folder.name, features="auto", num_epochs=1, allow=["missing_shards"])
    assert len(allowed) == len(list(allowed)) == 1


def test_the_warning_about_train_and_validation_names_both(tmp_path):
    write(tmp_path, "train-0 validation-0")
    [warning] = stream(tmp_path)[0][0]["warnings"]
    assert "'train-0' and 'validation-0'" in warning["message"]


@pytest.fixture
def texts(tmp_path):
    web = [example(id=[n], tokens=[n] * (1 + n % 3), label=[1]) for n in range(30)]
    code = [example(id=[n], input_ids=[n] * (1 + n % 3)) for n in range(100, 130)]
    write_records(tmp_path / "web/0", web)
    write_records(tmp_path / "code/0", code)
    return tmp_path


MIX = {"file_pattern": None, "sources": {"web": "web", "code": "code"}}
PACK = {"pack": {"length": 4, "eos": 2}}


@pytest.mark.parametrize(
    ("features", "options", "words"),
    [
        (
            {"tokens": RAGGED},
            MIX | PACK,
            ["source 'code'", "'web' has it", "'input_ids'", "`keys`"],
        ),
        ({"label": LABEL}, MIX, ["source 'code'", "'label'"]),
        ({"token": RAGGED}, {"file_pattern": "web"} | PACK, ["nearest key is 'tokens'"]),
        ({"lable": LABEL}, {"file_pattern": "web"}, ["nearest key is 'label'"]),
        (
            {"text": RAGGED},
            {"file_pattern": "web", "batch_by_length": {"by": "text", "max_tokens": 8}},
            ["the length 0"],
        ),
    ],
)
def test_a_key_that_is_absent(texts, features, options, words):
    features = {"id": "int64"} | features
    check_refused(texts, "absent_feature", *words, features=features, **options)


@pytest.mark.parametrize("key", ["weight", "id2", "image/object/mask"])
def test_any_other_absent_key_is_a_warning(tmp_path, key):
    write_records(tmp_path / "a", [example({"image/object/area": [1]}, id=[1], id1=[1])])
    assert codes(stream(tmp_path, features={"id": "int64", key: LABEL})[0]) == ["absent_feature"]


@pytest.mark.parametrize("features", [["id", "tokens"], {"id": "int64", "tokens": RAGGED}])
def test_keys_say_how_a_source_stores_a_feature_and_where_follows_them(texts, features):
    code = {"file_pattern": "code", "keys": {"tokens": "input_ids"}}
    options = MIX | {"sources": {"web": "web", "code": code}, "on_exhausted": "continue"}
    batches, _ = stream(texts, features=features, where="len(tokens) < 2", **options)
    expected = [n for n in [*range(30), *range(100, 130)] if n % 3 == 0]
    assert (sorted(ids_of(batches)), codes(batches)) == (expected, [])


def test_keys_say_that_a_source_has_no_such_feature(texts):
    sources = {"web": "web", "code": {"file_pattern": "code", "keys": {"label": None}}}
    batches, _ = stream(
        texts, features={"id": "int64", "label": LABEL}, **MIX | {"sources": sources}
    )
    assert codes(batches) == []


def test_a_rare_feature_is_found_and_a_common_one_costs_one_small_read(tmp_path):
    """The rare one lies beyond both of the small samples."""
    for name in "ab":
        records = [example(id=[n], pad=[bytes(10_000)]) for n in range(600)]
        records.insert(600 * (name == "b"), example(id=[0], rare=[1]))
        write_records(tmp_path / name, records)
    options = {"file_pattern": None, "sources": {"a": "a", "b": "b"}, "max_batches": 1}
    batches, _ = stream(tmp_path, features={"id": "int64", "rare": LABEL}, **options)
    assert codes(batches) == []

    async def bytes_to_plan(engine):
        return await planning_reads(engine, features={"id": "int64"}, **options)

    assert sum(with_engine(tmp_path, bytes_to_plan)) < 2 * 200_000
