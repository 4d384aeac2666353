"""Derives all of a source's random choices from the seed, the epoch and a purpose."""

import hashlib
from typing import NamedTuple

import numpy as np

from recordfeed_engine.core.native.jit import Ints
from recordfeed_engine.order import draw_kernels


class Draws(NamedTuple):
    seed: int
    source: str | None = None  # its name in a mix

    def key(self, purpose: str, epoch: int) -> int:
        """Return a 64-bit seed that is independent for each purpose, epoch and source."""
        text = f"{purpose}:{self.seed}:{epoch}" + ("" if self.source is None else f":{self.source}")
        digest = hashlib.sha256(text.encode(errors="surrogateescape")).digest()
        return int.from_bytes(digest[:8], "little", signed=True)

    def permutation(self, purpose: str, epoch: int, size: int) -> Ints:
        items = np.arange(size)
        draw_kernels.permute(items, self.key(purpose, epoch))
        return items
