"""The steps that take a feature's stored values to its outputs, all of a batch's at once."""

from dataclasses import dataclass

from recordfeed_engine.batch.decoding.arrays import ArrayType, decode_raw, decode_tensors
from recordfeed_engine.batch.decoding.casting import cast
from recordfeed_engine.batch.decoding.images import ImageType, decode_images
from recordfeed_engine.batch.decoding.inflating import Inflation, inflate
from recordfeed_engine.batch.decoding.lookup import Lookup
from recordfeed_engine.batch.decoding.values import Decoded, Spans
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

    @property
    def is_random(self) -> bool:
        return self.image is not None and self.image.recipe.is_random

    @property
    def keeps_zeros(self) -> bool:
        """Whether padding may be converted like any other value."""
        return not (self.inflation or self.raw or self.tensor or self.image or self.lookup)

    @property
    def suffixes(self) -> list[str]:
        """Of the outputs that it adds."""
        form = self.raw or self.tensor or self.image
        added = {"_shape": form and form.pad, "_box": self.image and self.image.box}
        return [suffix for suffix, wanted in added.items() if wanted]

    def dtype(self, stored: DType) -> DType:
        form = self.raw or self.tensor or self.image
        decoded = form.dtype if form else INT64 if self.lookup else stored
        return self.cast or self.bitcast or decoded

    def apply(
        self, values: Spans | Array, shapes: Table | None, seeds: Ints | None, admit: Admit
    ) -> Decoded:
        """`values` is flat, and `shapes` and `seeds` have a row for each. Raises BadValues."""
        if self.inflation and isinstance(values, Spans):
            values = inflate(values, self.inflation, admit)
        if self.lookup:
            decoded = Decoded(self.lookup.ids(values, admit))
        elif not isinstance(values, Spans):
            decoded = Decoded(values.view(self.bitcast.numpy) if self.bitcast else values)
        elif self.raw:
            decoded = decode_raw(values, self.raw, shapes, admit)
        elif self.tensor:
            decoded = decode_tensors(values, self.tensor, admit)
        elif self.image:
            decoded = decode_images(values, self.image, seeds, admit)
        else:
            decoded = Decoded(values.gathered(admit))
        if self.cast and not isinstance(decoded.values, Strings):
            decoded.values = cast(decoded.values, self.cast, admit)
        return decoded
