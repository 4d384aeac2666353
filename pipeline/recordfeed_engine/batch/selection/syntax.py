"""Reads a `where` expression into a small tree. Python's parser reads it; nothing executes it."""

import ast
import re
import threading
import warnings
from dataclasses import dataclass, replace
from itertools import accumulate

from recordfeed_engine.core.errors import InvalidArgument, quoted

MOST_CHARACTERS = 10_000
MOST_DEPTH = 64
MOST_BITS = 256  # of an integer, written or computed

FUNCTIONS = ("len", "size", "rows", "hash")
ARITHMETIC = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Mod: "%",
}
COMPARISONS = {
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
}

_EXAMPLE = 'a condition looks like: fare > 5 and f["image/class"] not in ["a", "b"]'
_ODD_NAME = 'a name with other characters is written f["its/name"]'
_ADVICE: dict[type, str] = {
    ast.Subscript: "an index is one whole number after a feature's name, as in labels[0]",
    ast.Attribute: _ODD_NAME,
    ast.BitAnd: "write and",
    ast.BitOr: "write or",
    ast.Invert: "write not",
    ast.Call: "the functions are len(name), rows(name), size(string) and hash(value)",
}
# Some releases of Python 3.11 count the depth of all threads' parses together.
_ONE_PARSE_AT_A_TIME = threading.Lock()
# Python remarks on such things as an unknown escape, which have no place in the server's log.
warnings.filterwarnings("ignore", module="<where>")

Constant = int | float | bytes


@dataclass(frozen=True)
class Node:
    """One part of an expression.

    `operation` is an operator as Python spells it, one of FUNCTIONS, `feature`, `constant` or
    `index`. `in` is always before a written list; `137 in labels` has the operation `within`.
    """

    operation: str
    operands: tuple["Node", ...]  # for `in`, what is sought and then the list's items
    text: str  # as it was written
    value: Constant = 0  # a constant's value, a feature's key, or an index

    def canonical(self) -> str:
        """Return the one spelling of it. Cursors hold a digest of this, so it never changes."""
        if not self.operands:
            return f"f[{self.value!r}]" if self.operation == "feature" else repr(self.value)
        first, *rest = (operand.canonical() for operand in self.operands)
        match self.operation:
            case function if function in FUNCTIONS:
                return f"{function}({first})"
            case "index":
                return f"{first}[{self.value!r}]"
            case "within" | "not within":
                return f"({first} {self.operation.replace('within', 'in')} {rest[0]})"
            case "in" | "not in":
                return f"({first} {self.operation} [{', '.join(rest)}])"
            case "is None" | "is not None":
                return f"({first} {self.operation})"
        if not rest:
            return f"({self.operation} {first})"
        return "(" + f" {self.operation} ".join([first, *rest]) + ")"


def refusal(part: str, problem: str, **details: object) -> InvalidArgument:
    return InvalidArgument(f"where: {quoted(part)} {problem}", option="where", **details)


def parse(text: str) -> Node:
    if len(text) > MOST_CHARACTERS:
        raise refusal(text, f"has {len(text):,} characters, past the limit of {MOST_CHARACTERS:,}")
    text = re.sub(r"\r\n?", "\n", text.strip())
    if not text:
        raise refusal(text, f"is empty; {_EXAMPLE}")
    source = f"(\n{text}\n)"  # so that it may run over several lines
    try:
        with _ONE_PARSE_AT_A_TIME:
            body = ast.parse(source, "<where>", "eval").body
    except (SyntaxError, ValueError) as error:
        if "too many nested parentheses" in str(error):
            raise _too_deep(text) from None
        raise refusal(_from_fault(text, error), f"is not Python's syntax; {_EXAMPLE}") from None
    except (RecursionError, MemoryError):
        raise _too_deep(text) from None
    if body.lineno == 1:  # it took the added parenthesis for its own
        raise refusal(text, f"is not one expression; {_EXAMPLE}")
    return _Reader(source).node(body, 1)


def _from_fault(text: str, error: Exception) -> str:
    """The rest of the line where Python stopped, or else all of it."""
    lines = text.split("\n")
    if isinstance(error, SyntaxError) and 0 <= (line := (error.lineno or 0) - 2) < len(lines):
        return lines[line][max((error.offset or 1) - 1, 0) :] or text
    return text


def _too_deep(text: str) -> InvalidArgument:
    return refusal(text, f"is nested past the limit of {MOST_DEPTH} levels")


class _Reader:
    def __init__(self, source: str) -> None:
        self._source = source.encode()  # the tree's columns count bytes
        self._lines = [0, 0, *accumulate(len(line) + 1 for line in self._source.split(b"\n"))]

    def node(self, given: ast.expr, depth: int) -> Node:
        text = self._text(given, given)
        if depth > MOST_DEPTH:
            raise _too_deep(text)

        def of(operation: str, *operands: ast.expr) -> Node:
            return Node(operation, tuple(self.node(each, depth + 1) for each in operands), text)

        match given:
            case ast.Constant():
                return Node("constant", (), text, _constant(given.value, text))
            case ast.Name():  # as written, since Python normalises the letters of a name
                return Node("feature", (), text, text.encode())
            case ast.Subscript(ast.Name("f"), ast.Constant(str() | bytes() as key)):
                return Node("feature", (), text, _constant(key, text))
            case ast.Subscript(feature, ast.Constant(int() as index)):
                return replace(of("index", feature), value=_constant(index, text))
            case ast.Subscript(feature, ast.UnaryOp(ast.USub(), ast.Constant(int() as index))):
                return replace(of("index", feature), value=_constant(-index, text))
            case ast.Call(ast.Name(function), [argument], []) if function in FUNCTIONS:
                return of(function, argument)
            case ast.UnaryOp(ast.Not() | ast.USub() as operator, operand):
                return of("not" if isinstance(operator, ast.Not) else "-", operand)
            case ast.UnaryOp(ast.UAdd(), ast.Constant(int() | float()) as number):
                return self.node(number, depth)
            case ast.BinOp(left, operator, right) if type(operator) in ARITHMETIC:
                return of(ARITHMETIC[type(operator)], left, right)
            case ast.BoolOp(operator, operands):
                return of("and" if isinstance(operator, ast.And) else "or", *operands)
            case ast.Compare():
                return self._chain(given, depth)
        advice = _ADVICE.get(type(getattr(given, "op", given)), _EXAMPLE)
        raise refusal(text, f"is not allowed; {advice}")

    def _chain(self, given: ast.Compare, depth: int) -> Node:
        """`a < b < c` is `a < b and b < c`. Each operand is read once, and shared."""
        links, before, left = [], given.left, self._value(given.left, depth)
        for operator, after in zip(given.ops, given.comparators, strict=True):
            text = self._text(before, after) if len(given.ops) > 1 else self._text(given, given)
            is_last = after is given.comparators[-1]
            negated = isinstance(operator, ast.IsNot | ast.NotIn)
            if type(operator) in COMPARISONS:
                right = self._value(after, depth)
                links.append(Node(COMPARISONS[type(operator)], (left, right), text))
                before, left = after, right
            elif isinstance(operator, ast.Is | ast.IsNot):
                if not (is_last and isinstance(after, ast.Constant) and after.value is None):
                    raise refusal(text, "is not allowed; only None follows is, and == compares")
                links.append(Node("is not None" if negated else "is None", (left,), text))
            elif is_last and isinstance(after, ast.List | ast.Tuple | ast.Set):
                items = (self._value(item, depth) for item in after.elts)
                links.append(Node("not in" if negated else "in", (left, *items), text))
            elif is_last and isinstance(after, ast.Name | ast.Subscript):
                operands = left, self._value(after, depth)
                links.append(Node("not within" if negated else "within", operands, text))
            else:
                advice = "a list or a feature follows in, as in x in [1, 2] or 137 in labels"
                raise refusal(text, f"is not allowed; {advice}")
        return links[0] if len(links) == 1 else Node("and", tuple(links), self._text(given, given))

    def _value(self, given: ast.expr, depth: int) -> Node:
        """Read a comparison's operand. One that holds a comparison would double at each level."""
        if any(isinstance(inner, ast.Compare) for inner in ast.walk(given)):
            raise refusal(self._text(given, given), "holds a condition, where a value is needed")
        return self.node(given, depth + 1)

    def _text(self, first: ast.expr, last: ast.expr) -> str:
        start = self._lines[first.lineno] + first.col_offset
        stop = self._lines[last.end_lineno or last.lineno] + (last.end_col_offset or 0)
        return self._source[start:stop].decode(errors="replace")


def _constant(value: object, text: str) -> Constant:
    match value:
        case None:
            raise refusal(text, "follows only is and is not, as in company is None")
        case bool():
            raise refusal(text, f"is not allowed; it is stored as {int(value)}")
        case int() if value.bit_length() > MOST_BITS:
            raise refusal(text, f"is past the limit of {MOST_BITS} bits")
        case int() | float() | bytes():
            return value
        case str() if not re.search("[\ud800-\udfff]", value):
            return value.encode()
    raise refusal(text, "is not a real number or a valid string")
