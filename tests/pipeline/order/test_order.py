import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from recordfeed_engine.files.reading import pool
from recordfeed_engine.options.stream import StreamOptions
from recordfeed_engine.order import steps
from recordfeed_engine.order.buffered import BufferedOrder
from recordfeed_engine.order.draws import Draws
from recordfeed_engine.order.positions import Turns
from tests.support.engine import add_jitter, drain, ids_of, stream, with_engine
from tests.support.order import draw, epoch_order
from tests.support.records import example, write_ids, write_records

PINNED = [
    6, 1, 5, 7, 11, 10, 2, 14, 15, 13, 4, 12, 25, 27, 23, 0, 28, 29, 8, 31,
    24, 9, 26, 3, 33, 35, 38, 34, 18, 39, 30, 16, 36, 22, 20, 32, 21, 17, 19, 37,
    7, 1, 0, 4, 9, 11, 2, 6, 15, 13, 20, 21, 14, 10, 3, 18, 23, 24, 25, 8,
    12, 19, 29, 5, 26, 30, 28, 17, 33, 32, 22, 27, 16, 39, 36, 31, 38, 35, 37, 34,
]  # fmt: skip

file_sizes = st.lists(st.integers(0, 70) | st.sampled_from([0, 16, 32]), min_size=1, max_size=7)
order_options = st.fixed_dictionaries(
    {
        "file_random_seed": st.integers(-(2**63), 2**63 - 1),
        "file_buffer_size": st.integers(1, 40) | st.just(10**12),
        "file_parallelism": st.integers(1, 8),
        "file_shuffle_shift_ratio": st.sampled_from([0, 0.3, 0.5, 1]),
        "shuffle": st.sampled_from([True, True, True, False]),
    }
)


def test_the_order_is_pinned(tmp_path):
    """Stored cursors rest on this. It can never change."""
    write_ids(tmp_path, [20, 3, 0, 17])
    options = {"file_buffer_size": 8, "file_parallelism": 2, "file_shuffle_shift_ratio": 0.25}
    assert ids_of(stream(tmp_path, num_epochs=2, **options)[0]) == PINNED


@settings(max_examples=120)
@given(
    sizes=file_sizes,
    order=order_options,
    compression=st.sampled_from(["", "GZIP", "ZLIB"]),
    threads=st.integers(1, 4),
    chunk=st.sampled_from([97, 1000, 1 << 20]),
    batch_size=st.integers(1, 50),
    start_epoch=st.integers(0, 3),
)
def test_nothing_but_the_order_options_decides_the_order(
    sizes, order, compression, threads, chunk, batch_size, start_epoch
):
    async def run(engine):
        add_jitter(engine)
        return await drain(
            engine, batch_size=batch_size, num_epochs=2, start_epoch=start_epoch, **order
        )

    with (
        tempfile.TemporaryDirectory() as root,
        mock.patch.multiple(pool, SMALLEST_CHUNK=chunk, LARGEST_CHUNK=chunk),
        mock.patch.object(steps, "BLOCK_BYTES", chunk),
    ):
        files = write_ids(Path(root), sizes, compression, padding=20)
        batches, end = with_engine(root, run, threads)
    ids, total = ids_of(batches), sum(sizes)
    assert ids == [
        n for epoch in range(2) for n in epoch_order(files, start_epoch + epoch, **order)
    ]
    assert sorted(ids[:total]) == sorted(ids[total:]) == list(range(total))
    assert [batch["index"] for batch in batches] == list(range(-(-2 * total // batch_size)))
    assert all(b["epoch"] == start_epoch + b["index"] * batch_size // total for b in batches)
    assert (end["reason"], end["records"]) == ("exhausted", 2 * total)


def test_records_of_drifting_sizes_survive_the_buffer_growing_and_repacking(tmp_path):
    sizes = np.random.default_rng(0).integers(0, np.linspace(10, 40_000, 3000))
    records = [example(id=[n], pad=[bytes([n % 251]) * size]) for n, size in enumerate(sizes)]
    write_records(tmp_path / "data", records)

    async def run(engine):
        options = {"file_pattern": "data", "file_buffer_size": 1500, "num_epochs": 1}
        opened, received = await engine.open_stream(StreamOptions.read(options, engine.limits)), []
        while batches := await opened.next():
            received += [r for batch in batches for r in batch.body["records"].flat_list()]
        opened.close()
        return received

    assert with_engine(tmp_path, run) == epoch_order([records], file_buffer_size=1500)


def test_a_buffer_that_holds_everything_shuffles_uniformly(tmp_path):
    write_ids(tmp_path, [3, 1])
    epochs = 2400
    ids = ids_of(stream(tmp_path, num_epochs=epochs, batch_size=400)[0])
    counts = np.array(list(Counter(map(tuple, np.reshape(ids, (-1, 4)).tolist())).values()))
    assert len(counts) == 24
    chi_square = ((counts - epochs / 24) ** 2 / (epochs / 24)).sum()
    assert chi_square < 49.7  # exceeded once in 1,000 times at 23 degrees of freedom


def order_of(files, seed, shift_ratio=0):
    return BufferedOrder(0, Turns(files, 1, 16, 1), Draws(seed), None, print, shift_ratio)


def test_neighbouring_seeds_and_epochs_share_no_draws():
    assert draw("buffer", 1, 0, 0, 2**62) != draw("buffer", 0, 1, 0, 2**62)
    first, second = (order_of(50, seed) for seed in (0, 1))
    assert first.file_order(1).tolist() != second.file_order(0).tolist()


def test_the_shift_ratio_is_taken_as_typed():
    plain, shifted = (order_of(100, 0, ratio).file_order(0) for ratio in (0, 0.29))
    assert shifted[0] == plain[29]


def test_shards_split_the_sorted_files(tmp_path):
    files = write_ids(tmp_path, [5, 6, 7, 8, 9])
    assert ids_of(stream(tmp_path, shard_index=1, num_shards=2)[0]) == epoch_order(files[1::2])
    assert stream(tmp_path, shard_index=6, num_shards=7)[0] == []
