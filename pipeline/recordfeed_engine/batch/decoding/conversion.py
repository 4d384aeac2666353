"""The steps that take a feature's stored values to its outputs, all of a batch's at once."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from recordfeed_engine.batch.decoding.arrays import (
    ArrayType,
    decode_raw,
    decode_raw_tokens,
    decode_tensors,
)
from recordfeed_engine.batch.decoding.casting import cast
from recordfeed_engine.batch.decoding.images import ImageType, decode_images
from recordfeed_engine.batch.decoding.inflating import Inflation, inflate
from recordfeed_engine.batch.decoding.lookup import Lookup
from recordfeed_engine.batch.decoding.text import TextType, tokenize
from recordfeed_engine.batch.decoding.values import BadValues, Decoded, Spans
from recordfeed_engine.core.native.jit import Ints, Table
from recordfeed_engine.core.tensors.dtypes import INT64, DType
from recordfeed_engine.core.tensors.records import Admit
from recordfeed_engine.core.tensors.types import Array, Strings


@dataclass(frozen=True)
class Conversion:
    """Inflation comes first and `cast` last. At most one of the others is set."""

    inflation: Inflation | None = None
    raw: ArrayType | None = None
    tensor: ArrayType | None = None
    image: ImageType | None = None
    lookup: Lookup | None = None
    bitcast: DType | None = None
    cast: DType | None = None
    text: TextType | None = None
    raw_tokens: DType | None = None  # like `raw`, but each string may hold any number of values

    @property
    def is_random(self) -> bool:
        return self.image is not None and self.image.recipe.is_random

    @property
    def gives_tokens(self) -> bool:
        """Whether each string becomes any number of values, rather than one value or array."""
        return self.text is not None or self.raw_tokens is not None

    @property
    def keeps_zeros(self) -> bool:
        """Whether padding may be converted like any other value."""
        return not (self.inflation or self.raw or self.tensor or self.image or self.lookup)

    @property
    def suffixes(self) -> list[str]:
        """The endings of the outputs that it adds, such as `_box` for `image_box`."""
        form = self.raw or self.tensor or self.image
        added = {"_shape": form and form.pad, "_box": self.image and self.image.box}
        return [suffix for suffix, wanted in added.items() if wanted]

    def dtype(self, stored: DType) -> DType:
        """The type that it delivers, given the stored one."""
        form = self.raw or self.tensor or self.image
        decoded = form.dtype if form else INT64 if self.lookup or self.text else stored
        return self.cast or self.bitcast or self.raw_tokens or decoded

    def as_tokens(self) -> Self:
        """If it decodes raw arrays of one unknown dimension, read their values as tokens."""
        if self.raw and self.raw.shape in (None, (-1,)):
            return replace(self, raw=None, raw_tokens=self.raw.dtype)
        return self

    def apply(
        self,
        values: Spans | Array,
        shapes: Table | None,
        seeds: Ints | None,
        admit: Admit,
        parts: Array | None = None,
    ) -> Decoded:
        """Convert a flat list of values, or raise BadValues.

        For each value, `shapes` has its stored shape, `seeds` its record's seed, and `parts` the
        part of a `join` that it belongs to. Each is given only to a conversion that needs it.
        """
        if self.inflation and isinstance(values, Spans):
            values = inflate(values, self.inflation, admit)
        if self.lookup:
            decoded = Decoded(self.lookup.ids(values, admit))
        elif not isinstance(values, Spans):
            decoded = Decoded(values.view(self.bitcast.numpy) if self.bitcast else values)
        elif self.text:
            assert parts is not None
            decoded = tokenize(values, self.text, parts, admit)
        elif self.raw_tokens:
            decoded = decode_raw_tokens(values, self.raw_tokens, admit)
        elif self.raw:
            decoded = decode_raw(values, self.raw, shapes, admit)
        elif self.tensor:
            decoded = decode_tensors(values, self.tensor, admit)
        elif self.image:
            decoded = decode_images(values, self.image, seeds, admit)
        else:
            decoded = Decoded(values.gathered(admit))
        if self.cast and not isinstance(decoded.values, Strings):
            try:
                decoded.values = cast(decoded.values, self.cast, admit)
            except BadValues as bad:
                raise (bad if decoded.splits is None else _by_string(bad, decoded.splits)) from None
        return decoded


def _by_string(bad_tokens: BadValues, splits: Ints) -> BadValues:
    """Blame each string for the first of its tokens that is bad."""
    tokens = np.flatnonzero(bad_tokens.where)
    bad_before = np.searchsorted(tokens, splits)
    why = bad_tokens.why
    return BadValues(np.diff(bad_before) > 0, lambda at: why(tokens[bad_before[at]]))
