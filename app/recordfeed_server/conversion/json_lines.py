"""Converts JSON Lines. Importing this module imports pyarrow.

The files are read twice. The first time finds each column's type, since a column may appear late,
or hold whole numbers for a million lines before its first fraction.
"""

import codecs
import json
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.json

from recordfeed_engine.core.errors import InvalidArgument, quoted
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.files.writing.from_python import columns_of
from recordfeed_server.conversion.conversion import BLOCK_BYTES, Block, Conversion, in_parallel
from recordfeed_server.conversion.sources import SourceFile, Sources, inflated, reading
from recordfeed_server.conversion.tables import keys_of, partitions_of, table_block
from recordfeed_server.offline import progress_bar

# Makes every digit a 0, and everything that may come before a number a colon.
_NUMBER_SHAPES = bytes.maketrans(b"123456789,[- \t", b"000000000:::::")
_ONE_OBJECT_PER_LINE = "JSON Lines has one whole object on each line"


class _Lines(NamedTuple):
    path: str
    first: int  # the number of the first line, from 1
    text: bytes
    stored_bytes: int

    def numbered(self) -> list[tuple[int, bytes]]:
        """Return the lines that are not blank."""
        lines = enumerate(self.text.splitlines(), self.first)
        return [(number, line) for number, line in lines if line.strip()]

    def locate(self, row: int) -> str:
        return f"{quoted(self.path)}, line {self.numbered()[row][0]}"


def convert_json_lines(conversion: Conversion, sources: Sources, limits: Limits) -> None:
    total, row_type = sum(file.size for file in sources.files), pa.struct([])
    every_block = (lines for file in sources.files for lines in _blocks(file, limits))
    with progress_bar("Finding types", total) as advance:
        for lines, found in in_parallel(partial(_infer, conversion, each) for each in every_block):
            row_type, agrees = _merged(row_type, found)
            if not agrees:
                _parse(conversion, lines, row_type)  # this raises, and names the line
            keys = list(keys_of(row_type))
            limits.check("max_features", len(keys), f"columns so far in {quoted(lines.path)}")
            advance(lines.stored_bytes)
    partitions = partitions_of(sources)
    conversion.check_names({*keys_of(row_type)}.union(*partitions))
    tasks = (
        partial(_block, conversion, lines, row_type, partition)
        for file, partition in zip(sources.files, partitions, strict=True)
        for lines in _blocks(file, limits)
    )
    conversion.run(tasks, total)


def _blocks(file: SourceFile, limits: Limits) -> Iterator[_Lines]:
    with reading(file.path), open(file.path, "rb") as stored, inflated(stored) as contents:
        first, read = 1, 0
        while text := contents.read(BLOCK_BYTES):
            text += contents.readline(limits.max_record_bytes)
            limits.check("max_record_bytes", len(text), f"bytes in a line of {quoted(file.path)}")
            if first == 1:
                text = text.removeprefix(codecs.BOM_UTF8)
            if text.strip():
                yield _Lines(file.path, first, text, stored.tell() - read)
            first, read = first + text.count(b"\n"), stored.tell()


def _infer(conversion: Conversion, lines: _Lines) -> tuple[_Lines, Any]:
    table = _parse(conversion, lines)
    # pyarrow reads an integer past int64 as a float. Python's own values get the proper error.
    if "double" in str(table.schema.types) and _may_hold_long_integer(lines.text):
        for row, (_, line) in enumerate(lines.numbered()):
            if _may_hold_long_integer(line):
                _check_integers(conversion, json.loads(line), partial(lines.locate, row))
    return lines, pa.struct(list(table.schema))


def _may_hold_long_integer(text: bytes) -> bool:
    return b":" + b"0" * 19 in text.translate(_NUMBER_SHAPES)


def _check_integers(
    conversion: Conversion, value: Any, locate: Callable[[], str], key: str = ""
) -> None:
    is_long = isinstance(value, int) and value.bit_length() > 63
    if isinstance(value, dict):
        for name, inner in value.items():
            _check_integers(conversion, inner, locate, f"{key}/{name}" if key else name)
    elif isinstance(value, list):
        for inner in value:
            _check_integers(conversion, inner, locate, key)
    elif is_long and conversion.wants(key) and conversion.type_asked_for(key) != "float32":
        columns_of({key: [value]}, lambda _: locate())


def _block(
    conversion: Conversion, lines: _Lines, row_type: Any, partition: Mapping[str, Any]
) -> Block:
    table = _parse(conversion, lines, row_type)
    return table_block(conversion, table, partition, lines.locate, lines.stored_bytes)


def _merged(earlier: Any, later: Any) -> tuple[Any, bool]:
    """Return a type that holds both, and True; or, where none does, the earlier one and False."""
    if pa.types.is_timestamp(later):  # pyarrow guesses this of text that looks like a date
        later = pa.string()
    if pa.types.is_null(later):
        return earlier, True
    is_new = pa.types.is_null(earlier)
    if pa.types.is_struct(later) and (is_new or pa.types.is_struct(earlier)):
        fields, all_agree = {} if is_new else {each.name: each.type for each in earlier}, True
        for each in later:
            fields[each.name], agrees = _merged(fields.get(each.name, pa.null()), each.type)
            all_agree &= agrees
        return pa.struct(fields), all_agree
    if pa.types.is_list(later) and (is_new or pa.types.is_list(earlier)):
        values, agrees = _merged(earlier if is_new else earlier.value_type, later.value_type)
        return pa.list_(values), agrees
    if {earlier, later} == {pa.int64(), pa.float64()}:
        return pa.float64(), True
    return (later, True) if is_new else (earlier, earlier == later)


def _parse(conversion: Conversion, lines: _Lines, row_type: Any = None) -> Any:
    """Return a table with a row for each line that is not blank, or raise for the first bad one."""
    texts = [line for _, line in lines.numbered()]
    if not isinstance(table := _read(texts, row_type), str):
        return _chosen(conversion, table)
    if conversion.features:  # the fault may lie in a column that is not wanted
        texts = [_chosen_text(conversion, text) for text in texts]
        if not isinstance(table := _read(texts, row_type), str):
            return table

    def fails_by(row: int) -> bool:
        return isinstance(_read(texts[: row + 1], row_type), str)

    # pyarrow seldom says where it failed, but the shortest start that fails ends at that line.
    row = bisect_left(range(len(texts) - 1), True, key=fails_by)
    reason = _fault_in(texts[row]) or _read(texts[: row + 1], row_type)
    raise InvalidArgument(f"{lines.locate(row)}: {reason}", file=lines.path)


def _read(texts: list[bytes], row_type: Any) -> Any:
    """Return the table, or else the reason why there is none."""
    if not texts[0].lstrip().startswith(b"{"):  # some versions of pyarrow crash on a first `null`
        return _ONE_OBJECT_PER_LINE
    text = b"\n".join(texts)
    parsing = pyarrow.json.ParseOptions()
    if row_type is not None:
        schema = pa.schema(list(row_type))
        parsing = pyarrow.json.ParseOptions(schema, unexpected_field_behavior="ignore")
    try:
        whole = pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1)
        table = pyarrow.json.read_json(pa.BufferReader(text), whole, parsing)
        table.validate(full=True)
    except pa.ArrowException as error:
        return re.sub(r"^JSON parse error: | in row [0-9]+$", "", str(error))
    return table if table.num_rows == len(texts) else _ONE_OBJECT_PER_LINE


def _is_chosen(conversion: Conversion, name: str) -> bool:
    return conversion.wants(name) or any(key.startswith(f"{name}/") for key in conversion.features)


def _chosen(conversion: Conversion, table: Any) -> Any:
    return table.select([name for name in table.column_names if _is_chosen(conversion, name)])


def _chosen_text(conversion: Conversion, line: bytes) -> bytes:
    try:
        row = json.loads(line.decode()).items()
    except (ValueError, AttributeError, RecursionError):
        return line
    return json.dumps({key: value for key, value in row if _is_chosen(conversion, key)}).encode()


def _fault_in(line: bytes) -> str | None:
    """Python's words for what is wrong with a line by itself are plainer than pyarrow's."""
    if line.lstrip().startswith(b"["):
        return f"it begins an array; {_ONE_OBJECT_PER_LINE}, as `jq -c '.[]'` would write them"
    constants: list[str] = []
    try:
        value = json.loads(line.decode(), parse_constant=constants.append)
    except UnicodeDecodeError:
        return "it is not UTF-8; save the file in that encoding"
    except json.JSONDecodeError as error:
        return f"it is not JSON: {error.msg} (column {error.colno}); {_ONE_OBJECT_PER_LINE}"
    except (ValueError, RecursionError):
        return None
    if not isinstance(value, dict):
        return _ONE_OBJECT_PER_LINE
    return f"{constants[0]} is not JSON; a missing value is null" if constants else None
