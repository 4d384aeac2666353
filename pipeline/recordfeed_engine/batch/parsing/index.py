"""Locates wanted keys in records, and has protobuf rewrite the records that are unusual."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from recordfeed_engine.batch.parsing import index_kernels
from recordfeed_engine.batch.parsing.protobuf_kernels import MISSING
from recordfeed_engine.core.errors import DataLoss
from recordfeed_engine.core.native.jit import Ints, Table
from recordfeed_engine.core.tensors import protobuf_messages
from recordfeed_engine.core.tensors.records import Admit, Records

_BUCKETS_PER_KEY = 32  # a collision costs a mispredicted branch in every record
_ROOMY_UP_TO = 1 << 13


class KeyIndex:
    """Keys are (is a feature list, name). Each gets a column of cells, in the order given."""

    def __init__(self, keys: Iterable[tuple[bool, bytes]], lists: bool) -> None:
        self.columns = {key: column for column, key in enumerate(dict.fromkeys(keys))}
        self.lists = lists
        wanted = max(
            min(_BUCKETS_PER_KEY * len(self.columns), _ROOMY_UP_TO), 2 * len(self.columns), 1
        )
        size = 1 << (wanted - 1).bit_length()
        self._buckets = np.full((size, index_kernels.BUCKET_COLUMNS), MISSING, np.int64)
        self._texts = Records.of([name for _, name in self.columns])
        is_list = np.array([is_list for is_list, _ in self.columns], np.int64)
        index_kernels.insert_keys(self._buckets, self._texts.data, self._texts.bounds, is_list)

    def locate(self, records: Records, admit: Admit) -> tuple[Table, Ints, int]:
        """The cells, each record's note, and how many of the notes are BAD."""
        admit(8 * len(records) * len(self.columns))
        cells = np.empty((len(records), len(self.columns)), np.int64)
        notes = np.empty(len(records), np.int64)
        bad = index_kernels.index_records(
            records.data, records.bounds, self._buckets, self._texts.data, self.lists, cells, notes
        )
        return cells, notes, bad


def read_message(record: bytes, lists: bool) -> Any | None:
    """Protobuf's reading, less unknown fields; None if the record is malformed.

    Serialized again, it is in the one form that the kernels always accept.
    """
    try:
        message = (
            protobuf_messages.SequenceExample if lists else protobuf_messages.Example
        ).FromString(record)
    except DecodeError:
        return None
    message.DiscardUnknownFields()
    return message


def malformed(lists: bool) -> DataLoss:
    return DataLoss(f"it is not a well-formed {'SequenceExample' if lists else 'Example'}")


def entries_of(message: Any, is_list: bool) -> dict[bytes, Any]:
    section = message.feature_lists if is_list else message.features
    return {entry.key: entry.value for entry in section.entries}
