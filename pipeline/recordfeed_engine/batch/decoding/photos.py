"""The quick way for the commonest job: ordinary JPEGs to `rgb`, with no Python for each image."""

import numpy as np

from recordfeed_engine.batch.decoding import photo_kernels
from recordfeed_engine.batch.decoding.jpeg_kernels import HEIGHT, HELD, WIDTH
from recordfeed_engine.batch.decoding.libjpeg import Libjpeg
from recordfeed_engine.batch.decoding.libjpeg_kernels import room_to_read
from recordfeed_engine.batch.decoding.photo_kernels import INDEX, IS_DONE
from recordfeed_engine.batch.decoding.recipe_kernels import COLUMNS, ROWS, SIZE
from recordfeed_engine.batch.decoding.resize_kernels import room_to_resize
from recordfeed_engine.batch.decoding.values import Spans
from recordfeed_engine.core.limits import MIB
from recordfeed_engine.core.machine import usable_cpus
from recordfeed_engine.core.native.jit import Ints, Table
from recordfeed_engine.core.native.words import in_python
from recordfeed_engine.core.tensors.records import Admit
from recordfeed_engine.core.tensors.types import Array
from recordfeed_engine.core.workers import share

_ALIGNMENT_BYTES = 64
_CPUS = usable_cpus()
_MOST_DECODING_BYTES = 128 * MIB


def threads_within_memory(needs: Ints) -> tuple[int, int]:
    """Return how many of a batch's images to decode at once, and the most memory that takes."""
    totals = np.sort(needs)[::-1][:_CPUS].cumsum()
    threads = max(int((totals <= _MOST_DECODING_BYTES).sum()), 1)
    return threads, int(totals[threads - 1])


class Photos:
    """A batch's JPEGs. `facts` is their survey, and `cuts` is what the recipe made of them."""

    def __init__(
        self, spans: Spans, facts: Table, cuts: Table, draft: bool, is_bicubic: bool
    ) -> None:
        self._spans, self._facts, self._cuts = spans, facts, cuts
        self._options = draft, is_bicubic
        heights, widths = facts[:, HEIGHT], facts[:, WIDTH]
        sizes = cuts[:, ROWS + SIZE], cuts[:, COLUMNS + SIZE]
        self._scratch_bytes: Ints = (
            in_python(room_to_read)(spans.sizes, heights, widths)
            + in_python(room_to_resize)(heights, widths, *sizes, is_bicubic)
            + _ALIGNMENT_BYTES
        )
        # The last two terms are for libjpeg's own rows and tables, and for a thread's state.
        self.memory = self._scratch_bytes + (facts[:, HELD] * heights + 256) * widths + MIB // 2

    def decode(self, indexes: Ints, libjpeg: Libjpeg, out: Array, admit: Admit) -> Ints:
        """Decode these photos into `out`. Return those that must be decoded one by one after all.

        The largest go first. The threads then finish together, and a scratch buffer that holds a
        thread's first photo holds all its later ones.
        """
        indexes = indexes[np.argsort(-self._scratch_bytes[indexes])]
        spans, not_done = self._spans, np.zeros_like(indexes)
        queue = np.column_stack([indexes, spans.starts[indexes], spans.sizes[indexes], not_done])

        def work(thread: int) -> None:
            scratch = np.empty(self._scratch_bytes[indexes[thread]], np.uint8)
            batch = spans.data, self._facts, self._cuts, queue
            photo_kernels.decode_queue(
                libjpeg.library, libjpeg.new_state(), *batch, thread, shared, scratch, out.ravel()
            )

        threads, memory = threads_within_memory(self.memory[indexes])
        shared = np.array([threads, *self._options, *out.strides[:2]], np.int64)
        admit(memory)
        share(work, threads)
        admit(-memory)
        left_over: Ints = queue[queue[:, IS_DONE] == 0, INDEX]
        return left_over
