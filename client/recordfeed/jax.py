"""Importing this module imports JAX, and makes batches and their parts pytrees.

It also makes every stream take its default `rank` and `world_size` from JAX's processes.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import jax
import numpy as np

from recordfeed._batch import Batch
from recordfeed._core.position import Position
from recordfeed._errors import Error
from recordfeed._parts import Padded, Parts, Ragged, Sparse
from recordfeed._ranks import Place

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


def _check_integers_fit(name: str, feature: Any) -> None:
    """Without x64, JAX keeps the low 32 bits of a 64-bit integer and says nothing."""
    values = _values(feature)
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "iu" or not values.size:
        return
    narrow = jax.dtypes.canonicalize_dtype(values.dtype)
    if narrow == values.dtype or name == "_seed":  # half of a random seed is still one
        return
    limits = np.iinfo(narrow)
    for extreme in (int(values.min()), int(values.max())):
        if not limits.min <= extreme <= limits.max:
            raise Error(
                f"{name!r} holds {extreme}, which JAX would cut to 32 bits: call "
                "jax.config.update('jax_enable_x64', True), or pop that feature from the batch",
                "invalid_argument",
                {"feature": name},
            )


def _flatten(batch: Batch) -> tuple[list[tuple[Any, Any]], _Structure]:
    strings = {
        name: feature
        for name, feature in batch.items()
        if getattr(getattr(_values(feature), "dtype", None), "hasobject", False)
    }
    numbers = {name: batch[name] for name in sorted(batch) if name not in strings}
    for name, feature in numbers.items():
        _check_integers_fit(name, feature)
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


def _find_place() -> Place:
    return Place(jax.process_index(), jax.process_count())


Position._find_place = _find_place
jax.tree_util.register_pytree_with_keys(Batch, _flatten, _unflatten)
for _kind in (Ragged, Sparse, Padded):
    jax.tree_util.register_dataclass(_kind, [part.name for part in fields(_kind)], [])
