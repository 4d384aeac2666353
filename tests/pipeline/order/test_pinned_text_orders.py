"""The orders of pairs, of limited rows and of budgets, with their cursors, as first written."""

import json
from contextlib import closing
from pathlib import Path

import pytest

from recordfeed_engine.options.stream import StreamOptions
from tests.pipeline.order.test_text_orders import FORMS, stored_forms, write_numbers_tokenizer
from tests.support.engine import with_engine
from tests.support.units import write_source

PINNED = Path(__file__).parents[2] / "fixtures/text_orders.json"
RAGGED = {"dtype": "int64", "kind": "ragged"}
BEST_FIT = {"method": "best_fit", "window": 12, "too_long": "truncate", "eos": {"tokens": 1}}
FIXED_LENGTH = {
    "features": {"id": "int64", "tokens": RAGGED | {"kind": "padded", "length": 8}},
    "shuffle": False,
    "batch_by_length": {"by": "tokens", "max_tokens": 16},
}
CASES = {
    "pairs": {
        "features": {"id": "int64", "tokens": RAGGED, "targets": RAGGED},
        "shuffle": "global",
        "pack": BEST_FIT | {"length": {"tokens": 12, "targets": 10}},
    },
    "few segments of joined text": {
        "features": {"id": "int64", "tokens": FORMS["joined_text"]},
        "pack": BEST_FIT | {"length": 16, "max_segments": 3},
    },
    "a budget with a fixed length": FIXED_LENGTH,
}


def emitted(root, options):
    """Each step's cursor and the ids of its records, row by row, and then the stream's warnings."""
    options = {"file_pattern": "a", "num_epochs": 1, "batch_size": 2} | options

    async def run(engine):
        steps, warnings = [], []
        with closing(await engine.open_stream(StreamOptions.read(options, engine.limits))) as own:
            while batches := await own.next():
                steps += [[each.fields["cursor"], each.body["id"].tolist()] for each in batches]
                warnings += [w["code"] for each in batches for w in each.fields.get("warnings", ())]
        return steps, warnings

    return with_engine(root, run)


def write_files(root):
    files = write_source(root / "a", [[n % 8 for n in range(20)]], first_id=1, more=stored_forms)
    write_numbers_tokenizer(root, files)


@pytest.mark.parametrize("case", CASES)
def test_orders_and_their_cursors(tmp_path, case):
    write_files(tmp_path)
    pinned = json.loads(PINNED.read_text())[case]
    assert [ids for _, ids in emitted(tmp_path, CASES[case])[0]] == [ids for _, ids in pinned]
    resumed, warnings = emitted(tmp_path, CASES[case] | {"cursor": pinned[0][0]})
    assert [ids for _, ids in resumed] == [ids for _, ids in pinned[1:]] and not warnings


def test_a_cursor_from_before_budgets_counted_a_fixed_length_keeps_its_batches(tmp_path):
    write_source(tmp_path / "a", [[n % 8 for n in range(20)]])
    cursor = (
        "AgwBATACATEDAzMwMQAFZmFsc2UHATEIBiNaVnZafAkGIzhHSlluEwYjX1U5cSEUAjE2FQExFgQ0MDk2FwVlcnJv"
        "cgIEAgAAANBjAvQ"
    )
    rest = [[12, 3, 11, 19], [7, 15], [5, 13, 4], [16]]
    steps, warnings = emitted(tmp_path, FIXED_LENGTH | {"cursor": cursor})
    assert ([ids for _, ids in steps], warnings) == (rest, ["over_budget"])
    steps, _ = emitted(tmp_path, FIXED_LENGTH | {"cursor": steps[0][0]})
    assert [ids for _, ids in steps] == rest[1:]
