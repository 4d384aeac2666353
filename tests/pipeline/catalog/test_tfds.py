"""TFDS folders through the routes, against what TFDS itself reads from them."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load, load_file

import recordfeed
from tests.support.features import exact
from tests.support.http import safetensors_messages

FIXTURES = Path(__file__).parents[2] / "fixtures" / "tfds"
SLICES = json.loads((FIXTURES / "tensors.slices.json").read_text())
AS_STORED = {"shuffle": False, "num_epochs": 1, "batch_size": 100}


@pytest.fixture(scope="module")
def datasets(server):
    """Their folder's name on the shared server."""
    folder = tempfile.mkdtemp(prefix="tfds", dir=server.root)
    return Path(shutil.copytree(FIXTURES, folder, dirs_exist_ok=True)).name


def only_batch(client, **options):
    with client.stream(**AS_STORED | options) as stream:
        [batch] = stream
    return batch


@pytest.mark.parametrize("name", ["episodes", "pictures", "tensors"])
def test_types_shapes_and_values_are_tfdss(server, client, datasets, name):
    options = {"tfds": f"{datasets}/{name}", "split": "train"}
    expected = exact(load_file(FIXTURES / f"{name}.train.safetensors"))
    specs = client.schema(**options)["features"]
    for features in {}, {"features": "auto"}, {"features": specs}:
        batch, _ = safetensors_messages(server, **options, **AS_STORED, **features)
        assert exact(load(batch)) == expected


@pytest.mark.parametrize("split", SLICES)
def test_slices_are_tfdss(server, client, datasets, split):
    options = {"tfds": f"{datasets}/tensors", "split": split}
    assert server.ids(**options, shuffle=False, batch_size=4) == SLICES[split]
    for shuffle in True, "global":
        assert sorted(server.ids(**options, shuffle=shuffle)) == sorted(SLICES[split])
    assert client.files(**options, count=True)["records"] == len(SLICES[split])
    lines = server.http.get("/v1/records", params=options | {"skip": 2, "limit": 30}).text
    shown = [json.loads(line)["features"]["id"][0] for line in lines.splitlines()]
    assert shown == SLICES[split][2:32]


def lists(value, shape=None):
    """A record's value as nested lists, less its padding."""
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, recordfeed.Ragged) or (shape is not None and shape.ndim > 1):
        return list(map(lists, value, [None] * len(value) if shape is None else shape))
    if shape is not None:
        value = value[tuple(map(slice, shape))]
    return list(map(lists, value)) if value.ndim else value.item()


def test_rarer_features_are_tfdss_too(client, datasets):
    batch = only_batch(client, tfds=f"{datasets}/rarities")
    expected = json.loads((FIXTURES / "rarities.train.json").read_text())
    assert batch.size == len(expected)
    for row, record in enumerate(expected):
        for name, read in record.items():
            dtype = getattr(batch[name], "values", batch[name]).dtype.name.replace(
                "object", "string"
            )
            shape = batch[f"{name}_shape"][row] if f"{name}_shape" in batch else None
            assert {"dtype": dtype, "value": lists(batch[name][row], shape)} == read, name
        # TFDS writes these two, but cannot read them.
        assert batch["triples"][row].shape == (1 + record["id"]["value"], 3)
        assert lists(batch["two_lists"][row]) == [list(range(record["id"]["value"])), [7]]
    assert client.schema(tfds=f"{datasets}/rarities")["class_names"] == {
        "objects/kind/name": ["cat", "hot dog"],
        "regions": ["sky", "sea"],
    }


def test_names_and_wildcards_choose_among_the_declared(client, datasets):
    options = {"tfds": f"{datasets}/episodes", "split": "test", "features": ["steps/obs*", "id"]}
    batch = only_batch(client, **options)
    assert list(batch) == [*(f"steps/observation/{n}" for n in ("image", "range", "state")), "id"]
    assert batch["steps/observation/image"].values.shape[1:] == (6, 7, 3)


def test_the_schema_needs_no_split_and_lists_them(server, client, datasets):
    schema = client.schema(tfds=f"{datasets}/pictures")
    assert schema["splits"] == {"train": 35, "test": 8} and len(schema["class_names"]["label"]) == 3
    assert (schema["statistics"]["records"], schema["warnings"], schema["damage"]) == (43, [], None)
    assert server.error(400, tfds=f"{datasets}/pictures")["option"] == "split"


def test_counts_come_from_the_folder_and_where_counts_within_the_split(server, client, datasets):
    options = {"tfds": f"{datasets}/tensors", "split": "train[10:13]+test[:1]"}
    counts = [file["records"] for file in client.files(**options)["files"]]
    assert counts == [1, 0, 0, 2, 1, 0]
    chosen = [n for n in [*SLICES["train"][10:13], *SLICES["test"][:1]] if n % 2]
    assert server.ids(**options, where="id % 2", shuffle=False) == chosen
    assert client.files(**options, where="id % 2", count=True)["records"] == len(chosen)


def test_an_unknown_class_warns_and_a_wrong_count_is_an_error(server, client, folder):
    shutil.copytree(FIXTURES / "tensors/1.2.0", folder, dirs_exist_ok=True)
    features, info = folder / "features.json", folder / "dataset_info.json"
    features.write_text(features.read_text().replace("translation_feature.Translation", "New"))
    with pytest.warns(recordfeed.Warning, match="'pair' is delivered as stored"):
        assert only_batch(client, tfds=folder.name, split="test")["pair/de"].shape == (8,)
    schema = server.http.get("/v1/schema", params={"tfds": folder.name}).json()
    assert [warning["code"] for warning in schema["warnings"]] == ["unknown_feature_class"]
    info.write_text(info.read_text().replace('"2"', '"1"'))
    with pytest.raises(recordfeed.Error, match="declares 1"):
        only_batch(client, tfds=folder.name, split="test")


def test_real_robot_episodes_open_with_no_spec(real_server):
    client = recordfeed.Client(real_server.url)
    batch = only_batch(client, tfds="octo-bridge-tfds/bridge_dataset", split="train[:90%]")
    frames, first = batch["steps/observation/image_0"], batch["steps/is_first"]
    assert (batch.size, len(batch)) == (22, 20)
    assert (frames.values.dtype, frames.values.shape[1:]) == (np.uint8, (64, 64, 3))
    assert first.values.dtype == bool and batch["steps/action"].values.shape[1:] == (7,)
    assert np.flatnonzero(first.values).tolist() == frames.row_splits[0][:-1].tolist()
