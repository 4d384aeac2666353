"""Mixing, packing and token budgets as a user meets them: a real server, and full-size batches."""

import json
import os
import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import recordfeed
from benchmarks import packing
from tests.support.http import error_of
from tests.support.records import example, field, flip_bit, frame, write_records

RAGGED = {"dtype": "int64", "kind": "ragged"}
FEATURES = {"id": "int64", "tokens": RAGGED}
SHUFFLES = [False, True, "global"]
GROUPS = {
    "concat": {"pack": {"length": 1000}},
    "best_fit": {"pack": {"length": 1000, "method": "best_fit", "too_long": "split"}},
    "by_length": {"batch_by_length": {"by": "tokens", "max_tokens": 30_000}},
}
FIRST_TOKEN, EOS, PAD = 1 << 21, 7, -3
# More records than one window holds, some longer than any row, and some with no tokens.
LENGTHS = packing.lognormal(100, 1.3, 5000) * (np.arange(5000) % 50 != 9)
STARTS = FIRST_TOKEN + np.cumsum(LENGTHS) - LENGTHS

every_order = pytest.mark.parametrize("shuffle", SHUFFLES)
every_group = pytest.mark.parametrize("group", GROUPS)


def long_ints(values):
    """A Feature of numbers that take four bytes each, with no Python for each of them."""
    digits = values[:, None] >> [0, 7, 14, 21] & 127 | [128, 128, 128, 0]
    return field(3, field(1, digits.astype(np.uint8).tobytes()))


def tokens_of(record):
    return STARTS[record] + np.arange(LENGTHS[record])


@pytest.fixture(scope="module")
def corpus(server):
    """No token comes twice, and `labels` are twice the tokens."""
    folder = Path(tempfile.mkdtemp(prefix="corpus", dir=server.root))
    records = [
        example(id=[n], score=[n / 4], tokens=long_ints(own), labels=long_ints(2 * own))
        for n, own in enumerate(map(tokens_of, range(len(LENGTHS))))
    ]
    for shard in range(5):
        write_records(folder / f"part-{shard}", records[1000 * shard : 1000 * shard + 1000])
    return folder.name


def write_short(path, count=60, first=0, **odd):
    """Record n has `n % 9 + 1` tokens, all of them n. `odd` replaces features of record 41."""
    records = [
        example(
            {"id": [n], "tokens": [n] * (n % 9 + 1), "labels": [n] * (n % 9 + 1)}
            | (odd if n - first == 41 else {})
        )
        for n in range(first, first + count)
    ]
    write_records(path, records)
    return f"{path.parent.name}/{path.name}"


def two_sources(folder, **odd):
    return {
        "good": {"file_pattern": write_short(folder / "good", first=100)},
        "odd": {"file_pattern": write_short(folder / "odd", **odd)},
    }


def one_epoch(client, pattern=None, **options):
    """The batches, and the end."""
    stream = client.stream(pattern, **{"features": FEATURES, "num_epochs": 1} | options)
    return list(iter(stream)), stream.end


def joined(batches):
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def plain(batches):
    """What can be compared with `==`."""
    return [
        {name: np.asarray(getattr(each, "values", each)).tobytes() for name, each in batch.items()}
        for batch in batches
    ]


def refusal(client, pattern=None, **options):
    with pytest.raises(recordfeed.Error) as caught:
        one_epoch(client, pattern, **options)
    return caught.value


def check_segments(rows):
    """Segments count up from 1 within a row, and positions from 0 within a segment."""
    segments, positions = rows["segment_ids"], rows["positions"]
    assert segments.dtype == positions.dtype == np.int32
    used = segments > 0
    begins = used & (np.diff(rows["id"], prepend=-99) != 0)
    assert (segments == np.cumsum(begins, axis=1) * used).all()
    columns = np.arange(segments.shape[1])
    assert (positions == (columns - np.maximum.accumulate(columns * begins, axis=1)) * used).all()
    return used


# Every token, once.


@every_order
@pytest.mark.parametrize("method", ["concat", "best_fit"])
@pytest.mark.parametrize("length", [2048, 1001])
def test_every_token_comes_once_an_epoch(client, corpus, shuffle, method, length):
    features = FEATURES | {"score": "float32", "labels": RAGGED | {"cast": "int32"}}
    pack = {"length": length, "method": method, "too_long": "split"}
    pack |= {"eos": {"tokens": EOS}, "pad": {"tokens": PAD, "labels": -100, "score": -0.5}}
    batches, end = one_epoch(
        client, corpus, features=features, pack=pack, shuffle=shuffle, extras=["record", "seed"]
    )
    assert {batch.size for batch in batches[:-1]} == {32} and end["truncated"] == 0
    rows = joined(batches)
    assert {each.shape[1:] for each in rows.values()} == {(length,)}
    assert (rows["labels"].dtype, rows["score"].dtype) == (np.int32, np.float32)
    used = check_segments(rows)
    assert (np.diff(used.astype(int)) <= 0).all()
    assert method == "best_fit" or used[:-1].all()
    for name, pad in {"tokens": PAD, "labels": -100, "score": -0.5, "id": 0, "_seed": 0}.items():
        assert (rows[name][~used] == pad).all()

    ids, tokens, labels = (rows[name][used] for name in ("id", "tokens", "labels"))
    is_eos = tokens == EOS
    assert np.array_equal(np.sort(tokens[~is_eos]), FIRST_TOKEN + np.arange(LENGTHS.sum()))
    assert np.array_equal(np.sort(ids[is_eos]), np.arange(len(LENGTHS)))
    assert np.array_equal(labels, np.where(is_eos, -100, 2 * tokens))
    assert np.array_equal(rows["score"][used], ids / 4)
    assert np.array_equal(rows["_record"][used], ids % 1000)
    assert len(np.unique(rows["_seed"][used])) == len(LENGTHS)
    # Within a segment, each token is its record's next.
    offsets = np.where(is_eos, LENGTHS[ids], tokens - STARTS[ids])
    positions = rows["positions"][used]
    assert (offsets <= LENGTHS[ids]).all() and (np.diff(offsets)[positions[1:] > 0] == 1).all()
    assert method == "concat" or np.array_equal(positions, offsets % length)


@pytest.mark.parametrize("multiple", [8, 100])
def test_padded_widths_are_rounded_up_within_the_budget(client, corpus, multiple):
    features = {"tokens": RAGGED | {"kind": "padded"}}
    budget = {"by": "tokens", "max_tokens": 30_001, "multiple": multiple}
    for batch in one_epoch(client, corpus, features=features, batch_by_length=budget)[0]:
        values, longest = batch["tokens"].values, batch["tokens"].lengths.max()
        assert values.shape[1] == -(-longest // multiple) * multiple and values.size <= 30_001


@every_order
def test_every_record_comes_once_within_the_budget(client, corpus, shuffle):
    features = {"id": "int64", "tokens": RAGGED | {"kind": "padded", "cast": "int32"}}
    budget = {"by": ["tokens", "labels"], "max_tokens": 30_001}
    options = {"features": features, "batch_by_length": budget, "shuffle": shuffle}
    batches, _ = one_epoch(client, corpus, extras=["file", "record"], **options)
    assert sorted(n for batch in batches for n in batch["id"]) == list(range(len(LENGTHS)))
    for batch in batches:
        ids, (values, lengths) = batch["id"], (batch["tokens"].values, batch["tokens"].lengths)
        assert values.size <= 30_001 and np.array_equal(lengths, LENGTHS[ids])
        columns = np.arange(values.shape[1])
        assert np.array_equal(values, (STARTS[ids, None] + columns) * (columns < lengths[:, None]))
        assert np.array_equal(batch["_record"], ids % 1000)
        assert list(batch["_file"]) == [f"{corpus}/part-{n // 1000}".encode() for n in ids]
    widths = [batch["tokens"].values.shape[1] for batch in batches[:10]]
    assert sorted(widths) != widths != sorted(widths, reverse=True)


@pytest.mark.parametrize("features", ["auto", ["id", "tokens"], ["*"]], ids=str)
def test_inferred_features_pack_as_written_ones_do(server, client, corpus, features):
    options = {"pack": {"length": 333, "eos": {"tokens": EOS}}, "max_batches": 1, "batch_size": 5}
    [expected], _ = one_epoch(client, corpus, **options)
    if "tokens" not in features:  # then `labels` come too
        options["pack"]["pad"] = {"labels": -100}
    [batch], _ = one_epoch(client, corpus, features=features, **options)
    message = server.messages(file_pattern=corpus, features=features, **options)[0]
    for name, values in expected.items():
        assert np.array_equal(batch[name], values)
        assert np.array_equal(np.ravel(message["features"][name]["values"]), values.ravel())


def test_records_of_one_length_are_tokens_too(client, folder):
    write_records(folder / "a", [example(tokens=[n, n, n]) for n in range(1, 4)])
    [batch], _ = one_epoch(client, folder.name, features="auto", pack=5, shuffle=False)
    assert batch["tokens"].tolist() == [[1, 1, 1, 2, 2], [2, 3, 3, 3, 0]]


@pytest.mark.parametrize(
    "specs",
    [
        {"features": "auto", "sequence_features": "auto"},
        {"features": FEATURES, "sequence_features": {"steps": "float32"}},
        {"features": FEATURES, "sequence_features": {"steps": RAGGED | {"dtype": "float32"}}},
        {"features": FEATURES, "sequence_features": {"steps": {"dtype": "float", "shape": [1]}}},
    ],
    ids=["auto", "dense", "ragged", "shape"],
)
def test_a_feature_lists_steps_are_tokens(client, folder, specs):
    records = [
        example(id=[n], tokens=[n] * n, lists={"steps": [[n + k / 4] for k in range(n)]})
        for n in (2, 3, 1)
    ]
    write_records(folder / "a", records)
    pack = {"length": 5, "eos": {"steps": 9}, "pad": {"tokens": PAD}}
    [batch], _ = one_epoch(client, folder.name, pack=pack, shuffle=False, **specs)
    assert batch["steps"].tolist() == [[2, 2.25, 9, 3, 3.25], [3.5, 9, 1, 9, 0]]
    assert batch["tokens"].tolist() == [[2, 2, PAD, 3, 3], [3, PAD, 1, PAD, PAD]]
    assert batch["id"].tolist() == [[2, 2, 2, 3, 3], [3, 3, 1, 1, 0]]


@pytest.mark.parametrize("policy", ["split", "truncate", "skip", "budget"])
def test_the_end_counts_what_was_too_long(client, corpus, policy):
    options = {"pack": {"length": 1000, "method": "best_fit", "too_long": policy}}
    if policy == "budget":
        options = {"batch_by_length": {"by": "tokens", "max_tokens": 1000, "too_long": "skip"}}
    batches, end = one_epoch(client, corpus, **options)
    over = LENGTHS[LENGTHS > 1000]
    lost = {"split": 0, "truncate": (over - 1000).sum()}.get(policy, over.sum())
    assert (end["too_long"], end["truncated"]) == (len(over), lost)
    delivered = sum(np.count_nonzero(getattr(b["tokens"], "values", b["tokens"])) for b in batches)
    assert delivered == LENGTHS.sum() - lost


# Bad input.


@every_order
@pytest.mark.parametrize(
    "odd, options, feature, words",
    [
        ({"labels": [1]}, {"pack": 20}, "tokens", ["'labels' has 1", "has 6"]),
        ({"labels": None}, {"pack": 20}, "tokens", ["'labels' has 0"]),
        ({"labels": [1.0] * 6}, {"pack": 20}, "labels", []),
        ({"id": [1, 2]}, {"pack": 20}, "id", []),
        (
            {"tokens": [1] * 21, "labels": [1] * 21},
            {"pack": {"length": 20, "method": "best_fit"}},
            "labels",
            ["'tokens'", "21 tokens", "pack.too_long"],
        ),
        (
            {"tokens": [1] * 21},
            {"batch_by_length": {"by": "tokens", "max_tokens": 20}},
            "tokens",
            ["21 tokens", "batch_by_length.too_long"],
        ),
    ],
    ids=["unequal", "missing", "type", "scalar", "row", "budget"],
)
def test_a_bad_record_is_named(client, folder, shuffle, odd, options, feature, words):
    options = options | {"features": FEATURES | {"labels": RAGGED}, "on_exhausted": "continue"}
    error = refusal(client, sources=two_sources(folder, **odd), shuffle=shuffle, **options)
    assert error.code == "invalid_argument"
    place = {"source": "odd", "file": f"{folder.name}/odd", "record": 41, "feature": feature}
    assert place.items() <= error.details.items()
    for word in ["source 'odd'", "record 41", repr(feature), *words]:
        assert word in error.message


@pytest.mark.parametrize("weight", ["-1", '"nan"', '"inf"', "1e999", "NaN", "true", '{"f": -0.5}'])
def test_a_bad_weight_is_named(server, corpus, weight):
    sources = {"web": {"file_pattern": corpus}, "code": {"file_pattern": corpus, "weight": "?"}}
    body = json.dumps({"sources": sources, "max_batches": 1}).replace('"?"', weight)
    message = error_of(server.http.post("/v1/batches", content=body), 400)["message"]
    assert "code" in message and "weight" in message


def test_all_weights_0_are_refused(client, corpus):
    error = refusal(client, sources={name: {"file_pattern": corpus, "weight": 0} for name in "ab"})
    assert error.details["option"] == "sources" and "every weight is 0" in error.message


@every_order
@pytest.mark.parametrize("lack", ["files", "records", "tokens", "choice"])
def test_an_empty_source_is_named(client, folder, shuffle, lack):
    sources = two_sources(folder)
    if lack == "files":
        (folder / "odd").unlink()
    elif lack == "choice":
        sources["odd"]["where"] = "id < 0"
    else:
        write_records(folder / "odd", [example(id=[1])] * (lack == "tokens"))
    for epochs in (0, 1):
        error = refusal(client, sources=sources, shuffle=shuffle, pack=20, num_epochs=epochs)
        assert error.details["source"] == "odd" and "source 'odd'" in error.message


@pytest.mark.parametrize(
    "features, options, feature",
    [
        ({"positions": RAGGED | {"key": "labels"}}, {"pack": 9}, "positions"),
        ({"segment_ids": {"dtype": "int64", "key": "id"}}, {"pack": 9}, "segment_ids"),
        ({"_source": {"dtype": "int64", "key": "id"}}, {"extras": ["source"]}, "_source"),
        ({"text": "string"}, {"pack": 9}, "text"),
        ({"pairs": RAGGED | {"shape": [2]}}, {"pack": 9}, "pairs"),
        ({"raw": {"dtype": "string", "decode": {"tensor": "uint16"}}}, {"pack": 9}, "raw"),
        ({"nested": RAGGED | {"row_lengths": ["labels"]}}, {"pack": 9}, "nested"),
        (
            {"raw": {"dtype": "string", "decode": {"raw": "uint8", "shape": [-1, 2]}}},
            {"pack": 9},
            "raw",
        ),
        ({"face": {"dtype": "string", "decode": {"image": "rgb"}}}, {"pack": 9}, "face"),
        ({}, {"pack": {"length": 9, "eos": {"token": 1}}}, "token"),
        ({}, {"pack": {"length": 9, "eos": {"id": 1}}}, "id"),
        ({}, {"pack": {"length": 9, "eos": {"tokens": 1.5}}}, "tokens"),
        ({"tokens": RAGGED | {"cast": "uint16"}}, {"pack": {"length": 9, "pad": -1}}, "tokens"),
        ({}, {"batch_by_length": {"by": "token", "max_tokens": 9}}, "token"),
        ({}, {"batch_by_length": {"by": "id", "max_tokens": 9}}, "id"),
        (
            {"raw": {"dtype": "string", "decode": {"tensor": "uint16", "pad": True}}},
            {"batch_by_length": {"by": "raw", "max_tokens": 9}},
            "raw",
        ),
    ],
)
def test_a_feature_that_cannot_work_is_refused_at_once(server, corpus, features, options, feature):
    options = options | {"features": FEATURES | features, "max_batches": 1}
    error = server.error(400, file_pattern=corpus, **options)
    assert error["feature"] == feature and repr(feature) in error["message"]
    assert "record" not in error


def test_types_that_differ_are_refused_by_source(client, folder):
    sources = two_sources(folder)
    write_records(folder / "odd", [example(id=[1], tokens=[0.5, 1.5])])
    error = refusal(client, sources=sources, features="auto", pack=9)
    assert all(repr(word) in error.message for word in ("good", "odd", "tokens"))


def test_rows_past_the_limit_are_refused(client, corpus):
    assert refusal(client, corpus, pack=2**31 - 1).code == "too_large"


# Skipping.


def write_faulty(folder):
    """Records 10, 20 and 30 have no length that can be read. Record 40 is found out later."""
    records = [example(id=[n], tokens=[n] * (n % 9 + 1)) for n in range(60)]
    records[20], records[30] = b"\xff\xff\xff", example(id=[30], tokens=b"\x1a\x7f")
    records[40] = example(id=[40, 40], tokens=[40] * 25)
    write_records(folder / "odd", records)
    flip_bit(folder / "odd", len(b"".join(map(frame, records[:10]))) + 14)


@every_order
@pytest.mark.parametrize(
    "group",
    [
        {"pack": {"length": 11}},
        {"pack": {"length": 11, "method": "best_fit", "too_long": "split", "window": 16}},
        {"batch_by_length": {"by": "tokens", "max_tokens": 50, "window": 16}},
    ],
    ids=GROUPS,
)
def test_skipping_never_makes_ranks_disagree(client, folder, shuffle, group):
    options = {"sources": two_sources(folder), "on_exhausted": "continue", "on_error": "skip"}
    options |= group | {"shuffle": shuffle}
    write_faulty(folder)
    alone, _ = one_epoch(client, batch_size=6, **options)
    assert one_epoch(client, batch_size=1, **options)[1]["skipped"] == 4
    ranks = [one_epoch(client, batch_size=2, world_size=3, rank=r, **options)[0] for r in range(3)]
    steps = list(zip(*ranks, strict=True))
    assert all(len({batch.cursor for batch in step}) == 1 for step in steps)
    together = [batch for step in steps for batch in step]
    kept = [n for n in (*range(60), *range(100, 160)) if n not in (10, 20, 30, 40)]
    if "pack" in group:
        assert plain([joined(together)]) == plain([joined(alone)])
        assert {batch.size for step in steps[:-1] for batch in step} == {2}
        rows = joined(alone)
        tokens = rows["tokens"][check_segments(rows)]
    else:
        assert plain(b for b in together if b.size) == plain(b for b in alone if b.size)
        tokens = np.concatenate([batch["tokens"].values for batch in alone])
    assert sorted(tokens) == [n for n in kept for _ in range(n % 9 + 1)]
    for done, step in enumerate(steps[:-1], 1):
        rest = {"batch_size": 2, "world_size": 3, "rank": 1, "cursor": step[0].cursor}
        assert plain(one_epoch(client, **rest, **options)[0]) == plain(ranks[1][done:])


@every_order
@pytest.mark.parametrize("method", ["concat", "best_fit"])
def test_a_fault_found_late_is_padding(client, folder, shuffle, method):
    pattern = write_short(folder / "a", tokens=[1000] * 30)
    pack = {"length": 13, "method": method, "too_long": "split", "pad": PAD, "eos": {"tokens": EOS}}
    options = {"pack": pack, "shuffle": shuffle, "on_error": "skip", "batch_size": 2}
    sound = joined(one_epoch(client, pattern, **options)[0])
    narrow = FEATURES | {"tokens": RAGGED | {"cast": "int8"}}
    batches, end = one_epoch(client, pattern, features=narrow, **options)
    rows, is_lost = joined(batches), sound["id"] == 41
    assert end["skipped"] == 1 and is_lost.sum() == 31
    for name in ("tokens", "id"):
        assert np.array_equal(rows[name], np.where(is_lost, PAD, sound[name]))
    assert np.array_equal(check_segments(rows), (sound["segment_ids"] > 0) & ~is_lost)


def test_every_fault_of_a_batch_counts_against_its_own_source(client, folder):
    sources = {name: {"file_pattern": f"{folder.name}/{name}"} for name in "abc"}
    for name in sources:
        write_records(folder / name, [example(id=[1, 1], tokens=[1]), example(id=[2], tokens=[2])])
    options = {"sources": sources, "on_error": "skip", "max_errors": 1, "on_exhausted": "continue"}
    assert one_epoch(client, **options)[1]["skipped"] == 3
    write_records(folder / "c", [example(id=[1, 1], tokens=[1])] * 2)
    assert refusal(client, **options).details["option"] == "max_errors"


def test_a_split_record_is_counted_wherever_its_pieces_fall(client, folder):
    write_records(folder / "a", [example(id=[n, n], tokens=[n] * 30) for n in range(20)])
    pack = {"length": 10, "method": "best_fit", "too_long": "split"}
    _, end = one_epoch(client, folder.name, pack=pack, on_error="skip", batch_size=60)
    assert end["skipped"] == 20


# Resuming.

BEST_FIT = {"length": 20, "method": "best_fit", "eos": {"tokens": 1}}
BUDGET = {"by": "tokens", "max_tokens": 40}


@pytest.mark.parametrize(
    "option, changes, named",
    [
        ("pack", {"length": 21}, "pack.length was 20 and is 21"),
        ("pack", {"method": "concat"}, "pack.method was best_fit and is concat"),
        ("pack", {"window": 9}, "pack.window was 4096 and is 9"),
        ("pack", {"too_long": "skip"}, "pack.too_long was error and is skip"),
        ("pack", {"eos": None}, "pack.eos was given and is not"),
        ("batch_by_length", {"by": "labels"}, "batch_by_length.by differs"),
        ("batch_by_length", {"max_tokens": 41}, "batch_by_length.max_tokens was 40 and is 41"),
        ("batch_by_length", {"multiple": 2}, "batch_by_length.multiple was 1 and is 2"),
        ("batch_by_length", {"window": 9}, "batch_by_length.window was 4096 and is 9"),
        ("features", {"labels": RAGGED}, "the features that give lengths differ"),
        ("odd", {"where": "id > 3"}, "in the source 'odd', where differs"),
        ("odd", {"split": "[:50]"}, "in the source 'odd', split differs"),
        ("odd", {"shuffle": "global"}, "in the source 'odd', shuffle differs"),
        ("odd", {"file_buffer_size": 5}, "in the source 'odd', file_buffer_size differs"),
    ],
)
def test_a_conflict_says_what_changed(client, folder, option, changes, named):
    options = {"sources": two_sources(folder), "features": dict(FEATURES), "batch_size": 2}
    options |= {option: dict(BUDGET)} if option == "batch_by_length" else {"pack": dict(BEST_FIT)}
    cursor = one_epoch(client, **options)[0][0].cursor
    (options | options["sources"])[option].update(changes)
    error = refusal(client, cursor=cursor, **options)
    assert error.code == "conflict" and named in error.message


def test_what_gives_no_length_may_change(client, folder):
    options = {"sources": two_sources(folder), "batch_size": 2}
    batches, _ = one_epoch(client, pack=BEST_FIT, **options)
    options |= {"features": {"renamed": RAGGED | {"key": "tokens", "cast": "int16"}}}
    options |= {"pack": BEST_FIT | {"eos": {"renamed": -1}, "pad": PAD}, "extras": ["source"]}
    rest = joined(one_epoch(client, cursor=batches[2].cursor, **options)[0])
    rows = joined(batches[3:])
    used, is_token = rows["segment_ids"] > 0, rest["renamed"] >= 0
    assert np.array_equal(rest["segment_ids"], rows["segment_ids"])
    assert np.array_equal(rest["renamed"][is_token], rows["tokens"][is_token])
    assert np.array_equal(rest["_source"][used], rows["id"][used] < 100)
    assert (rest["renamed"][~used] == PAD).all()


@every_group
def test_set_epoch_restarts_every_source(client, mix, group):
    options = mix | GROUPS[group] | {"max_batches": 2}
    stream = client.stream(**options)
    first = list(iter(stream))
    stream.set_epoch(3)
    later = list(iter(stream))
    assert [batch.epoch for batch in first + later] == [0, 0, 3, 3]
    assert plain(first) != plain(later) == plain(client.stream(start_epoch=3, **options))
    stream.set_epoch(0)
    assert plain(stream) == plain(first)


@pytest.mark.filterwarnings("ignore:unused_records")
def test_a_spent_source_is_named(client, folder):
    sources = two_sources(folder)
    sources["odd"]["weight"] = 3
    _, end = one_epoch(client, sources=sources, pack=11)
    assert (end["reason"], end["source"]) == ("source_exhausted", "odd")


# Every way in.


@pytest.fixture
def mix(corpus):
    sources = {
        "web": {"file_pattern": f"{corpus}/part-0", "weight": 2.5, "shuffle": "global"},
        "code": {"file_pattern": f"{corpus}/part-1", "where": "id % 2 == 0"},
    }
    options = {"sources": sources, "features": FEATURES, "extras": ["source"], "batch_size": 16}
    return options | {"num_epochs": 1, "on_exhausted": "continue"}


@every_group
def test_websockets_named_streams_and_snapshots_give_the_same(client, mix, group):
    options, name = mix | GROUPS[group], f"language-{group}"
    expected = plain(client.stream(**options))
    assert len(expected) > 5
    assert plain(client.stream(transport="ws", **options)) == expected

    queue = client.queue(name, **options)
    assert plain(queue) == expected
    queue.delete()

    client.snapshot(name, **options)
    assert plain(client.stream(snapshot=name, num_epochs=1, shuffle=False)) == expected
    client.delete_snapshot(name)


@every_group
def test_loader_workers_give_the_same_and_resume(client, mix, group):
    pytest.importorskip("torch")
    from recordfeed.torch import Dataset, Loader

    options = mix | GROUPS[group]
    expected = [batch["id"].tolist() for batch in client.stream(**options)]
    loader = Loader(Dataset(client, **options), num_workers=2)
    seen = [batch["id"].tolist() for batch in islice(loader, 3)]
    resumed = Loader(Dataset(client, **options), num_workers=1)
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert seen + [batch["id"].tolist() for batch in resumed] == expected


@pytest.mark.parametrize(
    "simple, wrapped",
    [
        ({"pack": {"length": 20}}, {"pack": 20}),
        (
            {"pack": {"length": 20, "eos": 2**53 + 1}},
            {"pack": {"length": "20", "eos": str(2**53 + 1), "pad": {"tokens": None}}},
        ),
        ({"pack": {"length": 20}}, {"pack": {"i": "20"}}),
        (
            {"pack": BEST_FIT | {"pad": {"tokens": PAD}}},
            {
                "pack": {"length": {"i": "20"}, "method": {"s": "YmVzdF9maXQ="}}
                | {"eos": {"tokens": {"i": "1"}}, "pad": {"tokens": {"i": "-3"}}}
            },
        ),
        (
            {"batch_by_length": BUDGET},
            {"batch_by_length": {"by": {"list": {"s": ["dG9rZW5z"]}}, "max_tokens": {"i": "40"}}},
        ),
    ],
)
def test_attr_values_and_query_strings(server, folder, simple, wrapped):
    common = {"features": FEATURES, "max_batches": 3, "batch_size": 2}
    sources = two_sources(folder)
    sources["odd"] |= {"weight": 2.5, "shuffle": False}
    simple = common | simple | {"sources": json.loads(json.dumps(sources))}
    sources["odd"] |= {"weight": {"f": 2.5}, "shuffle": {"b": False}}
    wrapped = common | wrapped | {"sources": sources}
    expected = server.messages(**simple)
    assert [message["type"] for message in expected] == ["batch"] * 3 + ["end"]
    assert server.messages(**wrapped) == expected
    for options in (simple, wrapped):
        query = {name: json.dumps(value) for name, value in options.items()}
        lines = server.http.get("/v1/batches", params=query).content.splitlines()
        assert list(map(json.loads, lines)) == expected


# Size, padding and shares.


@pytest.mark.parametrize("method", ["concat", "best_fit"])
def test_a_hundred_sources_fit_a_default_server(server, client, corpus, folder, method):
    for number in range(100):
        (folder / str(number)).mkdir()
        for file in (server.root / corpus).iterdir():
            os.link(file, folder / str(number) / file.name)

    def last_of(count):
        sources = {f"source number {n}": f"{folder.name}/{n}" for n in range(count)}
        options = {"features": FEATURES, "shuffle": "global", "extras": ["source"]}
        options |= {"pack": {"length": 2048, "method": method, "too_long": "split"}}
        *_, last = client.stream(sources=sources, batch_size=100, max_batches=5, **options)
        return last

    last = last_of(100)
    assert sorted(last["_source"][:, 0]) == list(range(100))
    assert len(last.cursor) - len(last_of(1).cursor) <= 75 * 99


def test_little_is_padding(client, folder):
    lengths = packing.lognormal(400, 1, 4 * packing.WINDOW)
    packing.write_lengths(folder / "a", lengths)
    rows, tokens = packing.best_fit_rows(client, folder.name, 2048)
    assert tokens == lengths.sum() and 1 - tokens / (rows * 2048) < 0.0015
    budget = {"by": "tokens", "max_tokens": 16_384, "too_long": "skip"}
    assert packing.padded_share(client, folder.name, batch_by_length=budget) < 0.02


@pytest.mark.parametrize("count", [3, 100, 500])
def test_every_prefix_keeps_the_shares(client, folder, count):
    packing.write_lengths(folder / "a", np.ones(1000, int))
    weights = packing.random_weights(count)
    dealt = packing.dealt_sources(client, folder.name, weights, 20_000)
    assert len(dealt) == 20_000 and packing.worst_share_error(dealt, weights) < 2
