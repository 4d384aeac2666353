"""What the parser is asked for, whether by feature specs or by one of TensorFlow's ops."""

import math
from dataclasses import dataclass
from typing import Literal

from pipeline.parsing.protobuf_kernels import BYTES_LIST, FLOAT_LIST, INT64_LIST
from pipeline.tensors.dtypes import FLOAT32, INT64, STRING, DType
from pipeline.tensors.types import Shape, Tensor

KIND_TAGS = {STRING: BYTES_LIST, FLOAT32: FLOAT_LIST, INT64: INT64_LIST}
# With a spec's own shape and the batch's axes, these stay within numpy's 64.
MOST_DECODED_DIMENSIONS = 16


@dataclass(frozen=True)
class Decode:
    form: Literal["raw", "tensor"]
    dtype: DType
    shape: Shape | None  # None, or a -1 in it, follows most of the batch's values


@dataclass(frozen=True)
class Column:
    name: str
    key: bytes
    dtype: DType
    kind: Literal["dense", "ragged", "sparse", "padded"]
    is_list: bool = False
    shape: Shape = ()  # of one record's value if dense, else of one row or step
    default: Tensor | None = None  # has `shape`
    length: int | None = None
    splits_dtype: DType = INT64
    no_kind_is_missing: bool = True
    decode: Decode | None = None
    cast: DType | None = None
    label: str | None = None  # what errors call it, if not by its name

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def is_fixed(self) -> bool:
        return self.kind == "dense" and not self.is_list

    @property
    def is_converted(self) -> bool:
        return bool(self.decode or self.cast)

    @property
    def is_random(self) -> bool:
        """Whether parsing it takes `Records.seeds`."""
        return False

    def flat_names(self) -> list[str]:
        """What its tensors are called in a safetensors message."""
        if self.is_fixed:
            values, others = self.name, []
        else:
            ragged = [f"row_splits:{level}" for level in range(1 + self.is_list)]
            parts = {"ragged": ragged, "sparse": ["indices", "dense_shape"]}.get(
                self.kind, ["lengths"]
            )
            values, others = f"{self.name}:values", [f"{self.name}:{part}" for part in parts]
        is_string = self.dtype is STRING and not self.decode
        return [*others, *([f"{values}:sizes", f"{values}:bytes"] if is_string else [values])]
