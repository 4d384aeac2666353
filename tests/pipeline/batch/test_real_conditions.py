"""`where` on the taxi trips, against the same conditions written in Python."""

import gzip
import struct

import numpy as np
import pytest

import recordfeed

pytestmark = pytest.mark.filterwarnings("ignore:mixed_splits")
PATTERN = "tfx-taxi/Split-*/data_tfrecord-*.gz"
CONDITIONS = {
    "fare > 10 and payment_type == 'Cash'": lambda t: (
        t["fare"] > 10 and t["payment_type"] == b"Cash"
    ),
    "fare == 5.85": lambda t: t["fare"] == np.float32(5.85),
    "company is None": lambda t: t["company"] is None,
    "company != 'Taxi Affiliation Services'": (
        lambda t: t["company"] not in (None, b"Taxi Affiliation Services")
    ),
    "not (0 < trip_seconds <= 600)": (
        lambda t: t["trip_seconds"] is None or not 0 < t["trip_seconds"] <= 600
    ),
    "trip_start_day in [1, 7] or tips * 5 > fare": (
        lambda t: t["trip_start_day"] in (1, 7) or t["tips"] * 5 > t["fare"]
    ),
    "trip_start_timestamp // 86400 % 7 == 3": lambda t: t["trip_start_timestamp"] // 86400 % 7 == 3,
}


@pytest.fixture(scope="module")
def trips(real_data, tf):
    """By file and record: each feature's one value or None, as TensorFlow's protobuf reads it."""
    found = {}
    for path in sorted(real_data.glob(PATTERN)):
        data, at, number = gzip.decompress(path.read_bytes()), 0, 0
        while at < len(data):
            [size] = struct.unpack_from("<Q", data, at)
            stored = tf.train.Example.FromString(data[at + 12 : at + 12 + size]).features.feature
            found[str(path.relative_to(real_data)).encode(), number] = {
                name: [
                    *each.bytes_list.value,
                    *each.float_list.value,
                    *each.int64_list.value,
                    None,
                ][0]
                for name, each in stored.items()
            }
            at, number = at + 16 + size, number + 1
    return found


def chosen(server, where):
    options = {"features": ["fare"], "extras": ["file", "record"], "num_epochs": 1, "where": where}
    with recordfeed.Client(server.url).stream(PATTERN, batch_size=1000, **options) as stream:
        batches = list(stream)
    assert {batch.size for batch in batches[:-1]} <= {1000}
    return sorted(
        place for batch in batches for place in zip(batch["_file"], batch["_record"], strict=True)
    )


@pytest.mark.parametrize("where", CONDITIONS)
def test_conditions(real_server, trips, where):
    expected = [place for place, trip in trips.items() if CONDITIONS[where](trip)]
    assert 0 < len(expected) < len(trips) and chosen(real_server, where) == expected
    assert recordfeed.Client(real_server.url).files(PATTERN, where=where, count=True)[
        "records"
    ] == len(expected)


@pytest.mark.parametrize("name", ["company", "trip_start_timestamp"])
def test_hashes(real_server, trips, tf, name):
    values = {place: trip[name] for place, trip in trips.items() if trip[name] is not None}
    texts = [value if isinstance(value, bytes) else str(value) for value in values.values()]
    buckets = tf.strings.to_hash_bucket_fast(texts, 10).numpy()
    expected = [place for place, bucket in zip(values, buckets, strict=True) if bucket < 3]
    assert chosen(real_server, f"hash({name}) % 10 < 3") == expected
