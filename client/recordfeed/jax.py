"""Importing this module imports JAX, and makes batches and their parts pytrees."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import jax

from recordfeed._batch import Batch
from recordfeed._parts import Padded, Parts, Ragged, Sparse

__all__: list[str] = []


@dataclass(frozen=True)
class _Structure:
    """JAX compiles anew when this differs, so only the names of the leaves are compared."""

    names: tuple[str, ...]
    order: tuple[str, ...] = field(compare=False)
    strings: dict[str, Any] = field(compare=False, repr=False)
    attributes: dict[str, Any] = field(compare=False, repr=False)
    shapes: list[Any] = field(compare=False, repr=False)


def _values(feature: Any) -> Any:
    return feature.values if isinstance(feature, Parts) else feature


def _shapes(features: Iterable[Any]) -> list[Any]:
    return [getattr(_values(feature), "shape", None) for feature in features]


def _flatten(batch: Batch) -> tuple[list[tuple[Any, Any]], _Structure]:
    strings = {
        name: feature
        for name, feature in batch.items()
        if getattr(getattr(_values(feature), "dtype", None), "hasobject", False)
    }
    numbers = {name: batch[name] for name in sorted(batch) if name not in strings}
    structure = _Structure(
        tuple(numbers), tuple(batch), strings, dict(vars(batch)), _shapes(numbers.values())
    )
    return [(jax.tree_util.DictKey(name), each) for name, each in numbers.items()], structure


def _unflatten(structure: _Structure, children: Sequence[Any]) -> Batch:
    """Strings and attributes are left out where they could be those of other records.

    A traced function is run once for many batches, and leaves of other shapes are other rows.
    """
    features, batch = dict(zip(structure.names, children, strict=True)), Batch()
    is_traced = any(isinstance(_values(child), jax.core.Tracer) for child in children)
    if not is_traced and _shapes(children) == structure.shapes:
        features |= structure.strings
        vars(batch).update(structure.attributes)
    batch.update((name, features[name]) for name in structure.order if name in features)
    return batch


jax.tree_util.register_pytree_with_keys(Batch, _flatten, _unflatten)
for _kind in (Ragged, Sparse, Padded):
    jax.tree_util.register_dataclass(_kind, [part.name for part in fields(_kind)], [])
