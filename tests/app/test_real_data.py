"""Files that other projects wrote, against what TensorFlow reads from them."""

import hashlib
import json

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import recordfeed
from tests.support.http import safetensors_messages

SETS = """agents-events baskerville-mm10 gdmix-grouped lingvo-wmt-tokens magenta-notesequences
    ml4ir-ranking node-example octo-bridge-tfds ranking-elwc scio-iris tfx-mnist tfx-penguins
    tfx-sequence tfx-taxi tfx-taxi-transformed ydf-toy""".split()  # noqa: SIM905
ALLOW = ["missing_shards", "mixed_splits"]  # the sets are excerpts, with all their splits


def ragged_specs(entry):
    return {
        section: {
            name: {"dtype": f["dtype"], "kind": "ragged"}
            for name, f in entry.get(section, {}).items()
        }
        for section in ("features", "sequence_features")
    }


def test_every_set_is_listed(manifest):
    assert sorted(manifest) == SETS


@pytest.mark.parametrize("transport", ["http", "ws"])
@pytest.mark.parametrize("name", SETS)
@pytest.mark.filterwarnings("ignore:mixed_splits", "ignore:missing_shards")
def test_records_of_a_whole_folder(real_server, manifest, name, transport):
    client, entry = recordfeed.Client(real_server.url), manifest[name]
    stream = client.stream(name, batch_size=500, num_epochs=1, transport=transport, allow=ALLOW)
    digests = sorted(hashlib.sha256(r).digest() for batch in stream for r in batch["records"])
    assert hashlib.sha256(b"".join(digests)).hexdigest() == entry["records_sha256"]
    listing = client.files(entry["file_pattern"], count=True)
    assert (len(listing["files"]), listing["records"]) == (entry["files"], entry["records"])


@pytest.mark.parametrize("name", SETS)
def test_features_as_the_client_and_the_stock_library_read_them(
    real_server, manifest, name, tmp_path
):
    entry = manifest[name]
    options = {"batch_size": 700, "num_epochs": 1, "shuffle": False, "allow": ALLOW}
    options |= ragged_specs(entry)
    options |= {"file_pattern": entry["file_pattern"], "compression_type": entry["compression"]}
    batches = list(recordfeed.Client(real_server.url).stream(**options))
    features = entry.get("features", {}) | entry.get("sequence_features", {})
    for feature, expected in features.items():
        values = np.concatenate([batch[feature].values for batch in batches])
        if expected["dtype"] == "bytes":
            data = b"".join(len(value).to_bytes(8, "little") + value for value in values)
        else:
            data = values.tobytes()
        assert (len(values), hashlib.sha256(data).hexdigest()) == (
            expected["values"],
            expected["sha256"],
        )

    *messages, end = safetensors_messages(real_server, **options)
    for message, batch in zip(messages, batches, strict=True):
        tensors = safetensors.numpy.load(message)
        for feature in features:
            assert np.array_equal(tensors[f"{feature}:row_splits:0"], batch[feature].row_splits[0])
    (tmp_path / "end").write_bytes(end)
    with safetensors.safe_open(tmp_path / "end", "np") as opened:
        assert json.loads(opened.metadata()["records"]) == entry["records"]
