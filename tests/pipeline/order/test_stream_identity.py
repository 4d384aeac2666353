"""What a cursor knows of its stream: the options, and a witness of the files' contents."""

import gzip
import os
import random
import shutil

import pytest
from pydantic import Field

from recordfeed_engine.core.errors import Conflict
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.options import identity
from recordfeed_engine.options.stream import StreamOptions
from recordfeed_engine.order import cursor_body
from recordfeed_engine.order.cursor import Cursors, unwrap
from recordfeed_engine.order.global_order import Permuted
from tests.support.engine import ids_of, stream, with_engine
from tests.support.planning import planning_reads
from tests.support.records import example, flip_bit, frame, write_records

ORDERS = {
    "stored": {"shuffle": False},
    "buffered": {"file_buffer_size": 7},
    "global": {"shuffle": "global"},
    "mixed": {"file_pattern": None, "sources": {"web": "."}},
}


def write(path, ids, size=10, pack=bytes):
    """The records have one size and begin alike, so only their order tells such files apart."""
    path.parent.mkdir(exist_ok=True)
    records = [example(pad=[bytes(size)], id=[1000 + n]) for n in ids]
    path.write_bytes(pack(b"".join(map(frame, records))))
    return len(frame(records[0]))


def stored_gzip(data):
    return gzip.compress(data, compresslevel=0, mtime=0)


@pytest.mark.parametrize(
    ("order", "size", "pack"),
    [
        *((order, 10, bytes) for order in ORDERS),
        ("stored", 50_000, bytes),
        ("stored", 0, stored_gzip),
    ],
)
def test_a_file_made_again_in_another_order_is_a_conflict(tmp_path, order, size, pack):
    for file in range(3):
        write(tmp_path / f"{file}", range(100 * file, 100 * file + 40), size, pack)
    cursor = stream(tmp_path, max_batches=1, **ORDERS[order])[0][0]["cursor"]
    write(tmp_path / "1", random.Random(0).sample(range(100, 140), 40), size, pack)
    with pytest.raises(Conflict, match="written again") as raised:
        stream(tmp_path, cursor=cursor, **ORDERS[order])
    assert raised.value.details.get("source") == ("web" if order == "mixed" else None)


@pytest.mark.parametrize("order", ORDERS)
def test_a_copy_has_the_same_cursors(tmp_path, order):
    write(tmp_path / "here/a", range(100))
    batches, _ = stream(tmp_path / "here", **ORDERS[order])
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    os.utime(tmp_path / "there/a", ns=(0, 0))
    assert (
        stream(tmp_path / "there", cursor=batches[0]["cursor"], **ORDERS[order])[0] == batches[1:]
    )


@pytest.mark.parametrize("size", [10, 20_000])
@pytest.mark.parametrize("spot", ["payload", "checksum"])
def test_damage_and_repair_leave_a_cursor_acceptable(tmp_path, size, spot):
    options = {"shuffle": "global", "on_error": "skip"}
    length = write(tmp_path / "a", range(60), size)

    def flip():
        for record in (0, 1, 2, 3, 59) if size == 10 or spot == "payload" else (1, 59):
            flip_bit(tmp_path / "a", record * length + (14 if spot == "payload" else length - 1))

    for _ in ("damaged", "repaired"):
        cursor = stream(tmp_path, **options)[0][0]["cursor"]
        flip()
        rest = stream(tmp_path, **options)[0][1:]
        assert ids_of(stream(tmp_path, cursor=cursor, **options)[0]) == ids_of(rest)


def test_a_damaged_length_hides_marks_and_does_not_change_them(tmp_path):
    write(tmp_path / "a", range(40))
    write(tmp_path / "b", range(40, 80))
    options = {"shuffle": False, "on_error": "skip"}
    cursor = stream(tmp_path, **options)[0][0]["cursor"]
    flip_bit(tmp_path / "b", 1)
    assert ids_of(stream(tmp_path, cursor=cursor, **options)[0]) == list(range(1032, 1040))


def test_a_witness_reads_little_of_many_files_and_is_remembered(tmp_path):
    for file in range(200):
        write(tmp_path / f"{file}", range(30), 1000)

    async def run(engine):
        return [await planning_reads(engine, features=None) for _ in range(2)]

    first, second = with_engine(tmp_path, run)
    assert len(first) <= 2 * 64 + 1 and sum(first) < 64 * 17_000 and second == [0]


def test_the_stored_form_of_witnesses_and_named_settings(tmp_path):
    write(tmp_path / "plain/a", range(9))
    write(tmp_path / "plain/b", range(2), 20_000)
    write(tmp_path / "packed/a", range(9), pack=stored_gzip)
    # Python's versions write different bytes here, for the system that made the file.
    packed = (tmp_path / "packed/a").read_bytes()
    (tmp_path / "packed/a").write_bytes(packed[:9] + b"\xff" + packed[10:])
    options = {"file_pattern": None, "sources": {"a": "plain", "b": "packed"}, "batch_size": 8}
    batches, _ = stream(tmp_path, **options)
    cursor = (
        "AgcFAjE2AwMzMDEGAzAuMAEBMAIBMQwEdHJ1ZX4K4kScM_sXM6ggKwEC0amuxLf2JwisjYNCu0-6V7S1OXR0viQE"
        "AQAEAMEA-VwZvqjgYrU5dHQMnwQBAAQABhvLLg"
    )
    witnesses = cursor_body.read(unwrap(cursor)[1]).witnesses
    assert len(witnesses) == 2
    assert cursor_body.read(unwrap(batches[0]["cursor"])[1]).witnesses == witnesses
    assert ids_of(stream(tmp_path, cursor=cursor, **options)[0]) == ids_of(batches[1:])
    named = Cursors({"pack.max_segments": 4}, {}, {}).write(Permuted(0), 1)
    assert named == "AgF_E3BhY2subWF4X3NlZ21lbnRzPTQBAwAAAMAzCtE"
    assert cursor_body.read(unwrap(named)[1]).settings == {"pack.max_segments": "4"}


def test_a_new_option_joins_the_identity_unless_it_has_its_default(monkeypatch):
    class Later(StreamOptions):
        every: int = Field(1)

    def settings(model, **more):
        given = {"file_pattern": "a", "shuffle": False} | more
        return identity.order_settings(model.read(given, Limits()))

    before = settings(StreamOptions)
    monkeypatch.setattr(identity, "StreamOptions", Later)
    assert settings(Later) == settings(Later, every=1) == before
    assert settings(Later, every=2) == before | {"every": 2, "file_random_seed": 301}


def test_keys_belong_to_the_cursor_only_where_they_shape_the_order(tmp_path):
    write_records(tmp_path / "a", [example(id=[n], x=[1] * (1 + n % 3), y=[1]) for n in range(50)])
    features = {"id": "int64", "tokens": {"dtype": "int64", "kind": "ragged"}}

    def run(stored, **more):
        sources = {"a": {"file_pattern": "a", "keys": {"tokens": stored}}}
        options = {"file_pattern": None, "sources": sources, "features": features, "batch_size": 4}
        return stream(tmp_path, **options | more)[0]

    first, *rest = run("x")
    assert ids_of(run("y", cursor=first["cursor"])) == ids_of(rest)
    for shaping in {"pack": 4}, {"where": "len(tokens) > 0"}:
        with pytest.raises(Conflict, match="in the source 'a'"):
            run("y", cursor=run("x", **shaping)[0]["cursor"], **shaping)


def test_a_cursor_of_1000_buffered_sources_resumes(tmp_path):
    for file in range(2):
        write(tmp_path / f"{file}", range(20 * file, 20 * file + 20))
    sources = dict.fromkeys(map(str, range(1000)), ".")
    options = {"file_pattern": None, "sources": sources, "batch_size": 1500, "max_batches": 2}
    first, second = stream(tmp_path, **options)[0]
    resumed = stream(tmp_path, cursor=first["cursor"], **options | {"max_batches": 1})[0]
    assert resumed == [second]
