"""TensorFlow's protobuf messages, declared here so that no generated code is needed.

Each group lives in a private descriptor pool, so TensorFlow can be imported in the same process.
"""

from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from recordfeed_engine.core.tensors.dtypes import DTYPE_NUMBERS

# What parsing may raise. The second comes from protobuf's pure Python form, which free-threaded
# Python gets, for a string that is not UTF-8.
MALFORMED = (DecodeError, UnicodeDecodeError)

_Field = descriptor_pb2.FieldDescriptorProto


def declare(messages: Mapping[str, str]) -> dict[str, Any]:
    """Classes for proto3 messages, each given as "[repeated|oneof] TYPE NAME NUMBER, ...".

    The enum `DataType` is always available.
    """
    file = descriptor_pb2.FileDescriptorProto(name="private.proto", syntax="proto3")
    enum = file.enum_type.add(name="DataType")
    for label, number in DTYPE_NUMBERS.items():
        enum.value.add(name=label, number=number)
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for declaration in filter(None, fields.split(",")):
            *modifier, kind, field_name, field_number = declaration.split()
            field = message.field.add(name=field_name, number=int(field_number))
            field.label = _Field.LABEL_REPEATED if "repeated" in modifier else _Field.LABEL_OPTIONAL
            if kind[0].isupper():
                field.type_name = f".{kind}"
            else:
                field.type = _Field.Type.Value(f"TYPE_{kind.upper()}")
            if "oneof" in modifier:
                if not message.oneof_decl:
                    message.oneof_decl.add(name="kind")
                field.oneof_index = 0
    declared = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())
    return {
        name: message_factory.GetMessageClass(declared.message_types_by_name[name])
        for name in messages
    }


TENSOR_MESSAGES = {
    "Dim": "int64 size 1, string name 2",
    "TensorShapeProto": "repeated Dim dim 2, bool unknown_rank 3",
    "TensorProto": """DataType dtype 1, TensorShapeProto tensor_shape 2, int32 version_number 3,
        bytes tensor_content 4, repeated float float_val 5, repeated double double_val 6,
        repeated int32 int_val 7, repeated bytes string_val 8, repeated int64 int64_val 10,
        repeated bool bool_val 11, repeated int32 half_val 13, repeated uint32 uint32_val 16,
        repeated uint64 uint64_val 17""",
}

# The maps are spelled as repeated entries, which is the same on the wire. As a real map, an
# entry that holds an unknown field would be dropped whole.
_EXAMPLE_MESSAGES = {
    "BytesList": "repeated bytes value 1",
    "FloatList": "repeated float value 1",
    "Int64List": "repeated int64 value 1",
    "Feature": """oneof BytesList bytes_list 1, oneof FloatList float_list 2,
        oneof Int64List int64_list 3""",
    "FeatureEntry": "bytes key 1, Feature value 2",
    "Features": "repeated FeatureEntry entries 1",
    "FeatureList": "repeated Feature steps 1",
    "FeatureListEntry": "bytes key 1, FeatureList value 2",
    "FeatureLists": "repeated FeatureListEntry entries 1",
    "Example": "Features features 1",
    "SequenceExample": "Features features 1, FeatureLists feature_lists 2",
}

_classes = declare(TENSOR_MESSAGES | _EXAMPLE_MESSAGES)
TensorShapeProto = _classes["TensorShapeProto"]
TensorProto = _classes["TensorProto"]
Example = _classes["Example"]
SequenceExample = _classes["SequenceExample"]
