"""Runs a `tokenizer.json` through Hugging Face's `tokenizers` library."""

import json
import os
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from recordfeed_engine.core.errors import InvalidArgument, quoted

ID_BYTES = 4  # the library's ids are uint32


class Tokenizer:
    """Turns text into token ids. Many threads may call one at once, and it releases the GIL.

    The file's own truncation, padding and dropout are turned off, so that a text always gives
    all of its ids, and always the same ones.
    """

    def __init__(self, path: str, contents: bytes, has_own_threads: bool = True) -> None:
        """`path` only names the file in errors.

        Without `has_own_threads`, the library's thread pool is turned off for the whole process.
        """
        self.path = path
        try:
            import tokenizers
        except ImportError:
            message = "a tokenizer needs the `tokenizers` package: install recordfeed[text]"
            raise InvalidArgument(message, file=path) from None
        if not has_own_threads:
            _encode_on_calling_threads(tokenizers)
        try:
            description = json.loads(contents) | {"truncation": None, "padding": None}
            if "dropout" in description["model"]:
                description["model"]["dropout"] = None
            loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(description))
            # Since version 1.0 of the library, a tokenizer is compiled before it can encode.
            self._is_compiled = hasattr(loaded, "compile")
            self._tokenizer = loaded.compile() if self._is_compiled else loaded
        except Exception as error:  # the library raises no narrower class
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:200]
            message = f"{quoted(path)} is not a Hugging Face tokenizer.json: {cause}"
            raise InvalidArgument(message, file=path) from None

    def encode_each(self, texts: Sequence[str], special_tokens: bool) -> list[bytes]:
        """Return each text's ids as uint32 bytes. Raises ValueError if some text has none."""
        tokenizer = self._tokenizer
        encode = tokenizer.encode_batch if self._is_compiled else tokenizer.encode_batch_fast
        try:
            encodings = encode(list(texts), add_special_tokens=special_tokens)
        except Exception as error:  # such as an unknown word, with no token for those
            raise ValueError(str(error)[:200]) from None
        if self._is_compiled:  # so fast that a list of Python ints would double the time
            arrays = (np.from_dlpack(each.ids_dlpack) for each in encodings)
            return [ids.astype(np.uint32).tobytes() for ids in arrays]
        return [array("I", each.ids).tobytes() for each in encodings]


def _encode_on_calling_threads(tokenizers: Any) -> None:
    if hasattr(tokenizers, "set_max_threads"):
        tokenizers.set_max_threads(1)
    else:
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
