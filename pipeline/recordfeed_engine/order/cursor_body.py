"""The bytes inside a cursor of version 2, which docs/order.md describes."""

import base64
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from io import BytesIO
from typing import Any, NamedTuple

from recordfeed_engine.order.events import State
from recordfeed_engine.order.mix import Mixed

# These settings are stored under their place in this list, which is frozen. Any other setting is
# stored with its name.
NUMBERED_SETTINGS = (
    *("shuffle", "shard_index", "num_shards", "file_random_seed", "file_buffer_size"),
    *("file_parallelism", "file_shuffle_shift_ratio", "files", "names", "sizes"),
    *("split", "where", "sources"),
    *("pack.length", "pack.method", "pack.window", "pack.too_long", "pack.eos", "features"),
    *("batch_by_length.by", "batch_by_length.max_tokens", "batch_by_length.multiple"),
    *("batch_by_length.window", "batch_by_length.too_long"),
)
_WITNESSES, _NAMED = 126, 127  # in place of a setting's number
# Each source of a mix has a stamp: a digest of all its settings, and then one byte for each of
# these, with which an error can tell the one that changed.
_HINTED_SETTINGS = ("shuffle", "file_buffer_size", "split", "where", "names", "sizes")
DIGESTED = "#"  # starts a value that was too long to store
WITNESS_BYTES = 5

_LONGEST_TEXT = 8
_NAME_BYTES, _DIGEST_BYTES = 5, 4
_STAMP_BYTES = _DIGEST_BYTES + len(_HINTED_SETTINGS)

_CHANGING_NUMBERS = 10


class StoredSource(NamedTuple):
    stamp: bytes
    was_running: bool
    numbers: list[int]


class Body(NamedTuple):
    settings: dict[str, str]  # as `shortened` gives them
    numbers: list[int]  # of the outermost state
    sources: dict[bytes, StoredSource]  # of a mix, by `name_of`
    next_index: int
    # Of each source's contents, by `name_of`. A cursor from an older release has none.
    witnesses: Mapping[bytes, bytes] = {}


def _digest(value: Any, size: int) -> bytes:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()[:size]


def shortened(value: Any) -> str:
    """Return a setting's value as a cursor holds it: as JSON if that is short, else a digest."""
    text = json.dumps(value).strip('"')
    if len(text) <= _LONGEST_TEXT:
        return text
    return DIGESTED + base64.b85encode(_digest(value, _DIGEST_BYTES)).decode()


def name_of(source: str | None) -> bytes:
    """Return what stands for a source's name in a cursor. A lone source's name is None."""
    return b"" if source is None else _digest(source, _NAME_BYTES)


def stamp_of(settings: Mapping[str, Any]) -> bytes:
    hinted = [settings.get(name) for name in _HINTED_SETTINGS]
    # The number of files is left out, since their names tell it.
    others = sorted(each for each in settings.items() if each[0] not in NUMBERED_SETTINGS)
    return _digest(hinted + others, _DIGEST_BYTES) + b"".join(_digest(each, 1) for each in hinted)


def changed(was: bytes, now: bytes) -> list[str]:
    """Name the settings in which two stamps are seen to differ."""
    hints = zip(_HINTED_SETTINGS, was[_DIGEST_BYTES:], now[_DIGEST_BYTES:], strict=True)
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
    """Writes the bodies of one stream. `witnesses` has one for each source, in order, or none."""

    def __init__(
        self,
        settings: Mapping[str, Any],
        sources: Mapping[str, Mapping[str, Any]],
        witnesses: Sequence[bytes],
    ) -> None:
        entries = [
            (NUMBERED_SETTINGS.index(name), shortened(value).encode())
            if name in NUMBERED_SETTINGS
            else (_NAMED, f"{name}={shortened(value)}".encode())
            for name, value in settings.items()
        ]
        if witnesses:
            entries.append((_WITNESSES, b"".join(witnesses)))
        self._prefix = _varints([len(entries)])
        for key, text in entries:
            self._prefix += _varints([key, len(text)]) + text
        self._labels = [name_of(name) + stamp_of(own) for name, own in sources.items()]
        # Each source's last state and its bytes are kept, since few change from step to step.
        self._states: list[object] = [None] * len(sources)
        self._entries = [b""] * len(sources)
        self._phase: object = None
        self._rest: list[int] = []
        self._encoded_rest = bytearray()

    def write(self, state: State, index: int) -> bytes:
        if isinstance(state, Mixed):
            self._update_entries(state)
        numbers = state.numbers()
        # Most of a long state is its checkpoint, which comes last and seldom changes.
        if (rest := numbers[_CHANGING_NUMBERS:]) != self._rest:
            self._rest, self._encoded_rest = rest, _varints(rest)
        first = _varints([index, len(numbers), *numbers[:_CHANGING_NUMBERS]])
        return b"".join([self._prefix, first, self._encoded_rest, *self._entries])

    def _update_entries(self, state: Mixed) -> None:
        running = set(state.phase.running)
        for source, own in enumerate(state.sources):
            if own is not self._states[source] or state.phase is not self._phase:
                numbers = [source in running, *own.numbers()]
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
    """Raises ValueError if it is not a body that `Writer` wrote."""
    stored, settings, sources, all_witnesses = _Input(body), {}, {}, b""
    for _ in range(stored.number()):
        key, text = stored.number(), stored.exactly(stored.number())
        if key == _WITNESSES:
            all_witnesses = text
        elif key == _NAMED:
            name, _, settings[name] = text.decode("ascii").partition("=")
        elif key < len(NUMBERED_SETTINGS):
            settings[NUMBERED_SETTINGS[key]] = text.decode("ascii")
        else:
            raise ValueError("no such setting")
    index, numbers = stored.number(), stored.numbers()
    if not numbers:
        raise ValueError("it holds no state")
    while stored.tell() < len(body):
        label, stamp = stored.exactly(_NAME_BYTES), stored.exactly(_STAMP_BYTES)
        was_running, *own = stored.numbers()
        sources[label] = StoredSource(stamp, bool(was_running), own)
    each_witness = _Input(all_witnesses)
    labels = (sources or [name_of(None)]) if all_witnesses else ()
    witnesses = {label: each_witness.exactly(WITNESS_BYTES) for label in labels}
    return Body(settings, numbers, sources, index, witnesses)
