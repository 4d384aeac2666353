"""A stream's state as a string, from which any server with the same files can resume.

It is unpadded URL-safe base64 of a version byte, that version's body, and a CRC-32 of both.
"""

import base64
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from recordfeed_engine.core.errors import Conflict, InvalidArgument, quoted
from recordfeed_engine.order import cursor_body
from recordfeed_engine.order.cursor_body import WITNESS_BYTES, Body
from recordfeed_engine.order.events import State

Settings = Mapping[str, Any]
"""What shapes the sequence of units, by name. Whatever has no effect is left out."""

VERSION = 2
UNKNOWN_MARK = 0  # in a witness, where damage hides what the byte would stand for
_PLURALS = {
    "names": "the files' names",
    "sizes": "the files' sizes",
    "features": "the features that give lengths",
}
# These are there or not according to `shuffle`, and an error need only name that.
_SHUFFLING = {
    "file_random_seed",
    "file_buffer_size",
    "file_parallelism",
    "file_shuffle_shift_ratio",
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


def wrap(version: int, body: bytes) -> str:
    raw = bytes([version]) + body
    return base64.urlsafe_b64encode(raw + zlib.crc32(raw).to_bytes(4)).rstrip(b"=").decode()


def unwrap(cursor: str) -> tuple[int, bytes]:
    """Return the cursor's version and its body."""
    with refusing_damage():
        raw = base64.b64decode(cursor + "=" * (-len(cursor) % 4), b"-_", validate=True)
        if len(raw) < 5 or zlib.crc32(raw[:-4]).to_bytes(4) != raw[-4:]:
            raise ValueError("the checksum is wrong")
    if not 1 <= raw[0] <= VERSION:
        message = f"the cursor has version {raw[0]}; this server reads up to {VERSION}"
        raise Conflict(message, option="cursor")
    return raw[0], raw[1:-4]


class Cursors:
    """Writes and reads the cursors of one stream.

    `sources` has the settings of each source of a mix, by name. `witnesses` has a few bytes that
    depend on each source's contents, in the same order; a lone source's is under None.
    """

    def __init__(
        self,
        settings: Settings,
        sources: Mapping[str, Settings],
        witnesses: Mapping[str | None, bytes],
    ) -> None:
        self._settings = settings
        self._sources = sources
        self._witnesses = witnesses
        self._writer = cursor_body.Writer(settings, sources, list(witnesses.values()))

    def write(self, state: State, index: int) -> str:
        return wrap(VERSION, self._writer.write(state, index))

    def read(self, body: Body | None) -> Stored:
        """Return the state that the cursor holds. Raises Conflict if it is another stream's."""
        if body is None:
            return Stored(sources=[(True, ())] * len(self._sources))
        now = {name: cursor_body.shortened(value) for name, value in self._settings.items()}
        if differences := list(_differences(body.settings, now)):
            raise _of_another_stream("; ".join(differences))
        places = [self._place(name, body) for name in self._sources]
        for name, witness in self._witnesses.items():
            if _mostly_differ(body.witnesses.get(cursor_body.name_of(name), witness), witness):
                problem = "the files have their old names and sizes, but were written again"
                raise _of_another_stream(f"{problem} with other contents", name)
        return Stored(body.numbers, places, body.next_index)

    def _place(self, name: str, body: Body) -> tuple[bool, Sequence[int]]:
        if (stored := body.sources.get(cursor_body.name_of(name))) is None:
            return True, ()
        if stored.stamp != (stamp := cursor_body.stamp_of(self._sources[name])):
            what = " and ".join(map(_differs, cursor_body.changed(stored.stamp, stamp)))
            raise _of_another_stream(what or "its files or options differ", name)
        return stored.was_running, stored.numbers


def _mostly_differ(was: bytes, now: bytes) -> bool:
    """Damage to a record, or its repair, changes one byte of a witness at most."""
    pairs = [pair for pair in zip(was, now, strict=True) if UNKNOWN_MARK not in pair]
    return sum(old != new for old, new in pairs) > WITNESS_BYTES // 2


def _differs(name: str) -> str:
    return f"{_PLURALS[name]} differ" if name in _PLURALS else f"{name} differs"


def _differences(was: Mapping[str, str], now: Mapping[str, str]) -> Iterator[str]:
    if ("sources" in was) != ("sources" in now):
        yield "sources was given and is not" if "sources" in was else "sources was not given"
        return
    for name in dict.fromkeys([*was, *now]):
        old, new = was.get(name), now.get(name)
        if old == new or (name in _SHUFFLING and None in (old, new)):
            continue
        if name == "files":
            yield f"there were {old} files and are {new}"
        elif name in ("names", "sizes") and was.get("files") != now.get("files"):
            continue
        elif old is None or new is None:
            yield f"{name} was not given" if old is None else f"{name} was given and is not"
        elif name in _PLURALS or cursor_body.DIGESTED in (old[:1], new[:1]):
            yield _differs(name)
        else:
            yield f"{name} was {old} and is {new}"


def _of_another_stream(difference: str, source: str | None = None) -> Conflict:
    where = "" if source is None else f"in the source {quoted(source)}, "
    message = f"the cursor belongs to another stream: {where}{difference}"
    return Conflict(message, option="cursor", source=source)
