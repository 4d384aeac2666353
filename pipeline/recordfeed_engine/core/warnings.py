"""What a user should know of a request that still goes ahead."""

from typing import Literal, TypedDict

WarningCode = Literal[
    "missing_shards",
    "mixed_shards",
    "mixed_splits",
    "absent_feature",
    "duplicate_files",
    "unknown_feature_class",
    "old_listing",
    "no_records",
    "weak_shuffle",
]


class Notice(TypedDict):
    """One warning, as a message carries it."""

    code: WarningCode
    message: str
