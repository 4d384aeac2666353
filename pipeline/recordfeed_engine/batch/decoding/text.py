"""`decode.tokenizer`: from a batch's stored strings to token ids."""

import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from recordfeed_engine.batch.decoding.tokenizer import ID_BYTES
from recordfeed_engine.batch.decoding.tokenizer_process import TokenizerProcess
from recordfeed_engine.batch.decoding.values import BadValues, Decoded, Spans
from recordfeed_engine.core.limits import KIB
from recordfeed_engine.core.native.jit import Ints
from recordfeed_engine.core.tensors.records import Admit
from recordfeed_engine.core.tensors.types import Array, splits_of
from recordfeed_engine.core.workers import share

_TEXT_BYTES_PER_CALL = 32 * KIB  # so that one batch can keep several threads busy
_WORKING_BYTES_PER_TEXT_BYTE = 100  # what the library needs while it encodes one text
_BYTES_PER_CACHE_ENTRY = 250  # Python's own, beside the text and its ids

_Request = tuple[str, bool, bytes]
"""A tokenizer's digest, whether special tokens are added, and the text."""


class TokenCache:
    """Keeps the ids of the texts that were tokenized last, up to `capacity` bytes.

    Packing needs a record's length when the record is read, and its ids much later, when it has
    left the shuffle buffer. With this cache between the two, the text is tokenized only once.
    """

    def __init__(self, capacity: int) -> None:
        self._free = capacity
        self._ids: OrderedDict[_Request, bytes] = OrderedDict()
        self._lock = threading.Lock()

    def find(self, requests: Sequence[_Request]) -> list[bytes | None]:
        with self._lock:
            return list(map(self._ids.get, requests))

    def keep(self, encoded: Mapping[_Request, bytes]) -> None:
        with self._lock:
            for request, ids in encoded.items():
                if request not in self._ids:
                    self._ids[request] = ids
                    self._free -= _entry_bytes(request, ids)
            while self._free < 0:
                self._free += _entry_bytes(*self._ids.popitem(last=False))


def _entry_bytes(request: _Request, ids: bytes) -> int:
    return _BYTES_PER_CACHE_ENTRY + len(request[2]) + len(ids)


@dataclass(frozen=True)
class TextType:
    tokenizer: TokenizerProcess
    special_tokens: bool
    cache: TokenCache


def tokenize(texts: Spans, wanted: TextType, parts: Array, admit: Admit) -> Decoded:
    """`parts` gives each text's part of a `join`. Only part 1 gets special tokens."""
    working_bytes = int(
        2 * texts.sizes.sum() + _WORKING_BYTES_PER_TEXT_BYTE * texts.sizes.max(initial=0)
    )
    admit(working_bytes)
    data, digest = texts.data.data, wanted.tokenizer.digest
    special = ((parts == 1) & wanted.special_tokens).tolist()
    requests = [
        (digest, adds_special, data[start : start + size].tobytes())
        for adds_special, start, size in zip(
            special, texts.starts.tolist(), texts.sizes.tolist(), strict=True
        )
    ]
    cached = wanted.cache.find(requests)
    encoder = _Encoder(wanted.tokenizer)
    encoder.encode([each for each, ids in zip(requests, cached, strict=True) if ids is None])
    wanted.cache.keep(encoder.ids)
    if problems := encoder.problems:
        is_bad = np.array([request in problems for request in requests])
        raise BadValues(is_bad, lambda at: problems[requests[at]])
    packed = [
        encoder.ids[each] if ids is None else ids
        for each, ids in zip(requests, cached, strict=True)
    ]
    admit(8 * sum(map(len, packed)) // ID_BYTES - working_bytes)
    ids, splits = unpack_ids(packed)
    return Decoded(ids, splits=splits)


def unpack_ids(packed: Sequence[bytes]) -> tuple[Ints, Ints]:
    """Turn what `encode_each` returns into int64 ids end to end, and the splits between texts."""
    sizes = np.fromiter(map(len, packed), np.int64, len(packed))
    return np.frombuffer(b"".join(packed), np.uint32).astype(np.int64), splits_of(sizes // ID_BYTES)


class _Encoder:
    """Encodes one batch's texts on all free threads. Each text gets either ids or a problem."""

    def __init__(self, tokenizer: TokenizerProcess) -> None:
        self._tokenizer = tokenizer
        self.ids: dict[_Request, bytes] = {}
        self.problems: dict[_Request, str] = {}

    def encode(self, requests: Sequence[_Request]) -> None:
        calls: list[list[_Request]] = []
        for adds_special in (True, False):
            room = 0
            for request in requests:
                if request[1] is adds_special:
                    if room <= 0:
                        calls.append([])
                        room = _TEXT_BYTES_PER_CALL
                    calls[-1].append(request)
                    room -= len(request[2])
        share(lambda number: self._encode_together(calls[number]), len(calls))

    def _encode_together(self, requests: list[_Request]) -> None:
        try:
            texts = [text.decode() for _, _, text in requests]
            encoded = self._tokenizer.encode_each(texts, special_tokens=requests[0][1])
            self.ids.update(dict(zip(requests, encoded, strict=True)))
        except ValueError as error:
            if len(requests) > 1:  # find out which of them are at fault
                for request in requests:
                    self._encode_together([request])
            elif isinstance(error, UnicodeDecodeError):
                self.problems[requests[0]] = f"is not UTF-8 text, from its byte {error.start} on"
            else:
                self.problems[requests[0]] = f"cannot be tokenized: {error}"
