"""The one error that the client raises, and its one warning."""

from collections.abc import Mapping
from typing import Any, Self


class Error(Exception):
    """`code` is the server's, such as `data_loss`. `details` may name a file, offset or option."""

    def __init__(
        self, message: str, code: str = "internal", details: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.code = code
        self.details = dict(details or {})

    @classmethod
    def from_json(cls, error: Mapping[str, Any]) -> Self:
        details = {name: value for name, value in error.items() if name not in ("code", "message")}
        return cls(error["message"], error["code"], details)

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


class Warning(UserWarning):
    """Something that the server finds suspect, such as a missing shard. `code` says what."""

    def __init__(self, message: str, code: str = "unknown") -> None:
        super().__init__(message, code)
        self.message = message
        self.code = code

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


def missing_extra(name: str, cause: ImportError) -> ImportError:
    return ImportError(f"{cause}; install recordfeed's extra `{name}`", name=cause.name)
