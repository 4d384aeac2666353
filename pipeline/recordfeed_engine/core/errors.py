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
        """To raise a kept error without tying it to each frame that it passes."""
        return type(self)(self.message, **self.details)

    def at(self, file: str, record: int, offset: int) -> Self:
        """The same, said of one record."""
        message = f"{quoted(file)}, record {record} at offset {offset}: {self.message}"
        return type(self)(message, file=file, record=record, offset=offset, **self.details)

    def within(self, source: str | None) -> Self:
        """The same, said of one of a mix's sources."""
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
    """The failure itself if it is ours; otherwise log it and reveal nothing.

    The result is kept until its turn comes, so it lets go of its frames and their buffers.
    """
    if isinstance(failure, Error):
        failure.__context__ = failure.__cause__ = None
        return failure.with_traceback(None)
    if isinstance(failure, MemoryError):
        return ResourceExhausted("the machine is out of memory; lower file_buffer_size")
    log.error("unexpected failure", exc_info=failure)
    return Internal("an unexpected failure, which the server's log describes")


def quoted(value: object, longest: int = 200) -> str:
    """A user's value for a message: control characters escaped, and not too long."""
    text = repr(value)
    return text if len(text) <= longest else text[:longest] + "..."
