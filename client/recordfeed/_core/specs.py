"""Feature specs that are inferred once and then kept, so that later passes cannot differ."""

import json
from collections.abc import Mapping
from typing import Any

from recordfeed._core.attempts import Attempts
from recordfeed._core.steps import Plan
from recordfeed._core.wire_json import encode, given_options

_SECTIONS = ("features", "sequence_features")
_ORIGINS = ("file_pattern", "sources", "tfds")
_READING = ("split", "compression_type", "bindings")


def request_of(options: Mapping[str, Any]) -> dict[str, Any] | None:
    """What the options ask to have inferred, as the saved state notes it; None if nothing."""
    request: dict[str, Any] = {
        name: {} if isinstance(specs, Mapping) else json.loads(encode(specs))
        for name, specs in given_options(options, _SECTIONS).items()
    }
    return request if any(request.values()) and given_options(options, _ORIGINS) else None


def answers(specs: Any, saved_request: Any, request: Mapping[str, Any]) -> bool:
    """Whether saved specs are those for this request."""
    if specs is None:
        return False
    if saved_request is not None:
        return bool(saved_request == request)
    # The first release did not note the request. Only names can be checked against its specs.
    wanted = [names.split(",") if isinstance(names, str) else names for names in request.values()]
    names = {str(name) for section in wanted for name in section}
    return names == {"auto"} or names == {name for each in specs.values() for name in each or ()}


def infer(
    attempts: Attempts, options: Mapping[str, Any], saved: Mapping[str, Any] | None
) -> Plan[dict[str, Any]]:
    """A feature that was inferred before keeps its spec."""
    request = given_options(options, _ORIGINS + _READING + _SECTIONS)
    schema = yield from attempts.call("POST", "/v1/schema", request, warn=False)
    kept = {section: (saved or {}).get(section) or {} for section in _SECTIONS}
    return {
        section: {name: kept[section].get(name, spec) for name, spec in schema[section].items()}
        for section in _SECTIONS
    }


def with_specs(options: Mapping[str, Any], specs: Mapping[str, Any]) -> dict[str, Any]:
    def is_declared(section: str) -> bool:
        return isinstance(options.get(section), Mapping) and bool(options[section])

    return {**options, **{name: specs.get(name) for name in _SECTIONS if not is_declared(name)}}
