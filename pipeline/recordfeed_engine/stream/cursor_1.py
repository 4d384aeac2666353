"""Migrates a cursor of version 1, so that it goes on with exactly the records that it would have.

This is the only module that knows of the first release, and it runs only when such a cursor
arrives. That release chose among a folder's files by other rules, and took a file in any codec but
gzip or zlib for damage. Where that makes a difference, the stream goes on over what that release
read. Its later cursors then carry the setting MIGRATED, which brings them here too.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated

from pydantic import Field, TypeAdapter

from recordfeed_engine.catalog.catalog import Catalog
from recordfeed_engine.catalog.choice import Part
from recordfeed_engine.core.native.jit import Bytes
from recordfeed_engine.core.tasks import all_of
from recordfeed_engine.core.warnings import Doubts
from recordfeed_engine.files.reading.decoder import holds_records
from recordfeed_engine.files.reading.finding import in_order, match_parts
from recordfeed_engine.files.reading.inflate import detect_compression
from recordfeed_engine.files.reading.items import HEAD_BYTES
from recordfeed_engine.files.storage.base import File, Storage
from recordfeed_engine.order.cursor_body import NUMBERED_SETTINGS, Body, shortened
from recordfeed_engine.stream.orders import Chosen

MIGRATED = "version_1"
# Its values: the list of files is that release's; and files that it could not read are left out.
_OLD_FILES, _OLD_CODECS = "files", "codecs"

_CODECS = ("", "GZIP", "ZLIB")
_SIDE_FILE = re.compile(
    r"(\.(jsonl?|txt|md|rst|ya?ml|toml|xml|html?|csv|tsv|log|py|sh|ipynb|pdf|png|jpe?g|pb|pbtxt"
    r"|proto|crc|md5|sha\d*|idx|index|tfindex|lock|metadata|parquet|np[yz]|pkl|zip|tar|db|ini)"
    r"(\.gz)?|(^|/)(readme|licen[sc]e|notice|done|manifest|checksums?|(md5|sha\d*)sums))$",
    re.IGNORECASE,
)
_HEADS_AT_ONCE = 32

_Count = Annotated[int, Field(ge=0, lt=1 << 61)]
_Checkpoint = tuple[_Count, _Count, int, _Count, list[tuple[_Count, _Count, _Count]]]
_Options = tuple[bool, int, int, int | None, int | None, int | None, float | None]
_BODY = TypeAdapter(
    tuple[_Options, tuple[int, str, str], _Checkpoint | None, _Count, _Count, _Count]
)


def read(body: bytes) -> Body:
    """Turn the JSON array of version 1 into version 2's body. Raises ValueError."""
    options, files, checkpoint, epoch, emitted, next_index = _BODY.validate_json(body)
    values = zip(NUMBERED_SETTINGS, [*options, *files], strict=False)  # which are its first ten
    settings = {name: shortened(value) for name, value in values if value is not None}
    numbers = [epoch, emitted, 0]
    if checkpoint:
        numbers += [*checkpoint[:4], *(number for lane in checkpoint[4] for number in lane)]
    return Body(settings, numbers, {}, next_index)


async def migrate(chosen: Chosen, body: Body, catalog: Catalog, doubts: Doubts) -> Chosen:
    """Return the source as the cursor's release read it, and note any difference in `body`."""
    options, was_migrated = chosen.options, body.settings.get(MIGRATED)
    if options.file_pattern is None or options.split:
        return chosen
    if not _has_files_of(chosen, body):
        files = await _files_found(options.file_pattern, catalog)
        source = await catalog.settled(replace(chosen.choice.source, files=files))
        shard = await catalog.shard(source, options.shard_index, options.num_shards)
        old = replace(chosen, choice=replace(chosen.choice, source=source), shard=shard)
        if not _has_files_of(old, body):
            return chosen  # and the cursor will be refused
        chosen, body.settings[MIGRATED] = old, was_migrated or _OLD_FILES
        _warn(doubts, "found, which are not those that this pattern finds now")
    # Only under `skip` can that release have got past a file that it could not read.
    if was_migrated == _OLD_CODECS or (options.on_error == "skip" and not was_migrated):
        heads = await _heads(catalog.storage, chosen.shard.files)
        codecs = {file: detect_compression(head) for file, head in heads.items()}
        if set(codecs.values()) - {None, *_CODECS}:
            # An empty part keeps the file's turn in the order, and gives no records.
            parts = [
                Part(number, 0, None if codecs.get(file, "") in _CODECS else 0)
                for number, file in enumerate(chosen.choice.source.files)
            ]
            chosen, body.settings[MIGRATED] = replace(chosen, parts=parts), _OLD_CODECS
            _warn(doubts, "could read, without those in a codec that is read now")
    return chosen


def _warn(doubts: Doubts, which: str) -> None:
    message = f"the cursor goes on over the files that its release {which}"
    doubts.warn("old_listing", f"{message}; a stream without a cursor reads them all")


def _has_files_of(chosen: Chosen, body: Body) -> bool:
    return all(body.settings.get(name) == shortened(now) for name, now in chosen.files().items())


async def _files_found(pattern: str | Sequence[str], catalog: Catalog) -> list[File]:
    """That release hid names with a leading `_`, and doubted side files only in whole folders."""
    storage, files, doubted = catalog.storage, list[File](), list[File]()
    parts = await catalog.resources.disk.run(match_parts, storage, pattern, catalog.limits)
    for matches in parts.values():
        files += matches.files
        for odd in matches.oddities:
            if not odd.has_unasked_underscore:
                is_doubted = odd.is_from_folder and _SIDE_FILE.search(odd.file.path)
                (doubted if is_doubted else files).append(odd.file)
    for file, head in (await _heads(storage, doubted)).items():
        if detect_compression(head) in _CODECS and holds_records(head):
            files.append(file)
    return in_order(files)


async def _heads(storage: Storage, files: Sequence[File]) -> dict[File, Bytes]:
    """Return the first bytes of each file that is not empty."""
    heads = {}

    async def read_head(file: File) -> None:
        heads[file] = await storage.read(file, 0, min(file.size, HEAD_BYTES))

    await all_of((partial(read_head, file) for file in files if file.size), _HEADS_AT_ONCE)
    return heads
