"""Snapshots whose elements are damaged, under true checksums where the format has any."""

import tempfile
from pathlib import Path

from tests.fuzz.mutation import mutated
from tests.fuzz.streams import drain, outcome_of
from tests.support.engine import with_engine
from tests.support.records import frame
from tests.support.snapshots import copied, data_files

_WITH_CHECKSUMS = ("save_none_dict", "save_none_ragged")
_OTHERS = ("legacy_none", "legacy_none", "legacy_snappy", "legacy_snappy_composite")


def one_round(rng):
    async def work(engine):
        outcomes = []
        for attempt in range(10):
            name = rng.choice(_WITH_CHECKSUMS + _OTHERS)
            file = rng.choice(data_files(copied(name, Path(folder, str(attempt)))))
            damage = _one_payload_damaged if name in _WITH_CHECKSUMS else mutated
            file.write_bytes(damage(rng, file.read_bytes()))
            given = {"snapshot_path": f"{attempt}/{name}", "batched": rng.random() < 0.5}
            said = given, file.read_bytes().hex()
            outcomes.append(await outcome_of(drain(engine, rng, given), said))
        return outcomes

    with tempfile.TemporaryDirectory() as folder:
        yield from with_engine(folder, work)


def _one_payload_damaged(rng, stored):
    payloads = []
    while stored:
        end = 12 + int.from_bytes(stored[:8], "little")
        payloads.append(stored[12:end])
        stored = stored[end + 4 :]
    index = rng.randrange(len(payloads))
    payloads[index] = mutated(rng, payloads[index])
    return b"".join(map(frame, payloads))
