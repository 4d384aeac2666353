"""All that an order needs to know of a record's contents: whether it is chosen, and its length."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from recordfeed_engine.batch.decoding.conversion import Conversion
from recordfeed_engine.batch.decoding.tokenizer_process import TokenizerProcess
from recordfeed_engine.batch.parsing.columns import Column, Renames
from recordfeed_engine.batch.parsing.index import KeyIndex
from recordfeed_engine.batch.parsing.parser import ExampleParser
from recordfeed_engine.batch.selection.facts import Facts
from recordfeed_engine.batch.selection.where import Condition
from recordfeed_engine.core.errors import Error, InvalidArgument, quoted
from recordfeed_engine.core.native.jit import Ints, Table
from recordfeed_engine.core.tensors.records import Admit, Records, Unparsable
from recordfeed_engine.core.tensors.types import Array, Ragged
from recordfeed_engine.order.lengths import combine_lengths

Rule = Literal["equal", "longest", "separate"]


class Lengths:
    """Measures records: how many tokens each one has in these columns.

    The rule says what a record's LENGTH is: the length that all the columns must share, the
    longest of them, or all of them separately, as `order/lengths.py` combines them. The columns
    that are named in `with_eos` count one token more.
    """

    def __init__(
        self,
        columns: Sequence[Column],
        rule: Rule,
        with_eos: Collection[str] = (),
        renames: Renames | None = None,
    ) -> None:
        self.columns = columns
        self.rule = rule
        self._with_eos = with_eos
        self.keys = sorted({(column.is_list, key) for column in columns for key in column.keys})
        self._renames = {key: renames[key] for _, key in self.keys if renames and key in renames}
        self._added = np.array([column.name in with_eos for column in columns], np.int64)
        self._index = KeyIndex(self.keys, any(is_list for is_list, _ in self.keys), [self._renames])
        # Most lengths are a count of stored values. The others are known only after decoding.
        decoded = [each for each in columns if each.is_assembled and each.length is None]
        self._parser = ExampleParser(list(map(_uncast, decoded)), [self._renames])
        self._has_decoded = bool(decoded)
        self.tokenizers: list[TokenizerProcess] = [
            each.conversion.text.tokenizer
            for each in decoded
            if each.conversion and each.conversion.text
        ]

    @property
    def names(self) -> list[str]:
        """Each column's stored keys, for messages."""
        return [b" + ".join(each.keys).decode(errors="backslashreplace") for each in self.columns]

    @property
    def methods(self) -> list[Any] | None:
        """How each length is found, or None if each is just a count of stored values."""
        if not any(column.is_assembled or column.length for column in self.columns):
            return None
        return list(map(length_method, self.columns))

    @property
    def identity(self) -> tuple[Any, ...]:
        """Equal only for two that give each record the same LENGTH. Stored indexes depend on it."""
        identity: tuple[Any, ...] = self.keys, self.rule == "equal", int(self._added.any())
        if self.methods or self._renames or self.rule == "separate":
            identity += (
                self.rule,
                list(map(length_method, self.columns)),
                self._added.tolist(),
                [tokenizer.digest for tokenizer in self.tokenizers],
                self._renames,
            )
        return identity

    def for_source(self, keys: Mapping[str, str | None]) -> "Lengths":
        """The same, for a source of a mix that has these `keys`."""
        if not keys:
            return self
        renames = renames_of(keys)
        if all(renames.get(key, key) is None for _, key in self.keys):
            message = f"keys: it has no {quoted(self.names[0])}, so its records have no tokens"
            raise InvalidArgument(message, option="sources", feature=self.names[0])
        return Lengths(self.columns, self.rule, self._with_eos, renames)

    def measure(
        self, records: Records, chosen: Array, admit: Admit
    ) -> tuple[Ints, dict[int, Error]]:
        """Return each chosen record's LENGTH, and the faults of those that have none."""
        facts = Facts(self._index, records, admit)
        decoded, faults = self._decoded_lengths(records, chosen & ~facts.failed, admit)
        counts = np.empty((len(records), len(self.columns)), np.int64)
        for place, column in enumerate(self.columns):
            if column.length:
                counts[:, place] = padded_tokens(column)
            elif column.is_assembled:
                counts[:, place] = decoded.get(column.name, 0)
            else:
                counts[:, place] = facts.counts((column.is_list, column.key))
        if self.rule == "equal":
            is_unequal = (counts != counts[:, :1]).any(axis=1)
            facts.fail(is_unequal & chosen, lambda record: self._unequal(counts[record]))
        counts += self._added
        lengths = combine_lengths(counts) if self.rule == "separate" else counts.max(axis=1)
        faults = facts.faults | faults
        return lengths, {record: error for record, error in faults.items() if chosen[record]}

    def _decoded_lengths(
        self, records: Records, wanted: Array, admit: Admit
    ) -> tuple[dict[str, Ints], dict[int, Error]]:
        """Parse the wanted records, and return their lengths by column. The others have 0."""
        faults: dict[int, Error] = {}
        if not self._has_decoded:
            return {}, faults
        unwanted = np.flatnonzero(~wanted).tolist()
        while True:
            # An empty record has a length of 0, and leaves the others in their places.
            records = records.replacing(dict.fromkeys(unwanted, b"")) if unwanted else records
            try:
                features, _ = self._parser.parse(records, admit)
            except Unparsable as unparsable:
                faults |= unparsable.faults
                unwanted = list(unparsable.faults)
            else:
                rows = {name: each for name, each in features.items() if isinstance(each, Ragged)}
                return {name: np.diff(each.row_splits[0]) for name, each in rows.items()}, faults

    def _unequal(self, counts: Table) -> Error:
        other = int(np.argmax(counts != counts[0]))
        first, second = self.names[0], self.names[other]
        message = (
            f"pack: feature {quoted(second)} has {counts[other]:,} values, "
            f"but {quoted(first)} has {counts[0]:,}"
        )
        return InvalidArgument(message, option="pack", feature=second)


def renames_of(keys: Mapping[str, str | None]) -> Renames:
    """A source's `keys` option, as the parser takes it."""
    return {key.encode(): None if own is None else own.encode() for key, own in keys.items()}


def padded_tokens(column: Column) -> int:
    """The tokens that every record has in a column which is padded to a fixed `length`."""
    return (column.length or 0) * (1 if column.is_list else column.width)


def length_method(column: Column) -> tuple[bool, tuple[bytes, ...], str]:
    """All that decides a record's length in this column, but for a tokenizer's contents.

    Cursors hold a digest of it, and it gives a stream's columns an order that ignores their names.
    """
    conversion, method = column.conversion or Conversion(), "stored"
    if column.length:
        method = f"padded to {padded_tokens(column)}"
    elif conversion.text:
        method = "tokenized" if conversion.text.special_tokens else "tokenized without special"
    elif conversion.raw_tokens:
        inflated = " inflated" if conversion.inflation else ""
        method = f"raw {conversion.raw_tokens.numpy.itemsize}{inflated}"
    elif column.join:
        method = f"joined {column.dtype.name}"
    return column.is_list, column.keys, method


def _uncast(column: Column) -> Column:
    """Only what affects its length, so that a change of `cast` or vocabulary changes no order."""
    conversion = column.conversion if column.gives_tokens else None
    return replace(column, kind="ragged", conversion=conversion and replace(conversion, cast=None))


class Selection(NamedTuple):
    chosen: Array
    lengths: Ints
    faults: dict[int, Error]  # in order, of the records that are left out as unreadable


class Selector(NamedTuple):
    """Applies `where` and measures lengths. Many threads call one at once."""

    condition: Condition | None
    lengths: Lengths | None
    identity: str  # equal only for two that give the same result for every record

    @property
    def is_costly(self) -> bool:
        """Whether it tokenizes, which takes far longer than reading the records does."""
        return bool(self.lengths and self.lengths.tokenizers)

    @property
    def length_type(self) -> type[np.int32 | np.int64]:
        """What an index needs to hold a record's LENGTH."""
        return np.int64 if self.lengths and self.lengths.rule == "separate" else np.int32

    def select(self, records: Records, admit: Admit) -> Selection:
        chosen, faults = np.ones(len(records), bool), dict[int, Error]()
        lengths = np.zeros(len(records), np.int64)
        if self.condition:
            chosen, faults = self.condition.evaluate(records, admit)
        if self.lengths:
            lengths, unmeasured = self.lengths.measure(records, chosen, admit)
            faults |= unmeasured
            chosen[list(faults)] = False
        return Selection(chosen, lengths, dict(sorted(faults.items())))
