"""What a client sees of stored shapes and of damaged JPEGs."""

import warnings

import numpy as np
import pytest

import recordfeed
from tests.support.pictures import array_of, make, opened
from tests.support.records import example, write_records

ONCE = {"shuffle": False, "num_epochs": 1}
SIDES = ["height", "width", "depth"]


def raw(kind="dense", **decode):
    return {"x": {"dtype": "string", "kind": kind, "decode": {"raw": "uint8"} | decode}}


def stored(*arrays):
    sides = {key: [array.shape[axis] for array in arrays] for axis, key in enumerate(SIDES)}
    return example(x=[array.tobytes() for array in arrays], **sides)


@pytest.mark.parametrize("keys", [SIDES, {"list": {"s": SIDES}}], ids=["plain", "AttrValue"])
def test_a_stored_key_for_each_dimension(client, folder, keys):
    wide, tall = (np.arange(24, dtype=np.uint8).reshape(shape) for shape in [(2, 4, 3), (4, 2, 3)])
    write_records(folder / "part", [stored(wide), stored(tall)])
    [batch] = client.stream(folder.name, features=raw(shape_key=keys, pad=True), **ONCE)
    assert batch["x_shape"].tolist() == [[2, 4, 3], [4, 2, 3]]
    assert np.array_equal(batch["x"][0, :2], wide) and np.array_equal(batch["x"][1, :, :2], tall)
    lists = client.parse([stored(wide, wide), stored(wide)], features=raw("ragged", shape_key=keys))
    assert np.array_equal(lists["x"].values, [wide] * 3)


@pytest.mark.parametrize(
    ("sides", "words"),
    [
        ({"height": [2], "width": [3]}, "under 'depth', which has 0"),
        ({"height": [2], "width": [3, 1], "depth": [1]}, "under 'width', which has 2"),
        ({"height": [2], "width": [3], "depth": [3]}, "stored shape [2, 3, 3]"),
    ],
)
def test_a_record_whose_dimensions_do_not_fit(client, sides, words):
    records = [stored(np.zeros((2, 3, 1), np.uint8)), example(x=[bytes(6)], **sides)]
    with pytest.raises(recordfeed.Error) as caught:
        client.parse(records, features=raw(shape_key=SIDES))
    assert caught.value.details["record"] == 1 and words in caught.value.message


@pytest.mark.parametrize(
    "decode", [{"shape_key": []}, {"shape_key": SIDES, "shape": [-1, 3]}, {"shape_key": ["a"] * 17}]
)
def test_a_list_of_keys_that_cannot_work(client, decode):
    with pytest.raises(recordfeed.Error, match=r"needs at least one key|dimension"):
        client.parse([], features=raw(**decode))


def test_damaged_jpegs_are_delivered_with_one_warning_that_names_the_first(client, folder):
    sound = make("jpeg", 64, 64)
    short = sound[:-22] + sound[-2:]
    images = [sound, sound, sound, short, sound, short]
    write_records(folder / "part", [example(x=[image]) for image in images])
    features = {"x": {"dtype": "string", "decode": {"image": "rgb"}}}
    with warnings.catch_warnings(record=True, action="always") as caught:
        batches = list(client.stream(folder.name, features=features, batch_size=2, **ONCE))
    found = np.concatenate([batch["x"] for batch in batches])
    assert np.array_equal(found, [array_of(opened(image)) for image in images])
    [warning] = [each.message for each in caught if isinstance(each.message, recordfeed.Warning)]
    assert warning.code == "damaged_image" and "part', record 3 " in str(warning)
