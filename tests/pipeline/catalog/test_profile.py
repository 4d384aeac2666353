"""The statistics of values, and the warning that an order is too much for the buffer."""

import math
import random
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest

from recordfeed_engine.catalog.survey.sampling import findings_of
from recordfeed_engine.files.reading import pool
from tests.support.engine import add_jitter, with_engine
from tests.support.records import example, field, write_records


def look(root, jitter=False):
    async def work(engine):
        if jitter:
            add_jitter(engine)
        source = await engine.catalog.source(".")
        survey = await engine.catalog.survey(source)
        findings = await findings_of(source, survey, engine.resources)
        return survey.statistics(findings), findings.warnings

    return with_engine(root, work)


def numbers_of(seen):
    return [seen[name] for name in ("min", "max", "mean", "non_finite")]


def exact_mean(values):
    return float(sum(map(Fraction, values)) / len(values))


def test_numbers_are_summed_exactly(tmp_path):
    floats = [3e38, 0.1, -3e38, 1e-45, -2.5, math.nan, math.inf, -math.inf]
    integers = [2**63 - 1, 2**63 - 1, -(2**63), -5]
    records = [
        example(
            {"x": floats[:3], "n": integers[:1], "nan": [math.nan]}, {"s": [[1, 2], None, [6]]}
        ),
        example(x=floats[3:], n=integers[1:], tenth=[0.1], mixed=[1]),
        example(unpacked=field(3, b"\x08\x01\x08\x04") + b"\x20\x01", mixed=[0.5]),
        b"not an Example",
    ]
    write_records(tmp_path / "part", records)
    statistics, warnings = look(tmp_path)
    found, stored = statistics["features"], np.float32(floats[:5]).tolist()
    assert numbers_of(found["x"]) == [-3e38, 3e38, exact_mean(stored), 3]
    assert numbers_of(found["n"]) == [-(2**63), 2**63 - 1, exact_mean(integers), 0]
    assert numbers_of(found["nan"]) == [None, None, None, 1]
    assert numbers_of(found["tenth"])[:2] == [0.1, 0.1]
    assert numbers_of(found["unpacked"]) == [1, 4, 2.5, 0]
    assert numbers_of(statistics["sequence_features"]["s"]) == [1, 6, 3, 0]
    assert "mean" not in found["mixed"] and warnings == []


def test_few_strings_are_counted_and_many_estimated_however_they_are_read(tmp_path, monkeypatch):
    draw, counts = random.Random(0), Counter()
    for file in range(3):
        records = []
        for _ in range(400):
            words = [b"the"] * 6 + [b"of"] * 2 + [draw.randbytes(6) for _ in range(12)]
            kind = draw.choice([b"", b"\xff", b"a", b"a", b"x" * 128, b"b", b"b", b"b", b"y" * 129])
            counts[kind] += 1
            records.append(example(words=words, kind=[kind], x=[draw.uniform(-1e9, 1e9)]))
        write_records(tmp_path / f"part-{file}", records)
    statistics, _ = look(tmp_path)
    kind, words = (statistics["features"][name] for name in ("kind", "words"))
    del counts[b"y" * 129]
    assert kind["distinct"] == 6
    assert kind["commonest"] == [
        {"value": {"b64": "/w=="} if value == b"\xff" else value.decode(), "count": count}
        for value, count in sorted(counts.items(), key=lambda each: (-each[1], each[0]))
    ]
    assert words["distinct"] is None
    assert words["commonest"] == [
        {"value": "the", "count": pytest.approx(7200, rel=0.15)},
        {"value": "of", "count": pytest.approx(2400, rel=0.25)},
    ]
    monkeypatch.setattr(pool, "LARGEST_CHUNK", 3000)
    monkeypatch.setattr(pool, "SMALLEST_CHUNK", 3000)
    assert look(tmp_path, jitter=True)[0] == statistics


def labels(values):
    records = {value: example(label=[value]) for value in set(values)}
    return [records[value] for value in values]


SORTED = [label for label in range(100) for _ in range(300)]
SHUFFLED = random.Random(0).sample(SORTED, len(SORTED))
ORDERS = {
    "100 classes sorted in 2 files": ([SORTED[:15_000], SORTED[15_000:]], "is stored in long runs"),
    "64 files of one class each": ([[n] * 400 for n in range(64)], "is constant within each file"),
    "two names, one after the other": ([[b"cat"] * 10_000 + [b"dog"] * 10_000], "is stored in"),
    "rising times": ([[n / 4 for n in range(20_000)]], "is sorted"),
    "shuffled": ([SHUFFLED[:15_000], SHUFFLED[15_000:]], None),
    "sorted, but the buffer holds it all": ([SORTED[::4]], None),
    "one class a file, but all are read at once": ([[n] * 1500 for n in range(16)], None),
    "a counter": ([list(range(20_000))], None),
    "a rare flag": ([[int(n % 3001 == 7) for n in range(20_000)]], None),
    "one value throughout": ([[1] * 400] * 64, None),
    "short groups": ([[n // 10 * 7919 % 10_007 for n in range(20_000)]], None),
}


@pytest.mark.parametrize("case", ORDERS)
def test_weak_shuffle(tmp_path, case):
    files, said = ORDERS[case]
    for index, values in enumerate(files):
        write_records(tmp_path / f"part-{index:03d}", labels(values))
    _, warnings = look(tmp_path)
    assert [each["code"] for each in warnings] == ["weak_shuffle"] * bool(said)
    for each in warnings:
        assert f"'label' {said}" in each["message"] and 'shuffle: "global"' in each["message"]
