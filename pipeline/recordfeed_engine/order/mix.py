"""Mixes several sources by weight, so that each has its share of any prefix of the stream."""

import hashlib
import heapq
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from recordfeed_engine.core.errors import Error
from recordfeed_engine.core.native.jit import Ints, Table
from recordfeed_engine.order import mix_kernels
from recordfeed_engine.order.epochs import Epochs
from recordfeed_engine.order.events import End, Event, Reader, Run, Skip
from recordfeed_engine.order.mix_kernels import FULL, NEXT, NODE_COLUMNS, SUPPLY_COLUMNS
from recordfeed_engine.order.references import new_references

_TOTAL_WEIGHT = 1 << 60
_UNITS_PER_RUN = 4096


class Ingredient(NamedTuple):
    """One source of a mix."""

    name: str
    weight: float
    epochs: Epochs | None  # None while it is paused


class Paused(NamedTuple):
    """The position of a source whose weight is 0, passed on unchanged from cursor to cursor."""

    stored: tuple[int, ...] = ()

    def numbers(self) -> list[int]:
        return list(self.stored)


class Phase(NamedTuple):
    """A stretch of the stream in which the same sources run, with the same weights."""

    running: tuple[int, ...]
    digest: int


class Mixed(NamedTuple):
    sources: tuple[Any, ...]  # each one's own state
    phase: Phase
    given: int  # units since the phase began

    @property
    def epoch(self) -> int:
        running = self.phase.running
        return int(min((self.sources[source].epoch for source in running), default=0))

    def numbers(self) -> list[int]:
        return [self.phase.digest, self.given]


@dataclass(frozen=True)
class Mix:
    ingredients: Sequence[Ingredient]  # sorted by name
    stop_with_first: bool  # whether the mix ends when its first source is exhausted
    start_epoch: int

    def resumed(self, own: Sequence[int], places: Sequence[tuple[bool, Sequence[int]]]) -> Mixed:
        """Rebuild the mix's state from a cursor. With no numbers, return the first state.

        `own` is what `Mixed.numbers` returned. `places` says, for each source, whether it was
        running, and gives the numbers of its own state.
        """
        states: list[Any] = []
        running = []
        for source, ((_, _, epochs), (ran, numbers)) in enumerate(
            zip(self.ingredients, places, strict=True)
        ):
            if epochs is None:
                states.append(Paused(tuple(numbers)))
                continue
            order = epochs.order
            states.append(order.restore(numbers) if numbers else order.first(self.start_epoch))
            exhausted = epochs.end_epoch is not None and states[-1].epoch >= epochs.end_epoch
            if ran or self.stop_with_first or not exhausted:
                running.append(source)
        phase, (digest, given) = self._phase(running), own or (0, 0)
        return Mixed(tuple(states), phase, given if digest == phase.digest else 0)

    def events(self, start: Mixed, readers: Sequence[Reader]) -> Iterator[Event | End]:
        supplies = {
            source: _SourceEvents(name, epochs.events(start.sources[source], [readers[source]]))
            for source, (name, _, epochs) in enumerate(self.ingredients)
            if epochs
        }
        dealer = _Dealer(start, supplies, len(self.ingredients))
        while running := dealer.state.phase.running:
            exhausted = yield from dealer.deal(self._weights(running))
            if self.stop_with_first:
                yield End(dealer.state, "source_exhausted", self.ingredients[exhausted].name)
                return
            phase = self._phase([source for source in running if source != exhausted])
            dealer.state = dealer.state._replace(phase=phase, given=0)
        yield End(dealer.state)

    def _weights(self, running: Sequence[int]) -> dict[int, int]:
        """Scale the weights to integers, reading each as the decimal that the user typed."""
        typed = {source: Fraction(repr(self.ingredients[source].weight)) for source in running}
        total = sum(typed.values())
        return {source: max(_TOTAL_WEIGHT * each // total, 1) for source, each in typed.items()}

    def _phase(self, running: Sequence[int]) -> Phase:
        shares = [
            (self.ingredients[s].name, weight) for s, weight in self._weights(running).items()
        ]
        digest = hashlib.sha256(ascii(shares).encode()).digest()
        return Phase(tuple(running), int.from_bytes(digest[:6]))


def _huffman_tree(weights: dict[int, int], given: int) -> tuple[Table, int]:
    """Build a Huffman tree of the weights, and return its nodes and its root.

    Each node divides its units between its two children by their weights. Its counter is set to
    where it stands after the mix has yielded `given` units. Ties go to the earlier source.
    """
    heap = [(weight, source, ~source) for source, weight in weights.items()]
    heapq.heapify(heap)
    nodes: list[list[int]] = []
    while len(heap) > 1:
        (light, first, left), (heavy, second, right) = heapq.heappop(heap), heapq.heappop(heap)
        heapq.heappush(heap, (light + heavy, min(first, second), len(nodes)))
        nodes.append([left, right, 2 * light, 2 * (light + heavy)])
    units = {heap[0][2]: given}
    for node in reversed(range(len(nodes))):
        left, right, step, period = nodes[node]
        units[left], remainder = divmod(units[node] * step + period // 2, period)
        units[right] = units[node] - units[left]
        nodes[node].append(remainder)
    return np.array(nodes, np.int64).reshape(-1, NODE_COLUMNS), heap[0][2]


class _SourceEvents:
    """One source's events. They are read only on its turn, so that faults keep their place."""

    def __init__(self, name: str, events: Iterator[Event | End]) -> None:
        self._name = name
        self._events = events
        self.run: Run | None = None

    def refill(self) -> Generator[Event, None, End | None]:
        """Pass events on until `run` has units again. Return the End if the source has ended."""
        self.run = None
        try:
            for event in self._events:
                if isinstance(event, End):
                    return event
                if isinstance(event, Skip):
                    yield event._replace(error=event.error.within(self._name))
                elif isinstance(event, Run) and len(event):
                    self.run = event
                    break
                else:
                    yield event
        except Error as error:
            raise error.within(self._name) from None
        return None


class _Dealer:
    """Takes units from the sources' current runs, in the order that the weights dictate."""

    def __init__(self, start: Mixed, supplies: dict[int, _SourceEvents], sources: int) -> None:
        self.state = start
        self._sources = supplies
        self._run_table = np.zeros((sources, SUPPLY_COLUMNS), np.int64)
        self._runs: list[Run | None] = [None] * sources
        self._room = _UNITS_PER_RUN

    def deal(self, weights: dict[int, int]) -> Generator[Event, None, int]:
        """Yield mixed runs until an exhausted source has its turn, and return that source."""
        nodes, root = _huffman_tree(weights, self.state.given)
        while True:
            out = new_references(self._room)
            splits, dealt = (
                np.empty(_UNITS_PER_RUN + 1, np.int64),
                np.empty(_UNITS_PER_RUN, np.int64),
            )
            taken = self._run_table[:, NEXT].tolist()
            count, due = mix_kernels.deal(nodes, root, self._run_table, out, splits, dealt)
            if count:
                runs = tuple(self._runs)
                states = _States(self.state, runs, taken, dealt[:count].copy())
                self.state = states(count)
                yield Run(
                    out[: splits[count]].copy(), splits[: count + 1].copy(), states, runs, None
                )
            if due == FULL:
                self._room *= 1 if count else 2
            elif end := (yield from self._sources[due].refill()):
                sources = list(self.state.sources)
                sources[due] = end.state
                self.state = self.state._replace(sources=tuple(sources))
                return due
            else:
                run = self._runs[due] = self._sources[due].run
                assert run is not None
                splits_at = 0 if run.splits is None else run.splits.ctypes.data
                self._run_table[due] = run.references.ctypes.data, splits_at, 0, len(run)


class _States:
    """A mixed run's `state_after`. Calls in ascending order reuse the previous result."""

    def __init__(self, before: Mixed, runs: Sequence[Any], taken: list[int], dealt: Ints) -> None:
        self._before = self._last = before
        self._runs = runs
        self._taken = np.array(taken)
        self._dealt = dealt
        self._counts = self._taken

    def __call__(self, given: int) -> Mixed:
        done = self._last.given - self._before.given
        if given < done:
            self._last, self._counts, done = self._before, self._taken, 0
        added = np.bincount(self._dealt[done:given], minlength=len(self._counts))
        self._counts = self._counts + added
        sources = list(self._last.sources)
        for source in np.flatnonzero(added).tolist():
            sources[source] = self._runs[source].state_after(self._counts.item(source))
        self._last = Mixed(tuple(sources), self._before.phase, self._before.given + given)
        return self._last
