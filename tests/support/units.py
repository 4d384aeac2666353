"""A stream's units as docs/order.md states them, in plain Python: choosing, grouping and mixing.

A record is its id and its number of tokens. A unit is a list of pieces of records.
"""

import re
from fractions import Fraction
from itertools import count, groupby
from typing import NamedTuple

from tests.support.order import epoch_order, feistel, global_order, key_of, permuted, split_mix
from tests.support.records import example, write_records

BUFFER_OPTIONS = ("file_random_seed", "file_buffer_size", "file_parallelism", "shuffle")
TOKENS_PER_RECORD = 100_000  # token t of record r has the value r * TOKENS_PER_RECORD + t


class Record(NamedTuple):
    id: int
    length: int


class Piece(NamedTuple):
    record: Record
    first: int = 0
    length: int = 0


def tokens_of(record):
    return [record.id * TOKENS_PER_RECORD + token for token in range(record.length)]


def targets_of(record):
    """The second feature of a pair, whose length has little to do with the first's."""
    return [record.id + token for token in range((5 * record.id + record.length) % 9)]


def write_source(folder, files, first_id=0, compression="", more=lambda record: {}):
    """`files` gives each file's records' lengths. Returns each file's records.

    `more` gives a record's further features.
    """
    ids, written = count(first_id), []
    for number, lengths in enumerate(files):
        written.append([Record(next(ids), length) for length in lengths])
        examples = [
            example({"id": [record.id], "tokens": tokens_of(record) or None} | more(record))
            for record in written[-1]
        ]
        write_records(folder / f"part-{number:05d}", examples, compression)
    return written


def sliced(split, total):
    for bounds in re.findall(r"\[(.*?):(.*?)\]", split):
        ends = [
            None if not end else round(int(end[:-1]) * total / 100) if "%" in end else int(end)
            for end in bounds
        ]
        yield from [range(total)[slice(*ends)]]


def parts_of(files, options):
    """The stretches of files that a shard reads, in the order written."""
    placed = [(file, record) for file, records in enumerate(files) for record in records]
    if "split" not in options:
        parts = list(enumerate(files))
    else:
        parts = [
            (file, [record for _, record in group])
            for places in sliced(options["split"], len(placed))
            for file, group in groupby((placed[at] for at in places), key=lambda each: each[0])
        ]
    shard, shards = options.get("shard_index", 0), options.get("num_shards", 1)
    return [records for file, records in parts if file % shards == shard]


def is_chosen(record, options):
    return eval(options.get("where", "True"), {"id": record.id, "tokens": range(record.length)})


def ordered(files, options, epoch, source):
    """The chosen records, each with how far its order has come once it is given."""
    parts = parts_of(files, options)
    if options.get("shuffle") == "global":
        seed, records = options.get("file_random_seed", 301), [r for part in parts for r in part]
        order = enumerate(global_order(records, epoch, seed, source), 1)
        return [(place, record) for place, record in order if is_chosen(record, options)]
    parts = [[record for record in part if is_chosen(record, options)] for part in parts]
    own = {name: options[name] for name in BUFFER_OPTIONS if name in options}
    return list(enumerate(epoch_order(parts, epoch, source=source, **own), 1))


def concat(pieces, length):
    rows, room = [], 0
    for record, first, left in pieces:
        while left:
            if not room:
                rows.append([])
                room = length
            rows[-1].append(Piece(record, first, taken := min(left, room)))
            first, left, room = first + taken, left - taken, room - taken
    return rows


def fitting(pieces, longest, too_long):
    for piece in pieces:
        if piece.length <= longest:
            yield piece
        elif too_long == "truncate":
            yield piece._replace(length=longest)
        elif too_long == "split":
            for first in range(0, piece.length, longest):
                yield Piece(piece.record, first, min(longest, piece.length - first))


def best_fit(pieces, length, max_segments=None):
    rows, rooms = [], []
    for piece in sorted((each for each in pieces if each.length), key=lambda each: -each.length):
        open_rows = [row for row, room in enumerate(rooms) if room >= piece.length]
        open_rows = [row for row in open_rows if len(rows[row]) != max_segments]
        if (row := min(open_rows, key=rooms.__getitem__, default=len(rows))) == len(rows):
            rows.append([])
            rooms.append(length)
        rows[row].append(piece)
        rooms[row] -= piece.length
    return rows


def best_fit_pairs(pieces, pack):
    """Each piece of the result has a tuple for its length: its tokens', and its targets'."""
    limits, pairs, rows = (pack["length"]["tokens"], pack["length"]["targets"]), [], []
    for piece in pieces:
        lengths = piece.length, len(targets_of(piece.record))
        kept = tuple(map(min, lengths, limits))
        if any(kept) and (kept == lengths or pack["too_long"] == "truncate"):
            pairs.append(piece._replace(length=kept))

    def totals(pairs):
        return [sum(pair.length[feature] for pair in pairs) for feature in range(2)]

    def weight(pairs):
        return sum(n * (2**40 // limit) for n, limit in zip(totals(pairs), limits, strict=True))

    def fits(pair, row):
        within = all(n <= limit for n, limit in zip(totals([*row, pair]), limits, strict=True))
        return within and len(row) != pack.get("max_segments")

    for pair in sorted(pairs, key=lambda each: -weight([each])):
        if (row := max((row for row in rows if fits(pair, row)), key=weight, default=None)) is None:
            rows.append(row := [])
        row.append(pair)
    return rows


def by_length(pieces, max_tokens, multiple):
    pieces, batches = sorted(pieces, key=lambda each: -each.length), []
    while pieces:
        size = max_tokens // (-(-max(pieces[0].length, 1) // multiple) * multiple)
        batches.append(pieces[:size])
        pieces = pieces[size:]
    return batches


def frames_with_clips(record, place, options, epoch, source):
    """`place` is the record's file and its number there. Its tokens are its frames."""
    clips, frames = options["clips"], range(record.length)
    if clips.get("edges") == "drop":
        given = [own if isinstance(own, list) else [own] for own in clips["offsets"].values()]
        frames = [at for at in frames if all(at + n in frames for own in given for n in own)]
    frames = frames[:: clips.get("stride", 1)]
    if (taken := clips.get("per_record", len(frames))) >= len(frames):
        return frames
    key = key_of("clips", options.get("file_random_seed", 301), epoch, source)
    start = split_mix(split_mix(key, place[0]), place[1]) % len(frames)
    return [frames[(nth * len(frames) + start) // taken] for nth in range(taken)]


def epoch_clips(files, options, epoch, source):
    """Each unit is one piece, whose `first` is the clip's own frame."""
    shard = files[options.get("shard_index", 0) :: options.get("num_shards", 1)]
    places = {r: (file, n) for file, records in enumerate(shard) for n, r in enumerate(records)}
    shuffle, units = options.get("shuffle", True), []
    if shuffle == "global":
        stored = [r for part in parts_of(files, options) for r in part if is_chosen(r, options)]
        windows = {0: stored}
    else:
        records = [record for _, record in ordered(files, options, epoch, source)]
        size = options["clips"].get("window", 256)
        windows = {start: records[start : start + size] for start in range(0, len(records), size)}
    for start, window in windows.items():
        clips = [
            [Piece(record, frame)]
            for record in window
            for frame in frames_with_clips(record, places[record], options, epoch, source)
        ]
        key = key_of(f"window {start}", options.get("file_random_seed", 301), epoch, source)
        units += [
            clips[feistel(at, len(clips), key) if shuffle else at] for at in range(len(clips))
        ]
    return units


def epoch_units(files, options, epoch, source=None):
    if "clips" in options:
        return epoch_clips(files, options, epoch, source)
    pack, budget = options.get("pack"), options.get("batch_by_length")
    order, added = ordered(files, options, epoch, source), bool(pack and pack.get("eos"))
    pieces = [Piece(record, 0, record.length + added) for _, record in order]
    if not pack and not budget:
        return [[piece] for piece in pieces]
    if pack and pack.get("method", "concat") == "concat":
        return concat(pieces, pack["length"])
    units, window, too_long = (
        [],
        (pack or budget).get("window", 4096),
        (pack or budget).get("too_long"),
    )
    for start in range(0, len(pieces), window):
        own = pieces[start : start + window]
        if pack and isinstance(pack["length"], dict):
            made = best_fit_pairs(own, pack)
        elif pack:
            length = pack["length"]
            made = best_fit(fitting(own, length, too_long), length, pack.get("max_segments"))
        else:
            most, multiple = budget["max_tokens"], budget.get("multiple", 1)
            made = by_length(fitting(own, most // multiple * multiple, too_long), most, multiple)
        purpose = f"window {order[start - 1][0] if start else 0}"
        units += permuted(made, purpose, options.get("file_random_seed", 301), epoch, source)
    return units


def source_units(files, options, source=None):
    first = options.get("start_epoch", 0)
    epochs = range(first, first + options["num_epochs"])
    return [unit for epoch in epochs for unit in epoch_units(files, options, epoch, source)]


def dealing(weights):
    """The source of each unit of a phase, for ever."""
    typed = {name: Fraction(str(weight)) for name, weight in sorted(weights.items()) if weight}
    total = sum(typed.values())
    trees = [(max(2**60 * each // total, 1), name, name) for name, each in typed.items()]
    while len(trees) > 1:
        left, right, *trees = sorted(trees, key=lambda tree: tree[:2])
        trees.append((left[0] + right[0], min(left[1], right[1]), (left, right)))
    for unit in count():
        weight, _, node = trees[0]
        while not isinstance(node, str):
            before, after = (
                (2 * n * node[0][0] + weight) // (2 * weight) for n in (unit, unit + 1)
            )
            unit, (weight, _, node) = (
                (before, node[0]) if after > before else (unit - before, node[1])
            )
        yield node


def mixed(supplies, weights, on_exhausted="stop"):
    """`supplies` has each source's units. Returns the mix, and the source that stopped it."""
    units, weights = [], {name: weight for name, weight in weights.items() if weight}
    supplies = {name: iter(own) for name, own in supplies.items()}
    while weights:
        for name in dealing(weights):
            if (unit := next(supplies[name], None)) is None:
                break
            units.append(unit)
        if on_exhausted == "stop":
            return units, name
        del weights[name]
    return units, None


def packed_row(unit, pack):
    """Its tokens, its records' ids, its segments and its positions."""
    columns = [[], [], [], []]
    for segment, (record, first, length) in enumerate(unit, 1):
        for position, token in enumerate(range(first, first + length)):
            value = record.id * TOKENS_PER_RECORD + token
            values = (
                value if token < record.length else pack["eos"]["tokens"],
                record.id,
                segment,
                position,
            )
            for column, value in zip(columns, values, strict=True):
                column.append(value)
    return tuple(column + [0] * (pack["length"] - len(column)) for column in columns)
