"""What to write, and how."""

from typing import Annotated

from pydantic import Field

from recordfeed_engine.options.base import Options, choice, integer
from recordfeed_engine.options.queue import Name
from recordfeed_engine.options.stream import StreamOptions


class Named(Options):
    name: Name = Field(description="Up to 128 letters, digits, `_`, `.` and `-`.")


class WriteOptions(Options):
    options: StreamOptions = Field(description="A stream with `num_epochs` or `max_batches`.")
    compression: Annotated[str, choice("", "GZIP", "SNAPPY")] = Field(
        "", description="`GZIP`, `SNAPPY`, or empty for none."
    )
    version: Annotated[int, integer(1, 2)] = Field(2, description="TensorFlow's file format.")


class SnapshotOptions(WriteOptions, Named):
    pass
