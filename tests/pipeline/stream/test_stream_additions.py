"""`extras`, warnings, editions, and what a version 1 cursor goes on over."""

import os

import pytest

from tests.support.http import ids_in
from tests.support.records import example, flip_bit, frame, write_ids, write_records

IDS = {"features": {"id": "int64"}, "num_epochs": 1}
ALL_EXTRAS = {"extras": ["source", "file", "record", "seed"]}


def rows(messages, *names):
    batches = [each["features"] for each in messages if each["type"] == "batch"]
    return [
        row for batch in batches for row in zip(*(batch[n]["values"] for n in names), strict=True)
    ]


def codes(messages):
    return [[each["code"] for each in message.get("warnings", [])] for message in messages]


@pytest.mark.parametrize("shuffle", [False, True, "global"])
def test_extras_say_where_a_record_came_from(server, folder, shuffle):
    write_ids(folder, [30, 20], "" if shuffle == "global" else "GZIP")
    options = IDS | ALL_EXTRAS | {"file_pattern": folder.name, "shuffle": shuffle}
    options |= {"split": "[5:45]", "where": "id % 2 == 1"}
    found = rows(server.messages(**options), "id", "_source", "_file", "_record")
    assert sorted(found) == [
        (n, 0, f"{folder.name}/part-{n // 30:05d}", n % 30) for n in range(5, 45, 2)
    ]


def test_a_seed_depends_on_the_record_and_the_epoch_alone(server, folder):
    write_ids(folder, [30, 20])
    options = IDS | {"file_pattern": folder.name, "extras": "seed"}
    seeds = dict(rows(server.messages(**options), "id", "_seed"))
    assert len(set(seeds.values())) == 50 and min(seeds.values()) >= 0
    for other in ({"shuffle": "global"}, {"world_size": 3, "rank": 1}, {"split": "[40:]"}):
        assert (
            dict(rows(server.messages(**options | other), "id", "_seed")).items() <= seeds.items()
        )
    for other in ({"start_epoch": 1}, {"file_random_seed": 1}):
        changed = rows(server.messages(**options | other), "_seed")
        assert not {seed for (seed,) in changed} & set(seeds.values())


def test_damaged_records_count_in_split_and_in_record_numbers(server, folder):
    records = [example(id=[n]) for n in range(10)]
    flip_bit(write_records(folder / "part", records), 3 * len(frame(records[0])) + 14)
    options = IDS | {"file_pattern": folder.name, "shuffle": False, "extras": ["record"]}
    assert rows(server.messages(split="[50%:]", **options), "id", "_record") == [
        (n, n) for n in range(5, 10)
    ]
    messages = server.messages(split="[:50%]", on_error="skip", **options)
    assert (ids_in(messages), messages[-1]["skipped"]) == ([0, 1, 2, 4], 1)


@pytest.mark.parametrize(
    ("options", "option", "said"),
    [
        ({"extras": ["epoch"]}, "extras", "some of"),
        (
            {"extras": ["seed"], "features": {"_seed": {"dtype": "int64", "key": "id"}}},
            "extras",
            "collides",
        ),
        ({"where": "id < 0"}, "where", "chooses no records"),
        ({"where": "id < 0", "shuffle": "global", "num_epochs": 0}, "where", "chooses no records"),
        ({"where": "idd < 0"}, "where", "'id'"),
        ({"split": "[5:5]"}, "split", "chooses none"),
        ({"split": "train"}, "split", "needs tfds"),
        ({"tfds": "mnist"}, "tfds", "only one of file_pattern and tfds"),
    ],
)
def test_refusals_name_the_option(server, folder, options, option, said):
    write_ids(folder, [10])
    error = server.error(400, **IDS | {"file_pattern": folder.name} | options)
    assert error["option"] == option and said in error["message"]


@pytest.mark.parametrize(
    ("was", "now", "said"),
    [
        ({}, {"where": "id > 1"}, "where was not given"),
        ({}, {"shuffle": "global"}, "shuffle was true and is global"),
        ({"where": "id > 1"}, {"where": "id > 2"}, "where"),
        ({"split": "[:90%]"}, {}, "split was given and is not"),
        ({"shuffle": "global"}, {"shuffle": "global", "file_random_seed": 2}, "was 301 and is 2"),
    ],
)
def test_a_resume_with_other_options_says_which(server, folder, was, now, said):
    write_ids(folder, [100])
    options = IDS | {"file_pattern": folder.name}
    cursor = server.messages(**options | was)[0]["cursor"]
    assert said in server.error(409, cursor=cursor, **options | now)["message"]


def test_what_has_no_effect_may_change_at_a_resume(server, folder):
    write_ids(folder, [100])
    options = {"file_pattern": folder.name, "shuffle": "global", "where": "id>1"}
    first, *rest = server.messages(**IDS | options)
    options |= {"where": " id > 1 ", "file_buffer_size": 7, "file_parallelism": 2, "extras": "file"}
    assert server.ids(cursor=first["cursor"], **options) == ids_in(rest)


def test_warnings_come_once_in_the_first_message(server, folder):
    write_records(folder / "a-00000-of-00002", [example(id=[n]) for n in range(40)])
    features = {"id": "int64", "Id": {"dtype": "int64", "default": 0}}
    named = f"{folder.name}/a-00000-of-00002"  # which is therefore not refused
    messages = server.messages(file_pattern=named, features=features, num_epochs=1)
    assert codes(messages) == [["missing_shards", "absent_feature"], [], []]
    assert "nearest key is 'id'" in messages[0]["warnings"][1]["message"]
    empty = server.messages(file_pattern=named, num_epochs=1, num_shards=2, shard_index=1)
    assert codes(empty) == [["missing_shards", "no_records"]]


def test_a_key_that_only_the_first_batch_lacks_is_no_cause_for_a_warning(server, folder):
    write_records(folder / "part", [example(id=[n]) for n in range(40)] + [example(rare=[1])])
    features = {"rare": {"dtype": "int64", "kind": "ragged"}}
    messages = server.messages(
        file_pattern=folder.name, features=features, num_epochs=1, shuffle=False
    )
    assert codes(messages) == [[], [], []]


def test_a_file_rewritten_at_the_same_size_fails_a_reconnection(server, folder):
    path = write_records(folder / "part", [example(id=[n]) for n in range(100)])
    options = IDS | {"file_pattern": folder.name}
    first, *rest = server.messages(_edition="", **options)
    options["cursor"] = first["cursor"]
    assert server.messages(_edition=first["edition"], **options)[:-1] == rest[:-1]
    write_records(path, [example(id=[99 - n]) for n in range(100)])
    os.utime(path, ns=(0, 0))
    assert "changed" in server.error(422, _edition=first["edition"], **options)["message"]
    assert "written again" in server.error(409, _edition="of another replica", **options)["message"]


@pytest.mark.parametrize("seed", range(6))
def test_an_unparsable_record_in_several_rows_is_counted_once(server, folder, seed):
    write_records(folder / "part", [example(tokens=list(range(14))), example(id=[1], tokens=[5])])
    features = {"id": "int64", "tokens": {"dtype": "int64", "kind": "ragged"}}
    pack = {"length": 4, "method": "best_fit", "too_long": "split"}
    options = {"file_random_seed": seed, "num_epochs": 1, "on_error": "skip", "pack": pack}
    assert (
        server.messages(file_pattern=folder.name, features=features, **options)[-1]["skipped"] == 1
    )


@pytest.mark.parametrize(
    ("sizes", "options", "warned"),
    [((50, 500), {}, True), ((50, 500), {"on_exhausted": "stop"}, False), ((50, 50), {}, False)],
)
def test_a_finite_mix_warns_if_it_leaves_records_unread(server, folder, sizes, options, warned):
    write_ids(folder, sizes)
    sources = {name: f"{folder.name}/part-0000{n}" for n, name in enumerate("ab")}
    messages = server.messages(sources=sources, num_epochs=1, features={"id": "int64"}, **options)
    codes = [warning["code"] for each in messages for warning in each.get("warnings", [])]
    assert codes == ["unused_records"] * warned
