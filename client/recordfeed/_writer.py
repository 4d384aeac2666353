"""`recordfeed.Writer`. Importing this module imports the engine, from the server's package."""

import os
import warnings
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from recordfeed._arrays import splits_of, to_numpy
from recordfeed._batch import Batch
from recordfeed._errors import Error, Warning
from recordfeed._local import require_server_package
from recordfeed._parts import Padded, Parts, Ragged, Sparse

require_server_package("recordfeed.Writer")

from recordfeed_engine.core import errors  # noqa: E402
from recordfeed_engine.files.writing.from_python import RaggedColumn  # noqa: E402
from recordfeed_engine.files.writing.writer import DEFAULT_SHARD_BYTES, RecordWriter  # noqa: E402

Result = TypeVar("Result")


class Writer:
    """Writes TFRecord shards, named like `PREFIX-00000-of-00004.tfrecord`, in a local folder.

    The shards appear only when the writer closes without an error. Each holds up to `shard_bytes`
    of records, counted before `compression`, which is `gzip` or `zlib`. With `overwrite`, they
    replace any set of the same prefix.
    """

    def __init__(
        self,
        prefix: str | os.PathLike[str],
        shard_bytes: int | str = DEFAULT_SHARD_BYTES,
        compression: str | None = None,
        overwrite: bool = False,
    ) -> None:
        prefix = os.fspath(prefix)
        self._writer = _call(RecordWriter, prefix, shard_bytes, compression, overwrite)
        weakref.finalize(self, _discard_forgotten, self._writer, prefix, os.getpid())
        self.paths: list[Path] = []
        """The shards, once the writer has closed."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure is None:
            self.close()
        else:
            self._writer.discard()

    @property
    def records(self) -> int:
        """How many records have been written."""
        return self._writer.records

    def write(
        self, features: Mapping[str, Any], sequence_features: Mapping[str, Any] | None = None
    ) -> None:
        """Write one Example or, given lists of steps in `sequence_features`, a SequenceExample."""
        _call(self._writer.write, features, sequence_features)

    def write_batch(self, columns: Any) -> None:
        """Write each row of a batch, a dict of arrays or lists, a pyarrow table or a DataFrame."""
        if isinstance(columns, Batch) and "_valid" in columns:
            columns = columns.take(slice(columns.size))  # `pad_remainder` has filled it with copies
            del columns["_valid"]
        if isinstance(columns, Mapping):
            columns = {
                name: _ragged_column(name, values) if isinstance(values, Parts) else values
                for name, values in columns.items()
            }
        _call(self._writer.write_batch, columns)

    def write_record(self, serialized: bytes | bytearray | memoryview) -> None:
        """Write these bytes as one record, whatever they hold."""
        if not isinstance(serialized, bytes | bytearray | memoryview):
            raise Error(f"a record is bytes, not {type(serialized).__name__}", "invalid_argument")
        _call(self._writer.write_record, bytes(serialized))

    def close(self) -> None:
        """Make the shards appear. A `with` block does this as it ends."""
        if not self.paths:
            self.paths = _call(self._writer.close)


def _call(function: Callable[..., Result], *arguments: Any) -> Result:
    """Raise the engine's errors as the client's, which is the one class that a user catches."""
    try:
        return function(*arguments)
    except errors.Error as error:
        raise Error.from_json(error.as_json()) from None


def _discard_forgotten(writer: RecordWriter, prefix: str, process: int) -> None:
    if writer.is_open and os.getpid() == process:
        writer.discard()
        message = f"the writer of {prefix!r} was never closed, so it has written nothing"
        warnings.warn(Warning(message, "never_closed"), stacklevel=1)


def _ragged_column(name: str, feature: Parts) -> RaggedColumn:
    """Give the feature's real values, without any padding."""
    values = to_numpy(feature.values)
    if isinstance(feature, Ragged):
        return RaggedColumn(values, [to_numpy(splits) for splits in feature.row_splits])
    if isinstance(feature, Padded):
        lengths = to_numpy(feature.lengths)
        is_real = np.arange(values.shape[1]) < lengths[:, None]
        return RaggedColumn(values[is_real], [splits_of(lengths)])
    assert isinstance(feature, Sparse)
    if len(feature.dense_shape) != 2:
        message = f"the feature {name!r} has steps; give it to `write` in `sequence_features`"
        raise Error(message, "invalid_argument", {"feature": name})
    rows, count = to_numpy(feature.indices)[:, 0], int(feature.dense_shape[0])
    return RaggedColumn(values, [splits_of(np.bincount(rows, minlength=count))])
