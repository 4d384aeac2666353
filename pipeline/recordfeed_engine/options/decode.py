"""A feature spec's `decode`: how each string becomes an array or an image."""

import math
from typing import Annotated, get_args

from pydantic import Field, FiniteFloat

from recordfeed_engine.batch.decoding.arrays import MOST_DIMENSIONS, ArrayType
from recordfeed_engine.batch.decoding.conversion import Conversion
from recordfeed_engine.batch.decoding.images import MODES, ImageType
from recordfeed_engine.batch.decoding.inflating import Inflation
from recordfeed_engine.batch.decoding.libjpeg import checked_libjpeg
from recordfeed_engine.batch.decoding.pictures import Mode
from recordfeed_engine.batch.decoding.recipe import Crop, Interpolation, Recipe
from recordfeed_engine.core.errors import InvalidArgument
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.core.tensors.dtypes import STRING
from recordfeed_engine.options.base import (
    Attr,
    Count,
    Dimensions,
    Flag,
    Options,
    Text,
    Type,
    choice,
    integer,
)

_Range = Annotated[tuple[FiniteFloat, FiniteFloat], Attr("list.f", "list.i")]
_Keys = Annotated[str | list[str], Attr("s", "list.s")]
_GEOMETRY_FIELDS = ("size", "crop", "resize", "scale", "ratio", "flip", "view", "box")
_IMAGE_ONLY = (*_GEOMETRY_FIELDS, "interpolation", "draft")
_TOKENIZER_FIELDS = ("tokenizer", "special_tokens")
_LONGEST_SIDE = 1 << 16
_MOST_RATIO = 1000


class DecodeSpec(Options):
    raw: Type | None = Field(None, description="The string is this type's little-endian bytes.")
    tensor: Type | None = Field(None, description="The string is a TensorProto of this type.")
    image: Annotated[Mode, choice(*MODES)] | None = Field(
        None, description="It is an image: `rgb`, `gray`, `rgba`, `gray16`, `float32` or `index`."
    )
    tokenizer: Text | None = Field(
        None, description="It is text, and this `tokenizer.json` under ROOT turns it into ids."
    )
    special_tokens: Flag = Field(True, description="Add the tokenizer's special tokens.")
    inflate: Flag = Field(False, description="It is zlib or gzip, and is inflated first.")
    shape: Dimensions | None = Field(None, description="Of one decoded string; -1 is unknown.")
    shape_key: _Keys | None = Field(
        None, description="The key that holds each raw array's shape, or a key for each dimension."
    )
    pad: Flag = Field(False, description="Pad to the batch's largest, and add `NAME_shape`.")
    size: Dimensions | None = Field(None, description="An image's `[height, width]`, resized.")
    crop: Annotated[Crop, choice(*get_args(Crop))] | None = Field(
        None, description="`center`, `random` or `fit`: what of an image fills `size`."
    )
    resize: Annotated[int, integer(1, _LONGEST_SIDE)] | None = Field(
        None, description="The shorter side before a center crop; by default the least that fits."
    )
    scale: _Range = Field(Recipe.scale, description="A random crop's share of the area.")
    ratio: _Range = Field(Recipe.ratio, description="A random crop's width over its height.")
    interpolation: Annotated[Interpolation, choice(*get_args(Interpolation))] = Field(
        "bilinear", description="`bilinear` or `bicubic`, both antialiased, or `nearest`."
    )
    draft: Flag = Field(False, description="Decode large JPEGs at a reduced scale, for speed.")
    flip: Flag = Field(False, description="Mirror half of the images, left to right.")
    view: Count = Field(0, description="Each number gives other random choices.")
    box: Flag = Field(False, description="Add `NAME_box`: top, left, height, width, flipped.")

    @property
    def shape_keys(self) -> tuple[str, ...]:
        """No key, the one that holds whole shapes, or one key for each dimension."""
        return (self.shape_key,) if isinstance(self.shape_key, str) else tuple(self.shape_key or ())

    def conversion(self, limits: Limits) -> Conversion:
        self._check()
        array, inflation = None, None
        if dtype := self.raw or self.tensor:
            array = ArrayType(dtype, self.shape, self.pad, limits.max_tensor_bytes)
        if self.inflate:
            inflation = Inflation(limits.max_tensor_bytes, "--max-tensor-bytes")
            if self.raw and self.shape is not None and -1 not in self.shape:
                size = math.prod(self.shape) * self.raw.numpy.itemsize
                inflation = Inflation(size, f"the size of {self.raw.name}{list(self.shape)}")
        return Conversion(
            inflation,
            raw=array if self.raw else None,
            tensor=array if self.tensor else None,
            image=self._image(self.image, limits) if self.image else None,
        )

    def _is_set(self, name: str) -> bool:
        return bool(getattr(self, name) != type(self).model_fields[name].default)

    def _check(self) -> None:
        if self.tokenizer is not None:
            others = [name for name in type(self).model_fields if name not in _TOKENIZER_FIELDS]
            if other := next(filter(self._is_set, others), None):
                raise InvalidArgument(f"decode.tokenizer cannot be combined with decode.{other}")
            return
        forms = sum(form is not None for form in (self.raw, self.tensor, self.image))
        shape = self.shape or ()
        knows_shapes = self.image or self.shape_key is not None or (self.tensor and self.pad)
        stray = [name for name in _IMAGE_ONLY if self._is_set(name) and not self.image]
        refuse(
            (not self.special_tokens, "decode.special_tokens needs decode.tokenizer"),
            (
                forms > 1 or not (forms or self.inflate),
                "decode takes exactly one of raw and tensor, or image, tokenizer or inflate alone",
            ),
            (STRING in (self.raw, self.tensor), "decode's raw and tensor take a numeric type"),
            (stray, f"decode.{stray and stray[0]} applies only to an image"),
            (self.shape_key is not None and not self.raw, "decode.shape_key applies only to raw"),
            (
                not forms and (self.pad or self.shape is not None),
                "decode's pad and shape need raw, tensor or image",
            ),
            (
                shape.count(-1) > 1 and not knows_shapes,
                "decode's shape may leave only one size unknown",
            ),
            (
                max(len(shape), len(self.shape_keys)) > MOST_DIMENSIONS,
                f"decode's shape has over {MOST_DIMENSIONS} dimensions",
            ),
            (self.shape_key == [], "decode.shape_key needs at least one key"),
            (
                isinstance(self.shape_key, list)
                and self.shape is not None
                and len(self.shape_key) != len(shape),
                "decode.shape_key needs one key for each dimension of decode.shape",
            ),
        )

    def _image(self, mode: Mode, limits: Limits) -> ImageType:
        size, shape, channels = self.size, self.shape, MODES[mode][1]
        refuse(
            (
                size is not None and (len(size) != 2 or min(size) < 1),
                "decode.size is [height, width], such as [224, 224]",
            ),
            (self.crop and not size, "decode.crop needs decode.size"),
            (self.draft and not size, "decode.draft needs decode.size"),
            (size and shape is not None, "decode takes size or shape: size resizes, shape checks"),
            (
                shape is not None and (shape[2:] not in ((channels,), (-1,)) or 0 in shape),
                f"decode.shape is [height, width, {channels}] for {mode}",
            ),
            (self.resize and self.crop != "center", 'decode.resize needs the crop "center"'),
            (
                (self._is_set("scale") or self._is_set("ratio")) and self.crop != "random",
                'decode.scale and decode.ratio need the crop "random"',
            ),
            (
                not 0 <= self.scale[0] <= self.scale[1] <= _MOST_RATIO or not self.scale[1],
                "decode.scale is [least, most], as shares of the area, such as [0.08, 1]",
            ),
            (
                not 1 / _MOST_RATIO <= self.ratio[0] <= self.ratio[1] <= _MOST_RATIO,
                f"decode.ratio is [least, most], from {1 / _MOST_RATIO} to {_MOST_RATIO}",
            ),
        )
        sides = (size[0], size[1]) if size else None
        recipe = Recipe(sides, self.crop, self.resize, self.scale, self.ratio, self.flip, self.view)
        return ImageType(
            mode=mode,
            recipe=recipe,
            shape=shape and (*shape[:2], channels),
            # Blending two classes would invent a third.
            interpolation="nearest" if mode == "index" else self.interpolation,
            draft=self.draft,
            pad=self.pad,
            box=self.box,
            limits=limits,
            libjpeg=checked_libjpeg(),
        )


def refuse(*problems: tuple[object, str]) -> None:
    """Raise the first problem whose condition holds."""
    for wrong, problem in problems:
        if wrong:
            raise InvalidArgument(problem)
