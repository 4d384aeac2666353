"""TFDS folders that are partly fetched, mismatched or cut."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

from tests.support.records import example, frame, write_records

CLASSES = "tensorflow_datasets.core.features."


def tensor(dtype, **more):
    content = {"shape": {}, "dtype": dtype, "encoding": "none", **more}
    return {"pythonClassName": CLASSES + "tensor_feature.Tensor", "tensor": content}


def write_dataset(folder, shards, records=10):
    """Returns the shards' paths. The ids count up, and no record has the optional `score`."""
    paths = [folder / f"set-train.tfrecord-{n:05d}-of-{shards:05d}" for n in range(shards)]
    for number, path in enumerate(paths):
        write_records(path, [example(id=[number * records + n]) for n in range(records)])
    splits = [{"name": "train", "shardLengths": [str(records)] * shards}]
    (folder / "dataset_info.json").write_text(json.dumps({"name": "set", "splits": splits}))
    features = {"id": tensor("int64"), "score": tensor("float64", optional=True)}
    described = {
        "pythonClassName": CLASSES + "features_dict.FeaturesDict",
        "featuresDict": {"features": features},
    }
    (folder / "features.json").write_text(json.dumps(described))
    return paths


@pytest.fixture
def folder(server):
    folder = Path(tempfile.mkdtemp(prefix="partial", dir=server.root))
    yield folder
    shutil.rmtree(folder)


@pytest.mark.filterwarnings("ignore:absent_feature")
def test_a_missing_optional_float64_is_minus_infinity(client, folder):
    write_dataset(folder, 1)
    for features in "auto", client.schema(tfds=folder.name)["features"]:
        [batch] = client.stream(tfds=folder.name, features=features, num_epochs=1)
        assert batch["score"].dtype == np.float64 and (batch["score"] == -np.inf).all()


def test_the_first_two_of_eight_shards(server, folder):
    for path in write_dataset(folder, 8)[2:]:
        path.unlink()
    for shuffle in False, True, "global":
        options = {"tfds": folder.name, "shuffle": shuffle}
        assert sorted(server.ids(**options, split="train[:3]")) == [0, 1, 2]
        assert sorted(server.ids(**options, split="train[:2shard]")) == list(range(20))
    message = server.error(404, tfds=folder.name, split="train[:21]")["message"]
    assert "00002-of-00008" in message and "'train[:2shard]' chooses what is here" in message

    for split in {}, {"split": "train"}:
        schema = server.http.post("/v1/schema", json={"tfds": folder.name, **split}).json()
        assert list(schema["features"]) == ["id", "score"] and schema["splits"] == {"train": 80}
        assert schema["present_splits"] == {"train": "train[:2shard]"}
        assert schema["statistics"]["records"] == 20
        assert [warning["code"] for warning in schema["warnings"]] == ["missing_shards"]


def test_a_description_that_is_a_pointer_or_of_other_files(server, folder):
    for path in write_dataset(folder, 4)[:1]:
        info = folder / "dataset_info.json"
        info.write_text(info.read_text().replace('"10", ', "", 1))
        message = server.error(404, tfds=folder.name)["message"]
        assert (
            "lists 3 shards" in message and "is one of 4" in message and path.name[:18] in message
        )
    schema = server.http.post("/v1/schema", json={"tfds": folder.name}).json()
    assert "lists 3 shards" in schema["warnings"][0]["message"] and schema["present_splits"] == {}
    info.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 912\n")
    assert (
        "is a Git LFS pointer; run `git lfs pull`" in server.error(400, tfds=folder.name)["message"]
    )


@pytest.mark.parametrize("extra_bytes", [0, 5])
def test_records_after_a_cut_shard_keep_their_places(server, folder, extra_bytes):
    first, *_ = write_dataset(folder, 3)
    first.write_bytes(first.read_bytes()[: 3 * len(frame(example(id=[0]))) + extra_bytes])

    def shown(skip, limit):
        options = {"tfds": folder.name, "on_error": "skip", "skip": skip, "limit": limit}
        lines = map(json.loads, server.http.post("/v1/records", json=options).text.splitlines())
        return [
            ("lost", line.get("stands_for", 1)) if "error" in line else line["features"]["id"][0]
            for line in lines
        ]

    assert shown(1, 5) == [1, 2, ("lost", 7), 10, 11]
    assert shown(9, 2) == [("lost", 1), 10]
    assert shown(12, 2) == [12, 13]
    assert shown(9, 100) == [("lost", 1), *range(10, 30)]
    schema = server.http.post("/v1/schema", json={"tfds": folder.name}).json()
    assert "id" in schema["features"] and first.name in schema["damage"]
    assert len(schema["unskippable"]) == (extra_bytes == 0)
