"""The body of a version 2 cursor, which docs/order.md describes."""

import base64
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from io import BytesIO
from typing import Any, NamedTuple

from recordfeed_engine.order import cursor_1
from recordfeed_engine.order.events import State
from recordfeed_engine.order.mix import Mixed

# A setting is stored under its place here, and only if it has an effect. Add new ones at the end.
SETTINGS = (
    *cursor_1.OPTIONS,
    *cursor_1.FILES,
    *("split", "where", "sources"),
    *("pack.length", "pack.method", "pack.window", "pack.too_long", "pack.eos", "features"),
    *("batch_by_length.by", "batch_by_length.max_tokens", "batch_by_length.multiple"),
    *("batch_by_length.window", "batch_by_length.too_long"),
    *("pack.max_segments", "decode.tokenizer", "lengths"),
)
# A source has room only for a digest of these, and a byte of each to tell which has changed.
SOURCE_SETTINGS = ("shuffle", "file_buffer_size", "split", "where", "names", "sizes")
DIGESTED = "#"

_LONGEST_TEXT = 8
_NAME_BYTES, _DIGEST_BYTES = 5, 4
_STAMP_BYTES = _DIGEST_BYTES + len(SOURCE_SETTINGS)


class StoredSource(NamedTuple):
    stamp: bytes
    was_running: bool
    numbers: list[int]


class Body(NamedTuple):
    settings: dict[str, str]  # as `shortened` gives them
    numbers: list[int]
    sources: dict[bytes, StoredSource]  # by `name_of`
    next_index: int


def _digest(value: Any, size: int) -> bytes:
    return hashlib.sha256(json.dumps(value).encode()).digest()[:size]


def shortened(value: Any) -> str:
    text = json.dumps(value).strip('"')
    if len(text) <= _LONGEST_TEXT:
        return text
    return DIGESTED + base64.b85encode(_digest(value, _DIGEST_BYTES)).decode()


def name_of(source: str) -> bytes:
    return _digest(source, _NAME_BYTES)


def stamp_of(settings: Mapping[str, Any]) -> bytes:
    values = [settings.get(name) for name in SOURCE_SETTINGS]
    return _digest(values, _DIGEST_BYTES) + b"".join(_digest(value, 1) for value in values)


def changed(was: bytes, now: bytes) -> list[str]:
    """The settings in which two stamps that differ are seen to."""
    hints = zip(SOURCE_SETTINGS, was[_DIGEST_BYTES:], now[_DIGEST_BYTES:], strict=True)
    return [name for name, old, new in hints if old != new]


def _varints(numbers: Iterable[int]) -> bytearray:
    out = bytearray()
    for number in numbers:
        while number > 0x7F:
            out.append(number & 0x7F | 0x80)
            number >>= 7
        out.append(number)
    return out


def _listed(numbers: Sequence[int]) -> bytearray:
    return _varints([len(numbers), *numbers])


class Writer:
    def __init__(
        self, settings: Mapping[str, Any], sources: Mapping[str, Mapping[str, Any]]
    ) -> None:
        self._prefix = _varints([len(settings)])
        for name, value in settings.items():
            text = shortened(value).encode()
            self._prefix += _varints([SETTINGS.index(name), len(text)]) + text
        self._labels = [name_of(name) + stamp_of(own) for name, own in sources.items()]
        # What each source's state was last, since few change from one step to the next.
        self._states: list[object] = [None] * len(sources)
        self._entries = [b""] * len(sources)
        self._phase: object = None

    def write(self, state: State, index: int) -> bytes:
        if isinstance(state, Mixed):
            self._update_entries(state)
        return b"".join([self._prefix, _varints([index]), _listed(state.numbers()), *self._entries])

    def _update_entries(self, state: Mixed) -> None:
        for source, own in enumerate(state.sources):
            if own is not self._states[source] or state.phase is not self._phase:
                numbers = [source in state.phase.running, *own.numbers()]
                self._states[source] = own
                self._entries[source] = self._labels[source] + _listed(numbers)
        self._phase = state.phase


class _Input(BytesIO):
    def exactly(self, size: int) -> bytes:
        if len(data := self.read(size)) < size:
            raise ValueError("cut short")
        return data

    def number(self) -> int:
        number = 0
        for shift in range(0, 63, 7):
            [byte] = self.exactly(1)
            number |= (byte & 0x7F) << shift
            if byte < 0x80 and number <= 1 << 62:
                return number
        raise ValueError("too large")

    def numbers(self) -> list[int]:
        return [self.number() for _ in range(self.number())]


def read(body: bytes) -> Body:
    """Raises ValueError."""
    stored, settings, sources = _Input(body), {}, {}
    for _ in range(stored.number()):
        key = stored.number()
        name = SETTINGS[key] if key < len(SETTINGS) else "an option of a later release"
        settings[name] = stored.exactly(stored.number()).decode("ascii")
    index, numbers = stored.number(), stored.numbers()
    while stored.tell() < len(body):
        label, stamp = stored.exactly(_NAME_BYTES), stored.exactly(_STAMP_BYTES)
        was_running, *own = stored.numbers()
        sources[label] = StoredSource(stamp, bool(was_running), own)
    return Body(settings, numbers, sources, index)
