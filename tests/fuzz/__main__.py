"""NUMBA_BOUNDSCHECK=1 python -m tests.fuzz COUNT [SEED] [--targets NAME ...]"""

import argparse
import faulthandler
import logging
import random
from collections import Counter

import psutil

from recordfeed_engine.core.native.jit import BOUNDS_CHECKED
from tests.fuzz import clips, conditions, examples, framing, images, snapshots, streams, writing
from tests.fuzz.coverage import unfuzzed_kernels

TARGETS = {
    "framing": framing.one_round,
    "examples": examples.one_round,
    "images": images.one_round,
    "conditions": conditions.one_round,
    "streams": streams.one_round,
    "clips": clips.one_round,
    "snapshots": snapshots.one_round,
    "writing": writing.one_round,
}
_HANG_SECONDS = 300  # enough for a round that compiles its kernels


def fuzz(count, seed=0, on_progress=lambda: None, targets=("framing", "examples")):
    """Each target's outcomes over at least `count` inputs. A difference raises."""
    outcomes = {}
    for name in targets:
        tally = outcomes[name] = Counter()
        rng = random.Random(f"{name}:{seed}")
        while tally.total() < count:
            on_progress()
            tally.update(TARGETS[name](rng))
    return outcomes


def report(name, count, seed):
    """A leak would show as memory that goes on growing."""
    resident = []

    def on_progress():
        faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
        resident.append(psutil.Process().memory_info().rss >> 20)

    tally = fuzz(count, seed, on_progress, [name])[name]
    print(f"{name}: {tally.total():,} inputs, no difference: {dict(tally.most_common())}")
    quarters = [resident[(len(resident) - 1) * quarter // 4] for quarter in range(1, 5)]
    print(f"  MiB resident after each quarter: {quarters}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("count", type=int, help="inputs for each target")
    parser.add_argument("seed", type=int, nargs="?", default=0)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    arguments = parser.parse_args()
    faulthandler.enable()
    logging.getLogger("recordfeed").setLevel(logging.ERROR)  # not a line for each skipped record
    print(f"bounds checks are {'on' if BOUNDS_CHECKED else 'off'}", flush=True)
    for name in arguments.targets:
        report(name, arguments.count, arguments.seed)
    print(f"kernels that did not run: {unfuzzed_kernels()}")
