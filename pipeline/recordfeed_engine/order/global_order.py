"""The global order: each epoch is a permutation of all of a source's records."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from recordfeed_engine.core.errors import Conflict, Error
from recordfeed_engine.core.native.jit import Ints, Table
from recordfeed_engine.order import global_kernels
from recordfeed_engine.order.draws import Draws
from recordfeed_engine.order.events import Event, Reader, Run, Skip
from recordfeed_engine.order.global_kernels import UNREADABLE
from recordfeed_engine.order.reference_kernels import ADDRESS, DAMAGED, FILE, LENGTH, NUMBER
from recordfeed_engine.order.references import new_references
from recordfeed_engine.order.replay import Removal

_RECORDS_PER_RUN = 4096
_PLACES_PER_CALL = 1 << 18  # so that a `where` which chooses little holds no thread for long
_CHECK = 127


class Permuted(NamedTuple):
    epoch: int
    emitted: int = 0  # places of the permutation, those that were not chosen included
    check: int = 0  # of the number of records, which damage can change in files of the same size

    def numbers(self) -> list[int]:
        return list(self)


@dataclass(frozen=True, eq=False)
class GlobalOrder:
    source: int
    draws: Draws
    parts: Table  # as the kernel takes them
    starts: Ints  # the records before each part, and then all
    fault_of: Callable[[int, int], Error]  # by file and record
    holds: object  # keeps the index at the addresses in `parts`
    length_bytes: int = 4  # of each length that the index stores: 8 if it holds several

    def first(self, epoch: int) -> Permuted:
        return Permuted(epoch)

    def restore(self, numbers: Sequence[int]) -> Permuted:
        epoch, emitted, check = numbers
        records = self.starts.item(-1)
        if emitted and check != records % _CHECK:
            message = "the cursor belongs to another stream: the files' numbers of records differ"
            raise Conflict(message, option="cursor")
        if emitted > records:
            raise ValueError("past the epoch's end")
        return Permuted(epoch, emitted, check)

    def epoch(self, start: Permuted, reader: Reader) -> Iterator[Event]:
        epoch, place, _ = before = start
        records, key = self.starts.item(-1), self.draws.key("global", epoch)
        while place < records:
            out = new_references(min(_RECORDS_PER_RUN, records - place))
            places = np.empty(len(out), np.int64)
            stop = min(place + _PLACES_PER_CALL, records)
            index = self.parts, self.starts, self.length_bytes
            given, place = global_kernels.refer_to_permuted(
                *index, key, self.source, epoch, place, stop, out, places
            )
            out, places, replay = out[:given], places[:given], reader.replay
            if removed := replay.removed_numbers(0):  # they stay out, even if they are repaired
                is_kept = ~np.isin(places, removed)
                out, places = out[is_kept], places[is_kept]
            sound = len(out) - bool(len(out) and out[-1, LENGTH] == UNREADABLE)
            states = partial(_state_within, before, places, records)
            yield Run(
                out[:sound] if sound == _RECORDS_PER_RUN else out[:sound].copy(),
                None,
                states,
                None,
                epoch,
            )
            before = states(sound)
            if sound == len(out):
                continue
            if not replay.knows_removals:
                error = self.fault_of(out.item(sound, FILE), out.item(sound, NUMBER))
                removal = Removal(place, 0, place, False)
                yield Skip(error, self.source, epoch, removal, not replay.is_active)
            elif replay.guess_chosen():  # it was sound when the cursor was saved
                out[sound, [ADDRESS, LENGTH]] = DAMAGED, 1
                states = partial(_state_within, before, places[sound:], records)
                yield Run(out[sound:], None, states, None, epoch)
                before = states(1)


def _state_within(before: Permuted, places: Ints, records: int, given: int) -> Permuted:
    if not given:
        return before
    place = places.item(given - 1)
    if place == records:
        return Permuted(before.epoch + 1)
    return Permuted(before.epoch, place, records % _CHECK)
