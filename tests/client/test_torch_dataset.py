"""`recordfeed.torch.Dataset` gives a stream's batches, however its loader is set up."""

import copy
import json
import operator
import os
import threading
from itertools import islice

import numpy as np
import pytest

import recordfeed
from benchmarks.network import Proxy
from recordfeed._core import attempts
from tests.support.features import exact
from tests.support.http import eventually
from tests.support.records import example, write_ids, write_records

torch = pytest.importorskip("torch")
DataLoader, Dataset = torch.utils.data.DataLoader, recordfeed.torch.Dataset

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
LOADERS = {
    "0": {},
    "1": {"num_workers": 1},
    "2": {"num_workers": 2},
    "3": {"num_workers": 3},
    "3-persistent": {"num_workers": 3, "persistent_workers": True},
}
every_loader = pytest.mark.parametrize("how", LOADERS.values(), ids=LOADERS)
some_loaders = pytest.mark.parametrize(
    "how", [LOADERS[name] for name in ("0", "2", "3-persistent")], ids=["0", "2", "3-persistent"]
)


@pytest.fixture
def options(folder):
    """103 records: 13 batches an epoch, of which the last is short."""
    write_ids(folder, [40, 3, 60])
    order = {"file_pattern": folder.name, "file_buffer_size": 16}
    return order | {"features": {"id": "int64"}, "batch_size": 8, "num_epochs": 1}


def loader(dataset, how):
    return DataLoader(dataset, batch_size=None, **how)


def seen(batches):
    return [(b["id"].tolist(), b.index, b.epoch, b.size, b.cursor) for b in batches]


def epoch(client, options, number):
    return seen(client.stream(**options | {"start_epoch": number}))


@every_loader
def test_each_pass_is_the_streams_next_pass(client, options, how):
    options["num_epochs"] = 2
    batches, stream = loader(Dataset(client, **options), how), client.stream(**options)
    assert len(batches) == 26
    passes = [seen(batches) for _ in range(3)]
    assert passes == [seen(stream) for _ in range(3)]
    assert [each[0][2] for each in passes] == [0, 2, 4]


def test_spawned_workers(client, server, options):
    dataset = Dataset(server.url, transform=dict, transport="ws", **options | {"features": ["id"]})
    how = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "spawn"}
    batches = loader(dataset, how)
    assert [seen(batches), seen(batches)] == [epoch(client, options, n) for n in (0, 1)]
    dataset.set_epoch(7)
    assert seen(batches) == epoch(client, options, 7)


@some_loaders
def test_set_epoch(client, options, how):
    batches = loader(dataset := Dataset(client, **options), how)
    for number in (0, 0, 5, np.int64(2)):
        dataset.set_epoch(number)
        assert seen(batches) == epoch(client, options, number)
    assert seen(batches) == epoch(client, options, 3)


@some_loaders
def test_a_loop_that_counts_steps_still_moves_on(client, options, how):
    batches = loader(Dataset(client, **options), how)
    for number in range(3):
        assert seen(islice(batches, len(batches))) == epoch(client, options, number)


@some_loaders
@pytest.mark.parametrize("taken", [4, 12])
def test_a_pass_left_early_is_followed_by_the_next(client, server, options, how, taken):
    batches = loader(Dataset(client, **options), how)
    for number in range(5):
        torch.manual_seed(0)  # so that every pass's workers get the same seeds
        assert seen(islice(batches, taken)) == epoch(client, options, number)[:taken]
    assert seen(batches) == epoch(client, options, 5)
    eventually(lambda: not server.open_streams(options["file_pattern"]))


@some_loaders
def test_a_look_at_one_batch_loses_nothing(client, options, how):
    """Workers cannot tell a look from a short pass, so they give the next epoch, whole."""
    batches = loader(dataset := Dataset(client, **options), how)
    first = next(iter(batches))
    assert seen(batches) == epoch(client, options, 1 if how else 0)

    dataset.load_state_dict(dataset.state_dict(first))
    next(iter(batches))
    if how:
        failing = iter(batches)
        for _ in range(how["num_workers"]):
            with pytest.raises(recordfeed.Error, match=r"left a resumed.*Loader"):
                next(failing)
        assert not list(failing)
        dataset.set_epoch(0)
    assert seen(batches) == epoch(client, options, 0)[1:]


@some_loaders
def test_an_endless_stream_that_is_left_never_repeats_batches(client, options, how):
    options |= {"num_epochs": 0, "batch_size": 2}
    batches = loader(Dataset(client, **options), how)
    found = [seen(islice(batches, 4)) for _ in range(3)]
    if not how:
        assert [batch for each in found for batch in each] == seen(
            islice(client.stream(**options), 12)
        )
        return
    assert found == [seen(islice(client.stream(start_epoch=n, **options), 4)) for n in range(3)]
    assert seen(islice(batches, 60))[-1][2] == 4  # so epoch 4 is no longer new
    failing = iter(batches)
    for _ in range(how["num_workers"]):
        with pytest.raises(recordfeed.Error, match=r"endless pass early.*Loader"):
            next(failing)
    assert not list(failing)


def test_a_worker_that_finishes_late_cannot_undo_set_epoch(client, options):
    dataset = Dataset(client, **options)
    late = iter(dataset)
    next(late)
    dataset.set_epoch(9)
    assert len(list(late)) == 12
    assert seen(dataset) == epoch(client, options, 9)


def test_loaders_with_other_numbers_of_workers_take_turns(client, options):
    dataset = Dataset(client, **options)
    for number, how in enumerate(["3", "0", "1", "2"]):
        assert seen(loader(dataset, LOADERS[how])) == epoch(client, options, number)


def test_a_copy_keeps_its_own_place(client, options):
    dataset = Dataset(client, **options)
    batches = loader(copy.deepcopy(dataset), LOADERS["2"])
    assert [seen(batches), seen(batches)] == [epoch(client, options, n) for n in (0, 1)]
    assert seen(dataset) == epoch(client, options, 0)


@some_loaders
@pytest.mark.parametrize("limit", [1, 7, {"i": "9"}], ids=str)
@pytest.mark.parametrize("epochs", [0, 1])
def test_max_batches(client, options, how, limit, epochs):
    options |= {"num_epochs": epochs, "max_batches": limit}
    batches, stream = loader(Dataset(client, **options), how), client.stream(**options)
    for _ in range(3):
        assert len(found := seen(batches)) == len(batches) and found == seen(stream)


@some_loaders
@pytest.mark.parametrize("more", [{}, {"num_epochs": 0, "max_batches": 13}], ids=["epoch", "limit"])
def test_a_state_resumes_just_after_its_batch(client, options, how, more):
    options |= more
    batches = loader(dataset := Dataset(client, **options), LOADERS["2"])
    list(batches)
    second, third = list(batches), seen(batches)
    resumed = loader(fresh := Dataset(client, **options), how)
    for done in (1, 5, 12, 13):
        state = json.loads(json.dumps(dataset.state_dict(second[done - 1])))
        fresh.load_state_dict(state)
        fresh.set_epoch(state["start_epoch"])  # as a loop over epochs would
        rest = list(resumed)
        assert seen(rest) == seen(second[done:]) and seen(resumed) == third
        assert list(map(fresh.state_dict, rest)) == list(map(dataset.state_dict, second[done:]))

        stream = client.stream(**options)
        stream.load_state_dict(state)
        assert seen(stream) == seen(rest)


def test_a_streams_state_or_cursor_starts_a_dataset(client, options):
    stream = client.stream(**options | {"features": "auto"})
    *_, last = islice(stream, 4)
    dataset = Dataset(client, **options | {"features": "auto"})
    dataset.load_state_dict(stream.state_dict())
    for each in (dataset, Dataset(client, cursor=last.cursor, **options)):
        batches = loader(each, LOADERS["3"])
        assert seen(batches) == epoch(client, options, 0)[4:]
        assert seen(batches) == epoch(client, options, 1)


def test_the_rank_comes_from_torchruns_variables(client, options, monkeypatch):
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "3")
    own = epoch(client, options | {"rank": 2, "world_size": 3}, 0)
    assert seen(loader(Dataset(client, rank=None, **options), LOADERS["2"])) == own
    assert len(Dataset(client, **options)) == len(own) == 5
    assert seen(Dataset(client, world_size=1, **options)) == epoch(client, options, 0)


@pytest.mark.parametrize(
    "variables",
    [
        {"WORLD_SIZE": "2", "LOCAL_RANK": "1"},
        {"SLURM_NTASKS": "2", "SLURM_PROCID": "1"},
        {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"},
        {"OMPI_COMM_WORLD_SIZE": "2"},
    ],
    ids=["lightning", "slurm", "srun", "mpirun"],
)
def test_a_rank_is_never_guessed(client, options, monkeypatch, variables):
    dataset = Dataset(client, **options)  # the launcher may come later
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert len(dataset) == 7
    with pytest.raises(recordfeed.Error, match=r"one of 2 processes.*give rank"):
        seen(dataset)
    assert len(seen(Dataset(client, rank=1, **options))) == 7
    assert len(seen(Dataset(client, world_size=1, **options))) == 13


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ({"shard_index": 1, "num_shards": 2}, "each shard would be split again"),
        ({"rank": 0}, "this process is number 1 of 2"),
        ({"world_size": 4}, "but 2 are running"),
    ],
    ids=["shards", "rank", "world_size"],
)
def test_options_that_would_lose_records_under_torchrun_are_refused(
    client, options, monkeypatch, given, advice
):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(recordfeed.Error, match=advice):
        seen(Dataset(client, **options | given))
    assert len(seen(Dataset(client, rank=1, **options))) == 7
    shards = [Dataset(client, shard_index=n, num_shards=2, world_size=1, **options) for n in (0, 1)]
    assert sorted(n for each in shards for ids, *_ in seen(each) for n in ids) == list(range(103))


def test_a_lone_process_is_one_rank_unless_told_otherwise(client, options, monkeypatch):
    with pytest.raises(recordfeed.Error, match="one of 3 processes"):
        seen(Dataset(client, world_size=3, **options))
    for name, value in {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}.items():
        monkeypatch.setenv(name, value)  # as in an sbatch script, outside srun
    assert len(seen(Dataset(client, **options))) == 13


def doubled(batch):
    ids = batch["id"]
    odd_types = {"complex": ids * 1j, "bfloat": ids.bfloat16(), "array": ids.numpy()}
    return {"id": 2 * ids, "process": os.getpid(), **odd_types}


@pytest.mark.parametrize("workers", [0, 2])
def test_a_transform_runs_in_the_workers(client, options, workers):
    dataset = Dataset(client, transform=doubled, **options)
    batches = list(loader(dataset, {"num_workers": workers}))
    assert seen(batches) == [([2 * n for n in ids], *r) for ids, *r in epoch(client, options, 0)]
    assert len({batch["process"] for batch in batches} - {os.getpid()}) == workers
    types = [batches[0][name].dtype for name in ("complex", "bfloat", "array")]
    assert types == [torch.complex64, torch.bfloat16, torch.int64]
    assert dataset.state_dict(batches[2])["cursor"] == batches[2].cursor


def test_a_transform_may_return_anything_but_then_only_a_loader_has_a_state(client, options):
    dataset = Dataset(client, transform=operator.itemgetter("id"), **options)
    first = next(iter(loader(dataset, LOADERS["1"])))
    assert first.tolist() == epoch(client, options, 0)[0][0]
    for given in ([first], []):
        with pytest.raises(recordfeed.Error, match=r"last batch.*Loader"):
            dataset.state_dict(*given)


@pytest.mark.parametrize("workers", [0, 1])
def test_every_kind_of_feature_comes_through_the_loader(client, folder, workers):
    records = [
        example(n=list(range(n + 1)), big=[n + 0.5] * 40_000, s=[b"\0" * n], lists={"l": [[n]] * n})
        for n in range(4)
    ]
    write_records(folder / "part", records)
    specs = {k: {"dtype": "int64", "key": "n", "kind": k} for k in ("ragged", "sparse", "padded")}
    specs |= {"big": {"dtype": "float32", "shape": [40_000]}, "s": "string"}
    specs |= {t: specs["padded"] | {"cast": t} for t in ("uint16", "uint64", "float16", "bool")}
    lists = {"l": {"dtype": "int64", "kind": "ragged"}}
    options = {"features": specs, "sequence_features": lists, "num_epochs": 1}
    [batch] = loader(Dataset(client, folder.name, **options), {"num_workers": workers})
    [expected] = client.stream(folder.name, **options)
    assert exact(dict(batch)) == exact(dict(expected))
    assert isinstance(batch["s"], np.ndarray)
    tensors = [batch["big"], batch["uint16"].values, batch["l"].row_splits[1], batch["ragged"][1]]
    assert all(type(each) is torch.Tensor for each in tensors)
    batch["big"] += 1
    for name in ("ragged", "sparse", "l"):
        assert batch[name].to_padded(-1).equal(torch.from_numpy(expected[name].to_padded(-1)))


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_keeps_its_code_and_follows_the_batches_before_it(client, folder, workers):
    write_records(folder / "part", [*(example(id=[n]) for n in range(5)), b"\xff"])
    options = {"features": {"id": "int64"}, "batch_size": 1, "shuffle": False, "num_epochs": 1}
    ids = []
    batches = iter(loader(Dataset(client, folder.name, **options), {"num_workers": workers}))
    with pytest.raises(recordfeed.Error) as caught:
        for batch in batches:
            ids += batch["id"].tolist()
    assert not list(batches)  # which ends the workers; the collector would wait 5 s for each
    assert ids == [0, 1, 2, 3, 4]
    assert (caught.value.code, caught.value.details["record"]) == ("data_loss", 5)
    assert str(caught.value).startswith(f"data_loss: '{folder.name}/part', record 5")


def test_new_workers_wait_for_a_server_that_is_restarting(client, server, options, monkeypatch):
    monkeypatch.setattr(attempts, "_FIRST_CONTACT_SECONDS", 0)
    with Proxy(int(server.url.rpartition(":")[2])) as proxy:
        batches = loader(Dataset(proxy.url, **options), LOADERS["1"])
        proxy.down = True
        restart = threading.Timer(0.5, setattr, (proxy, "down", False))
        restart.start()
        assert len(seen(batches)) == 13
        restart.join()


@pytest.mark.filterwarnings("error::recordfeed.Warning")
def test_what_is_allowed_gives_no_warning_from_inference_or_counting(client, folder):
    write_records(folder / "part-00000-of-00002", [example(id=[1])])
    options = {"features": "auto", "num_epochs": 1, "allow": ["missing_shards"]}
    for batches in (client.stream(folder.name, **options), Dataset(client, folder.name, **options)):
        assert len(batches) == len(seen(batches)) == 1


def test_what_is_refused(client, options):
    with pytest.raises(recordfeed.Error, match="step_stride itself"):
        Dataset(client, step_stride=2, **options)
    with pytest.raises(recordfeed.Error, match="too long"):
        Dataset(client, cursor="x" * 100_000, **options)
    with pytest.raises(TypeError, match="endless"):
        len(Dataset(client, **options | {"num_epochs": 0}))
