"""The OpenAPI document. Handlers read raw requests, so their schemas are attached from here."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from recordfeed_engine.options.base import ATTR_VALUE_MARK, Options
from recordfeed_server.responses import STATUSES

_REFERENCE = "#/components/schemas/{model}"
_QUERY = "x-query-model"
_models: dict[str, type[Options]] = {}

_STRING, _OBJECT = {"type": "string"}, {"type": "object"}
_SCALAR_KINDS: dict[str, Any] = {
    "s": _STRING | {"description": "Base64, as protobuf writes it, or the text itself."},
    "i": {"type": ["integer", "string"]},
    "f": {"type": ["number", "string"]},
    "b": {"type": "boolean"},
    "type": _STRING | {"examples": ["DT_INT64"]},
    "shape": _OBJECT | {"description": "A TensorShapeProto.", "examples": [{"dim": [{"size": 2}]}]},
    "tensor": _OBJECT
    | {"description": "A TensorProto.", "examples": [{"dtype": "DT_INT64", "int64Val": [7]}]},
    "func": _OBJECT | {"properties": {"name": _STRING, "attr": _OBJECT}},
}
_LIST = {kind: {"type": "array", "items": item} for kind, item in _SCALAR_KINDS.items()}
_ATTR_VALUE = _OBJECT | {
    "description": "TensorFlow's AttrValue as JSON: exactly one kind, which fits the option.",
    "properties": _SCALAR_KINDS | {"list": _OBJECT | {"properties": _LIST}, "placeholder": _STRING},
    "additionalProperties": False,
    "minProperties": 1,
    "maxProperties": 1,
}
_ERROR_FIELDS = {"code": {"enum": list(STATUSES)}, "message": _STRING}
_ERROR = _OBJECT | {
    "properties": {
        "error": _OBJECT | {"properties": _ERROR_FIELDS, "required": list(_ERROR_FIELDS)}
    },
    "required": ["error"],
}


def _reference(name: str) -> dict[str, str]:
    return {"$ref": _REFERENCE.format(model=name)}


def body_of(model: type[Options], *examples: dict[str, Any]) -> dict[str, Any]:
    """For a route's `openapi_extra`."""
    _models[model.__name__] = model
    shown = {f"example {n}": {"value": example} for n, example in enumerate(examples, 1)}
    content = {"schema": _reference(model.__name__), "examples": shown}
    return {"requestBody": {"required": True, "content": {"application/json": content}}}


def query_of(model: type[Options]) -> dict[str, Any]:
    _models[model.__name__] = model
    return {_QUERY: model.__name__}


def _with_attr_values(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_with_attr_values(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if kinds := schema.get(ATTR_VALUE_MARK):
        return _reference("AttrValue") | {"description": f"As AttrValue: {', '.join(kinds)}."}
    return {name: _with_attr_values(value) for name, value in schema.items()}


def _parameters(schema: dict[str, Any]) -> list[dict[str, Any]]:
    """In a query string a scalar is plain, and anything else is text that may hold JSON."""
    parameters = []
    for name, option in schema["properties"].items():
        plain = option
        while "anyOf" in plain:
            plain = plain["anyOf"][0]
        is_scalar = plain.get("type") in ("integer", "number", "boolean", "string")
        parameters.append(
            {
                "name": name,
                "in": "query",
                "required": name in schema.get("required", ()),
                "description": option.get("description", ""),
                "schema": plain if is_scalar and "const" not in plain else _STRING,
            }
        )
    return parameters


def describe(app: FastAPI) -> dict[str, Any]:
    document = get_openapi(
        title=app.title, version=app.version, description=app.description, routes=app.routes
    )
    inputs: Any = [(model, "validation") for model in _models.values()]
    schemas = _with_attr_values(models_json_schema(inputs, ref_template=_REFERENCE)[1]["$defs"])
    document["components"] = {
        "schemas": schemas | {"AttrValue": _ATTR_VALUE, "Error": _ERROR},
        "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
    }
    document["security"] = [{}, {"token": []}]
    failure = {
        "description": "An error.",
        "content": {"application/json": {"schema": _reference("Error")}},
    }
    for path in document["paths"].values():
        for operation in path.values():
            operation["responses"].pop("422", None)
            operation["responses"] |= {"4XX": failure, "5XX": failure}
            if name := operation.pop(_QUERY, None):
                operation.setdefault("parameters", []).extend(_parameters(schemas[name]))
    return document
