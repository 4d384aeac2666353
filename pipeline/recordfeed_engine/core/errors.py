"""Every failure that a user can be told about. Each subclass of Error is one code on the wire."""

import logging
from typing import Any, ClassVar, Self

log = logging.getLogger("recordfeed")


class Error(Exception):
    code: ClassVar[str]

    def __init__(self, message: str, **details: object) -> None:
        super().__init__(message)
        self.message = message
        self.details = {name: value for name, value in details.items() if value is not None}

    def copy(self) -> Self:
        """Return a fresh copy to raise, so that a stored error never gains a traceback."""
        return type(self)(self.message, **self.details)

    def at(self, file: str, record: int, offset: int) -> Self:
        """Return this error with a record's file, number and offset added."""
        message = f"{quoted(file)}, record {record} at offset {offset}: {self.message}"
        return type(self)(message, file=file, record=record, offset=offset, **self.details)

    def within(self, source: str | None) -> Self:
        """Return this error with the name of a mix's source added, unless it has one."""
        if source is None or "source" in self.details:
            return self
        return type(self)(f"source {quoted(source)}: {self.message}", source=source, **self.details)

    def as_json(self) -> dict[str, Any]:
        return {"code": self.code, "message": self.message, **self.details}


class InvalidArgument(Error):
    code = "invalid_argument"


class Unauthenticated(Error):
    code = "unauthenticated"


class PermissionDenied(Error):
    code = "permission_denied"


class NotFound(Error):
    code = "not_found"


class Conflict(Error):
    code = "conflict"


class TooLarge(Error):
    code = "too_large"


class ResourceExhausted(Error):
    code = "resource_exhausted"


class DataLoss(Error):
    code = "data_loss"


class Internal(Error):
    code = "internal"


class Unavailable(Error):
    code = "unavailable"


def reportable(failure: BaseException) -> Error:
    """Return an Error that a client may see. An unexpected failure is logged and hidden.

    The result may be stored until the stream reaches it. Its traceback is removed, because that
    would keep the frames' buffers alive.
    """
    if isinstance(failure, Error):
        failure.__context__ = failure.__cause__ = None
        return failure.with_traceback(None)
    if isinstance(failure, MemoryError):
        return ResourceExhausted("the machine is out of memory; lower file_buffer_size")
    log.error("unexpected failure", exc_info=failure)
    return Internal("an unexpected failure, which the server's log describes")


def quoted(value: object, longest: int = 200) -> str:
    """Quote a user's value for a message, escaping control characters and shortening it."""
    text = repr(value)
    return text if len(text) <= longest else text[:longest] + "..."
