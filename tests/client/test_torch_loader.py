"""`recordfeed.torch.Loader` and torchdata's loader keep their place."""

import json
import pickle
from dataclasses import dataclass
from itertools import islice
from unittest.mock import MagicMock

import pytest

import recordfeed
from tests.support import scripted
from tests.support.records import write_ids

torch = pytest.importorskip("torch")
Dataset, Loader = recordfeed.torch.Dataset, recordfeed.torch.Loader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital'")
PERSISTENT = {"num_workers": 2, "persistent_workers": True}
every_loader = pytest.mark.parametrize(
    "how", [{}, {"num_workers": 2}, PERSISTENT], ids=["0", "2", "2-persistent"]
)
finite_or_limited = pytest.mark.parametrize(
    "more", [{}, {"num_epochs": 0, "max_batches": 7}], ids=["epoch", "limit"]
)


@pytest.fixture
def options(folder):
    """7 batches an epoch."""
    write_ids(folder, [20, 3, 30])
    return {"file_pattern": folder.name, "features": ["id"], "batch_size": 8, "num_epochs": 1}


def as_pair(batch):
    return batch["id"].numpy(), batch.index


def ids(pairs):
    return [each.tolist() for each, _ in pairs]


def passes(client, options, count):
    stream = client.stream(**options)
    return [[batch["id"].tolist() for batch in stream] for _ in range(count)]


@every_loader
@finite_or_limited
def test_a_state_resumes_at_the_next_batch(client, options, how, more):
    options |= more
    expected = passes(client, options, 4)
    original = Loader(Dataset(client, transform=as_pair, **options), num_workers=3)
    assert len(original) == 7 and ids(islice(original, 7)) == expected[0]
    states = [original.state_dict(), *(original.state_dict() for _ in original)]
    assert original.state_dict() == states[-1]

    resumed = Loader(Dataset(client, transform=as_pair, **options), device="cpu", **how)
    for done in (0, 1, 6):
        resumed.load_state_dict(json.loads(json.dumps(states[done])))
        assert resumed.state_dict() == states[done]
        assert [ids(resumed), ids(resumed)] == [expected[1][done:], expected[2]]
    resumed.load_state_dict(states[7])
    assert [ids(resumed), ids(resumed)] == expected[2:]
    stream = client.stream(**options)
    stream.load_state_dict(states[3])
    assert [batch["id"].tolist() for batch in stream] == expected[1][3:]


def test_a_loop_over_epochs_needs_no_special_case(client, options):
    expected = passes(client, options, 3)
    loader = Loader(Dataset(client, transform=as_pair, **options))
    loader.set_epoch(1)
    states = [loader.state_dict() for _ in loader]
    for done, first_epoch in [(3, 1), (7, 1), (7, 2)]:
        loader.load_state_dict(states[done - 1])
        rest = []
        for epoch in range(first_epoch, 3):
            loader.set_epoch(epoch)
            rest += ids(loader)
        assert rest == expected[1][done:] + expected[2]
    loader.dataset.set_epoch(0)
    assert ids(loader) == expected[0]


@every_loader
def test_a_pass_left_early_is_followed_by_other_records(client, options, how):
    loader = Loader(Dataset(client, transform=as_pair, **options), **how)
    epochs = passes(client, options, 6)
    assert [ids(islice(loader, 4)) for _ in range(5)] == [each[:4] for each in epochs[:5]]
    state = loader.state_dict()
    assert state["batches"] == 4
    next(iter(loader))  # a look loses nothing, at the start of a pass or within one
    assert ids(loader) == epochs[5]
    loader.load_state_dict(state)
    next(iter(loader))
    assert ids(loader) == epochs[4][4:]

    expected, stretches = epochs[0], options | {"num_epochs": 0, "max_batches": 7}
    loader = Loader(Dataset(client, transform=as_pair, **stretches), **how)
    assert ids(islice(loader, 2)) + ids(islice(loader, 3)) == expected[:5]
    endless = Loader(Dataset(client, transform=as_pair, **options | {"num_epochs": 0}), **how)
    assert ids(islice(endless, 2)) + ids(islice(endless, 3)) == expected[:5]
    assert ids(islice(pickle.loads(pickle.dumps(endless)), 1)) == expected[5:6]


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_arrive_on_the_device_as_they_were_made(client, options, workers):
    batches = list(Loader(Dataset(client, **options), workers, device="meta"))
    assert [(batch.index, batch["id"].is_meta) for batch in batches] == [
        (n, True) for n in range(7)
    ]
    pair = next(iter(Loader(Dataset(client, transform=as_pair, **options), workers, device="meta")))
    assert type(pair) is tuple and pair[0].is_meta and pair[1] == 0


def test_a_workers_warnings_and_errors_reach_the_trainer():
    suspect = [{"code": "missing_shards", "message": "one is absent"}]
    answers = [
        scripted.reply(),
        scripted.stream(scripted.batch(0, warnings=suspect)),
        scripted.refusal(422, "data_loss", record=3),
    ]
    with scripted.Scripted(*answers) as server:
        batches = iter(Loader(Dataset(server.url, "data"), num_workers=1))
        with pytest.warns(recordfeed.Warning, match="one is absent"):
            assert next(batches).index == 0
        with pytest.raises(recordfeed.Error) as caught:
            next(batches)
    assert (caught.value.code, caught.value.details) == ("data_loss", {"record": 3})


def test_the_state_of_a_thousand_buffered_sources_loads(client):
    """Such a cursor has up to 400 characters for each source. Reaching one takes a long run."""
    sources = {f"source {n}": {"file_pattern": "data"} for n in range(1000)}
    loader = Loader(Dataset(client, sources=sources, features={"id": "int64"}))
    state = loader.state_dict() | {"cursor": "x" * 400_000, "batches": 400}
    loader.load_state_dict(state)
    assert loader.state_dict() == state


@dataclass(frozen=True)
class Pair:
    inputs: object
    others: dict


class Opaque:
    __slots__ = ["tensor"]

    def __init__(self, tensor):
        self.tensor = tensor

    def to(self, *args, **kwargs):
        return Opaque(self.tensor.to(*args, **kwargs))


def test_tensors_in_any_class_are_kept_safe_from_the_next_copy(client, options, monkeypatch):
    """CUDA is a mock, so this sees what is asked of it, and no real copy."""
    recorded = []

    class OnCuda(torch.Tensor):
        is_cuda = True

        def record_stream(self, stream):
            recorded.append((id(self), stream))

    monkeypatch.setattr(recordfeed.torch._devices, "cuda", cuda := MagicMock())
    monkeypatch.setattr(torch.Tensor, "to", lambda self, *_, **__: self.as_subclass(OnCuda))

    def transform(batch):
        return Pair(batch["id"], {"deep": Opaque(batch["id"] + 1)})

    pair = next(iter(Loader(Dataset(client, transform=transform, **options), device="cuda")))
    tensors = pair.inputs, pair.others["deep"].tensor
    assert set(recorded) == {(id(tensor), cuda.current_stream()) for tensor in tensors}


@pytest.mark.parametrize(("accelerator", "pins"), [("cuda", 7), ("mps", 0)])
def test_memory_is_pinned_where_a_dataloader_would(client, options, monkeypatch, accelerator, pins):
    pinned = []
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device(accelerator))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: pinned.append(self) or self)
    assert len(list(Loader(Dataset(client, **options), pin_memory=True))) == 7
    assert len(pinned) == pins


def test_what_a_loader_refuses(client, options):
    with pytest.raises(recordfeed.Error, match="set batch_size there"):
        Loader(Dataset(client, **options), batch_size=4)
    with pytest.raises(recordfeed.Error, match="takes a recordfeed"):
        Loader(client.stream(**options))


@every_loader
@finite_or_limited
def test_torchdatas_loader_resumes_at_the_next_batch(client, options, how, more):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    options |= more
    expected = passes(client, options, 3)

    def loader(state=None):
        made = stateful(Dataset(client, transform=as_pair, **options), batch_size=None, **how)
        made.load_state_dict(pickle.loads(pickle.dumps(state or {})))
        return made

    original = loader()
    assert ids(original) == expected[0]
    after_a_pass = original.state_dict()
    states = [original.state_dict() for _ in original]
    for done in (1, 4, 7):
        resumed = loader(states[done - 1])
        assert [ids(resumed), ids(resumed)] == [expected[1][done:], expected[2]]
    assert ids(loader(after_a_pass)) == expected[1]
    next(iter(resumed := loader(states[0])))
    assert ids(loader(resumed.state_dict())) == expected[1][2:]
    if more and how:  # its workers cannot tell where an endless stream was left
        failing = iter(resumed)
        for _ in range(2):
            with pytest.raises(recordfeed.Error, match="Loader"):
                next(failing)
        assert not list(failing)
    else:
        assert ids(resumed) == expected[2 if how else 1]


def test_stored_states_still_load(client, options):
    """A Loader's at the end of epoch 2, and what torchdata saves for a worker that has ended it."""
    stream = """"version": 1, "cursor": null, "batches": 0,
        "specs": {"features": {"id": {"dtype": "int64", "cast": "int8"}}, "sequence_features": {}},
        "inferred_for": {"features": ["id"]}"""
    of_loader = f'{{{stream}, "start_epoch": 3, "ended_pass": 2, "trainers_epoch": 2}}'
    of_worker = f'{{"start": {{{stream}, "start_epoch": 2}}, "position": null, "has_ended": true}}'
    loader, dataset = Loader(Dataset(client, **options)), Dataset(client, **options)
    loader.load_state_dict(json.loads(of_loader))
    assert loader.state_dict() == json.loads(of_loader)
    iter(dataset).load_state_dict(json.loads(of_worker))
    for batches in (loader, dataset):
        first = next(iter(batches))
        assert (first.epoch, first["id"].dtype) == (3, torch.int8)
