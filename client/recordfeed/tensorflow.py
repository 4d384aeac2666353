"""A tf.data dataset. Importing this module imports TensorFlow; `import recordfeed` does not."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from recordfeed._batch import Batch
from recordfeed._client import Client
from recordfeed._core.calls import Pattern
from recordfeed._core.wire_json import plain_option
from recordfeed._errors import Error
from recordfeed._look_ahead import marking_last
from recordfeed._parts import Padded, Ragged, Sparse
from recordfeed._stream import Stream

__all__ = ["dataset"]

_EVERY_AXIS = 64


def dataset(
    source: Stream | Client | str | Sequence[str],
    file_pattern: Pattern | None = None,
    **options: Any,
) -> Any:
    """Batches as dicts of tensors, with the options of `Client.stream`.

    Ragged and sparse features become TensorFlow's own kinds, and a padded one a dict of `values`
    and `lengths`. Iterating again gives the next pass, even if the loop left the last one early.
    A `Stream` given as the source moves from one pass to the next, but not within a pass.
    """
    if isinstance(source, Stream):
        if file_pattern is not None or options:
            raise Error("a stream already has its options", "invalid_argument")
        stream = source
    else:
        client = source if isinstance(source, Client) else Client(source)
        stream = client.stream(file_pattern, **options)
    settled = stream._pass_options()
    specs = _specs_in(settled)
    with _twin(stream) as probe:  # a resumed pass may be at its end, so the next is tried too
        first = next(iter(probe), None) or next(iter(probe), None)
    if first is None:
        raise Error("the stream has no batch to take a signature from", "invalid_argument")
    length = _length_of(stream)
    signature = {name: _flat_spec(feature, specs.get(name, {})) for name, feature in first.items()}
    kinds = {name: type(feature) for name, feature in first.items()}

    # Composite tensors are put together inside the graph, which is much quicker than in Python.
    def assemble(parts: dict[str, Any]) -> dict[str, Any]:
        return {name: _composite(kinds[name], part) for name, part in parts.items()}

    flat = tf.data.Dataset.from_generator(_Passes(stream, length), output_signature=signature)
    batches = (flat if length is None else _declaring(flat, length)).map(assemble)
    if any(plain_option(settled, name, 1) > 1 for name in ("world_size", "num_shards")):
        # These batches are already this worker's own, and tf.distribute would shard them again.
        unsharded = tf.data.Options()
        unsharded.experimental_distribute.auto_shard_policy = (
            tf.data.experimental.AutoShardPolicy.OFF
        )
        batches = batches.with_options(unsharded)
    return batches


class _Passes:
    """The generator function that tf.data calls for each iteration."""

    def __init__(self, stream: Stream, length: int | None) -> None:
        self._stream, self._length = stream, length
        # The stream's state when the last iteration began, and how many have begun from it.
        self._state: dict[str, Any] | None = None
        self._tries = 0
        self._first_epoch = 0

    def __call__(self) -> Iterator[dict[str, Any]]:
        stream = self._stream
        self._move_on_if_left_early()
        before = stream.state_dict()
        self._tries = self._tries + 1 if before == self._state else 1
        self._state = before
        with _twin(stream) as own:

            def finish() -> None:
                if stream.state_dict() == before:  # unless it was moved meanwhile
                    stream.load_state_dict(own.state_dict())
                    self._state = None

            for number, (batch, is_last) in enumerate(marking_last(own), 1):
                if number == 1:
                    self._first_epoch = batch.epoch
                if is_last:
                    finish()
                elif number == self._length:
                    raise Error("the files have grown since the dataset was made", "conflict")
                yield _flat(batch)
            finish()

    def _move_on_if_left_early(self) -> None:
        """tf.data reads ahead by an amount that depends on timing, so the batch at which the loop
        stopped is unknown. The next pass begins with a new epoch, on which all workers agree.

        A pass that began at a cursor is tried twice, so that a look at it does not lose its rest.
        """
        stream, state = self._stream, self._stream.state_dict()
        is_resumed = state["cursor"] or stream._options.get("cursor")
        if state != self._state or (is_resumed and self._tries < 2):
            return
        epochs = stream._number("num_epochs", 0)
        stream.set_epoch(state["start_epoch"] + epochs if epochs else self._first_epoch + 1)


def _length_of(stream: Stream) -> int | None:
    try:
        return len(stream)
    except TypeError:
        return None
    except Error as error:
        if error.code != "data_loss":
            raise
        return None  # the pass raises it, after the batches that come before the damage


def _declaring(batches: Any, length: int) -> Any:
    """Keras needs the length to begin a new pass after `steps_per_epoch` that equal it.

    `assert_cardinality` would refuse a resumed pass, which is shorter. Repeating nothing for ever
    counts as endless but ends at once, and the start of what is endless has a known length.
    """
    nothing = batches.take(0).filter(lambda _: False)
    return batches.concatenate(nothing.repeat()).take(length)


def _twin(stream: Stream) -> Stream:
    """tf.data reads ahead, and drops iterators part of the way through. Each gets its own."""
    twin = Stream(stream._servers, stream._options, stream._transport, stream._prefetch)
    twin.load_state_dict(stream.state_dict())
    twin._warned = stream._warned
    return twin


def _specs_in(options: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    return {
        name: spec
        for section in (options.get("features"), options.get("sequence_features"))
        if isinstance(section, Mapping)
        for name, spec in section.items()
        if isinstance(spec, Mapping)
    }


def _flat(batch: Batch) -> dict[str, Any]:
    return {
        name: vars(f) if isinstance(f, Ragged | Sparse | Padded) else f for name, f in batch.items()
    }


def _spec(array: Any, varying: int = 1) -> Any:
    shape = [None if axis < varying else size for axis, size in enumerate(array.shape)]
    return tf.TensorSpec(shape, tf.string if array.dtype == object else array.dtype)


def _flat_spec(feature: Any, spec: Mapping[str, Any]) -> Any:
    decode = spec["decode"] if isinstance(spec.get("decode"), Mapping) else {}
    has_free_shape = decode.get("pad") or (decode.get("image") and not decode.get("size"))
    varying = _EVERY_AXIS if has_free_shape else 1
    if isinstance(feature, Padded):
        values = _spec(feature.values, varying if spec.get("length") else max(varying, 2))
        return {"values": values, "lengths": _spec(feature.lengths)}
    if isinstance(feature, Ragged):
        splits = tuple(map(_spec, feature.row_splits))
        return {"values": _spec(feature.values, varying), "row_splits": splits}
    if isinstance(feature, Sparse):
        return tf.nest.map_structure(_spec, vars(feature)) | {
            "dense_shape": _spec(feature.dense_shape, 0)
        }
    return _spec(feature, varying)


def _composite(kind: type, parts: Any) -> Any:
    if kind is Ragged:
        return tf.RaggedTensor.from_nested_row_splits(
            parts["values"], parts["row_splits"], validate=False
        )
    return tf.SparseTensor(**parts) if kind is Sparse else parts
