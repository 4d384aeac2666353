"""The formats by name."""

from collections.abc import Callable

from recordfeed_engine.batch.messages.base import Format
from recordfeed_engine.batch.messages.json_format import JsonFormat
from recordfeed_engine.batch.messages.safetensors_format import SafetensorsFormat

FORMATS: dict[str, Callable[[], Format]] = {"json": JsonFormat, "safetensors": SafetensorsFormat}
