"""A tf.data dataset. Importing this module imports TensorFlow; `import recordfeed` does not."""

from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from recordfeed._batch import Batch, Padded, Ragged, Sparse
from recordfeed._client import Client, Pattern
from recordfeed._errors import Error
from recordfeed._stream import Stream

__all__ = ["dataset"]


def dataset(
    source: Stream | Client | str | Sequence[str],
    file_pattern: Pattern | None = None,
    **options: Any,
) -> Any:
    """Batches as dicts of tensors, with the options of `Client.stream`.

    Ragged and sparse features become TensorFlow's own kinds, and a padded one a dict of `values`
    and `lengths`. Each pass over the dataset is the stream's next pass.
    """
    if isinstance(source, Stream):
        stream = source
    else:
        client = source if isinstance(source, Client) else Client(source)
        stream = client.stream(file_pattern, **options)
    # The signature comes from a look at the first batch, which is then put back.
    state = stream.state_dict()
    first = next(iter(stream), None)
    stream.load_state_dict(state | {"specs": stream.state_dict()["specs"]})
    if first is None:
        raise Error("the stream has no batch to take a signature from", "invalid_argument")
    signature = {name: _flat_spec(feature) for name, feature in first.items()}
    kinds = {name: type(feature) for name, feature in first.items()}

    # Composite tensors are put together inside the graph, which is much quicker than in Python.
    def generate() -> Iterator[dict[str, Any]]:
        return map(_flat, stream)

    def assemble(parts: dict[str, Any]) -> dict[str, Any]:
        return {name: _composite(kinds[name], part) for name, part in parts.items()}

    return tf.data.Dataset.from_generator(generate, output_signature=signature).map(assemble)


def _flat(batch: Batch) -> dict[str, Any]:
    return {
        name: vars(f) if isinstance(f, Ragged | Sparse | Padded) else f for name, f in batch.items()
    }


def _spec(array: Any, varying: int = 1) -> Any:
    shape = [None if axis < varying else size for axis, size in enumerate(array.shape)]
    return tf.TensorSpec(shape, tf.string if array.dtype == object else array.dtype)


def _flat_spec(feature: Any) -> Any:
    if isinstance(feature, Padded):
        return {"values": _spec(feature.values, 2), "lengths": _spec(feature.lengths)}
    if isinstance(feature, Ragged):
        return tf.nest.map_structure(_spec, vars(feature))
    if isinstance(feature, Sparse):
        return tf.nest.map_structure(_spec, vars(feature)) | {
            "dense_shape": _spec(feature.dense_shape, 0)
        }
    return _spec(feature)


def _composite(kind: type, parts: Any) -> Any:
    if kind is Ragged:
        return tf.RaggedTensor.from_nested_row_splits(
            parts["values"], parts["row_splits"], validate=False
        )
    return tf.SparseTensor(**parts) if kind is Sparse else parts
