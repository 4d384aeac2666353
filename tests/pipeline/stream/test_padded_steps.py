"""`pad_remainder` and `even_remainder`: a short last step has one shape on all ranks."""

import pytest

from tests.support.records import example, write_ids, write_records


def ranks_of(server, folder, world_size, **options):
    options = {"file_pattern": folder.name, "num_epochs": 1, "shuffle": False} | options
    options = {"features": {"id": "int64"}, "world_size": world_size} | options
    return [server.messages(rank=rank, **options) for rank in range(world_size)]


def values(batch, name="id"):
    return batch["features"][name]["values"]


@pytest.mark.parametrize("count", [1, 2, 12, 13, 19, 23])
def test_every_batch_is_full_and_the_real_rows_come_first(server, folder, count):
    write_ids(folder, [count])
    ranks = ranks_of(server, folder, 3, batch_size=4, pad_remainder=True)
    real = []
    for step in zip(*(messages[:-1] for messages in ranks), strict=True):
        valid = [flag for batch in step for flag in values(batch, "_valid")]
        ids = [n for batch in step for n in values(batch)]
        [size] = {batch["step_size"] for batch in step}
        assert [len(values(batch)) for batch in step] == [4, 4, 4]
        assert valid == [True] * size + [False] * (12 - size)
        assert [batch["size"] for batch in step] == [sum(values(b, "_valid")) for b in step]
        assert set(ids) == set(ids[:size])
        real += ids[:size]
    assert real == list(range(count))
    plain = ranks_of(server, folder, 3, batch_size=4)
    assert [each["cursor"] for each in ranks[0]] == [each["cursor"] for each in plain[0]]


def test_an_even_remainder_adds_fewer_copies_than_there_are_ranks(server, folder):
    write_ids(folder, [16])
    last = [each[-2] for each in ranks_of(server, folder, 3, batch_size=4, even_remainder=True)]
    assert [values(batch) for batch in last] == [[12, 13], [14, 15], [12, 13]]
    assert [batch["size"] for batch in last] == [2, 2, 0]
    assert "_valid" not in last[0]["features"]


def test_a_skipped_record_leaves_a_copy_and_counts_once(server, folder):
    records = [example(id=[n]) for n in range(6)]
    records[1] = records[4] = example(other=[0])
    write_records(folder / "part", records)
    [[first, last, end]] = ranks_of(
        server, folder, 1, batch_size=4, pad_remainder=True, on_error="skip"
    )
    assert (values(first), first["size"]) == ([0, 2, 3, 0], 3)
    assert (values(last), values(last, "_valid")) == ([5] * 4, [True, False, False, False])
    assert (end["records"], end["skipped"]) == (4, 2)


def test_packed_rows_are_padded_with_whole_rows(server, folder):
    write_records(folder / "part", [example(t=[n] * 3) for n in (1, 2, 3)])
    options = {"features": {"t": {"dtype": "int64", "kind": "ragged"}}, "pack": 4}
    ranks = ranks_of(server, folder, 2, batch_size=2, pad_remainder=True, **options)
    assert values(ranks[1][0], "t") == [[3, 0, 0, 0], [1, 1, 1, 2]]
    assert values(ranks[1][0], "_valid") == [True, False]
