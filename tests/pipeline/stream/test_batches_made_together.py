"""A job parses, packs and shortens several batches at once. Each must be what it is alone."""

from contextlib import closing
from functools import partial

import httpx
import numpy as np
import pytest

import recordfeed
from recordfeed._core.safetensors import Decoder
from recordfeed_engine.options.stream import StreamOptions
from tests.support.engine import with_engine
from tests.support.features import exact
from tests.support.records import example, write_records

ONCE = {"shuffle": False, "num_epochs": 1}
TOKENS = {"dtype": "int64", "kind": "ragged"}


def rows_with_values_below(limits, seed=0):
    """A hundred rows for each limit, so that the values outgrow one type after another."""
    rng = np.random.default_rng(seed)
    return [
        rng.integers(min(limit, 0), abs(limit), rng.integers(1, 400)).tolist()
        for limit in limits
        for _ in range(100)
    ]


def plain_batches(server, **options):
    """What a client gets that does not ask for the compact form."""
    body = httpx.post(f"{server.url}/v1/batches", json=options | {"format": "safetensors"}).content
    decoder, batches = Decoder(), []
    while body:
        size = int.from_bytes(body[:8], "little")
        batches.append(decoder.decode(np.frombuffer(body, np.uint8, size, 8).copy()))
        body = body[8 + size :]
    return batches[:-1]


@pytest.mark.parametrize("kind", ["ragged", "padded"])
@pytest.mark.parametrize("cast", [None, "int32"])
def test_integers_arrive_whole_as_their_range_grows(client, folder, kind, cast):
    rows = rows_with_values_below([200, 2**16, 200, 2**16 + 2**10, 2**28, 2**31, 200, -99, 2**16])
    write_records(folder / "part", [example(x=row) for row in rows])
    spec = TOKENS | {"kind": kind} | ({"cast": cast} if cast else {})
    batches = client.stream(folder.name, features={"x": spec}, batch_size=25, **ONCE)
    for first, batch in zip(range(0, len(rows), 25), batches, strict=True):
        expected, found = rows[first : first + 25], batch["x"]
        assert found.values.dtype == (cast or "int64")
        if kind == "ragged":
            assert found.values.tolist() == [value for row in expected for value in row]
            assert found.row_splits[0].tolist() == np.cumsum([0, *map(len, expected)]).tolist()
        else:
            width = max(map(len, expected))
            assert found.values.tolist() == [row + [0] * (width - len(row)) for row in expected]


@pytest.mark.parametrize(
    "options",
    [
        {"features": {"x": TOKENS | {"kind": "padded", "default": -1}}},
        {"features": {"x": TOKENS | {"kind": "padded", "default": 70_000, "length": 150}}},
        {"features": {"x": TOKENS, "id": "int64"}, "pack": {"length": 512, "eos": 50_256}},
        {"features": {"x": TOKENS, "same": TOKENS}, "pack": {"length": 512}, "extras": ["record"]},
        {"features": {"x": TOKENS}, "pack": {"length": 512, "eos": 70_000}},
        {"features": {"x": TOKENS}, "pack": {"length": 512, "method": "best_fit", "pad": -100}},
        {
            "features": {"x": TOKENS, "same": TOKENS, "id": "int64"},
            "pack": {"length": {"x": 512, "same": 400}, "method": "best_fit"},
        },
    ],
)
def test_the_compact_form_restores_to_the_plain_one(server, client, folder, options):
    rows = rows_with_values_below([50_000] * 8)
    records = [example(x=row, id=[n], same=[n] * len(row)) for n, row in enumerate(rows)]
    write_records(folder / "part", records)
    options = options | ONCE | {"file_pattern": folder.name, "batch_size": 16}
    compact = [exact(dict(batch)) for batch in client.stream(**options)]
    assert len(compact) > 15
    assert compact == [exact(dict(batch)) for batch in plain_batches(server, **options)]


@pytest.mark.parametrize("method", ["concat", "best_fit"])
def test_packed_rows_do_not_depend_on_the_batches_that_they_come_in(client, folder, method):
    write_records(folder / "part", [example(x=row) for row in rows_with_values_below([999] * 5)])
    pack = {"length": 128, "method": method} | ({} if method == "concat" else {"too_long": "split"})
    options = ONCE | {"features": {"x": TOKENS}, "pack": pack, "extras": ["record"]}
    [whole] = client.stream(folder.name, batch_size=10_000, **options)
    batches = list(client.stream(folder.name, batch_size=7, **options))
    assert [batch.size for batch in batches] == [len(batch["x"]) for batch in batches]
    for name, array in whole.items():
        assert np.array_equal(np.concatenate([batch[name] for batch in batches]), array), name


def test_the_batches_before_a_misfit_in_the_same_job_are_delivered(client, folder):
    records = [example(id=[n, n] if n == 905 else [n]) for n in range(2000)]
    write_records(folder / "part", records)
    options, ids = ONCE | {"features": {"id": "int64"}, "batch_size": 10}, []
    with pytest.raises(recordfeed.Error, match="record 905"):
        for batch in client.stream(folder.name, **options):
            ids += batch["id"].tolist()
    assert ids == list(range(900))
    batches = list(client.stream(folder.name, on_error="skip", **options))
    assert [batch.size for batch in batches] == [10] * 90 + [9] + [10] * 109


def test_a_named_streams_batch_keeps_no_other_batchs_memory_alive(tmp_path):
    """A lease is counted as its own batch's size, however long it outlasts its neighbours."""
    write_records(tmp_path / "part", [example(id=[n], x=[n] * 50) for n in range(2000)])
    options = ONCE | {"file_pattern": "part", "features": {"id": "int64", "x": TOKENS}}

    def kept_alive(array):
        return array.nbytes if array.base is None else kept_alive(array.base)

    async def most_kept_alive(engine, name):
        own, sizes = StreamOptions.read(options | {"batch_size": 10}, engine.limits), []
        with closing(await engine.open_stream(own, name=name)) as stream:
            while batches := await stream.next():
                sizes += [kept_alive(each.body["x"].values) for each in batches]
        return max(sizes)

    assert with_engine(tmp_path, partial(most_kept_alive, name="queue")) == 10 * 50 * 8
    assert with_engine(tmp_path, partial(most_kept_alive, name=None)) > 10 * 50 * 8
