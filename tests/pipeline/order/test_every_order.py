"""The shared check: every combination of stages gives the reference's units, and resumes at every
step, on other batch and world sizes too."""

import asyncio
import base64
import random
import tempfile
import zlib
from collections import Counter
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest

from recordfeed_engine.core.errors import Error
from recordfeed_engine.options.stream import StreamOptions
from recordfeed_engine.order import interleaving
from tests.support import units as reference
from tests.support.engine import add_jitter, with_engine
from tests.support.records import flip_bit

FEATURES = {"id": "int64", "tokens": {"dtype": "int64", "kind": "ragged"}}
SHUFFLES = [False, True, "global"]
CHOICES = {
    "all": {},
    "split": {"split": "[-7:]+[:60%]"},
    "where": {"where": "id % 3 != 1"},
    "both": {"split": "[10%:50%]+[70%:]", "where": "len(tokens) > 2 or id % 4 == 0"},
}
GROUPS = {
    "records": lambda r: {},
    "concat": lambda r: {"pack": {"length": r.choice([7, 13, 40])} | r.choice([{}, EOS])},
    "best_fit": lambda r: {
        "pack": {"length": r.choice([11, 23]), "method": "best_fit", "window": r.randint(1, 25)}
        | {"too_long": r.choice(["split", "truncate", "skip"])}
        | r.choice([{}, EOS])
    },
    "by_length": lambda r: {
        "batch_by_length": {"by": "tokens", "max_tokens": r.choice([15, 45]), "too_long": "skip"}
        | {"window": r.randint(1, 25), "multiple": r.choice([1, 4])}
    },
}
EOS = {"eos": {"tokens": -1}}


@pytest.fixture(autouse=True)
def frequent_checkpoints():
    with mock.patch.object(interleaving, "SHORTEST_CHECKPOINT_GAP", 5):
        yield


def write_random_source(folder, chance, first_id=0, may_compress=False):
    counts = [
        chance.randint(10, 25),
        *chance.choices([0, 1, 5, 16, 20], k=chance.randint(1, 3)),
        12,
    ]
    files = [chance.choices([0, 1, 2, 3, 5, 8, 11, 17, 30], k=count) for count in counts]
    compression = chance.choice(["", "GZIP"]) if may_compress else ""
    return reference.write_source(folder, files, first_id, compression)


def common_options(chance, group):
    return GROUPS[group](chance) | {
        "features": FEATURES,
        "file_random_seed": chance.randint(-(2**63), 2**63 - 1),
        "file_buffer_size": chance.choice([1, 4, 9, 1000]),
        "file_parallelism": chance.randint(1, 4),
        "start_epoch": chance.randint(0, 2),
        "num_epochs": 2,
    }


def shown(unit, options):
    """As a batch shows it."""
    if "pack" in options:
        return reference.packed_row(unit, options["pack"])
    return [piece.record.id for piece in unit]


def units_in(features, options):
    if "pack" in options:
        columns = (features[name].tolist() for name in ("tokens", "id", "segment_ids", "positions"))
        return list(zip(*columns, strict=True))
    ids = features["id"].tolist()
    return [ids] * bool(ids) if "batch_by_length" in options else [[each] for each in ids]


async def one_rank(engine, options):
    steps = []
    with closing(await engine.open_stream(StreamOptions.read(options, engine.limits))) as stream:
        while batches := await stream.next():
            steps += [(each.fields, units_in(each.body, options)) for each in batches]
        return steps, stream.end_fields()


async def run_job(engine, options, batch_size, world_size):
    """Each step's fields and units over all ranks, and the end."""
    options = options | {"batch_size": batch_size, "world_size": world_size}
    ranks = await asyncio.gather(
        *(one_rank(engine, options | {"rank": r}) for r in range(world_size))
    )
    steps = []
    for slices in zip(*(steps for steps, _ in ranks), strict=True):
        [(cursor, index, epoch)] = {(f["cursor"], f["index"], f["epoch"]) for f, _ in slices}
        fields = {"cursor": cursor, "index": index, "epoch": epoch}
        steps.append((fields, [unit for _, units in slices for unit in units]))
    assert len({(end["cursor"], end["reason"]) for _, end in ranks}) == 1
    return steps, ranks[0][1]


def all_units(steps):
    return [unit for _, units in steps for unit in units]


async def check_every_resume(engine, options, expected, chance):
    expected, sizes = [shown(unit, options) for unit in expected], (chance.randint(2, 6), 3)
    steps, end = await run_job(engine, options, *sizes)
    assert all_units(steps) == expected
    step_size = sizes[1] * (1 if "batch_by_length" in options else sizes[0])
    assert {len(units) for _, units in steps[:-1]} <= {step_size}
    for done, (fields, _) in enumerate(steps, 1):
        resumed = options | {"cursor": fields["cursor"]}
        if done % 4 == 1:
            rest, resumed_end = await run_job(engine, resumed, *sizes)
            assert (rest, resumed_end["cursor"]) == (steps[done:], end["cursor"])
        else:
            rest, _ = await run_job(engine, resumed, chance.randint(3, 40), chance.randint(1, 2))
            assert all_units(rest) == expected[done * step_size :]
    assert (await run_job(engine, options | {"cursor": end["cursor"]}, 5, 1))[0] == []
    return end


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_one_source(tmp_path, shuffle, choice, group):
    chance = random.Random(f"{shuffle} {choice} {group}")
    files = write_random_source(tmp_path, chance, may_compress=shuffle != "global")
    options = common_options(chance, group) | CHOICES[choice]
    options |= {"file_pattern": ".", "shuffle": shuffle}
    if chance.random() < 0.25:
        options |= {"num_shards": 2, "shard_index": 0}

    async def run(engine):
        if chance.random() < 0.25:
            add_jitter(engine)
        end = await check_every_resume(
            engine, options, reference.source_units(files, options), chance
        )
        assert end["reason"] == "exhausted"

    with_engine(tmp_path, run)


def write_mix(root, chance, options, names):
    """Each source's options, and its units."""
    sources, supplies = {}, {}
    for number, name in enumerate(names):
        own = chance.choice(list(CHOICES.values())) | {"shuffle": chance.choice(SHUFFLES)}
        files = write_random_source(root / name, chance, 1000 * number, own["shuffle"] != "global")
        supplies[name] = reference.source_units(files, options | own, name)
        sources[name] = own | {"file_pattern": name, "weight": chance.choice([0.3, 1, 1, 2, 7])}
    return sources, supplies


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("on_exhausted", ["stop", "continue"])
@pytest.mark.parametrize("seed", range(2))
def test_a_mix(tmp_path, group, on_exhausted, seed):
    chance = random.Random(f"{group} {on_exhausted} {seed}")
    options = common_options(chance, group) | {"on_exhausted": on_exhausted, "num_epochs": 1 + seed}
    sources, supplies = write_mix(tmp_path, chance, options, ["web", "code", "books"])
    weights = {name: source["weight"] for name, source in sources.items()}
    expected, spent = reference.mixed(supplies, weights, on_exhausted)

    async def run(engine):
        end = await check_every_resume(engine, options | {"sources": sources}, expected, chance)
        assert (end["reason"], end.get("source")) == (
            "source_exhausted" if spent else "exhausted",
            spent,
        )

    with_engine(tmp_path, run)


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("seed", range(3))
def test_reweighting_adding_and_pausing_repeat_and_lose_nothing(tmp_path, group, seed):
    chance = random.Random(f"{group} {seed}")
    options = common_options(chance, group) | {"on_exhausted": "continue"}
    sources, supplies = write_mix(tmp_path, chance, options, ["a", "b", "c", "d"])
    left = {name: [shown(unit, options) for unit in units] for name, units in supplies.items()}

    async def run(engine):
        cursor, weights = None, {}
        for resume in range(9):
            is_last, before = resume == 8, weights
            names = list(sources)[: 2 + resume // 3]
            while weights is before or not any(weights.values()):
                weights = {name: chance.choice([0, 0, 1, 2.5, 6]) + is_last for name in names}
            mix = {name: sources[name] | {"weight": weight} for name, weight in weights.items()}
            own = options | {"sources": mix, "cursor": cursor}
            own["max_batches"] = 0 if is_last else chance.randint(1, 4)
            steps, end = await run_job(engine, own, chance.randint(1, 4), chance.randint(1, 3))
            for unit in all_units(steps):
                [name] = [name for name in names if weights[name] and left[name][:1] == [unit]]
                left[name].pop(0)
            cursor = end["cursor"]
        assert not any(left.values())

    with_engine(tmp_path, run)


def frames_in(root):
    """Where each record's payload and its checksum lie, by its id."""
    places = {}
    for first_id, folder in enumerate(sorted(root.iterdir())):
        record_id = 1000 * first_id
        for path in sorted(folder.iterdir()):
            data, at = path.read_bytes(), 0
            while at < len(data):
                end = at + 16 + int.from_bytes(data[at : at + 8], "little")
                places[record_id] = path, range(at + 12, end)
                record_id, at = record_id + 1, end
    return places


def tokens_in(units, options):
    """What must come once: each token of a packed stream, or else each record, with its id."""
    if "pack" not in options:
        return [(record_id, None) for unit in units for record_id in unit]
    cells = (cell for row in units for cell in zip(*row, strict=True))
    return [(record_id, token) for token, record_id, segment, _ in cells if segment]


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("choice", ["all", "where"])
@pytest.mark.parametrize("shuffle", [*SHUFFLES, "mixed"])
@pytest.mark.parametrize("seed", range(3))
def test_damage_and_repair_between_runs_lose_and_repeat_no_sound_record(
    tmp_path, shuffle, choice, group, seed
):
    chance = random.Random(f"{shuffle} {choice} {group} {seed}")
    options = common_options(chance, group) | CHOICES[choice]
    options |= {"num_epochs": 1, "on_error": "skip", "on_exhausted": "continue"}
    names = ["a", "b", "c"] if shuffle == "mixed" else ["a"]
    for number, name in enumerate(names):
        write_random_source(tmp_path / name, chance, 1000 * number)
    if shuffle == "mixed":
        own = zip(names, SHUFFLES, strict=True)
        options["sources"] = {name: {"file_pattern": name, "shuffle": way} for name, way in own}
    else:
        options |= {"file_pattern": "a", "shuffle": shuffle}
    places, flipped, ever_damaged = frames_in(tmp_path), {}, set()

    def damage_or_repair(recently_delivered):
        if flipped and (len(flipped) == 3 or chance.random() < 0.5):
            flip_bit(*flipped.pop(chance.choice(list(flipped))))
        elif (
            victim := chance.choice(recently_delivered + chance.sample(list(places), 3))
        ) not in flipped:
            path, payload = places[victim]
            flipped[victim] = path, chance.choice(payload), chance.randrange(8)
            flip_bit(*flipped[victim])
            ever_damaged.add(victim)

    async def run(engine):
        whole = tokens_in(all_units((await run_job(engine, options, 4, 1))[0]), options)
        delivered, end = [], {"cursor": None, "reason": "max_batches"}
        while end["reason"] == "max_batches":
            for _ in range(chance.randint(1, 2)):
                damage_or_repair([record_id for record_id, _ in delivered[-4:]])
            own = options | {"cursor": end["cursor"], "max_batches": chance.randint(1, 2)}
            steps, end = await run_job(engine, own, chance.randint(1, 3), chance.randint(1, 2))
            delivered += tokens_in(all_units(steps), options)
        assert not Counter(delivered) - Counter(whole), "something came twice"
        lost = {record_id for record_id, _ in Counter(whole) - Counter(delivered)}
        assert ever_damaged and lost <= ever_damaged

    with_engine(tmp_path, run)


def test_a_forged_cursor_gives_real_records_or_an_ordinary_error():
    chance = random.Random(0)
    options = common_options(chance, "best_fit")

    async def run(engine):
        steps, _ = await run_job(engine, options | {"sources": sources}, 1, 1)
        genuine = base64.urlsafe_b64decode(steps[6][0]["cursor"] + "==")[:-4]
        refused = 0
        for at in range(1, len(genuine)):
            for byte in (0, genuine[at] + 1 & 0xFF, 0xFF):
                forged = genuine[:at] + bytes([byte]) + genuine[at + 1 :]
                cursor = base64.urlsafe_b64encode(forged + zlib.crc32(forged).to_bytes(4)).decode()
                try:
                    own = options | {"sources": sources, "cursor": cursor, "max_batches": 1}
                    await run_job(engine, own, 4, 1)
                except Error as error:
                    assert error.code in ("invalid_argument", "conflict", "data_loss"), (at, byte)
                    refused += 1
        assert refused > len(genuine)

    with tempfile.TemporaryDirectory() as root:
        sources, _ = write_mix(Path(root), chance, options, ["a", "b", "c"])
        for source, shuffle in zip(sources.values(), (False, True), strict=False):
            source["shuffle"] = shuffle
        with_engine(root, run)
