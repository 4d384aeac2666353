"""The values in a condition: each is given its type, and a function that computes it."""

import difflib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, cast

import numpy as np

from recordfeed_engine.batch.selection import numbers
from recordfeed_engine.batch.selection.facts import Facts, Key, Values
from recordfeed_engine.batch.selection.strings import PackedSpans, fingerprints
from recordfeed_engine.batch.selection.syntax import ARITHMETIC, MOST_BITS, Constant, Node, refusal
from recordfeed_engine.core.errors import quoted
from recordfeed_engine.core.tensors.dtypes import FLOAT32, INT64, STRING, DType
from recordfeed_engine.core.tensors.types import Array

Kind = Literal["integer", "float", "string"]
_KINDS: dict[DType, Kind] = {INT64: "integer", FLOAT32: "float", STRING: "string"}
_ALWAYS = np.ones(1, bool)


@dataclass(frozen=True)
class Term:
    kind: Kind
    compute: Callable[[Facts, Array], Values]  # given which records reach it
    bits: int = 64  # the most that an integer can need
    constant: Constant | None = None
    is_float_feature: bool = False

    def beside(self, other: "Term") -> "Term":
        """So that `fare == 0.1` holds for a fare that was stored as 0.1."""
        if other.is_float_feature and isinstance(self.constant, int | float):
            return constant(numbers.to_float32(self.constant))
        return self


def constant(value: Constant) -> Term:
    items = PackedSpans.of([value]) if isinstance(value, bytes) else numbers.array_of([value])
    term = Term("string", lambda *_: Values(items, _ALWAYS), constant=value)
    if isinstance(value, int):
        return replace(term, kind="integer", bits=value.bit_length())
    return replace(term, kind="float") if isinstance(value, float) else term


class Terms:
    """Makes terms, and gathers the keys that they read."""

    def __init__(self, stored: Mapping[Key, DType | None]) -> None:
        self._stored = stored
        self.keys: dict[Key, None] = {}

    def of(self, node: Node) -> Term:
        match node.operation, node.operands:
            case "constant", _:
                return constant(node.value)
            case "feature", _:
                return self._feature(node)
            case "len", [Node("feature") as feature]:
                key = self.key(feature)
                return Term("integer", lambda facts, _: Values(facts.counts(key), _ALWAYS))
            case "len", _:
                raise refusal(node.text, "is not allowed; len takes a feature's name")
            case "hash", [operand]:
                return _hash(node, self.of(operand))
            case "-", [operand]:
                term = self.of(operand)
                negated = _arithmetic(node, "*", constant(-1), term)
                return replace(negated, is_float_feature=term.is_float_feature)
            case operation, [left, right] if operation in ARITHMETIC.values():
                return _arithmetic(node, operation, self.of(left), self.of(right))
        raise refusal(node.text, "is a condition, where a value is needed")

    def key(self, feature: Node) -> Key:
        """A feature list gives way to a feature of the same name."""
        name = cast(bytes, feature.value)
        for key in (False, name), (True, name):
            if key in self._stored:
                self.keys[key] = None
                return key
        spelled = name.decode(errors="backslashreplace")
        known = [each.decode(errors="backslashreplace") for _, each in self._stored]
        nearest = difflib.get_close_matches(spelled[:100], known, 1, cutoff=0)
        advice = f"the nearest name is {quoted(nearest[0])}" if nearest else "they have none"
        problem = f"is not a feature of the records sampled; {advice}"
        raise refusal(spelled, problem, feature=spelled[:200])

    def _feature(self, node: Node) -> Term:
        is_list, _ = key = self.key(node)
        if is_list or (dtype := self._stored[key]) is None:
            why = "is a feature list" if is_list else "has no one type in the records sampled"
            raise refusal(node.text, f"{why}, so only len() and is None apply to it")
        return Term(
            _KINDS[dtype],
            lambda facts, reached: facts.values(key, dtype, reached),
            is_float_feature=dtype is FLOAT32,
        )


def _hash(node: Node, term: Term) -> Term:
    if term.kind == "float":
        raise refusal(node.text, "hashes a float; hash takes a string or an integer")

    def compute(facts: Facts, reached: Array) -> Values:
        items, present = term.compute(facts, reached)
        return Values(fingerprints(items), present)

    return Term("integer", compute)


def _arithmetic(node: Node, operation: str, left: Term, right: Term) -> Term:
    if "string" in (left.kind, right.kind):
        raise refusal(node.text, "does arithmetic on a string")
    left, right = left.beside(right), right.beside(left)
    divides = operation in ("//", "%")
    if divides and right.constant == 0:
        raise refusal(node.text, "divides by zero")
    is_whole = left.kind == right.kind == "integer"
    widths = {"*": left.bits + right.bits, "//": left.bits, "%": right.bits}
    bits = widths.get(operation, max(left.bits, right.bits) + 1)
    if is_whole and bits > MOST_BITS:
        raise refusal(node.text, f"could grow past the limit of {MOST_BITS} bits")
    if left.constant is not None and right.constant is not None:
        return constant(numbers.OPERATORS[operation](left.constant, right.constant))

    def compute(facts: Facts, reached: Array) -> Values:
        first, second = left.compute(facts, reached), right.compute(facts, reached)
        present, operand = first.present & second.present, cast(Array, second.items)
        if divides and (is_zero := operand == 0).any():
            facts.fail(reached & present & is_zero, lambda _: refusal(node.text, "divides by zero"))
            operand = np.where(is_zero, 1, operand)
        return Values(numbers.calculate(operation, cast(Array, first.items), operand), present)

    return Term("integer" if is_whole else "float", compute, bits)
