"""Warnings about a request that probably does not do what its user meant."""

from collections.abc import Collection
from typing import Literal, NotRequired, TypedDict, get_args

from recordfeed_engine.core.errors import InvalidArgument

AllowCode = Literal[
    "missing_shards", "mixed_shards", "mixed_splits", "duplicate_files", "absent_feature"
]
WarningCode = (
    AllowCode
    | Literal[
        "unknown_feature_class",
        "old_listing",
        "no_records",
        "weak_shuffle",
        "misleading_where",
        "invented_labels",
        "damaged_image",
        "over_budget",
        "unused_records",
    ]
)
ALLOW_CODES: tuple[AllowCode, ...] = get_args(AllowCode)


class Notice(TypedDict):
    """One warning, as a message carries it."""

    code: WarningCode
    message: str
    # Set by routes that only inspect data, if streaming it would need this code in `allow`.
    needs_allow: NotRequired[bool]


class Doubts:
    """Turns each suspicious finding, such as a missing shard, into an error or a warning.

    A new stream is refused. A stream that resumes from a cursor goes on with a warning, because a
    stored cursor must always work. A code that is listed in the option `allow` causes neither.
    """

    def __init__(self, allow: Collection[str] = (), only_warn: bool = False) -> None:
        self.allow = allow
        self.only_warn = only_warn
        self.warnings: list[Notice] = []

    def refuse(self, code: WarningCode, message: str, **details: object) -> None:
        """Raise InvalidArgument with these details, or return if the stream may go on."""
        if self.only_warn or code in self.allow:
            self.warn(code, message)
        elif code in ALLOW_CODES:
            message += f'. If this is meant, add "{code}" to the option `allow`'
            raise InvalidArgument(message, allow=code, **details)
        else:
            raise InvalidArgument(message, **details)

    def warn(self, code: WarningCode, message: str) -> None:
        notice = Notice(code=code, message=message)
        if code not in self.allow and notice not in self.warnings:
            self.warnings.append(notice)
