"""NUMBA_BOUNDSCHECK=1 python -m tests.fuzz COUNT [SEED]"""

import argparse
import faulthandler
import random
from collections import Counter
from functools import partial

from pipeline.native.jit import BOUNDS_CHECKED, load_kernels
from tests.fuzz import examples, framing

_HANG_SECONDS = 60


def fuzz(count, seed=0, on_progress=lambda: None):
    """Each target's outcomes over at least `count` inputs. A difference raises."""
    outcomes = {}
    for name, one_round in (("framing", framing.one_round), ("examples", examples.one_round)):
        tally = outcomes[name] = Counter()
        rng = random.Random(f"{name}:{seed}")
        while tally.total() < count:
            on_progress()
            tally.update(one_round(rng))
    return outcomes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("count", type=int, help="inputs for each target")
    parser.add_argument("seed", type=int, nargs="?", default=0)
    arguments = parser.parse_args()
    faulthandler.enable()
    load_kernels()
    print(f"bounds checks are {'on' if BOUNDS_CHECKED else 'off'}", flush=True)
    watchdog = partial(faulthandler.dump_traceback_later, _HANG_SECONDS, exit=True)
    for name, tally in fuzz(arguments.count, arguments.seed, watchdog).items():
        print(f"{name}: {tally.total():,} inputs, no difference: {dict(tally.most_common())}")
