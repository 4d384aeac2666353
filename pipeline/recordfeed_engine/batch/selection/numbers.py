"""Python's arithmetic and comparisons, on whole arrays.

Integers never wrap. Each operation runs in int64 or uint64 where the values at hand allow it, and
otherwise on Python's own integers.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from recordfeed_engine.core.tensors.types import Array

OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_EXACT_IN_A_FLOAT = 1 << 53


def array_of(numbers: Sequence[float]) -> Array:
    """Return an array that holds these numbers exactly. They are all integers or all floats."""
    if numbers and isinstance(numbers[0], float):
        return np.array(numbers, np.float64)
    return np.array(numbers, _holding([0, *numbers]))


def to_float32(number: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(float(number)))


def calculate(operation: str, left: Array, right: Array) -> Array:
    """Apply an arithmetic operator. No divisor may be zero."""
    if _is_float(left) or _is_float(right):
        dtype: type = np.float64
    elif operation == "/":  # Python rounds only the quotient, never a large integer before it
        is_exact = max(map(abs, _extremes(left) + _extremes(right))) <= _EXACT_IN_A_FLOAT
        quotients = operator.truediv(*_both_as(np.float64 if is_exact else object, left, right))
        return np.asarray(quotients, np.float64)
    else:
        lefts, rights = _extremes(left), _extremes(right)
        if operation == "%":  # the result lies between zero and the divisor
            results = []
        elif operation == "//":
            results = [-each for each in lefts] if rights[0] < 0 else []
        else:
            results = [OPERATORS[operation](each, other) for each in lefts for other in rights]
        dtype = _holding([*lefts, *rights, *results])
    with np.errstate(all="ignore"):
        result: Array = OPERATORS[operation](*_both_as(dtype, left, right))
    return result


def compare(operation: str, left: Array, right: Array) -> Array:
    with np.errstate(invalid="ignore"):
        result: Array = OPERATORS[operation](*_comparable(left, right))
    return result


def is_among(values: Array, members: Array) -> Array:
    """`members` is sorted, not empty, and holds no NaN."""
    values, members = _comparable(values, members)
    with np.errstate(invalid="ignore"):
        places = members.searchsorted(values).clip(max=len(members) - 1)
        found: Array = members[places] == values
    return found


def _comparable(left: Array, right: Array) -> tuple[Array, Array]:
    integers = [each for side in (left, right) if not _is_float(side) for each in _extremes(side)]
    if not _is_float(left) and not _is_float(right):
        return _both_as(_holding(integers), left, right)
    is_exact = all(abs(each) <= _EXACT_IN_A_FLOAT for each in integers)
    return _both_as(np.float64 if is_exact else object, left, right)


def _both_as(dtype: type, left: Array, right: Array) -> tuple[Array, Array]:
    return left.astype(dtype, copy=False), right.astype(dtype, copy=False)


def _is_float(values: Array) -> bool:
    return values.dtype.kind == "f"


def _extremes(integers: Array) -> tuple[int, int]:
    return (int(integers.min()), int(integers.max())) if len(integers) else (0, 0)


def _holding(integers: Sequence[float]) -> type:
    low, high = min(integers), max(integers)
    if low >= -(1 << 63) and high < 1 << 63:
        return np.int64
    return np.uint64 if low >= 0 and high < 1 << 64 else object
