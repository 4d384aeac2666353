"""The shared resume check over clips, with damage and repair too, and their order as literals."""

import random
from collections import Counter

import pytest

from recordfeed_engine.order import clips as clip_orders
from recordfeed_engine.order import interleaving
from tests.pipeline.order import test_every_order as shared
from tests.support import units as reference
from tests.support.engine import with_engine
from tests.support.records import flip_bit

OFFSETS = [[-1, 0], [0, 1, 2], [2, -3, 2], [1]]


@pytest.fixture(autouse=True)
def units_are_clips(monkeypatch):
    def shown(unit, options):
        [(record, frame, _)] = unit
        tokens, wanted = reference.tokens_of(record), options["clips"]["offsets"]["tokens"]
        values = [tokens[min(max(frame + offset, 0), record.length - 1)] for offset in wanted]
        is_pad = [frame + offset not in range(record.length) for offset in wanted]
        return record.id, frame, tuple(values), tuple(is_pad)

    def units_in(features, _):
        lists = (features[name].tolist() for name in ("id", "_frame", "tokens", "tokens_is_pad"))
        return [(a, b, tuple(c), tuple(d)) for a, b, c, d in zip(*lists, strict=True)]

    monkeypatch.setattr(shared, "shown", shown)
    monkeypatch.setattr(shared, "units_in", units_in)


def write_source(folder, chance, first_id=0, compression=""):
    counts = [chance.randint(10, 13), chance.choice([0, 1, 5]), 12]
    files = [chance.choices([0, 1, 2, 3, 4, 7], k=count) for count in counts]
    return reference.write_source(folder, files, first_id, compression)


@pytest.fixture
def frequent_checkpoints(monkeypatch):
    monkeypatch.setattr(interleaving, "SHORTEST_CHECKPOINT_GAP", 5)


def clip_options(chance):
    clips = {"offsets": {"tokens": chance.choice(OFFSETS)}, "window": chance.randint(1, 9)}
    clips |= {"edges": chance.choice(["repeat", "drop"]), "stride": chance.choice([1, 1, 2, 3])}
    clips |= chance.choice([{}, {"per_record": chance.randint(1, 4)}])
    return shared.common_options(chance, "records") | {"clips": clips, "extras": ["frame"]}


@pytest.mark.usefixtures("frequent_checkpoints")
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("choice", shared.CHOICES)
@pytest.mark.parametrize("shuffle", shared.SHUFFLES)
def test_one_source(tmp_path, monkeypatch, shuffle, choice, seed):
    chance = random.Random(f"{shuffle} {choice} {seed}")
    if seed:  # so that a window spans several runs
        monkeypatch.setattr(clip_orders, "_CLIPS_PER_RUN", 7)
    files = write_source(tmp_path, chance, 0, "GZIP" if seed and shuffle != "global" else "")
    options = clip_options(chance) | shared.CHOICES[choice]
    options |= {"file_pattern": ".", "shuffle": shuffle}
    if chance.random() < 0.25:
        options |= {"num_shards": 2, "shard_index": 0}
    expected = reference.source_units(files, options)
    assert expected
    with_engine(
        tmp_path, lambda engine: shared.check_every_resume(engine, options, expected, chance)
    )


@pytest.mark.parametrize("on_exhausted", ["stop", "continue"])
def test_a_mix_counts_clips(tmp_path, on_exhausted):
    chance = random.Random(on_exhausted)
    options = clip_options(chance) | {"on_exhausted": on_exhausted, "num_epochs": 1}
    sources, supplies, weights = {}, {}, {"a": 1, "b": 2.5, "c": 0.7}
    for number, (name, shuffle) in enumerate(zip(weights, shared.SHUFFLES, strict=True)):
        files = write_source(tmp_path / name, chance, 1000 * number)
        sources[name] = {"file_pattern": name, "shuffle": shuffle, "weight": weights[name]}
        supplies[name] = reference.source_units(files, options | sources[name], name)
    expected, _ = reference.mixed(supplies, weights, on_exhausted)
    options["sources"] = sources
    with_engine(
        tmp_path, lambda engine: shared.check_every_resume(engine, options, expected, chance)
    )


@pytest.mark.usefixtures("frequent_checkpoints")
@pytest.mark.parametrize("choice", ["all", "where"])
@pytest.mark.parametrize("shuffle", [*shared.SHUFFLES, "mixed"])
@pytest.mark.parametrize("seed", range(4))
def test_damage_and_repair_between_runs_lose_and_repeat_no_sound_clip(
    tmp_path, shuffle, choice, seed
):
    chance = random.Random(f"{shuffle} {choice} {seed}")
    options = clip_options(chance) | shared.CHOICES[choice]
    options |= {"num_epochs": 1, "on_error": "skip", "on_exhausted": "continue"}
    names = ["a", "b", "c"] if shuffle == "mixed" else ["a"]
    for number, name in enumerate(names):
        write_source(tmp_path / name, chance, 1000 * number)
    if shuffle == "mixed":
        own = zip(names, shared.SHUFFLES, strict=True)
        options["sources"] = {name: {"file_pattern": name, "shuffle": way} for name, way in own}
    else:
        options |= {"file_pattern": "a", "shuffle": shuffle}
    places, flipped, ever_damaged = shared.frames_in(tmp_path), {}, set()

    def damage_or_repair(recently_delivered):
        victim = chance.choice(recently_delivered + chance.sample(list(places), 3))
        if flipped and (len(flipped) == 3 or chance.random() < 0.5):
            flip_bit(*flipped.pop(chance.choice(list(flipped))))
        elif victim not in flipped:
            path, payload = places[victim]
            flipped[victim] = path, chance.choice(payload), chance.randrange(8)
            flip_bit(*flipped[victim])
            ever_damaged.add(victim)

    async def run(engine):
        whole = shared.all_units((await shared.run_job(engine, options, 4, 1))[0])
        delivered, end = [], {"cursor": None, "reason": "max_batches"}
        while end["reason"] == "max_batches":
            for _ in range(chance.randint(1, 2)):
                damage_or_repair([clip[0] for clip in delivered[-4:]])
            own = options | {"cursor": end["cursor"], "max_batches": chance.randint(1, 2)}
            steps, end = await shared.run_job(
                engine, own, chance.randint(1, 3), chance.randint(1, 2)
            )
            delivered += shared.all_units(steps)
        assert not Counter(delivered) - Counter(whole), "something came twice"
        assert ever_damaged and {clip[0] for clip in set(whole) - set(delivered)} <= ever_damaged

    with_engine(tmp_path, run)


# Each has a whole epoch as "record.frame", and the cursor after its first five clips.
PINNED = {
    "global": (
        {"shuffle": "global"},
        {},
        "2.1 2.0 4.6 5.3 4.4 2.3 0.1 4.3 5.1 4.0 0.0 2.2 4.2 5.2 2.4 5.0 0.2 4.5 4.1 3.0",
        "AgkDAzMwMQEBMAIBMQAGZ2xvYmFsfwxjbGlwcz1bMCwgMF0HATIIBiNFNj9uVAkGI0c2OVhIfgXMbT5BwwEMgICA"
        "gIAglpLCYAMUPfEBAAEFAAAAA5R4ww",
    ),
    "windows": (
        {"shuffle": True},
        {"window": 3, "edges": "drop", "stride": 2},
        "2.1 2.3 0.1 4.3 4.5 4.1 5.3 5.1",
        "Ag8FAjE2AwMzMDEGAzAuMAEBMAIBMX8QY2xpcHMuZWRnZXM9ZHJvcH8OY2xpcHMuc3RyaWRlPTJ_DmNsaXBzLndp"
        "bmRvdz0zAAR0cnVlBAUxMDAwMH8MY2xpcHM9WzEsIDBdBwEyCAYjRTY_blQJBiNHNjlYSH4FzG0-QcMBDoCAgICA"
        "IKK2q2MDCwgQAAECAAMC-evOFAEdjW5O",
    ),
    "per_record": (
        {"shuffle": False},
        {"per_record": 2},
        "0.0 0.2 2.1 2.4 3.0 4.2 4.5 5.1 5.3",
        "AgoDAzMwMQEBMAIBMX8SY2xpcHMucGVyX3JlY29yZD0yAAVmYWxzZX8MY2xpcHM9WzAsIDBdBwEyCAYjRTY_blQJ"
        "BiNHNjlYSH4FzG0-QcMBBgAABAL7-MR_AdZK10M",
    ),
}


@pytest.mark.parametrize("name", PINNED)
def test_the_order_and_a_stored_cursor_are_pinned(tmp_path, name):
    order, clips, expected, cursor = PINNED[name]
    reference.write_source(tmp_path, [[3, 0, 5], [1, 7, 4]])
    options = order | {"file_pattern": ".", "features": shared.FEATURES, "num_epochs": 1}
    options |= {"clips": {"offsets": {"tokens": [-1, 0]}} | clips, "extras": ["frame"]}

    async def clips_from(engine, cursor):
        steps, _ = await shared.run_job(engine, options | {"cursor": cursor}, 5, 1)
        return [f"{record}.{frame}" for record, frame, *_ in shared.all_units(steps)]

    assert with_engine(tmp_path, lambda engine: clips_from(engine, None)) == expected.split()
    assert with_engine(tmp_path, lambda engine: clips_from(engine, cursor)) == expected.split()[5:]
