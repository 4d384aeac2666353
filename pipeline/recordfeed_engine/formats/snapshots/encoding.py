"""Encodes a batch as one stored element. Each is compressed alone, so jobs run in parallel."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import cramjam
from zlib_ng import zlib_ng

from recordfeed_engine.batch.messages.base import admit_beside
from recordfeed_engine.core.errors import InvalidArgument, quoted
from recordfeed_engine.core.limits import KIB
from recordfeed_engine.core.tensors.dtypes import STRING, DType
from recordfeed_engine.core.tensors.protobuf_messages import TensorProto
from recordfeed_engine.core.tensors.records import Admit
from recordfeed_engine.core.tensors.tensor_proto import tensor_fields
from recordfeed_engine.core.tensors.types import (
    Features,
    Padded,
    Ragged,
    Shape,
    Sparse,
    Strings,
    dtype_of,
    kind_of,
    parts_of,
)
from recordfeed_engine.files.reading.framing import frame
from recordfeed_engine.formats.snapshots.kernels import LENGTH
from recordfeed_engine.formats.snapshots.members import VARIANT, Keys, Member, Value, member_of
from recordfeed_engine.formats.snapshots.messages import SnapshotRecord, SnapshotTensorMetadata
from recordfeed_engine.formats.snapshots.variants import variant_fields

# `Dataset.load` refuses a snappy block over 256 KiB. And a gzip member of this size, even one
# of zeros, stays within the default --max-inflation.
_BLOCK = 128 * KIB
_GZIP_LEVEL, _GZIP_WINDOW = 3, 31
# Encoding holds this many copies of a batch at once, and this many more bytes for each string.
_COPIES, _BYTES_PER_STRING = 5, 160


@dataclass(frozen=True)
class Outline:
    """What a batch holds, without its values."""

    members: list[Member]
    kinds: dict[str, str]
    tensors: dict[str, tuple[DType, Shape, int]]  # each with its size in bytes


def outline_of(features: Features) -> Outline:
    members = [member_of(keys, value) for keys, value in _stored_values(features)]
    return Outline(
        [replace(member, shape=member.shape and (-1, *member.shape[1:])) for member in members],
        {name: kind_of(feature) for name, feature in features.items()},
        {
            part: (dtype_of(tensor), tensor.shape, tensor.nbytes)
            for name, feature in features.items()
            for part, tensor in parts_of(name, feature).items()
        },
    )


def encode(features: Features, version: int, compression: str, admit: Admit) -> bytes:
    strings = sum(
        tensor.size
        for name, feature in features.items()
        for tensor in parts_of(name, feature).values()
        if isinstance(tensor, Strings)
    )
    working = _COPIES * features.nbytes + _BYTES_PER_STRING * strings
    admit_beside(admit, working)
    data = _encoded(features, version, compression)
    admit_beside(admit, len(data) - working)
    return data


def _encoded(features: Features, version: int, compression: str) -> bytes:
    tensors = {
        keys: variant_fields(value) if isinstance(value, Ragged | Sparse) else tensor_fields(value)
        for keys, value in _stored_values(features)
    }
    if version == 1 and compression == "SNAPPY":
        return _with_tensor_metadata(tensors)
    protos = (_serialized(tensors.pop(keys)) for keys in list(tensors))  # freeing each in turn
    if version == 1:
        data = _record(SnapshotRecord(tensor=protos).SerializeToString())
    else:
        data = b"".join(map(frame, protos))
    if not compression:
        return data
    blocks = (memoryview(data)[start : start + _BLOCK] for start in range(0, len(data), _BLOCK))
    if compression == "GZIP":
        return b"".join(zlib_ng.compress(block, _GZIP_LEVEL, _GZIP_WINDOW) for block in blocks)
    return b"".join(len(block).to_bytes(4) + block for block in map(_snappy, blocks))


def _stored_values(features: Features) -> Iterator[tuple[Keys, Value]]:
    """Yield values by sorted key, as TensorFlow stores a dict. A padded feature gives two."""
    for name in sorted(features):
        if isinstance(feature := features[name], Padded):
            yield (name, "lengths"), feature.lengths
            yield (name, "values"), feature.values
        else:
            yield (name,), feature


def _with_tensor_metadata(tensors: dict[Keys, dict[str, Any]]) -> bytes:
    metadata, pieces = SnapshotTensorMetadata(), []
    for keys, fields in tensors.items():
        numeric = fields["dtype"] not in (STRING.number, VARIANT)
        pieces.append(fields["tensor_content"] if numeric else _serialized(fields))
        if not pieces[-1]:
            raise InvalidArgument(
                f"{quoted('/'.join(keys))} has no values in one batch, which crashes TensorFlow "
                "in version 1 with SNAPPY; choose version 2 or another compression",
                feature=keys[0],
            )
        shape = fields["tensor_shape"]
        metadata.tensor_metadata.add(tensor_shape=shape, tensor_size_bytes=len(pieces[-1]))
    return _record(metadata.SerializeToString()) + _record(_snappy(b"".join(pieces)))


def _snappy(data: bytes | memoryview) -> bytes:
    return bytes(cramjam.snappy.compress_raw(data))


def _serialized(fields: dict[str, Any]) -> bytes:
    return bytes(TensorProto(**fields).SerializeToString())


def _record(payload: bytes) -> bytes:
    return len(payload).to_bytes(LENGTH, "little") + payload
