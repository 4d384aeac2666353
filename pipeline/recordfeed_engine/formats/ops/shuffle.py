"""TensorFlow's RandomShuffle op, applied to a tensor that arrives in a request."""

import secrets
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from recordfeed_engine.core.errors import InvalidArgument
from recordfeed_engine.core.tensors.literal import tensor_from_lists, tensor_from_object
from recordfeed_engine.core.tensors.records import Admit
from recordfeed_engine.core.tensors.types import Strings, Tensor, dtype_of
from recordfeed_engine.formats.ops import kernels
from recordfeed_engine.options.attr import Context
from recordfeed_engine.options.base import Attr, BoundOptions, Options, Seed, Type


class RandomShuffle(BoundOptions):
    seed: Seed = Field(0, description="With both seeds 0 the shuffle is random.")
    seed2: Seed = 0
    T: Type | None = Field(None, description="The value's type, which a nested list lacks.")


def _read_value(value: Any, context: Context) -> Any:
    is_object = isinstance(value, dict) and "b64" not in value
    return tensor_from_object(value, context.admit) if is_object else value


class ShuffleRequest(Options):
    # Before `value`, which may be a placeholder that the options bind.
    options: RandomShuffle = RandomShuffle.model_construct()
    value: Annotated[Any, Attr("tensor", then=_read_value)] = Field(
        description="A nested list, a tensor as responses spell it, or a TensorProto."
    )


def run_shuffle(body: Any, context: Context, admit: Admit) -> dict[str, Tensor]:
    request = ShuffleRequest.read(body, context)
    value, options = request.value, request.options
    if not isinstance(value, np.ndarray | Strings):
        value = tensor_from_lists(value, options.T)
    if options.T not in (None, dtype_of(value)):
        raise InvalidArgument(
            f"T disagrees with the value, which is {dtype_of(value).name}", option="T"
        )
    if value.size <= 1:
        return {"output": value}
    seeds = options.seed, options.seed2
    admit(
        value.nbytes + 8 * value.shape[0] + (32 * value.size if isinstance(value, Strings) else 0)
    )
    order = np.arange(value.shape[0])
    kernels.shuffle_like_tensorflow(order, *(seeds if any(seeds) else (secrets.randbits(63), 1)))
    return {"output": value[order]}
