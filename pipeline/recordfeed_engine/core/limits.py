"""Every settable limit. Each is also a flag of `recordfeed serve` and an environment variable."""

from pydantic import BaseModel, ByteSize, Field

from recordfeed_engine.core.errors import TooLarge

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
# The parser packs a position inside one batch into 31 bits.
_MOST_BATCH_BYTES = 2 * GIB - MIB


class Limits(BaseModel):
    memory_limit: ByteSize = Field(
        default=ByteSize(4 * GIB), gt=0, description="Memory for all streams together."
    )
    max_body_bytes: ByteSize = Field(
        default=ByteSize(32 * MIB), gt=0, description="A request body or WebSocket message."
    )
    max_header_bytes: ByteSize = Field(
        default=ByteSize(60 * KIB), gt=0, description="A request's URL and headers together."
    )
    max_json_depth: int = Field(default=64, gt=0, le=200, description="Nesting in a request.")
    max_record_bytes: ByteSize = Field(
        default=ByteSize(GIB), gt=0, le=_MOST_BATCH_BYTES, description="One stored record."
    )
    max_batch_size: int = Field(default=1 << 20, gt=0, description="Records in one batch.")
    max_batch_bytes: ByteSize = Field(
        default=ByteSize(GIB),
        gt=0,
        le=_MOST_BATCH_BYTES,
        description="One batch, before parsing and after.",
    )
    max_tensor_bytes: ByteSize = Field(
        default=ByteSize(64 * MIB),
        gt=0,
        description="Tensors, defaults and padding that a request declares; one inflated string.",
    )
    max_image_pixels: int = Field(
        default=100_000_000, gt=0, description="Pixels in one image that is decoded."
    )
    max_features: int = Field(default=10_000, gt=0, description="Features in one request.")
    max_files: int = Field(default=1_000_000, gt=0, description="Files that one pattern matches.")
    max_inflation: int = Field(
        default=1032,  # the most that deflate can give
        gt=0,
        description="Times its stored size that a file may inflate to.",
    )
    max_streams: int = Field(default=2048, gt=0, description="Streams open at once.")
    stream_idle_seconds: float = Field(
        default=3600, gt=0, description="How long a named stream lives unused."
    )
    max_open_files: int = Field(
        default=64, gt=0, description="Local files open at once; further reads wait their turn."
    )
    data_cache: str | None = Field(
        default=None, description="A folder for plain copies of remote and compressed files."
    )
    data_cache_bytes: ByteSize | None = Field(
        default=None, gt=0, description="Its size. By default, it leaves a tenth of the disk free."
    )

    def check(self, limit: str, amount: int, what: str, **details: object) -> None:
        """Raise TooLarge if `amount` exceeds the field named `limit`. `what` names the amount."""
        if amount > (allowed := getattr(self, limit)):
            flag = limit.replace("_", "-")
            message = f"{what}: {amount:,} is past the limit of {allowed:,} (--{flag})"
            raise TooLarge(message, limit=limit, **details)
