"""All that an order needs to know of a record's contents: whether it is chosen, and its length."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from recordfeed_engine.batch.parsing.index import KeyIndex
from recordfeed_engine.batch.selection.facts import Facts, Key
from recordfeed_engine.batch.selection.where import Condition
from recordfeed_engine.core.errors import Error, InvalidArgument, quoted
from recordfeed_engine.core.native.jit import Ints
from recordfeed_engine.core.tensors.records import Admit, Records
from recordfeed_engine.core.tensors.types import Array


class Lengths:
    """A record's length is the most values that it has under these keys, and `added` more."""

    def __init__(self, keys: Sequence[Key], aligned: bool, added: int = 0) -> None:
        self.keys = sorted(set(keys))
        self.identity = self.keys, aligned, added
        self._aligned = aligned  # whether they must all have as many
        self._added = added
        self._index = KeyIndex(self.keys, any(is_list for is_list, _ in keys))

    @property
    def names(self) -> list[str]:
        return [key.decode(errors="backslashreplace") for _, key in self.keys]

    def measure(self, records: Records, admit: Admit) -> tuple[Ints, dict[int, Error]]:
        facts = Facts(self._index, records, admit)
        counts = np.stack([facts.counts(key) for key in self.keys])
        longest = counts.max(axis=0)
        if self._aligned:
            facts.fail(counts.min(axis=0) != longest, lambda at: self._unequal(counts[:, at]))
        return longest + self._added, facts.faults

    def _unequal(self, counts: Ints) -> Error:
        other = int(np.argmax(counts != counts[0]))
        first, second = self.names[0], self.names[other]
        message = (
            f"pack: feature {quoted(second)} has {counts[other]:,} values, "
            f"but {quoted(first)} has {counts[0]:,}"
        )
        return InvalidArgument(message, option="pack", feature=second)


class Sifted(NamedTuple):
    chosen: Array
    lengths: Ints
    faults: dict[int, Error]  # in order, of records that are not chosen since they cannot be read


class Selector(NamedTuple):
    """Many threads call one at once."""

    condition: Condition | None
    lengths: Lengths | None
    identity: str  # equal only for two that make the same of every record

    def select(self, records: Records, admit: Admit) -> Sifted:
        chosen, faults = np.ones(len(records), bool), dict[int, Error]()
        lengths = np.zeros(len(records), np.int64)
        if self.condition:
            chosen, faults = self.condition.evaluate(records, admit)
        if self.lengths:
            lengths, unmeasured = self.lengths.measure(records, admit)
            faults |= {record: error for record, error in unmeasured.items() if chosen[record]}
            chosen[list(faults)] = False
        return Sifted(chosen, lengths, dict(sorted(faults.items())))
