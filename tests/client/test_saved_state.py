import json

import pytest

import recordfeed
from tests.pipeline.order.test_resume import PINNED_CURSOR, PINNED_OPTIONS
from tests.support.http import Server
from tests.support.order import epoch_order
from tests.support.records import write_ids

PINNED_STATE = """{"version": 1, "start_epoch": 0, "cursor": "%s", "batches": 6, "specs":
    {"features": {"id": {"dtype": "int64", "kind": "dense", "shape": []}}, "sequence_features": {}}}
"""


def test_a_version_1_state_still_resumes_with_its_own_specs(tmp_path):
    files = write_ids(tmp_path, [1500, 40, 0, 2000])
    with Server(tmp_path) as server:
        stream = recordfeed.Client(server.url).stream(
            ".", features="auto", num_epochs=1, **PINNED_OPTIONS
        )
        stream.load_state_dict(json.loads(PINNED_STATE % PINNED_CURSOR))
        batches = list(stream)
    assert [list(batch) for batch in batches] == [["id"], ["id"]]  # inference would add `pad`
    expected = epoch_order(files, file_buffer_size=100, file_parallelism=2)[3000:]
    assert [n for batch in batches for n in batch["id"]] == expected


@pytest.mark.parametrize(
    ("state", "code"),
    [({}, "invalid_argument"), ({"version": 2}, "conflict"), ({"version": 1}, "invalid_argument")],
)
def test_what_is_no_state_of_ours_is_refused(state, code):
    with pytest.raises(recordfeed.Error) as refused:
        recordfeed.Client().stream("data").load_state_dict(state)
    assert refused.value.code == code
