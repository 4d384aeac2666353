"""Loads the files that feature specs name: tokenizers and vocabularies."""

import re
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar

import anyio
import numpy as np

from recordfeed_engine.batch.decoding.text import TextType, TokenCache
from recordfeed_engine.batch.decoding.tokenizer_process import TokenizerProcess
from recordfeed_engine.core.errors import Error, InvalidArgument, NotFound, quoted
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.core.resources import Resources
from recordfeed_engine.core.tensors.dtypes import INT64, DType
from recordfeed_engine.core.tensors.types import Strings, Tensor
from recordfeed_engine.files.storage.base import File, Storage
from recordfeed_engine.files.storage.patterns import clean_path
from recordfeed_engine.options.features import FeatureOptions, FeatureSpec

Loaded = TypeVar("Loaded")
Request = TypeVar("Request", bound=FeatureOptions)

_FILES_KEPT = 8
_TOKEN_CACHES_IN_MEMORY_LIMIT = 16


class SpecFiles:
    """Keeps the last few files that were loaded, for as long as they do not change."""

    def __init__(self, storage: Storage, limits: Limits, resources: Resources) -> None:
        self._storage = storage
        self._limits = limits
        self._resources = resources
        self._loaded: OrderedDict[Hashable, Any] = OrderedDict()
        self._locks = weakref.WeakValueDictionary[Hashable, anyio.Lock]()
        self._token_cache: Callable[[], TokenCache | None] = lambda: None

    async def attach(self, options: Request) -> Request:
        """Return the options with the files that their specs name loaded into those specs."""
        for option in ("features", "sequence_features"):
            if not isinstance(specs := getattr(options, option), dict):
                continue
            attached = {}
            for name, spec in specs.items():
                try:
                    attached[name] = await self._attach(spec)
                except Error as error:
                    message = f"{option} {quoted(name)}: {error.message}"
                    details = error.details | {"option": option, "feature": name}
                    raise type(error)(message, **details) from None
            options = options.model_copy(update={option: attached})
        return options

    async def _attach(self, spec: FeatureSpec) -> FeatureSpec:
        if spec.decode and spec.decode.tokenizer is not None:
            tokenizer = await self._load(spec.decode.tokenizer, "tokenizer", TokenizerProcess)
            return spec.attaching(TextType(tokenizer, spec.decode.special_tokens, self._cache()))
        if spec.vocabulary_file is not None:
            kind, read = f"vocabulary of {spec.dtype.name}", partial(_read_vocabulary, spec.dtype)
            return spec.attaching(await self._load(spec.vocabulary_file, kind, read))
        return spec

    def _cache(self) -> TokenCache:
        """All streams share one cache, which is freed with the last of them."""
        if (cache := self._token_cache()) is None:
            cache = TokenCache(self._limits.memory_limit // _TOKEN_CACHES_IN_MEMORY_LIMIT)
            self._token_cache = weakref.ref(cache)
        return cache

    async def _load(self, given: str, kind: str, read: Callable[[str, bytes], Loaded]) -> Loaded:
        path = clean_path(self._storage, given)
        file = await self._resources.disk.run(self._storage.find, path)
        if not isinstance(file, File):
            hint = "; it is a folder" if file else ""
            raise NotFound(f"there is no file {quoted(path)} under ROOT{hint}", file=path)
        self._limits.check("max_tensor_bytes", file.size, f"bytes in {quoted(path)}", file=path)
        # All ranks ask at once. The first does the loading, and the others find it done.
        async with self._locks.setdefault((file, kind), anyio.Lock()):
            if (file, kind) not in self._loaded:
                contents = bytes(await self._storage.read(file, 0, file.size)) if file.size else b""
                self._loaded[file, kind] = await self._resources.compute.run(read, path, contents)
            loaded: Loaded = self._loaded[file, kind]
            self._loaded.move_to_end((file, kind))
            if len(self._loaded) > _FILES_KEPT:
                self._loaded.popitem(last=False)
            return loaded


def _read_vocabulary(dtype: DType, path: str, contents: bytes) -> Tensor:
    def refusal(problem: str) -> InvalidArgument:
        return InvalidArgument(f"the vocabulary {quoted(path)} {problem}", file=path)

    try:
        text = contents.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise refusal(f"is not UTF-8 text, from its byte {error.start} on") from None
    if not text.strip():
        raise refusal("has no entries")
    line_of_entry: dict[Any, int] = {}
    # Not splitlines, which also cuts at rare separators that real vocabularies have as entries.
    for number, line in enumerate(re.split(r"\r\n?|\n", text.rstrip("\r\n")), 1):
        if not line:
            raise refusal(f"has an empty line {number}, which would shift the ids after it")
        if dtype is not INT64 and line.strip() and line.endswith((" ", "\t")):
            remedy = "remove that or, if it is meant, give the list as `vocabulary`"
            raise refusal(
                f"has white space after {quoted(line.strip())} in line {number}; {remedy}"
            )
        try:
            entry = np.int64(line) if dtype is INT64 else line.encode()
        except (ValueError, OverflowError):
            raise refusal(f"has {quoted(line)} in line {number}, which is no int64") from None
        if (first := line_of_entry.setdefault(entry, number)) != number:
            raise refusal(f"has {quoted(line)} twice, in lines {first} and {number}")
    entries = list(line_of_entry)
    return np.array(entries, np.int64) if dtype is INT64 else Strings.of(entries)
