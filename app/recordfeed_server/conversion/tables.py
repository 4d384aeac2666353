"""Converts Arrow's tables, and Parquet files. Importing this module imports pyarrow."""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from recordfeed_engine.core.errors import InvalidArgument, quoted
from recordfeed_engine.files.writing.columns import Locate
from recordfeed_engine.files.writing.from_python import columns_of
from recordfeed_server.conversion.conversion import BLOCK_BYTES, Block, Conversion, with_cure
from recordfeed_server.conversion.sources import SourceFile, Sources, reading

# A column is narrowed to float32 later, where a number past its range is caught.
_CAST_TYPES = {"int64": pa.int64(), "float32": pa.float64(), "string": pa.large_string()}
_MOST_ROWS_PER_BLOCK = 8192
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def table_block(
    conversion: Conversion, table: Any, partition: Mapping[str, Any], locate: Locate, size: int
) -> Block:
    for name, value in partition.items():
        if name not in table.column_names:
            table = table.append_column(name, pa.repeat(value, table.num_rows))
    try:
        columns = [
            column
            for key, values in _fields(table.column_names, table.columns)
            if conversion.wants(key)
            for column in columns_of({key: _cast(conversion, key, values, locate)}, locate)[0]
        ]
    except InvalidArgument as error:
        raise with_cure(error) from None
    records, kept = conversion.serialize(columns, table.num_rows)
    keys = [*keys_of(table.schema), *(column.rows.key for column in columns)]
    return Block([each.framed() for each in records], kept, keys, source_bytes=size)


def _fields(names: list[str], arrays: list[Any]) -> Iterator[tuple[str, Any]]:
    """Take structs apart first, so that `--features` can leave out one field of a struct."""
    for name, array in zip(names, arrays, strict=True):
        if pa.types.is_struct(array.type):
            yield from _fields([f"{name}/{each.name}" for each in array.type], array.flatten())
        else:
            yield name, array


def keys_of(fields: Any) -> Iterator[str]:
    """Yield the key that each field of a schema or a struct will be stored under."""
    for field in fields:
        kind = field.type
        while hasattr(kind, "value_type"):
            kind = kind.value_type
        if pa.types.is_struct(kind):
            yield from (f"{field.name}/{key}" for key in keys_of(kind))
        else:
            yield field.name


def _cast(conversion: Conversion, key: str, values: Any, locate: Locate) -> Any:
    if not (dtype := conversion.type_asked_for(key)):
        return values
    kind, target = values.type, _CAST_TYPES[dtype]
    while hasattr(kind, "value_field"):
        kind, target = kind.value_type, pa.large_list(target)
    if dtype == "string" and "binary" in str(kind):
        return values
    try:
        return values.cast(target, safe=dtype != "float32")
    except pa.ArrowException as error:
        where = f"{locate(0)} or soon after"
        raise InvalidArgument(f"{where}: {quoted(key)} cannot become {dtype}: {error}") from None


def partitions_of(sources: Sources) -> list[dict[str, Any]]:
    """Return each file's values from folder names such as `year=2024`, which Spark writes."""
    folders = [os.path.dirname(os.path.abspath(file.path)) for file in sources.files]
    top = os.path.commonpath([*folders, *map(os.path.abspath, sources.folders)])
    named = [[name.partition("=") for name in each[len(top) :].split("/")] for each in folders]
    partitions: list[dict[str, Any]] = [
        {
            unquote(key): unquote(value)
            for key, sign, value in names
            if sign and value != _NULL_PARTITION
        }
        for names in named
    ]
    for key in {key for partition in partitions for key in partition}:
        having = [partition for partition in partitions if key in partition]
        if all(each[key].removeprefix("-").isdecimal() and len(each[key]) < 19 for each in having):
            for partition in having:
                partition[key] = int(partition[key])
    return partitions


def convert_parquet(conversion: Conversion, sources: Sources) -> None:
    partitions, keys = partitions_of(sources), set[str]()
    for file, partition in zip(sources.files, partitions, strict=True):
        with reading(file.path, pa.ArrowException), open(file.path, "rb") as stored:
            keys.update(keys_of(pq.read_schema(stored)), partition)
    conversion.check_names(keys)
    tasks = (
        task
        for file, partition in zip(sources.files, partitions, strict=True)
        for task in _parquet_tasks(conversion, file, partition)
    )
    conversion.run(tasks, sum(file.size for file in sources.files))


def _parquet_tasks(
    conversion: Conversion, file: SourceFile, partition: Mapping[str, Any]
) -> Iterator[Callable[[], Block]]:
    def locate(first: int, row: int) -> str:
        return f"{quoted(file.path)}, row {first + row}"

    with reading(file.path, pa.ArrowException), pa.OSFile(os.fsencode(file.path)) as stored:
        # With a buffer, a row group is read a page at a time, however large it is.
        parquet = pq.ParquetFile(
            stored, buffer_size=1 << 16, pre_buffer=False, page_checksum_verification=True
        )
        facts, first = parquet.metadata, 0
        wanted = [
            each.name
            for each in parquet.schema_arrow
            if any(map(conversion.wants, keys_of([each])))
        ]
        for number in range(facts.num_row_groups):
            group = facts.row_group(number)
            rows = BLOCK_BYTES * group.num_rows // max(group.total_byte_size, 1)
            rows = min(max(rows, 1), _MOST_ROWS_PER_BLOCK)
            for batch in parquet.iter_batches(rows, [number], wanted, use_threads=False):
                size = file.size * batch.num_rows // facts.num_rows
                yield partial(
                    table_block, conversion, batch, partition, partial(locate, first), size
                )
                first += batch.num_rows
