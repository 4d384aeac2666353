"""Choosing rows, padding and Arrow, for batches of numpy arrays and of tensors."""

import pickle

import numpy as np
import pytest

import recordfeed
from recordfeed import Batch, Padded, Ragged, Sparse
from tests.support.features import exact
from tests.support.records import example, write_records

ROWS = [[[1, 2], [3]], [], [[4, 5, 6]], [[], [7]]]
CHOICES = [
    slice(None, 2),
    slice(1, 99),
    slice(3, 1),
    slice(None, None, -2),
    [3, 0, 0, -2],
    [],
    [True, False, False, True],
    np.array([2], np.uint8),
]


def splits(rows):
    return np.cumsum([0, *map(len, rows)])


def batch_of(rows):
    """Built row by row, so that it can say what choosing rows should give."""
    steps = [step for row in rows for step in row]
    values = np.array([n for step in steps for n in step], np.int64)
    places = [(i, j, k) for i, r in enumerate(rows) for j, s in enumerate(r) for k in range(len(s))]
    sums = [[*map(sum, row), 0, 0][:2] for row in rows]
    batch = Batch(
        dense=np.array(sums, np.float32).reshape(-1, 2),
        text=np.array([b"%d\0" % len(row) for row in rows], object),
        ragged=Ragged(values, (splits(rows), splits(steps))),
        pairs=Ragged(np.array([[len(s), -1] for s in steps], int).reshape(-1, 2), (splits(rows),)),
        sparse=Sparse(np.array(places, int).reshape(-1, 3), values, np.array([len(rows), 2, 3])),
        padded=Padded(np.array(sums, int).reshape(-1, 2), np.diff(splits(rows))),
    )
    vars(batch).update(index=4, epoch=1, size=len(rows), cursor="here", skipped=0)
    return batch


@pytest.fixture(params=["numpy", "torch"])
def convert(request):
    if request.param == "numpy":
        return lambda batch: batch
    pytest.importorskip("torch")
    return lambda batch: recordfeed.torch._tensor_batch(batch, vars(batch))


@pytest.mark.parametrize("choice", CHOICES, ids=str)
def test_take_is_a_batch_of_those_rows(convert, choice):
    whole = convert(batch_of(ROWS))
    expected = convert(batch_of([ROWS[n] for n in np.arange(4)[choice]]))
    taken = whole.take(choice)
    assert exact(taken) == exact(expected) and vars(taken) == vars(expected)
    assert type(taken) is type(whole) and whole.size == 4
    assert exact(whole["ragged"][choice]) == exact(expected["ragged"])
    assert type(taken["ragged"].row_splits[1]) is type(whole["dense"])


def test_rows_may_be_chosen_by_the_librarys_own_arrays(convert):
    whole = convert(batch_of(ROWS))
    assert exact(whole.take(whole["dense"][:, 0] > 0)) == exact(whole.take([0, 2]))
    assert whole["ragged"][whole["padded"].lengths[0]][0].tolist() == [4, 5, 6]


@pytest.mark.parametrize("choice", [[4], [-5], [True], [0.5], [[0]], 1])
def test_what_chooses_no_rows_is_refused(choice):
    with pytest.raises(IndexError):
        batch_of(ROWS).take(choice)


def test_to_padded_pads_or_cuts(convert):
    batch = convert(batch_of(ROWS))
    for name in ("ragged", "sparse"):
        one_step = [[[1, 2, 9]], [[9, 9, 9]], [[4, 5, 6]], [[9, 9, 9]]]
        assert batch[name].to_padded(9, length=1).tolist() == one_step
        assert batch[name].to_padded(length=5).shape == (4, 5, 3)
        assert type(batch[name].to_padded()) is type(batch["dense"])
    assert batch["ragged"].to_padded(length=[None, 1])[:, :, 0].tolist()[::3] == [[1, 3], [0, 7]]
    assert batch["pairs"].to_padded(length=3)[2].tolist() == [[3, -1], [0, 0], [0, 0]]
    assert batch.take([])["pairs"].to_padded(length=3).shape == (0, 3, 2)
    with pytest.raises(ValueError, match="2 ragged"):
        batch["ragged"].to_padded(length=[1, 1, 1])


def test_a_torch_batch_keeps_its_attributes_wherever_it_goes():
    torch = pytest.importorskip("torch")
    batch = recordfeed.torch._tensor_batch(batch_of(ROWS), vars(batch_of(ROWS)))
    moved = batch.to("meta", torch.float16, non_blocking=True)
    parts = [moved["dense"], moved["ragged"].values, moved["ragged"].row_splits[1]]
    assert [(each.device.type, each.dtype) for each in parts] == [
        ("meta", dtype) for dtype in (torch.float16, torch.float16, torch.int64)
    ]
    assert moved["sparse"].indices.is_meta and moved["padded"].lengths.is_meta
    rebuilt = type(batch)({name: feature for name, feature in batch.items()})  # noqa: C416
    for each in (moved, rebuilt, pickle.loads(pickle.dumps(batch))):
        assert vars(each) == vars(batch) and each["text"].tolist() == batch["text"].tolist()
    assert not vars(type(batch)({"dense": batch["dense"][:1]}))


def test_pinning_reaches_every_tensor(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor.to("meta"))  # no GPU
    batch = recordfeed.torch._tensor_batch(batch_of(ROWS), vars(batch_of(ROWS)))
    pinned = torch.utils.data._utils.pin_memory.pin_memory(batch)
    assert vars(pinned) == vars(batch) and pinned["dense"].is_meta
    assert pinned["ragged"].row_splits[0].is_meta and batch["padded"].pin_memory().lengths.is_meta


def test_to_arrow(convert):
    pytest.importorskip("pyarrow")
    columns = convert(batch_of(ROWS)).to_arrow()
    columns.validate(full=True)
    assert columns.to_pydict() == {
        "dense": [[3, 3], [0, 0], [15, 0], [0, 7]],
        "text": [b"2\0", b"0\0", b"1\0", b"2\0"],
        "ragged": ROWS,
        "pairs": [[[len(step), -1] for step in row] for row in ROWS],
        "sparse": ROWS,
        "padded": [[3, 3], [], [15], [0, 7]],
    }
    empty = convert(batch_of([])).to_arrow()
    assert (empty.num_rows, empty.schema) == (0, columns.schema)


def test_a_table_has_nulls_where_values_are_missing(connect, server, folder):
    pytest.importorskip("pyarrow")
    records = [example(id=[n], fare=[1.5], name=[b"a"], stops=[n]) for n in range(3000)]
    records.append(example(id=[3000], name=None, stops=[1, 2]))  # later than inference looks
    write_records(folder / "part", records)
    client = connect(server.url)
    table = client.table(folder.name)
    assert table["id"].to_pylist() == list(range(3001))
    assert table.slice(2999).to_pylist() == [
        {"id": 2999, "fare": 1.5, "name": b"a", "stops": [2999]},
        {"id": 3000, "fare": None, "name": None, "stops": [1, 2]},
    ]
    assert client.table(folder.name, limit=300, features=["stops"]).to_pydict() == {
        "stops": list(range(300))
    }
    assert client.table(folder.name, limit=0).column_names == table.column_names
    endless = {"num_epochs": 0, "features": {"id": "int64"}}
    assert client.table(folder.name, limit=3005, **endless)["id"][-1].as_py() == 3
    with pytest.raises(recordfeed.Error, match="needs a limit"):
        client.table(folder.name, **endless)


def test_the_taxi_files_reach_pandas_and_polars(real_server):
    polars, _ = pytest.importorskip("polars"), pytest.importorskip("pandas")
    client = recordfeed.Client(real_server.url)
    pattern = "tfx-taxi/Split-train"
    table = client.table(pattern)
    specs = {
        name: {"dtype": spec["dtype"], "kind": "ragged"}
        for name, spec in client.schema(pattern)["features"].items()
    }
    [whole] = client.stream(pattern, features=specs, batch_size=20_000, num_epochs=1)
    missing = {name: int((np.diff(f.row_splits[0]) == 0).sum()) for name, f in whole.items()}
    assert table.num_rows == whole.size and missing["company"] > 1000
    assert table.to_pandas().isna().sum().to_dict() == missing
    assert polars.from_arrow(table).null_count().to_dicts() == [missing]
    assert table.to_pandas()["fare"].sum() == pytest.approx(whole["fare"].values.sum())
