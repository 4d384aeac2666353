"""The values in a condition: each is given its type, and a function that computes it."""

import difflib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, cast

import numpy as np

from recordfeed_engine.batch.selection import numbers
from recordfeed_engine.batch.selection.facts import Facts, Key, Lists, Values
from recordfeed_engine.batch.selection.strings import PackedSpans, fingerprints
from recordfeed_engine.batch.selection.syntax import ARITHMETIC, MOST_BITS, Constant, Node, refusal
from recordfeed_engine.core.errors import InvalidArgument, quoted
from recordfeed_engine.core.tensors.dtypes import FLOAT32, INT64, STRING, DType
from recordfeed_engine.core.tensors.types import Array

Kind = Literal["integer", "float", "string"]
_KINDS: dict[DType, Kind] = {INT64: "integer", FLOAT32: "float", STRING: "string"}
_ALWAYS = np.ones(1, bool)


class Stored(NamedTuple):
    """What is known of one stored key before any record is judged."""

    dtype: DType | None  # None if the sampled records have no one type for it
    most_values: int  # in one sampled record
    row_width: int | None = None  # the values in one of its rows, if a shape is declared


@dataclass(frozen=True)
class Term:
    kind: Kind
    compute: Callable[[Facts, Array], Values]  # given which records reach it
    bits: int = 64  # the most that an integer can need
    constant: Constant | None = None
    is_float_feature: bool = False
    # The `len()` calls that it is computed from, if all of them count a string that has one value.
    string_counts: tuple[Node, ...] = ()

    def beside(self, other: "Term") -> "Term":
        """Round a constant beside a float feature, so that `fare == 0.1` finds a stored 0.1."""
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
    """Makes the terms of one condition, and notes what they read and assume."""

    def __init__(self, stored: Mapping[Key, Stored]) -> None:
        self._stored = stored
        self.keys: dict[Key, None] = {}
        self.assumptions: list[str] = []  # what the meaning rests on, beyond the text and types
        self.misleading: InvalidArgument | None = None  # the first `len` that is likely a mistake

    def of(self, node: Node) -> Term:
        match node.operation, node.operands:
            case "constant", _:
                return constant(node.value)
            case "feature", _:
                return self._feature(node)
            case "len", [Node("feature") as feature]:
                return self._len(node, feature)
            case "rows", [Node("feature") as feature]:
                return self._rows(node, feature)
            case "index", [Node("feature") as feature]:
                return self._index(feature, cast(int, node.value))
            case "len" | "rows", _:
                advice = f"{node.operation} takes a feature's name, and size takes any string"
                raise refusal(node.text, f"is not allowed; {advice}")
            case "index", _:
                raise refusal(node.text, "is not allowed; an index follows a feature's name")
            case "size", [operand]:
                return _size(node, self.of(operand))
            case "hash", [operand]:
                return _hash(node, self.of(operand))
            case "-", [operand]:
                term = self.of(operand)
                negated = _arithmetic(node, "*", constant(-1), term)
                return replace(negated, is_float_feature=term.is_float_feature)
            case "/", _ if any(name == node.text.encode() for _, name in self._stored):
                raise refusal(node.text, f'would divide; the feature is written f["{node.text}"]')
            case operation, [left, right] if operation in ARITHMETIC.values():
                return _arithmetic(node, operation, self.of(left), self.of(right))
        raise refusal(node.text, "is a condition, where a value is needed")

    def key(self, feature: Node) -> Key:
        """Return the stored key of this name. A feature is preferred to a feature list."""
        name = cast(bytes, feature.value)
        for key in (False, name), (True, name):
            if key in self._stored:
                self.keys[key] = None
                return key
        spelled = name.decode(errors="backslashreplace")
        known = [each.decode(errors="backslashreplace") for _, each in self._stored]
        nearest = difflib.get_close_matches(spelled[:100], known, 1, cutoff=0)
        advice = f"the nearest name is {quoted(nearest[0])}" if nearest else "they have none"
        if longer := [each for each in known if each.startswith(f"{spelled}/")]:
            advice = f"a name with a slash is written f[{quoted(longer[0])}]"
        problem = f"is not a feature of the records sampled; {advice}"
        raise refusal(spelled, problem, feature=spelled[:200])

    def is_one_string(self, feature: Node) -> bool:
        """Whether no sampled record has anything but a single string under this name."""
        is_list, _ = key = self.key(feature)
        dtype, most_values, _ = self._stored[key]
        return dtype is STRING and most_values <= 1 and not is_list

    def all_values(self, feature: Node) -> tuple[Term, Callable[[Facts, Array], Lists]]:
        """Return a term with the type of a feature's values, and a function that reads them all."""
        key, dtype = self.key(feature), self._dtype(feature)
        term = Term(
            _KINDS[dtype],
            lambda facts, reached: facts.values(key, dtype, reached),
            is_float_feature=dtype is FLOAT32,
        )
        return term, lambda facts, reached: facts.lists(key, dtype, reached)

    def check_compared(self, term: Term, other: Term) -> None:
        """Note `len(text) < 200`, which holds for every record, since `len` counts strings."""
        counts, number = term.string_counts, other.constant
        if counts and isinstance(number, int | float) and number > len(counts):
            advice = f"size({counts[0].operands[0].text}) gives the string's bytes"
            self._mislead(counts[0], f"counts values, and is never more than 1 here; {advice}")

    def _mislead(self, node: Node, problem: str) -> None:
        self.misleading = self.misleading or refusal(node.text, problem)

    def _dtype(self, feature: Node) -> DType:
        if (dtype := self._stored[self.key(feature)].dtype) is None:
            problem = (
                "has no one type in the records sampled, so only len() and is None apply to it"
            )
            raise refusal(feature.text, problem)
        return dtype

    def _feature(self, node: Node) -> Term:
        is_list, _ = self.key(node)
        if is_list:
            advice = f"take one of its values, as in {node.text}[0], or use len() or in"
            raise refusal(node.text, f"is a feature list; {advice}")
        return self.all_values(node)[0]

    def _len(self, node: Node, feature: Node) -> Term:
        is_list, _ = key = self.key(feature)
        if (width := self._stored[key].row_width or 1) > 1 and not is_list:
            advice = f"rows({feature.text}) counts its rows"
            self._mislead(node, f"counts values, of which each row has {width:,}; {advice}")
        return Term(
            "integer",
            lambda facts, _: Values(facts.counts(key), _ALWAYS),
            string_counts=(node,) if self.is_one_string(feature) else (),
        )

    def _rows(self, node: Node, feature: Node) -> Term:
        is_list, _ = key = self.key(feature)
        if not (width := 1 if is_list else self._stored[key].row_width):
            advice = "give its spec in features a shape, or count its values with len()"
            raise refusal(node.text, f"needs the shape of a row, and none is declared; {advice}")
        self.assumptions.append(f"rows of {width}")

        def compute(facts: Facts, reached: Array) -> Values:
            counts = facts.counts(key)
            facts.fail(
                reached & (counts % width != 0),
                lambda at: refusal(
                    node.text, f"finds {counts[at]:,} values, not rows of {width:,}"
                ),
            )
            return Values(counts // width, _ALWAYS)

        return Term("integer", compute)

    def _index(self, feature: Node, index: int) -> Term:
        term, read = self.all_values(feature)
        index = max(min(index, 1 << 40), -1 << 40)  # beyond any record's ends, and within int64

        def compute(facts: Facts, reached: Array) -> Values:
            items, splits = read(facts, reached)
            starts, stops = splits[:-1], splits[1:]
            places = (stops if index < 0 else starts) + index
            present = (starts <= places) & (places < stops)
            return Values(items[np.where(present, places, splits[-1])], present)

        return replace(term, compute=compute)


def _size(node: Node, term: Term) -> Term:
    if term.kind != "string":
        raise refusal(node.text, "is not allowed; size takes a string, and len counts values")

    def compute(facts: Facts, reached: Array) -> Values:
        items, present = term.compute(facts, reached)
        return Values(cast(PackedSpans, items).sizes, present)

    return Term("integer", compute)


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
    divides = operation in ("/", "//", "%")
    if divides and right.constant == 0:
        raise refusal(node.text, "divides by zero")
    is_whole = left.kind == right.kind == "integer" and operation != "/"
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

    only_counts = all(each.string_counts or each.constant is not None for each in (left, right))
    string_counts = left.string_counts + right.string_counts if only_counts else ()
    return Term("integer" if is_whole else "float", compute, bits, string_counts=string_counts)
