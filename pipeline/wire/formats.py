"""The formats by name."""

from collections.abc import Callable

from pipeline.wire.base import Format
from pipeline.wire.json_format import JsonFormat
from pipeline.wire.safetensors_format import SafetensorsFormat

FORMATS: dict[str, Callable[[], Format]] = {"json": JsonFormat, "safetensors": SafetensorsFormat}
