"""The memory that messages are received into, and that compact tensors are restored into."""

import weakref
from collections import deque

import numpy as np

from recordfeed._arrays import Array
from recordfeed._errors import Error

_LONGEST_MESSAGE = 1 << 36
_REUSED_FROM, _SPARE_BUFFERS = 1 << 17, 8


class Buffers:
    """Reuses a message's memory once no array refers to it, since fresh pages must be zeroed."""

    def __init__(self) -> None:
        self._spare: deque[Array] = deque(maxlen=_SPARE_BUFFERS)

    def take(self, size: int) -> Array:
        if size < _REUSED_FROM:
            return np.empty(size, np.uint8)
        if size > _LONGEST_MESSAGE:
            raise Error("the answer is not a recordfeed stream")
        memory = self._spare.pop() if self._spare else None
        if memory is None or not size <= len(memory) <= 2 * size:
            memory = np.empty(size + size // 4, np.uint8)
        # Through a memoryview, so that every later view keeps `message` alive, not `memory`.
        message = np.frombuffer(memory.data, np.uint8, size)
        weakref.finalize(message, self._spare.append, memory).atexit = False
        return message
