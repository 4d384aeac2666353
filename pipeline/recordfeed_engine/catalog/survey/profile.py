"""What the sampled values are like: their range and mean, the commonest strings, and their runs.

It takes a second pass over the sample, so that inference never waits for it.
"""

import base64
from fractions import Fraction
from typing import Any

import numpy as np

from recordfeed_engine.batch.parsing.columns import KIND_TAGS
from recordfeed_engine.batch.parsing.protobuf_kernels import BYTES_LIST, FLOAT_LIST
from recordfeed_engine.catalog.survey import profile_kernels as at
from recordfeed_engine.catalog.survey.census import Census, Seen
from recordfeed_engine.catalog.survey.clumping import Runs
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.core.native.jit import Ints, Table
from recordfeed_engine.core.tensors.dtypes import dtype_named
from recordfeed_engine.core.tensors.records import Admit, Records

MOST_VALUES = 1 << 22  # in one Feature; a key that has more is passed over
COMMONEST = 5
_ALL_SLOTS, _MOST_SLOTS, _LEAST_SLOTS = 1 << 16, 1 << 13, 16
_LEAST_DRAWS = 3  # a string that is drawn less often says little
_INT64 = np.iinfo(np.int64)


class Profile(Census):
    """Each file's records are added in order, with `seeds` that name their file and place."""

    def __init__(self, survey: Census, limits: Limits, admit: Admit) -> None:
        super().__init__(limits)
        found = [*survey.seen(False), *survey.seen(True)]
        self._extend((seen.is_list, seen.key) for seen in found)
        self._rows = np.zeros((len(found), at.ROW), np.int64)
        self._rows[:, [at.LEAST, at.LEAST_MARK]] = _INT64.max
        self._rows[:, [at.MOST, at.MOST_MARK]] = _INT64.min
        self._profiled = [
            (seen, row)
            for seen, row in zip(found, self._rows, strict=True)
            if len(seen.dtypes) == 1 and 0 < seen.lengths[1] <= MOST_VALUES
        ]
        slots = self._ask()
        longest = max((seen.lengths[1] for seen, _ in self._profiled), default=1)
        admit(slots * (8 * at.SLOT + at.LONGEST_STRING) + 8 * longest)
        self._slots = np.zeros((slots, at.SLOT), np.int64)
        self._texts = np.empty(slots * at.LONGEST_STRING, np.uint8)
        self._values = np.empty(8 * longest, np.uint8)
        self._trails: dict[int, Table] = {}
        self._trail = np.zeros((0, at.TRAIL), np.int64)

    def add_from(self, file: int, records: Records) -> None:
        if file not in self._trails:
            self._trails[file] = np.zeros((len(self._rows), at.TRAIL), np.int64)
        self._trail = self._trails[file]
        self.add(records)

    def end_file(self, file: int) -> None:
        self._trails.pop(file, None)

    def statistics(self) -> dict[tuple[bool, bytes], dict[str, Any]]:
        return {
            (seen.is_list, seen.key): (
                self._of_strings(row) if row[at.KIND] == BYTES_LIST else _of_numbers(row)
            )
            for seen, row in self._profiled
        }

    def runs(self) -> list[Runs]:
        """Of each feature that has more than one value in the sample."""
        return [
            Runs(seen, *row[[at.PAIRS, at.RISES, at.FALLS, at.ALONE]].tolist())
            for seen, row in self._profiled
            if row[at.LEAST_MARK] < row[at.MOST_MARK]
        ]

    def _ask(self) -> int:
        """Tells the kernel what to do for each key. Returns how many slots the strings need."""
        strings = sum(seen.dtypes == ["string"] for seen, _ in self._profiled)
        share = 1 << (_ALL_SLOTS // max(strings, 1)).bit_length() >> 1
        size, used = min(max(share, _LEAST_SLOTS), _MOST_SLOTS), 0
        for seen, row in self._profiled:
            row[at.KIND], row[at.IS_LIST] = _kind(seen), seen.is_list
            if row[at.KIND] == BYTES_LIST:
                # Draws for a quarter of the slots, which leaves chance room to give twice that.
                row[at.CHANCE] = min((size << 30) // seen.values, 1 << 32)
                row[at.FIRST_SLOT], row[at.SLOTS], used = used, size, used + 2 * size
        return used

    def _tallied(self, records: Records, cells: Table) -> None:
        assert records.seeds is not None
        tables = self._rows, self._trail, self._slots
        at.profile_records(records.data, cells, records.seeds, *tables, self._texts, self._values)

    def _of_strings(self, row: Ints) -> dict[str, Any]:
        """Exact while the different strings fit; past that, estimated from those drawn."""
        first, size, distinct = row[[at.FIRST_SLOT, at.SLOTS, at.DISTINCT]].tolist()
        is_exact = 2 * distinct <= size
        start, scale = (
            (first, 1) if is_exact else (first + size, (1 << 32) / max(row[at.CHANCE], 1))
        )
        slots = self._slots[start : start + size]
        counts = slots[:, at.COUNT] * (slots[:, at.SIZE] <= at.LONGEST_STRING)
        least = max(np.sort(counts)[-COMMONEST], 1 if is_exact else _LEAST_DRAWS)
        common = sorted(
            (-int(counts[slot]), self._string(start + slot))
            for slot in np.flatnonzero(counts >= least).tolist()
        )
        commonest = [
            {"value": _spelled(string), "count": round(-count * scale)}
            for count, string in common[:COMMONEST]
        ]
        return {"distinct": distinct if is_exact else None, "commonest": commonest}

    def _string(self, slot: int) -> bytes:
        return self._texts[slot * at.LONGEST_STRING :][: self._slots[slot, at.SIZE]].tobytes()


def _kind(seen: Seen) -> int:
    return KIND_TAGS[dtype_named(seen.dtypes[0])]


def _of_numbers(row: Ints) -> dict[str, Any]:
    """The range and the mean are those of the finite values."""
    count, not_finite, least, most = row[[at.FINITE, at.NOT_FINITE, at.LEAST, at.MOST]].tolist()
    if not count:
        return {"min": None, "max": None, "mean": None, "non_finite": not_finite}
    bits, point = at.INTEGER_DIGIT_BITS, 0
    if row[at.KIND] == FLOAT_LIST:
        bits, point = at.FLOAT_DIGIT_BITS, at.FLOAT_POINT
        least, most = _float_ranked(least), _float_ranked(most)
    total = sum(digit << bits * place for place, digit in enumerate(row[at.DIGITS :].tolist()))
    mean = float(Fraction(total, count << point))
    return {"min": least, "max": most, "mean": mean, "non_finite": not_finite}


def _float_ranked(rank: int) -> float:
    """With the fewest digits that give the same float32, as a batch's JSON has it."""
    size = float(str(np.uint32(abs(rank)).view(np.float32)))
    return -size if rank < 0 else size


def _spelled(string: bytes) -> str | dict[str, str]:
    try:
        return string.decode()
    except UnicodeDecodeError:
        return {"b64": base64.b64encode(string).decode()}
