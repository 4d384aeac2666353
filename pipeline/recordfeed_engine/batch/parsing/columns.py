"""What the parser is asked for, whether by feature specs or by one of TensorFlow's ops."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from recordfeed_engine.batch.decoding.conversion import Conversion
from recordfeed_engine.batch.parsing.protobuf_kernels import BYTES_LIST, FLOAT_LIST, INT64_LIST
from recordfeed_engine.core.tensors.dtypes import FLOAT32, INT64, STRING, DType
from recordfeed_engine.core.tensors.types import Shape, Tensor

KIND_TAGS = {STRING: BYTES_LIST, FLOAT32: FLOAT_LIST, INT64: INT64_LIST}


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
    multiple: int = 1  # rounds up the width of padded output that has no `length`
    splits_dtype: DType = INT64
    no_kind_is_missing: bool = True
    conversion: Conversion | None = None
    row_lengths: tuple[bytes, ...] = ()  # the keys of further ragged levels, outermost first
    shape_key: bytes | None = None  # holds the shapes of raw arrays
    label: str | None = None  # what errors call it, if not by its name

    @cached_property
    def width(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def is_fixed(self) -> bool:
        return self.kind == "dense" and not self.is_list

    @property
    def is_converted(self) -> bool:
        return self.conversion is not None

    @property
    def is_random(self) -> bool:
        """Whether parsing it takes `Records.seeds`."""
        return self.conversion is not None and self.conversion.is_random

    @property
    def output_dtype(self) -> DType:
        return self.conversion.dtype(self.dtype) if self.conversion else self.dtype

    @property
    def output_names(self) -> list[str]:
        """Its own, then those that come with it, such as `image_box`."""
        suffixes = self.conversion.suffixes if self.conversion else []
        return [self.name + suffix for suffix in ("", *suffixes)]

    @cached_property
    def companions(self) -> tuple["Column", ...]:
        """The other stored features that it is built from: its row lengths, then its shapes."""
        keys = [*self.row_lengths, *([] if self.shape_key is None else [self.shape_key])]
        return tuple(Column(self.name, key, INT64, "ragged", self.is_list) for key in keys)

    def flat_names(self) -> list[str]:
        """What its tensors are called in a safetensors message."""
        levels = 1 + self.is_list + len(self.row_lengths)
        parts = {
            "ragged": [f"row_splits:{level}" for level in range(levels)],
            "sparse": ["indices", "dense_shape"],
        }.get(self.kind, [] if self.is_fixed else ["lengths"])
        names = []
        for output in self.output_names:
            values = output if self.is_fixed else f"{output}:values"
            names += [f"{output}:{part}" for part in parts]
            is_string = self.output_dtype is STRING
            names += [f"{values}:sizes", f"{values}:bytes"] if is_string else [values]
        return names
