"""Looks at the first bytes of files whose names leave it open whether they are data."""

import posixpath
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from recordfeed_engine.core.errors import InvalidArgument
from recordfeed_engine.core.limits import MIB
from recordfeed_engine.core.tasks import all_of
from recordfeed_engine.core.workers import Pool
from recordfeed_engine.files.reading.decoder import holds_records, identify
from recordfeed_engine.files.reading.items import HEAD_BYTES
from recordfeed_engine.files.reading.kernels import HEADER
from recordfeed_engine.files.storage.base import File, Storage
from recordfeed_engine.files.storage.names import is_side_name

_HEADS_AT_ONCE = 32
_LONG_HEAD_BYTES = MIB  # bzip2 gives nothing until it has a whole block


class Verdict(NamedTuple):
    is_data: bool = False
    instead: str | None = None  # what it is, if that is known


async def judge_heads(storage: Storage, files: Iterable[File], disk: Pool) -> dict[File, Verdict]:
    verdicts = dict.fromkeys(files, Verdict())

    async def judge(file: File) -> None:
        verdicts[file] = await _judge(storage, file, disk)

    await all_of((partial(judge, file) for file in verdicts if file.size >= HEADER), _HEADS_AT_ONCE)
    return verdicts


async def _judge(storage: Storage, file: File, disk: Pool) -> Verdict:
    head = await storage.read(file, 0, min(file.size, HEAD_BYTES))
    holds = holds_records(head)
    if holds is None and file.size > HEAD_BYTES:
        longer = await storage.read(file, 0, min(file.size, _LONG_HEAD_BYTES))
        holds = await disk.run(holds_records, longer)
    if holds:
        return Verdict(True)
    foreign = identify(file.path, head)
    # Such as `_0.xz`. Counted as data, it gives an error that names its codec.
    if isinstance(foreign, InvalidArgument) and not is_side_name(posixpath.basename(file.path)):
        return Verdict(True)
    return Verdict(instead=foreign.message if foreign else None)
