"""The formats by name."""

from recordfeed_engine.batch.messages.base import Format
from recordfeed_engine.batch.messages.json_format import JsonFormat
from recordfeed_engine.batch.messages.safetensors_format import SafetensorsFormat


def format_named(name: str, compact: bool = False) -> Format:
    """Only `safetensors` has a compact form."""
    return JsonFormat() if name == "json" else SafetensorsFormat(compact)
