"""What is made of a TFDS folder's descriptions, before any stream reads it."""

import json
import random
import shutil
from pathlib import Path

import pytest

from recordfeed_engine.batch.selection.split import Split
from recordfeed_engine.catalog.tfds.dataset import open_dataset
from recordfeed_engine.core.errors import Error, InvalidArgument, NotFound, PermissionDenied
from tests.support.engine import with_engine

FIXTURES = Path(__file__).parents[2] / "fixtures" / "tfds"
CLASSES = "tensorflow_datasets.core.features."


def opened(root, path):
    def work(engine):
        return open_dataset(engine.catalog.storage, path, engine.limits, engine.resources.disk)

    return with_engine(root, work)


def copied(name, to):
    return Path(shutil.copytree(FIXTURES / name / "1.2.0", to))


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def test_splits_class_names_and_parts():
    dataset = opened(FIXTURES, "pictures")
    assert (dataset.splits, dataset.warnings) == ({"train": 35, "test": 8}, [])
    assert dataset.class_names == {
        "label": (FIXTURES / "pictures/1.2.0/label.labels.txt").read_text().split()
    }
    chosen = dataset.choose(Split("train[10:13]+test[-1shard]"))
    assert [file.path.split("-")[1:3] for file in chosen.files] == [
        [f"{split}.tfrecord", f"{index:05d}"] for split in ("test", "train") for index in range(3)
    ]
    assert chosen.counts == [3, 2, 3, 12, 11, 12]
    assert chosen.parts == [(3, 10, 12), (4, 0, 1), (2, 0, 3)]
    assert dataset.choose(Split("all")) == dataset.choose(Split("train+test"))


@pytest.mark.parametrize(
    ("split", "said"),
    [
        (None, "name a split; 'tensors/1.2.0' has ['train', 'test']"),
        ("[:5]", "name a split"),
        ("validation", "there is no split 'validation'"),
        ("all+test[:1]", "overlap"),
        ("test[:9]", "past the 8 records"),
        ("test[:1%]", "chooses none"),
    ],
)
def test_a_split_that_cannot_be_chosen(split, said):
    with pytest.raises(InvalidArgument) as caught:
        opened(FIXTURES, "tensors").choose(split and Split(split))
    assert said in caught.value.message and caught.value.details["option"] == "split"


def test_the_newest_whole_version_of_the_default_config(tmp_path):
    for version in "small/1.9.0", "small/1.10.0", "small/incomplete.X_2.0.0", "large/2.0.0":
        copied("tensors", tmp_path / "set" / version)
    (tmp_path / "set/small/3.0.0").mkdir()
    for given in "set/small", "set/small/", "set/small/1.10.0/dataset_info.json", "set/small:1.*.*":
        assert opened(tmp_path, given).path == "set/small/1.10.0"
    assert opened(tmp_path, "set/small:1.9.0").path == "set/small/1.9.0"
    with pytest.raises(InvalidArgument, match=r"name one of \['set/large', 'set/small'\]"):
        opened(tmp_path, "set")
    (tmp_path / "set/.config").mkdir()
    (tmp_path / "set/.config/metadata.json").write_text('{"default_config_name": "large"}')
    assert opened(tmp_path, "set").path == "set/large/2.0.0"
    for absent in "other", "set/small/3.0.0", "set/small:4.*.*":
        with pytest.raises(NotFound, match="tfds"):
            opened(tmp_path, absent)


def test_a_missing_shard_another_format_and_a_shard_outside_root(tmp_path):
    info = copied("tensors", tmp_path / "set") / "dataset_info.json"
    (tmp_path / "set/tensors-test.tfrecord-00001-of-00003").unlink()
    dataset = opened(tmp_path, "set")
    assert len(dataset.choose(Split("train")).files) == 3
    with pytest.raises(NotFound, match=r"test\.tfrecord-00001-of-00003"):
        dataset.choose(Split("test[:4]"))
    edit(info, lambda content: content["splits"].pop())
    assert opened(tmp_path, "set").choose(Split("[:3]")).parts == [(0, 0, 3)]
    edit(info, lambda content: content.update(fileFormat="array_record"))
    with pytest.raises(InvalidArgument, match="file format 'array_record'"):
        opened(tmp_path, "set")
    edit(info, lambda content: content.update(alternativeFileFormats=["tfrecord"]))
    assert opened(tmp_path, "set").splits == {"train": 35}
    edit(info, lambda content: content["splits"][0].update(filepathTemplate="../../{SHARD_INDEX}"))
    with pytest.raises(PermissionDenied):
        opened(tmp_path, "set")


def test_the_spellings_of_older_releases(tmp_path):
    def old(name, content, **more):
        return {"type": CLASSES + name, "content": content, **more}

    def tensor(dtype, *shape):
        return old("feature.Tensor", {"shape": shape, "dtype": dtype})

    pair = {"languages": ["de", "en"]}
    half = {"shape": {"dimensions": ["4"]}, "dtype": "float16", "encoding": "BYTES"}
    features = {
        "points": tensor("float32", None, 3),
        "triple": old("sequence_feature.Sequence", {"feature": tensor("int16"), "length": 3}),
        "half": old("tensor_feature.Tensor", json.dumps(half), proto_cls="TensorFeature"),
        "pair": {
            "python_class_name": CLASSES + "translation_feature.Translation",
            "json_feature": {"json": json.dumps(pair)},
        },
    }
    folder = copied("tensors", tmp_path / "set")
    (folder / "features.json").write_text(json.dumps(old("features_dict.FeaturesDict", features)))
    splits = [{"name": "test", "numShards": "1", "shard_lengths": [3, 2, 3]}]
    (folder / "dataset_info.json").write_text(json.dumps({"name": "tensors", "splits": splits}))
    dataset, new = opened(tmp_path, "set"), opened(FIXTURES, "tensors").specs
    assert dataset.specs == {
        name: new[name] for name in ("half", "pair/de", "pair/en", "points", "triple")
    }
    assert dataset.choose(None).counts == [3, 2, 3]


def test_what_is_not_known_is_delivered_as_stored_with_a_warning(tmp_path):
    def rename(content):
        for name in "pair", "pose":
            content["featuresDict"]["features"][name]["pythonClassName"] = "mine.Tensor"

    features = copied("tensors", tmp_path / "set") / "features.json"
    edit(features, rename)
    dataset, known = opened(tmp_path, "set"), opened(FIXTURES, "tensors").specs
    assert dataset.specs == known | {"pose": {"dtype": "float32", "kind": "dense", "shape": [4]}}
    assert dataset.warnings == [
        {
            "code": "unknown_feature_class",
            "message": f"'{name}' is delivered as stored: the class 'mine.Tensor' is not known",
        }
        for name in ("pair", "pose")
    ]
    features.unlink()
    dataset = opened(tmp_path, "set")
    assert "words/ragged_flat_values" in dataset.specs
    assert "has no features.json" in dataset.warnings[0]["message"]


def mutated(draw, value):
    if isinstance(value, dict | list) and value and draw.random() < 0.9:
        key = draw.choice(list(value) if isinstance(value, dict) else range(len(value)))
        changed = value.copy()
        changed[key] = mutated(draw, value[key])
        return changed
    return draw.choice([None, [], {}, "", "x", "{X}", -2, 1e300, True, [[]], {"a": 1}, "9" * 30])


def test_mutated_descriptions_open_or_are_refused(tmp_path):
    draw, outcomes = random.Random(0), set()
    folders = [copied(name, tmp_path / name) for name in ("tensors", "pictures", "episodes")]

    async def work(engine):
        for _ in range(200):
            path = draw.choice(folders) / draw.choice(["features.json", "dataset_info.json"])
            sound = path.read_text()
            path.write_text(json.dumps(mutated(draw, json.loads(sound))))
            storage, disk = engine.catalog.storage, engine.resources.disk
            try:
                dataset = await open_dataset(storage, path.parent.name, engine.limits, disk)
                json.dumps([dataset.specs, dataset.choose(Split("all")).parts])
                outcomes.add("opened")
            except Error as error:
                outcomes.add(error.code)
            path.write_text(sound)

    with_engine(tmp_path, work)
    assert outcomes == {"opened", "invalid_argument", "not_found"}
