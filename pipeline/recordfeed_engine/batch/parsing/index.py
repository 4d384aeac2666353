"""Locates wanted keys in records, and has protobuf rewrite the records that are unusual."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from recordfeed_engine.batch.parsing import index_kernels
from recordfeed_engine.batch.parsing.columns import Renames
from recordfeed_engine.batch.parsing.protobuf_kernels import MISSING
from recordfeed_engine.core.errors import DataLoss, Error, InvalidArgument
from recordfeed_engine.core.native.jit import Bytes, Ints, Table
from recordfeed_engine.core.tensors import protobuf_messages
from recordfeed_engine.core.tensors.records import Admit, Records

_BUCKETS_PER_KEY = 32  # a collision costs a mispredicted branch in every record
_ROOMY_UP_TO = 1 << 13


class KeyIndex:
    """Finds keys in records. A key is (whether it is a feature list, its name).

    The result is a table of cells, with a row for each record and a column for each key, in the
    order given. A cell says where the key's value lies in the record's bytes, or is MISSING. If
    sources rename keys, further columns follow, which are only for the kernel's own use.
    """

    def __init__(
        self, keys: Iterable[tuple[bool, bytes]], lists: bool, renames: Sequence[Renames] = ()
    ) -> None:
        """`renames` has an entry for each source that `Records.sources` may name."""
        self.columns = {key: column for column, key in enumerate(dict.fromkeys(keys))}
        self.lists = lists
        by_source = [
            [(is_list, own.get(name, name)) for is_list, name in self.columns] for own in renames
        ]
        stored, first, self._renames = self.columns, 0, np.empty((0, 0), np.int64)
        self.width = len(self.columns)
        if any(own != list(self.columns) for own in by_source):
            # After the stream's keys comes a column that is always MISSING, for the keys that a
            # source lacks, and then one for each key that some source stores.
            first = len(self.columns) + 1
            keys = (
                (is_list, name) for own in by_source for is_list, name in own if name is not None
            )
            stored = {key: column for column, key in enumerate(dict.fromkeys(keys), first)}
            self._renames = np.array(
                [
                    [first - 1 if name is None else stored[is_list, name] for is_list, name in own]
                    for own in by_source
                ]
            )
            self.width = first + len(stored)
        wanted = max(min(_BUCKETS_PER_KEY * len(stored), _ROOMY_UP_TO), 2 * len(stored), 1)
        size = 1 << (wanted - 1).bit_length()
        self._buckets = np.full(size * index_kernels.BUCKET_COLUMNS, MISSING, np.int64)
        self._texts = texts = Records.of([name for _, name in stored])
        are_lists = np.array([is_list for is_list, _ in stored], np.int64)
        index_kernels.insert_keys(self._buckets, texts.data, texts.bounds, are_lists, first)

    def locate(self, records: Records, admit: Admit) -> tuple[Table, Ints, int]:
        """Return the cells, each record's note (see the kernel), and how many notes are BAD."""
        admit(8 * len(records) * self.width)
        cells = np.empty((len(records), self.width), np.int64)
        notes = np.empty(len(records), np.int64)
        return cells, notes, index_kernels.index_records(*self.arguments(records), cells, notes)

    def arguments(self, records: Records) -> tuple[Bytes, Ints, Ints, Ints, Bytes, bool, Table]:
        """Return what a kernel needs in order to find the keys in these records."""
        has_sources = self._renames.size and records.sources is not None
        sources = np.array(records.sources if has_sources else (), np.int64)
        keys = self._buckets, self._texts.data, self.lists, self._renames
        return records.data, records.bounds, sources, *keys


def in_canonical_form(
    records: Records, unusual: Iterable[int], lists: bool, examples_only: bool = True
) -> tuple[Records, dict[int, Error]]:
    """Have protobuf rewrite the unusual records in the one form that the kernels always accept.

    A record that it cannot read is left empty, and its fault is returned. With `examples_only`,
    so is a record that holds another type of message.
    """
    replacements, faults = {}, dict[int, Error]()
    for index in sorted(unusual):
        record = records[index]
        if (message := read_message(record, lists)) is None:
            faults[index] = malformed(lists)
        elif examples_only and not _has_values(message) and read_example(record) is None:
            faults[index] = InvalidArgument(
                "it is not an Example or a SequenceExample, but another type of message, such as "
                "a ranking list; stream these files without features to get their bytes"
            )
        replacements[index] = (
            b"" if message is None or index in faults else message.SerializeToString()
        )
    return records.replacing(replacements), faults


def read_message(record: bytes, lists: bool) -> Any | None:
    """Return protobuf's reading without unknown fields, or None if the record is malformed."""
    kind = protobuf_messages.SequenceExample if lists else protobuf_messages.Example
    try:
        message = kind.FromString(record)
    except protobuf_messages.MALFORMED:
        return None
    message.DiscardUnknownFields()
    return message


def read_example(record: bytes) -> Any | None:
    """Read an Example or a SequenceExample as the latter. Return None for anything else.

    Another type of message often reads as an Example that has lost all of its content.
    """
    if (message := read_message(record, lists=True)) is None:
        return None
    return message if _has_values(message) or message.ByteSize() == len(record) else None


def _has_values(message: Any) -> bool:
    if any(entry.value.WhichOneof("kind") for entry in message.features.entries):
        return True
    lists = message.feature_lists.entries if hasattr(message, "feature_lists") else ()
    return any(step.WhichOneof("kind") for entry in lists for step in entry.value.steps)


def malformed(lists: bool) -> DataLoss:
    return DataLoss(f"it is not a well-formed {'SequenceExample' if lists else 'Example'}")


def entries_of(message: Any, is_list: bool) -> dict[bytes, Any]:
    section = message.feature_lists if is_list else message.features
    return {entry.key: entry.value for entry in section.entries}
