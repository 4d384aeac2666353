"""What a `where` expression means, one record at a time, in plain Python."""

import ast
import operator

import numpy as np

OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


class Stored(float):
    """A float feature's value, beside which a number is rounded."""

    def __neg__(self):
        return Stored(-float(self))


def judge(text, record, fingerprint):
    """True, False, or None for a fault. `record` maps names to lists of values."""

    def is_constant(node):
        return not any(isinstance(inner, ast.Name) for inner in ast.walk(node))

    def apply(operation, left, right):
        pair = [value(left), value(right)]
        if None in pair:
            return None
        for side, node in enumerate([left, right]):
            if is_constant(node) and isinstance(pair[1 - side], Stored):
                with np.errstate(over="ignore"):
                    pair[side] = float(np.float32(float(pair[side])))
        return OPERATORS[type(operation)](*pair)

    def within(sought, holder):
        """None if either is missing. Names are taken to have several values, and indexes one."""
        if isinstance(holder, ast.Subscript):
            part, text = value(sought), value(holder)
            return None if None in (part, text) else part in text
        places = range(len(record.get(holder.id) or []))
        items = [ast.Subscript(holder, ast.Constant(place)) for place in places]
        found = any(apply(ast.Eq(), sought, item) for item in items)
        return None if value(sought) is None else found

    def link(left, operation, right):
        if isinstance(operation, ast.Is | ast.IsNot):
            missing = not record.get(left.id) if isinstance(left, ast.Name) else value(left) is None
            return missing == isinstance(operation, ast.Is)
        if isinstance(operation, ast.In | ast.NotIn) and not isinstance(right, ast.List):
            return within(left, right) == isinstance(operation, ast.In)
        if isinstance(operation, ast.In | ast.NotIn):
            found = any(apply(ast.Eq(), left, item) for item in right.elts)
            return value(left) is not None and found == isinstance(operation, ast.In)
        return apply(operation, left, right)

    def value(node):
        match node:
            case ast.Constant(constant):
                return constant.encode() if isinstance(constant, str) else constant
            case ast.Name(name):
                [one] = record.get(name) or [None]
                return Stored(np.float32(one)) if isinstance(one, float) else one
            case ast.Call(ast.Name("len"), [ast.Name(name)]):
                return len(record.get(name) or [])
            case ast.Subscript(ast.Name(name), index):
                values, place = record.get(name) or [], value(index)
                one = values[place] if -len(values) <= place < len(values) else None
                return Stored(np.float32(one)) if isinstance(one, float) else one
            case ast.Call(ast.Name("size"), [operand]):
                return None if (one := value(operand)) is None else len(one)
            case ast.Call(ast.Name("hash"), [operand]):
                if (one := value(operand)) is None:
                    return None
                return fingerprint(one if isinstance(one, bytes) else b"%d" % one)
            case ast.UnaryOp(ast.Not(), operand):
                return not value(operand)
            case ast.UnaryOp(ast.USub(), operand):
                return None if (one := value(operand)) is None else -one
            case ast.BinOp(left, operation, right):
                return apply(operation, left, right)
            case ast.BoolOp(operation, operands):
                return (all if isinstance(operation, ast.And) else any)(map(value, operands))
            case ast.Compare(first, operations, rest):
                return all(map(link, [first, *rest], operations, rest))
        raise NotImplementedError(ast.dump(node))

    try:
        return bool(value(ast.parse(text, mode="eval").body))
    except (ZeroDivisionError, ValueError):  # the second from unpacking several values
        return None
