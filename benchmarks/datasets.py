"""The datasets of workloads.py and photos.py, and three that stress other things."""

import json
from pathlib import Path

import numpy as np

from benchmarks import photos, workloads
from benchmarks.workloads import INT, entry, field, floats, frame, ints

_PREFIX = "user_activity/aggregated_last_30_days/engagement_feature_"
SMALL_FILES = (1_000, 10_000)
RECORDS_PER_SMALL_FILE = 20


def _long_keys(rng):
    """As `tabular`, but its names are long and alike, and in another order in every record."""
    entries = [entry(f"{_PREFIX}f{i}", floats([rng.normal()])) for i in range(13)]
    entries += [entry(f"{_PREFIX}c{i}", ints([rng.integers(10 ** (1 + i % 7))])) for i in range(26)]
    kept = [each for each in entries if rng.random() > 0.1]
    kept.append(entry("label", ints([rng.integers(2)])))
    return b"".join(kept[index] for index in rng.permutation(len(kept))), b""


_LONG_SPECS = {
    name if spec is INT else _PREFIX + name: spec
    for name, spec in workloads.TABULAR["features"].items()
}
workloads.WORKLOADS["long-keys"] = (
    _long_keys,
    20_000,
    192_000,
    workloads.TABULAR | {"features": _LONG_SPECS},
)


def options_of(root, workload, **changes):
    return json.loads(Path(root, workload, "stream.json").read_text()) | changes


def write_missing(root, names=None):
    root = Path(root)
    for name in [*workloads.WORKLOADS, *photos.RECIPES] if names is None else names:
        if (root / name / "stream.json").exists():
            continue
        if name in photos.RECIPES:
            photos.write(root)
        else:
            workloads.write(root, name, 1.0)


def write_small_files(root, count):
    folder = Path(root, f"small-{count}")
    if not (folder / f"{count - 1:05d}").exists():
        folder.mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng(0)
        bodies = [
            entry("id", ints([n])) + workloads.tabular(rng)[0]
            for n in range(RECORDS_PER_SMALL_FILE)
        ]
        for index in range(count):
            (folder / f"{index:05d}").write_bytes(
                b"".join(frame(field(1, body)) for body in bodies)
            )
    return folder.name


def link_copies(root, workload, copies):
    """A dataset `copies` times as large that takes no more disk."""
    folder = Path(root, f"{workload}-x{copies}")
    folder.mkdir(exist_ok=True)
    for file in Path(root, workload).glob("part-*"):
        for copy in range(copies):
            if not (link := folder / f"{copy}-{file.name}").exists():
                link.hardlink_to(file)
    return folder.name
