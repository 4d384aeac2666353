"""A state as a string that any server with the same files can resume from.

It is unpadded URL-safe base64 of a version byte, that version's body, and a CRC-32 of both.
"""

import base64
import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from recordfeed_engine.core.errors import Conflict, InvalidArgument, quoted
from recordfeed_engine.order import cursor_1, cursor_2
from recordfeed_engine.order.events import State
from recordfeed_engine.order.positions import Position

Settings = Mapping[str, Any]
"""What shapes the sequence of units, by name. Whatever has no effect is left out."""

_NEWEST = 2
_PLURALS = {
    "names": "the files' names",
    "sizes": "the files' sizes",
    "features": "the features that give lengths",
}


class Stored(NamedTuple):
    numbers: Sequence[int] = ()  # of the outermost state; none at a stream's start
    sources: Sequence[tuple[bool, Sequence[int]]] = ()  # whether each ran, and its numbers
    next_index: int = 0


@contextmanager
def refusing_damage() -> Iterator[None]:
    try:
        yield
    except ValueError:
        message = "the cursor is damaged, cut short or no cursor"
        raise InvalidArgument(message, option="cursor") from None


def unwrap(cursor: str) -> cursor_1.Body | cursor_2.Body:
    with refusing_damage():
        raw = base64.b64decode(cursor + "=" * (-len(cursor) % 4), b"-_", validate=True)
        if len(raw) < 5 or zlib.crc32(raw[:-4]).to_bytes(4) != raw[-4:]:
            raise ValueError("the checksum is wrong")
        if not 1 <= raw[0] <= _NEWEST:
            message = f"the cursor has version {raw[0]}; this server reads up to {_NEWEST}"
            raise Conflict(message, option="cursor")
        return cursor_1.read(raw[1:-4]) if raw[0] == 1 else cursor_2.read(raw[1:-4])


class Cursors:
    """Writes and reads the cursors of one stream. `sources` has a mix's own settings, by name.

    It writes version 1 wherever the first release would read it aright.
    """

    def __init__(
        self, settings: Settings, sources: Mapping[str, Settings], newer_codecs: bool = False
    ) -> None:
        self._settings = settings
        self._sources = sources
        fits = settings.keys() <= {*cursor_1.OPTIONS, *cursor_1.FILES} and not newer_codecs
        self._first = cursor_1.Writer(settings) if fits else None
        self._second = cursor_2.Writer(settings, sources)

    def write(self, state: State, index: int) -> str:
        if self._first and isinstance(state, Position) and not state.passed_large_damage:
            raw = b"\1" + self._first.write(state, index)
        else:
            raw = b"\2" + self._second.write(state, index)
        return base64.urlsafe_b64encode(raw + zlib.crc32(raw).to_bytes(4)).rstrip(b"=").decode()

    def read(self, body: cursor_1.Body | cursor_2.Body | None) -> Stored:
        if body is None:
            return Stored(sources=[(True, ())] * len(self._sources))
        if isinstance(body, cursor_1.Body):
            # A whole number and the float that equals it are spelled otherwise.
            stored = body.settings | {
                name: now for name, now in self._settings.items() if body.settings.get(name) == now
            }
            _refuse(list(_differences(_spelled(stored), _spelled(self._settings))))
            return Stored(body.position.numbers(), (), body.next_index)
        now = {name: cursor_2.shortened(value) for name, value in self._settings.items()}
        _refuse(list(_differences(body.settings, now)))
        if not body.numbers:
            with refusing_damage():
                raise ValueError("it holds no state")
        return Stored(
            body.numbers, [self._place(name, body) for name in self._sources], body.next_index
        )

    def _place(self, name: str, body: cursor_2.Body) -> tuple[bool, Sequence[int]]:
        if (stored := body.sources.get(cursor_2.name_of(name))) is None:
            return True, ()
        if stored.stamp != (stamp := cursor_2.stamp_of(self._sources[name])):
            changed = cursor_2.changed(stored.stamp, stamp)
            what = " and ".join(map(_differs, changed)) or "its files or options differ"
            _refuse([f"in the source {quoted(name)}, {what}"], source=name)
        return stored.was_running, stored.numbers


def _spelled(settings: Settings) -> dict[str, str]:
    return {name: json.dumps(value) for name, value in settings.items() if value is not None}


def _differs(name: str) -> str:
    return f"{_PLURALS[name]} differ" if name in _PLURALS else f"{name} differs"


def _differences(was: Mapping[str, str], now: Mapping[str, str]) -> Iterator[str]:
    if ("sources" in was) != ("sources" in now):
        yield "sources was given and is not" if "sources" in was else "sources was not given"
        return
    for name in dict.fromkeys([*was, *now]):
        old, new = was.get(name), now.get(name)
        if old == new or (name in cursor_1.SHUFFLING and None in (old, new)):
            continue
        if name == "files":
            yield f"there were {old} files and are {new}"
        elif name in ("names", "sizes") and was.get("files") != now.get("files"):
            continue
        elif old is None or new is None:
            yield f"{name} was not given" if old is None else f"{name} was given and is not"
        elif name in _PLURALS or cursor_2.DIGESTED in (old[:1], new[:1]):
            yield _differs(name)
        else:
            yield f"{name} was {old} and is {new}"


def _refuse(differences: Sequence[str], **details: object) -> None:
    if differences:
        message = "the cursor belongs to another stream: " + "; ".join(differences)
        raise Conflict(message, option="cursor", **details)
