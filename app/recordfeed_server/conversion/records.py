"""Converts TFRecords: it filters, reshards or unpacks them, through an ordinary stream."""

import os
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import anyio

from recordfeed_engine.batch.messages.base import Render
from recordfeed_engine.core.errors import InvalidArgument, quoted
from recordfeed_engine.core.tensors.protobuf_messages import MALFORMED, SequenceExample
from recordfeed_engine.core.tensors.records import RawRecords
from recordfeed_engine.core.tensors.types import splits_of
from recordfeed_engine.engine import Engine
from recordfeed_engine.files.writing.columns import Locate, Rows
from recordfeed_engine.files.writing.from_python import take_apart
from recordfeed_engine.files.writing.pieces import Pieces, read_only
from recordfeed_engine.options.stream import StreamOptions
from recordfeed_engine.stream.stream import Stream
from recordfeed_server.conversion.conversion import BLOCK_BYTES, Block, Conversion
from recordfeed_server.inspection import origins
from recordfeed_server.offline import progress_bar

_SAMPLED_RECORDS, _MOST_RECORDS_PER_BLOCK = 16, 4096


async def convert_records(
    conversion: Conversion, choices: Mapping[str, Any], engine: Engine, pattern: str | list[str]
) -> set[str]:
    """`choices` are stream options, such as `where`. Returns the paths of the files it read."""
    storage, disk = engine.catalog.storage, engine.resources.disk
    parts = [pattern] if isinstance(pattern, str) else pattern
    options = {"file_pattern": parts, **choices, "shuffle": False, "num_epochs": 1}
    if await disk.run(origins.lone_folder, storage, parts) is not None:
        files = (await engine.catalog.source(parts)).files
        if await disk.run(origins.is_tfds, storage, files):
            options |= {"file_pattern": None, "tfds": parts[0]}

    # A record may have ten bytes or a hundred million, so the first few set the batch's size.
    first_few = options | {"batch_size": 1, "max_batches": _SAMPLED_RECORDS}
    largest = 1
    with closing(await _open(engine, first_few, lambda batch, _: batch["records"])) as stream:
        while batches := await stream.next():
            largest = max(largest, *(batch.body.nbytes for batch in batches))
            conversion.holds_examples &= _parsed(batches[0].body.flat_list()[0]) is not None
    batch_size = min(max(BLOCK_BYTES // largest, 1), _MOST_RECORDS_PER_BLOCK)

    options |= {"batch_size": batch_size, "extras": ["file", "record"]}
    with closing(await _open(engine, options, partial(_block, conversion))) as stream:
        source, totals = stream.plan.feed.sources[0].source, engine.resources.totals
        shown = totals.bytes_read
        with progress_bar("Converting", source.total_bytes) as advance:
            while batches := await stream.next():
                for batch in batches:
                    await anyio.to_thread.run_sync(conversion.store, batch.body)
                    conversion.notes += _warnings(batch.fields)
                advance(totals.bytes_read - shown)
                shown = totals.bytes_read
        conversion.notes += _warnings(stream.end_fields())
    return {os.path.join(storage.root, file.path) for file in source.files}


async def _open(engine: Engine, options: Mapping[str, Any], render: Render) -> Stream:
    try:
        stream = await engine.open_stream(StreamOptions.read(options, engine.limits), render)
    except InvalidArgument as error:
        if code := error.details.get("allow"):
            raise InvalidArgument(f"{error.message}, as in --allow {code}") from None
        raise
    stream.plan = replace(stream.plan, parser=RawRecords())  # a TFDS folder's would decode them
    return stream


def _warnings(fields: Mapping[str, Any]) -> list[str]:
    return [f"warning ({each['code']}): {each['message']}" for each in fields.get("warnings", ())]


def _block(conversion: Conversion, batch: Any, _: object) -> Block:
    """Runs on the engine's threads."""

    def locate(row: int) -> str:
        path = os.fsdecode(batch["_file"].flat_list()[row])
        return f"{quoted(path)}, record {batch['_record'][row]}"

    records = batch["records"]
    if conversion.features or conversion.tokenizers:
        return _edited(conversion, records.flat_list(), locate)
    return Block([Pieces(read_only(records.data), splits_of(records.sizes)).framed()])


def _parsed(record: bytes) -> Any:
    """An Example is a SequenceExample without feature lists."""
    try:
        return SequenceExample.FromString(record)
    except MALFORMED:
        return None


def _is_text(feature: Any) -> bool:
    """A feature list has no `bytes_list`. A feature of no kind is text that is missing."""
    return hasattr(feature, "bytes_list") and feature.WhichOneof("kind") in ("bytes_list", None)


def _edited(conversion: Conversion, records: list[bytes], locate: Locate) -> Block:
    examples, keys = list(map(_parsed, records)), set()
    texts: dict[str, dict[int, Any]] = {key: {} for key in conversion.tokenizers}
    for row, example in enumerate(examples):
        if example is None:
            raise InvalidArgument(f"{locate(row)} is no Example, so it has no features to change")
        for entries in (example.features.entries, example.feature_lists.entries):
            for index, entry in reversed(list(enumerate(entries))):
                keys.add(key := entry.key.decode(errors="replace"))
                if not conversion.wants(key):
                    del entries[index]
                elif key in texts:
                    if not _is_text(entry.value):
                        message = f"the feature {quoted(key)} is not text, which --tokenize takes"
                        raise InvalidArgument(f"{locate(row)}: {message}")
                    texts[key].setdefault(row, entry.value)
    for key, features in texts.items():
        strings = [
            list(features[row].bytes_list.value) if row in features else None
            for row in range(len(examples))
        ]
        [text] = take_apart(Rows.top(key, len(examples), locate), strings)
        ids: Any = conversion.tokenized(text)
        for row, feature in features.items():
            start, stop = ids.rows.splits[row : row + 2]
            feature.int64_list.SetInParent()  # which drops the text
            feature.int64_list.value.extend(ids.values[start:stop].tolist())
    return Block([Pieces.of([each.SerializeToString() for each in examples]).framed()], keys=keys)
