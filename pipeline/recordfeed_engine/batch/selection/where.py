"""`where`: a condition on stored features, worked out for many records at once.

Each part is computed for all the records, and is told which of them Python would have brought
that far. Only those can be at fault there, so `len(x) == 1 and x > 0` guards as it would in Python.
"""

from collections.abc import Callable, Mapping
from typing import cast

import numpy as np

from recordfeed_engine.batch.parsing.columns import Renames
from recordfeed_engine.batch.parsing.index import KeyIndex
from recordfeed_engine.batch.selection import numbers
from recordfeed_engine.batch.selection.facts import Facts, Key, Lists
from recordfeed_engine.batch.selection.strings import PackedSpans
from recordfeed_engine.batch.selection.syntax import COMPARISONS, Node, parse, refusal
from recordfeed_engine.batch.selection.terms import Stored, Term, Terms, constant
from recordfeed_engine.core.errors import Error
from recordfeed_engine.core.tensors.records import Admit, Records
from recordfeed_engine.core.tensors.types import Array

Test = Callable[[Facts, Array], Array]
"""Given which records reach it, marks those for which it holds."""

_WORKING_BYTES_PER_RECORD = 64


class Where:
    def __init__(self, text: str) -> None:
        self._tree = parse(text)
        self.text = text
        self.canonical = self._tree.canonical()

    def __repr__(self) -> str:
        return f"Where({self.text!r})"

    def bind(self, stored: Mapping[Key, Stored], renames: Renames | None = None) -> "Condition":
        """Check its names and types against what the records store."""
        terms = Terms(stored)
        return Condition(_test(self._tree, terms), terms, renames or {})


class Condition:
    """A `where` that is ready to judge records. Many threads call one at once."""

    def __init__(self, test: Test, terms: Terms, renames: Renames) -> None:
        self._test = test
        renames = {key: renames[key] for _, key in terms.keys if key in renames}
        self._index = KeyIndex(terms.keys, any(is_list for is_list, _ in terms.keys), [renames])
        stored_as = [f"{key!r} is stored as {own!r}" for key, own in sorted(renames.items())]
        self.assumptions = ", ".join([*terms.assumptions, *stored_as])
        """What its meaning rests on beyond its text and types, such as the width of a row."""
        self.misleading = terms.misleading
        """The refusal of a `len` that is likely a mistake. The caller decides whether to raise."""

    def evaluate(self, records: Records, admit: Admit) -> tuple[Array, dict[int, Error]]:
        """Which records are chosen, and the faults of those that cannot be judged, in order."""
        if not len(records):
            return np.zeros(0, bool), {}
        admit(_WORKING_BYTES_PER_RECORD * len(records))
        facts = Facts(self._index, records, admit)
        holds = self._test(facts, ~facts.failed)
        return holds & ~facts.failed, dict(sorted(facts.faults.items()))


def _test(node: Node, terms: Terms) -> Test:
    match node.operation, node.operands:
        case "and", operands:
            return _all([_test(operand, terms) for operand in operands])
        case "or", operands:
            return _not(_all([_not(_test(operand, terms)) for operand in operands]))
        case "not", [operand]:
            return _not(_test(operand, terms))
        case "is not None", [operand]:
            return _is_present(operand, terms)
        case "is None", [operand]:
            return _not(_is_present(operand, terms))
        case "in" | "not in", [sought, *items]:
            return _membership(node, terms.of(sought), [terms.of(item) for item in items], terms)
        case "within" | "not within", [sought, holder]:
            is_text = holder.operation != "feature" or terms.is_one_string(holder)
            terms.assumptions.append("in text" if is_text else "in values")
            if is_text:
                return _in_text(node, terms.of(sought), terms.of(holder))
            return _in_values(node, terms.of(sought), *terms.all_values(holder))
        case operation, [left, right] if operation in COMPARISONS.values():
            first, second = terms.of(left), terms.of(right)
            terms.check_compared(first, second)
            terms.check_compared(second, first)
            return _comparison(node, operation, first, second)
    # A value alone holds unless it is zero, empty or missing. A constant alone is a slip, as in
    # `kind == "a" or "b"`, or a condition that was quoted twice.
    if (term := terms.of(node)).constant is not None:
        raise refusal(node.text, "is a constant, where a condition is needed")
    return _comparison(node, "!=", term, constant(b"" if term.kind == "string" else 0))


def _not(test: Test) -> Test:
    return lambda facts, reached: ~test(facts, reached)


def _all(tests: list[Test]) -> Test:
    def test(facts: Facts, reached: Array) -> Array:
        for each in tests:
            if reached.any():
                reached = reached & each(facts, reached)
        return reached

    return test


def _is_present(node: Node, terms: Terms) -> Test:
    if node.operation == "feature":
        key = terms.key(node)
        return lambda facts, _: facts.counts(key) > 0
    term = terms.of(node)
    return lambda facts, reached: term.compute(facts, reached).present


def _check_alike(node: Node, left: Term, right: Term) -> None:
    if (left.kind == "string") != (right.kind == "string"):
        raise refusal(node.text, "compares a string with a number")


def _comparison(node: Node, operation: str, left: Term, right: Term) -> Test:
    _check_alike(node, left, right)
    left, right = left.beside(right), right.beside(left)

    def test(facts: Facts, reached: Array) -> Array:
        first, second = left.compute(facts, reached), right.compute(facts, reached)
        holds = _compare(operation, first.items, second.items)
        return cast(Array, holds & first.present & second.present)

    return test


def _compare(operation: str, left: Array | PackedSpans, right: Array | PackedSpans) -> Array:
    if isinstance(left, PackedSpans):
        return cast(Array, numbers.OPERATORS[operation](left.order(cast(PackedSpans, right)), 0))
    return numbers.compare(operation, left, cast(Array, right))


def _in_text(node: Node, sought: Term, text: Term) -> Test:
    """`"success" in path`."""
    if text.kind != "string":
        raise refusal(node.text, "looks inside one number; use ==, or leave the index out")
    _check_alike(node, sought, text)

    def test(facts: Facts, reached: Array) -> Array:
        parts, strings = sought.compute(facts, reached), text.compute(facts, reached)
        found = cast(PackedSpans, strings.items).hold(cast(PackedSpans, parts.items))
        return cast(
            Array, parts.present & strings.present & (found == (node.operation == "within"))
        )

    return test


def _in_values(node: Node, sought: Term, held: Term, read: Callable[[Facts, Array], Lists]) -> Test:
    """`137 in labels`. A feature with no values is an empty list, so `not in` holds for it."""
    _check_alike(node, sought, held)
    sought = sought.beside(held)

    def test(facts: Facts, reached: Array) -> Array:
        wanted, present = sought.compute(facts, reached)
        items, splits = read(facts, reached)
        if len(wanted) > 1:  # each record has its own, which is repeated beside each of its values
            owners = np.repeat(np.arange(len(wanted)), np.diff(splits))
            wanted = wanted[np.append(owners, 0)]
        matches_before = np.flatnonzero(_compare("==", items, wanted)).searchsorted(splits)
        found = np.diff(matches_before) > 0
        return cast(Array, present & (found == (node.operation == "within")))

    return test


def _membership(node: Node, sought: Term, items: list[Term], terms: Terms) -> Test:
    for item, written in zip(items, node.operands[1:], strict=True):
        if item.constant is None:
            raise refusal(written.text, "is not a number or a string, which are all a list holds")
        _check_alike(node, sought, item)
        terms.check_compared(sought, item)
    members = [item.beside(sought).constant for item in items]
    strings = PackedSpans.of(sorted(each for each in members if isinstance(each, bytes)))
    integers = sorted(each for each in members if isinstance(each, int))
    floats = sorted(each for each in members if isinstance(each, float) and not np.isnan(each))
    groups = [numbers.array_of(group) for group in (integers, floats) if group]

    def test(facts: Facts, reached: Array) -> Array:
        values, present = sought.compute(facts, reached)
        if isinstance(values, PackedSpans):
            found = values.is_among(strings)
        else:
            found = np.any([numbers.is_among(values, group) for group in groups], axis=0)
        return cast(Array, present & (found if node.operation == "in" else ~found))

    return test
