"""Looks at the first bytes of files whose names leave it open whether they are data."""

import posixpath
from collections.abc import Iterable
from typing import NamedTuple

import anyio

from recordfeed_engine.core.errors import Error, InvalidArgument
from recordfeed_engine.core.limits import MIB
from recordfeed_engine.core.workers import Pool
from recordfeed_engine.files.reading.decoder import holds_records, identify
from recordfeed_engine.files.reading.inflate import RELEASED_CODECS, detect_compression
from recordfeed_engine.files.reading.items import HEAD_BYTES
from recordfeed_engine.files.reading.kernels import HEADER
from recordfeed_engine.files.storage.base import File, Storage
from recordfeed_engine.files.storage.names import is_side_name

_HEADS_AT_ONCE = 32
_LONG_HEAD_BYTES = MIB  # bzip2 gives nothing until it has a whole block


class Verdict(NamedTuple):
    is_data: bool = False
    was_data: bool = False  # to the first release, which read fewer codecs and less of a head
    instead: str | None = None  # what it is, if that is known


async def judge_heads(storage: Storage, files: Iterable[File], disk: Pool) -> dict[File, Verdict]:
    verdicts = dict.fromkeys(files, Verdict())
    waiting = [file for file in verdicts if file.size >= HEADER]
    failures: list[Error] = []

    async def work() -> None:
        while waiting and not failures:
            file = waiting.pop()
            try:
                verdicts[file] = await _judge(storage, file, disk)
            except Error as failure:
                failures.append(failure)

    async with anyio.create_task_group() as group:
        for _ in range(min(len(waiting), _HEADS_AT_ONCE)):
            group.start_soon(work)
    if failures:
        raise failures[0].copy()
    return verdicts


async def _judge(storage: Storage, file: File, disk: Pool) -> Verdict:
    head = await storage.read(file, 0, min(file.size, HEAD_BYTES))
    holds = holds_records(head)
    was_data = bool(holds) and detect_compression(head) in RELEASED_CODECS
    if holds is None and file.size > HEAD_BYTES:
        longer = await storage.read(file, 0, min(file.size, _LONG_HEAD_BYTES))
        holds = await disk.run(holds_records, longer)
    if holds:
        return Verdict(True, was_data)
    foreign = identify(file.path, head)
    # Such as `_0.xz`. Counted as data, it gives an error that names its codec.
    if isinstance(foreign, InvalidArgument) and not is_side_name(posixpath.basename(file.path)):
        return Verdict(True)
    return Verdict(instead=foreign.message if foreign else None)
