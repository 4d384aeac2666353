"""`recordfeed convert`."""

import glob
import json
import os
import signal
import sys
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from recordfeed_engine.batch.decoding.tokenizer import Tokenizer
from recordfeed_engine.core.errors import InvalidArgument, quoted
from recordfeed_engine.core.limits import MIB, Limits
from recordfeed_engine.files.writing.columns import Kind
from recordfeed_engine.files.writing.writer import DEFAULT_SHARD_BYTES, RecordWriter
from recordfeed_server.commands.serve import read_settings
from recordfeed_server.conversion.conversion import Conversion
from recordfeed_server.conversion.images import convert_images
from recordfeed_server.conversion.records import convert_records
from recordfeed_server.conversion.sources import Sources, find_sources, reading
from recordfeed_server.json_text import parse_json
from recordfeed_server.logs import configure_logs
from recordfeed_server.offline import run_locally

_MOST_SHOWN = 20


def convert(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="SOURCE...",
            help="A folder of class folders of images; JSON Lines; Parquet; TFRecords or TFDS.",
        ),
    ],
    destination: Annotated[
        str, typer.Argument(metavar="DEST", help="The start of the shards' names: data/train.")
    ],
    features: Annotated[
        str | None, typer.Option(help="Keep only these: names and commas, or JSON with types.")
    ] = None,
    tokenize: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=TOKENIZER", help="Store this text as a tokenizer.json's ids."),
    ] = None,
    split: Annotated[str | None, typer.Option(help="Of TFRecords, these slices: `[:90%]`.")] = None,
    where: Annotated[str | None, typer.Option(help="Of TFRecords, only these: `fare > 0`.")] = None,
    allow: Annotated[
        list[str] | None, typer.Option(metavar="CODE", help="Go on despite this refusal.")
    ] = None,
    shard_bytes: Annotated[
        str, typer.Option(help="The most in one shard, before compression.")
    ] = DEFAULT_SHARD_BYTES,
    compression: Annotated[str | None, typer.Option(help="gzip or zlib; none by default.")] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the shards that DEST has now.")
    ] = False,
) -> None:
    """Write images, tables or other TFRecords as a set of TFRecord shards."""
    configure_logs()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that it tidies up
    limits = read_settings({"host": "localhost"})
    chosen, tokenizers = _read_features(features, limits), _read_tokenizers(tokenize or [])
    found = find_sources(sources, destination)
    choices: dict[str, Any] = {"split": split, "where": where}
    choices = {name: value for name, value in choices.items() if value}
    _check_flags(found, choices, chosen)
    if found.mixed_splits and not split and "mixed_splits" not in (allow or ()):
        # A stream only warns of this, but once converted the splits could not be told apart.
        raise InvalidArgument(f"{found.mixed_splits}. If this is meant, give --allow mixed_splits")

    writer = RecordWriter(destination, shard_bytes, compression, overwrite)
    try:
        conversion = Conversion(writer, chosen, tokenizers)
        others = _convert(conversion, sources, found, choices | {"allow": allow}, limits)
        if not writer.records:
            reasons = "".join(f"\n  {each}" for each in _first_few(conversion.passed_over))
            raise InvalidArgument(f"there are no records to write{reasons}")
        conversion.raise_doubts()
        paths = writer.close()
    finally:
        writer.discard()
    print(*_summary(conversion, found, others, destination, paths), sep="\n")


def _convert(
    conversion: Conversion,
    patterns: list[str],
    found: Sources,
    choices: dict[str, Any],
    limits: Limits,
) -> list[str]:
    """Return the paths of the files that were not read."""
    if found.format == "TFRecord":
        read = run_locally(patterns, partial(convert_records, conversion, choices))
        paths = [*(file.path for file in found.files), *found.others]
        return [path for path in paths if os.path.abspath(path) not in read]
    if found.format == "images":
        convert_images(conversion, found, limits)
    elif not find_spec("pyarrow"):
        raise InvalidArgument(f"{found.format} needs pyarrow: install recordfeed[arrow]")
    elif found.format == "Parquet":
        from recordfeed_server.conversion.tables import convert_parquet

        convert_parquet(conversion, found)
    else:
        from recordfeed_server.conversion.json_lines import convert_json_lines

        convert_json_lines(conversion, found, limits)
    return found.others


def _check_flags(found: Sources, choices: dict[str, Any], features: dict[str, str | None]) -> None:
    if choices and found.format != "TFRecord":
        raise InvalidArgument(
            f"--{next(iter(choices))} is for TFRecords; convert the {found.format} first, "
            "and then give it to a stream, or to a second `convert`"
        )
    if any(features.values()) and found.format in ("TFRecord", "images"):
        raise InvalidArgument("--features changes types only in tables; give it names alone")


def _read_features(text: str | None, limits: Limits) -> dict[str, str | None]:
    if text is None or text.strip() == "auto":
        return {}
    is_json = text.lstrip().startswith(("{", "["))
    given = parse_json(text, limits, "--features") if is_json else text.split(",")
    if isinstance(given, list):
        given = dict.fromkeys(filter(None, (str(name).strip() for name in given)))
    if not given or any(dtype not in (None, *Kind.__members__) for dtype in given.values()):
        raise InvalidArgument(
            "--features takes names joined by commas, or a JSON map from each name to "
            f'"int64", "float32", "string" or null, not {quoted(text)}'
        )
    return dict(given)


def _read_tokenizers(pairs: list[str]) -> dict[str, Tokenizer]:
    tokenizers = {}
    for pair in pairs:
        key, _, path = pair.partition("=")
        if not key or not path or key in tokenizers:
            message = f"--tokenize takes each key once, as text=tokenizer.json, not {quoted(pair)}"
            raise InvalidArgument(message)
        file = Path(path).expanduser()
        with reading(path):
            contents = (file / "tokenizer.json" if file.is_dir() else file).read_bytes()
        tokenizers[key] = Tokenizer(path, contents)
    return tokenizers


def _summary(
    conversion: Conversion, found: Sources, others: list[str], destination: str, paths: list[Path]
) -> Iterator[str]:
    folder, name = os.path.split(destination)
    pattern = f"{glob.escape(name)}-*"
    if len(list(paths[0].parent.glob(pattern))) != len(paths):  # such as `train-small-00000-...`
        pattern = f"{glob.escape(name)}-[0-9]*-of-{paths[0].name.rpartition('-of-')[2]}"
    size = sum(path.stat().st_size for path in paths) / MIB
    yield (
        f"Wrote {conversion.writer.records:,} records to {quoted(os.path.join(folder, pattern))}: "
        f"{len(paths):,} shard{'s' * (len(paths) > 1)}, {size:,.1f} MiB."
    )
    if found.format not in ("TFRecord", "images") and len(found.files) > 1:
        yield f"They are the rows of {quoted([file.path for file in found.files], 400)}"
    yield from _first_few(conversion.notes)
    passed_over = conversion.passed_over + [quoted(path) for path in others]
    if passed_over:
        yield f"Passed over {len(passed_over):,}:"
        yield from (f"  {each}" for each in _first_few(passed_over))

    options = {"features": '"auto"'} if conversion.holds_examples else {}
    if found.format == "images" and all(map(conversion.wants, ("image", "label"))):
        decode = {"image": "rgb", "size": [224, 224], "crop": "center"}
        image = {"dtype": "string", "decode": decode}
        options["features"] = json.dumps({"image": image, "label": "int64"})
    if paths[0].suffix == ".tfrecord":  # the global shuffle cannot seek in compressed files
        options["shuffle"] = '"global"'
    arguments = [_literal(pattern if "," not in pattern else [pattern])]
    arguments += [f"{option}={value}" for option, value in options.items()]
    yield f"""
# To stream them:
import recordfeed

client = recordfeed.local({_literal(folder or ".")})
for batch in client.stream({", ".join(arguments)}, num_epochs=1):
    print(batch.size, list(batch))"""


def _literal(value: str | list[str]) -> str:
    return json.dumps(value, ensure_ascii=False) if "".join(value).isprintable() else repr(value)


def _first_few(lines: list[str]) -> list[str]:
    more = len(lines) - _MOST_SHOWN
    return lines[:_MOST_SHOWN] + [f"and {more:,} more"] * (more > 0)
