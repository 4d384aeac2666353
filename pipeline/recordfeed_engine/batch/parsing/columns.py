"""What the parser is asked for, whether by feature specs or by one of TensorFlow's ops."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, TypeAlias

from recordfeed_engine.batch.decoding.conversion import Conversion
from recordfeed_engine.batch.parsing.protobuf_kernels import BYTES_LIST, FLOAT_LIST, INT64_LIST
from recordfeed_engine.core.native.jit import Ints
from recordfeed_engine.core.tensors.dtypes import FLOAT32, INT64, STRING, DType
from recordfeed_engine.core.tensors.types import Shape, Tensor

KIND_TAGS = {STRING: BYTES_LIST, FLOAT32: FLOAT_LIST, INT64: INT64_LIST}
PART_SUFFIX = "_part"

Renames: TypeAlias = Mapping[bytes, bytes | None]
"""A source's `keys`: by the stream's key, the one that the source stores, or None for none."""


@dataclass(frozen=True)
class Column:
    name: str
    key: bytes
    dtype: DType
    kind: Literal["dense", "ragged", "sparse", "padded"]
    is_list: bool = False
    shape: Shape = ()  # of one record's value if dense, else of one row or step
    default: Tensor | None = None  # has `shape`; if `is_assembled`, it is converted already
    length: int | None = None
    multiple: int = 1  # rounds up the width of padded output that has no `length`
    splits_dtype: DType = INT64
    no_kind_is_missing: bool = True
    conversion: Conversion | None = None
    row_lengths: tuple[bytes, ...] = ()  # the keys of further ragged levels, outermost first
    shape_keys: tuple[bytes, ...] = ()  # hold raw arrays' shapes: one key, or one a dimension
    join: tuple[bytes, ...] = ()  # the keys whose values lie end to end; `key` is the first
    examples_only: bool = False  # TensorFlow's ops read another type of message as an empty one
    label: str | None = None  # what errors call it, if not by its name

    @cached_property
    def width(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def is_fixed(self) -> bool:
        return self.kind == "dense" and not self.is_list

    @cached_property
    def is_assembled(self) -> bool:
        """Whether its rows are made after parsing, by joining keys or decoding to tokens."""
        return bool(self.join) or self.gives_tokens

    @property
    def gives_tokens(self) -> bool:
        return self.conversion is not None and self.conversion.gives_tokens

    @property
    def keys(self) -> tuple[bytes, ...]:
        """The stored keys that its values come from."""
        return self.join or (self.key,)

    @cached_property
    def parts(self) -> tuple["Column", ...]:
        """The columns that the kernels read for it: itself, unless it is assembled."""
        if not self.is_assembled:
            return (self,)
        return tuple(Column(self.name, key, self.dtype, "ragged") for key in self.keys)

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
        """Its own name, then those of the outputs that come with it, such as `image_box`."""
        suffixes = self.conversion.suffixes if self.conversion else []
        suffixes += [PART_SUFFIX] if self.join else []
        return [self.name + suffix for suffix in ("", *suffixes)]

    @cached_property
    def companions(self) -> tuple["Column", ...]:
        """The other stored features that it is built from: its row lengths, then its shapes."""
        keys = [*self.row_lengths, *self.shape_keys]
        return tuple(Column(self.name, key, INT64, "ragged", self.is_list) for key in keys)

    def padded_length(self, lengths: Ints) -> int:
        """The length that a batch with rows of these lengths is padded or cut to."""
        if self.length is not None:
            return self.length
        return -(-int(lengths.max(initial=0)) // self.multiple) * self.multiple

    def with_raw_tokens(self) -> "Column":
        """If its strings are raw arrays of one unknown dimension, read them as rows of tokens."""
        if not self.conversion or self.is_list or self.width > 1 or self.companions:
            return self
        if (conversion := self.conversion.as_tokens()) is self.conversion:
            return self
        kind = "padded" if self.kind == "dense" else self.kind
        return replace(self, kind=kind, shape=(), default=None, conversion=conversion)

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
            is_string = self.output_dtype is STRING and output == self.name
            names += [f"{values}:sizes", f"{values}:bytes"] if is_string else [values]
        return names
