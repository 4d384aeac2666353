"""AttrValue JSON to plain values. All ten kinds are read here and nowhere else."""

import base64
import binascii
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from google.protobuf import json_format

from recordfeed_engine.core.errors import InvalidArgument, quoted
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.core.tensors import protobuf_messages
from recordfeed_engine.core.tensors.dtypes import dtype_named
from recordfeed_engine.core.tensors.tensor_proto import shape_from_proto, tensor_from_proto

KINDS = ("s", "i", "f", "b", "type", "shape", "tensor", "list", "placeholder", "func")
_LIST_KINDS = tuple(kind for kind in KINDS if kind not in ("list", "placeholder"))
_LOWERCASE_WORD = re.compile(r"[a-z]+")


@dataclass
class Context:
    """What reading one request's options depends on."""

    limits: Limits
    bindings: Mapping[str, Any] = field(default_factory=dict)
    declared: int = 0

    def admit(self, size: int) -> None:
        self.declared += size
        self.limits.check("max_tensor_bytes", self.declared, "bytes of tensors declared")


@dataclass(frozen=True)
class Func:
    name: str
    attr: dict[str, Any]


def is_attr_value(value: object) -> bool:
    return isinstance(value, dict) and any(kind in value for kind in KINDS)


def resolve(value: Any, context: Context) -> Any:
    """Follow placeholders to the value that they are bound to."""
    seen = set()
    while isinstance(value, dict) and value.keys() == {"placeholder"}:
        name = value["placeholder"]
        if not isinstance(name, str) or name not in context.bindings:
            raise InvalidArgument(f"the placeholder {quoted(name)} is not in bindings")
        if name in seen:
            raise InvalidArgument(f"the placeholder {quoted(name)} is bound to itself")
        seen.add(name)
        value = context.bindings[name]
    return value


def unwrap(value: Any, kinds: Collection[str], context: Context) -> Any:
    """Plain JSON passes through. `kinds` names what fits, a list of strings as `list.s`."""
    value = resolve(value, context)
    if not is_attr_value(value):
        return value
    if len(value) > 1:
        raise InvalidArgument(f"an AttrValue sets exactly one kind, not {quoted(list(value))}")
    [(kind, content)] = value.items()
    if kind == "list":
        if not isinstance(content, dict) or not content.keys() <= set(_LIST_KINDS):
            raise InvalidArgument(f"a list maps one of {', '.join(_LIST_KINDS)} to its items")
        filled = {kind: items for kind, items in content.items() if items != []}
        if len(filled) > 1 or not all(isinstance(items, list) for items in filled.values()):
            raise InvalidArgument("a list holds one JSON array, of exactly one kind")
        for item_kind, items in filled.items():
            _check_kind(f"list.{item_kind}", kinds)
            return [_read(item_kind, item, context) for item in items]
        if any(wanted.startswith("list.") for wanted in kinds):
            return []
    _check_kind(kind, kinds)
    return _read(kind, content, context)


def _check_kind(kind: str, kinds: Collection[str]) -> None:
    if kind not in kinds:
        raise InvalidArgument(f"it takes the AttrValue kind {' or '.join(kinds)}, not {kind}")


def _read(kind: str, content: Any, context: Context) -> Any:
    if kind == "type":
        return dtype_named(content)
    if kind == "shape":
        if isinstance(content, list):
            return content
        return list(shape_from_proto(_message(protobuf_messages.TensorShapeProto, content)))
    if kind == "tensor":
        return tensor_from_proto(_message(protobuf_messages.TensorProto, content), context.admit)
    if kind == "func":
        return func_from(content)
    if kind == "s" and isinstance(content, str):
        return _text(content)
    if kind == "b" and isinstance(content, bool):
        return content
    if kind == "i":
        return whole_number(content)
    if kind == "f" and isinstance(content, str | int | float) and not isinstance(content, bool):
        try:
            return float(content)
        except (ValueError, OverflowError):
            pass
    raise InvalidArgument(f"{quoted(content)} is not a value of the kind {kind}")


def whole_number(value: object) -> int:
    """64, 64.0, "64" and "64.0" are the same; past 2**53 a float has already lost digits."""
    if isinstance(value, str) and (
        match := re.fullmatch(r"\s*([-+]?[0-9]{1,30})(\.0*)?\s*", value)
    ):
        return int(match[1])
    if type(value) is int or (type(value) is float and value.is_integer() and abs(value) <= 2**53):
        return int(value)
    raise InvalidArgument(f"{quoted(value)} is not a whole number")


def func_from(content: Any) -> Func:
    if isinstance(content, dict) and content.keys() <= {"name", "attr"}:
        name, attr = content.get("name"), content.get("attr", {})
        if isinstance(name, str) and isinstance(attr, dict):
            return Func(name, attr)
    raise InvalidArgument('a func is {"name": "...", "attr": {...}}')


def _message(kind: Any, content: Any) -> Any:
    if not isinstance(content, dict):
        raise InvalidArgument(f"a {kind.DESCRIPTOR.name} is a JSON object, not {quoted(content)}")
    # MessageToDict may print empty fields, even those of types that are not supported here.
    filled = {name: value for name, value in content.items() if value not in ([], "")}
    try:
        return json_format.ParseDict(filled, kind())
    except (json_format.ParseError, OverflowError) as error:  # an infinite enum overflows
        raise InvalidArgument(" ".join(str(error).split())[:400]) from None


def _text(typed: str) -> str:
    """Protobuf writes `s` in base64, but people type the text itself."""
    try:
        raw = base64.b64decode(typed.encode(), validate=True)
        decoded = raw.decode()
    except (binascii.Error, UnicodeError):
        return typed
    if base64.b64encode(raw).decode() != typed or not decoded.isprintable():
        return typed
    if _LOWERCASE_WORD.fullmatch(typed) and not _LOWERCASE_WORD.fullmatch(decoded):
        raise InvalidArgument(
            f"the s value {quoted(typed)} could be that text or base64 for {quoted(decoded)}; "
            "give a plain JSON string, which is always literal"
        )
    return decoded
