"""The formats by name."""

from collections.abc import Callable

from pipeline.messages.base import Format
from pipeline.messages.json_format import JsonFormat
from pipeline.messages.safetensors_format import SafetensorsFormat

FORMATS: dict[str, Callable[[], Format]] = {"json": JsonFormat, "safetensors": SafetensorsFormat}
