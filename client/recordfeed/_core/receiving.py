"""One pass of a stream, over as many connections as it takes."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from recordfeed._batch import Batch
from recordfeed._core.attempts import FAILURES, Attempts, warnings_of
from recordfeed._core.safetensors import Decoder
from recordfeed._core.steps import Plan
from recordfeed._core.transports import TRANSPORTS
from recordfeed._core.wire_json import plain_option


def continuing(
    options: Mapping[str, Any], cursor: str, edition: str, delivered: int
) -> dict[str, Any] | None:
    """The options that ask for what follows a batch; None if that was the last one wanted.

    The edition lets the server see that a file was rewritten since, even at the same size.
    """
    limit, stride = plain_option(options, "max_batches", 0), plain_option(options, "step_stride", 1)
    if limit and delivered >= limit:
        return None
    rest = {"step_offset": stride - 1, "max_batches": limit and limit - delivered}
    return {**options, **rest, "cursor": cursor, "_edition": edition}


def receive_pass(
    attempts: Attempts,
    transport: str,
    options: Mapping[str, Any] | None,
    is_enough: Callable[[Batch], bool] | None = None,
) -> Plan[Mapping[str, str]]:
    """Yields each batch and warning, and returns the fields of the end message."""
    decoder = Decoder()
    while options is not None:
        received, cursor, edition = 0, "", ""
        try:
            receive = yield from TRANSPORTS[transport](attempts, options)
            while True:
                message = decoder.decode((yield from receive()))
                if attempts.in_doubt:
                    yield from attempts.succeeded()
                if decoder.warnings:
                    yield from warnings_of(json.loads(decoder.warnings))
                if isinstance(message, Batch):
                    received, cursor, edition = received + 1, message.cursor, message._edition
                    if is_enough and is_enough(message):
                        return {"reason": "max_batches"}
                    yield message
                elif message["type"] == "end":
                    return message
        except FAILURES as failure:
            if not (yield from attempts.recover(failure)):
                raise
        if received:
            options = continuing(options, cursor, edition, received)
    return {"reason": "max_batches"}
