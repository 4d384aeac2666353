"""For Hugging Face's transformers, which importing this module imports."""

from recordfeed.huggingface._causal_lm import causal_lm
from recordfeed.huggingface._trainer import Trainer

__all__ = ["Trainer", "causal_lm"]
