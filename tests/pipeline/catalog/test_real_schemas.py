"""Inference against what TensorFlow reads from other projects' files."""

import json

import numpy as np
import pytest

import recordfeed
from tests.support.http import error_of

SECTIONS = ("features", "sequence_features")


def sets_of(manifest, examples):
    chosen = [entry for entry in manifest.values() if (entry["payload"] != "other") == examples]
    assert chosen
    return chosen


@pytest.mark.filterwarnings("ignore:(mixed_splits|missing_shards|weak_shuffle)")
def test_the_statistics_are_the_manifests(real_server, manifest):
    for entry in sets_of(manifest, examples=True):
        schema = recordfeed.Client(real_server.url).schema(entry["file_pattern"])
        statistics = schema["statistics"]
        assert (statistics["records"], statistics["complete"]) == (entry["records"], True)
        for section, bounds in zip(SECTIONS, ("len", "steps"), strict=True):
            present = {name: it for name, it in entry.get(section, {}).items() if it["present"]}
            assert schema[section].keys() == present.keys(), entry["name"]
            for name, expected in present.items():
                seen = statistics[section][name]
                assert schema[section][name]["dtype"] == expected["dtype"].replace(
                    "bytes", "string"
                )
                for field in ("present", "values", f"min_{bounds}", f"max_{bounds}"):
                    assert seen[field] == expected[field], (entry["name"], name, field)


def values_in(feature):
    if isinstance(feature, recordfeed.Padded):
        return int(feature.lengths.sum() * np.prod(feature.values.shape[2:]))
    return (feature if isinstance(feature, np.ndarray) else feature.values).size


def test_auto_streams_every_value_of_an_epoch(real_server, manifest):
    client = recordfeed.Client(real_server.url)
    for entry in sets_of(manifest, examples=True):
        options = {"features": "auto", "num_epochs": 1, "batch_size": 500}
        options["allow"] = ["missing_shards", "mixed_splits"]  # the sets are excerpts
        with client.stream(entry["file_pattern"], **options) as stream:
            batches = list(stream)
        assert sum(batch.size for batch in batches) == entry["records"]
        assert {name: sum(values_in(batch[name]) for batch in batches) for name in batches[0]} == {
            name: feature["values"]
            for section in SECTIONS
            for name, feature in entry.get(section, {}).items()
            if feature["present"]
        }
        # The client asks for the schema first; this is the server inferring by itself.
        end = real_server.messages(file_pattern=entry["file_pattern"], **options)[-1]
        assert (end["type"], end["records"]) == ("end", entry["records"])


def test_other_messages_get_no_schema_and_show_as_bytes(real_server, manifest):
    for entry in sets_of(manifest, examples=False):
        options = {"file_pattern": entry["file_pattern"]}
        for path, more in (("/v1/schema", {}), ("/v1/batches", {"features": "auto"})):
            error = error_of(real_server.http.get(path, params=options | more), 400)
            assert "not Examples" in error["message"]
        lines = real_server.http.get("/v1/records", params=options | {"limit": 10_000}).content
        assert ["bytes" in json.loads(line) for line in lines.splitlines()] == [True] * entry[
            "records"
        ]
