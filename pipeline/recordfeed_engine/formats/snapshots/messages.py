"""The files of a snapshot folder, and the messages in them."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from recordfeed_engine.core.errors import DataLoss
from recordfeed_engine.core.tensors.protobuf_messages import MALFORMED, TENSOR_MESSAGES, declare

METADATA_FILE, SPEC_FILE, SUMMARY_FILE = "snapshot.metadata", "dataset_spec.pb", "recordfeed.json"

_classes = declare(
    TENSOR_MESSAGES
    | {
        "Metadata": """string run_id 2, int64 creation_timestamp 3, int64 version 4,
            repeated DataType dtype 5, int64 num_elements 6, bool finalized 1000""",
        "DistributedMetadata": "bytes element_spec 1, string compression 2",
        "SnapshotRecord": "repeated bytes tensor 1",
        "TensorMetadata": "TensorShapeProto tensor_shape 2, int64 tensor_size_bytes 3",
        "SnapshotTensorMetadata": "repeated TensorMetadata tensor_metadata 1",
        "Variant": "string type_name 1, repeated TensorProto tensors 3",
        "StructuredValue": """oneof Nothing none_value 1, oneof sint64 int64_value 12,
            oneof TensorShapeProto tensor_shape_value 31, oneof DataType tensor_dtype_value 32,
            oneof TensorSpec tensor_spec_value 33, oneof TypeSpec type_spec_value 34,
            oneof Values list_value 51, oneof Values tuple_value 52, oneof Dict dict_value 53,
            oneof NamedTuple named_tuple_value 54""",
        "Nothing": "",
        "Values": "repeated StructuredValue values 1",
        "Pair": "string key 1, StructuredValue value 2",
        "Dict": "repeated Pair fields 1",
        "NamedTuple": "repeated Pair values 2",
        "TensorSpec": "TensorShapeProto shape 2, DataType dtype 3",
        "TypeSpec": """int32 type_spec_class 1, StructuredValue type_state 2,
            string type_spec_class_name 3""",
    }
)
Metadata = _classes["Metadata"]
DistributedMetadata = _classes["DistributedMetadata"]
SnapshotRecord = _classes["SnapshotRecord"]
SnapshotTensorMetadata = _classes["SnapshotTensorMetadata"]
StructuredValue = _classes["StructuredValue"]
Variant = _classes["Variant"]


def parsed(message: Any, data: bytes, what: str) -> Any:
    try:
        return message.FromString(data)
    except MALFORMED:
        raise DataLoss(f"{what} is not well-formed") from None


class TensorSummary(BaseModel):
    """One tensor in `recordfeed.json`. Its shape and size are those of the first batch."""

    dtype: str
    tensor_shape: list[int]
    tensor_size_bytes: int
    total_bytes: int = 0


class Summary(BaseModel):
    """The contents of `recordfeed.json`, a file of our own that TensorFlow ignores."""

    summary_version: Literal[1] = 1
    run_id: str
    version: int
    compression: str
    batches: int = 0
    records: int = 0
    skipped: int = 0
    dropped: int = 0
    stored_bytes: int = 0
    features: dict[str, str] = {}  # each one's kind, in the stream's order
    tensors: dict[str, TensorSummary] = {}
    warnings: list[dict[str, str]] = Field(default=[], exclude_if=lambda warnings: not warnings)
