"""Works out, from the options model, when two requests are for the same stream.

An option counts towards a stream's identity unless this file says why it does not. So a new option
is never left out by mistake: a cursor refuses to resume under another value of it, and ranks that
differ in it do not share their work.
"""

import hashlib
import json
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from pydantic import BaseModel

from recordfeed_engine.core.tensors.dtypes import DType
from recordfeed_engine.core.tensors.types import raw_bytes
from recordfeed_engine.options.sources import MixedSource
from recordfeed_engine.options.stream import StreamOptions
from recordfeed_engine.order.cursor_body import NUMBERED_SETTINGS

# These decide only what one response takes from the steps, and how it shows that.
_OF_ONE_RESPONSE = {
    *("rank", "step_offset", "cursor", "max_batches", "format", "extras", "allow", "edition"),
    *("pad_remainder", "even_remainder", "bindings", "pack.pad"),
}
# The identity holds what these lead to instead: the files that are found, and the stored keys that
# give records their lengths.
_STOOD_IN_FOR = {
    *("file_pattern", "tfds", "compression_type", "snapshot", "snapshot_path", "batched"),
    *("features", "sequence_features", "parse", "pack.eos", "batch_by_length.by", "clips.offsets"),
}
# These cut the sequence of units into steps, or end it. Ranks that share a feed must agree on them,
# but a cursor resumes under other values.
_OF_THE_STEPS = (
    *("batch_size", "world_size", "step_stride", "drop_remainder", "on_error", "max_errors"),
    *("start_epoch", "num_epochs", "on_exhausted"),
)
_NOT_IN_CURSOR = {*_OF_ONE_RESPONSE, *_STOOD_IN_FOR, *_OF_THE_STEPS, "sources", "weight"}
_MOST_VALUES_SPELLED = 1 << 16  # more would take long, and a short form can declare millions


def order_settings(options: StreamOptions) -> dict[str, Any]:
    """Return the options that shape the whole stream's sequence of units, by dotted name."""
    names = [name for name in StreamOptions.model_fields if name not in MixedSource.model_fields]
    settings = dict(_settings(options, names))
    if options.sources:
        return _without_idle(settings, options) | {"sources": True}
    return _without_idle(settings, options) | source_settings(options, None)


def source_settings(options: StreamOptions, source: MixedSource | None) -> dict[str, Any]:
    """Return those that shape one source's own sequence. `options` are as they apply to it."""
    shared = [name for name in MixedSource.model_fields if name in StreamOptions.model_fields]
    settings = dict(_settings(options, shared))
    if source:
        settings |= _settings(source, MixedSource.model_fields.keys() - shared)
    if options.shuffle is not True:
        del settings["file_buffer_size"]
    return settings


def step_settings(options: StreamOptions) -> dict[str, Any]:
    """Return the further options on which ranks must agree to share a feed."""
    weights = [source.weight for source in (options.sources or {}).values()]
    return {name: getattr(options, name) for name in _OF_THE_STEPS} | {"weights": weights}


def fingerprint(options: BaseModel, without: Collection[str] = ()) -> bytes:
    """Return a digest that is equal for options which mean the same, however they were spelled."""
    meant = {name: value for name, value in options if name not in without}
    return hashlib.sha256(json.dumps(meant, default=_spelled_out, sort_keys=True).encode()).digest()


def _settings(
    model: BaseModel, fields: Collection[str], prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    for field in fields:
        name, value = prefix + field, getattr(model, field)
        if name in _NOT_IN_CURSOR or value is None:
            continue
        if isinstance(value, BaseModel):
            yield from _settings(value, type(value).model_fields, f"{name}.")
        # An option that is newer than the cursor's format is left out while it has its default,
        # so that cursors from before it existed still fit.
        elif name in NUMBERED_SETTINGS or value != type(model).model_fields[field].default:
            yield name, getattr(value, "canonical", value)


def _without_idle(settings: dict[str, Any], options: StreamOptions) -> dict[str, Any]:
    """Leave out the settings that have no effect beside the others, so that those may change."""
    idle = set()
    if not options.sources and options.shuffle is not True:
        idle |= {"file_parallelism", "file_shuffle_shift_ratio"}
    if options.pack and options.pack.method == "concat":
        idle |= {"pack.window", "pack.too_long"}
    if not options.sources and options.shuffle is not True:
        idle.add("clips.window")
    # Only the stored order draws nothing at random, alone or cut into rows. Any other setting
    # belongs to a stage that may draw.
    drawless = {"shard_index", "num_shards", "file_random_seed", "pack.length", "pack.method"}
    if not options.sources and not options.shuffle and settings.keys() - idle <= drawless:
        idle.add("file_random_seed")
    return {name: value for name, value in settings.items() if name not in idle}


def _spelled_out(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        if value.size <= _MOST_VALUES_SPELLED:
            return value.tolist()
        return f"{value.dtype} {value.shape} {hashlib.sha256(raw_bytes(value).data).hexdigest()}"
    if isinstance(value, BaseModel):
        return dict(iter(value))  # a model may have a field called `keys`
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, DType):
        return value.name
    return value.canonical if hasattr(value, "canonical") else vars(value)
