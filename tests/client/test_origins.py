"""Streams that choose, mix or pack their records, or read a TFDS folder, as a client sees them."""

import json
import shutil
from itertools import islice

import pytest

import recordfeed
from tests.support.features import exact
from tests.support.records import example, write_ids, write_records
from tests.support.reference import PROJECT


@pytest.fixture
def client(connect, server):
    return connect(server.url)


@pytest.fixture
def sources(folder):
    for name, count in (("a", 30), ("b", 10)):
        records = [example(tokens=[n + 1] * (n % 5 + 1), stars=[n]) for n in range(count)]
        write_records(folder / name / "part", records)
    return {name: {"file_pattern": f"{folder.name}/{name}"} for name in "ab"}


@pytest.mark.parametrize(
    "options",
    [
        {"split": "[:33%]+[-7:]"},
        {"where": "id % 3 == 0", "shuffle": "global", "world_size": 2, "rank": 1},
        {"split": "[15:]", "num_shards": 2, "shard_index": 0, "num_epochs": 2},
    ],
    ids=str,
)
def test_len_counts_the_chosen_records(client, folder, options):
    write_ids(folder, [10, 10, 83])
    stream = client.stream(folder.name, **{"num_epochs": 1, "batch_size": 4} | options)
    assert len(stream) == sum(1 for _ in stream) > 0


def test_a_tfds_folder(client, folder):
    shutil.copytree(PROJECT / "tests/fixtures/tfds/episodes", folder / "episodes")
    origin = {"tfds": f"{folder.name}/episodes", "split": "train[1:]"}
    options = {"batch_size": 2, "num_epochs": 1, "shuffle": False, **origin}
    batches = list(stream := client.stream(**options))
    records = client.files(count=True, **origin)["records"]
    assert len(stream) == len(batches) and sum(batch.size for batch in batches) == records
    steps = list(client.stream(features=["steps/*"], **options))
    assert steps[0] and exact(steps) == exact(
        [{name: batch[name] for name in batch if name.startswith("steps/")} for batch in batches]
    )
    assert client.schema(**origin)["features"].keys() == batches[0].keys()
    pytest.importorskip("pyarrow")
    assert client.table(**origin).shape == (records, len(batches[0]))


@pytest.mark.filterwarnings("ignore:unused_records")
def test_a_mix(client, sources):
    listing = client.files(sources=sources, count=True)
    assert [(file["source"], file["records"]) for file in listing["files"]] == [
        ("a", 30),
        ("b", 10),
    ]
    patterns = {name: source["file_pattern"] for name, source in sources.items()}
    assert client.files(sources=patterns)["files"] == [
        file | {"records": None} for file in listing["files"]
    ]
    options = {"sources": sources, "features": "auto", "batch_size": 4, "num_epochs": 1}
    whole = list(stream := client.stream(**options))
    assert (stream.end["reason"], stream.end["source"]) == ("source_exhausted", "b")
    with pytest.raises(TypeError, match="with sources"):
        len(stream)
    assert len(client.stream(sources=sources, max_batches=3)) == 3

    first, resumed = client.stream(**options), client.stream(**options)
    assert len(list(islice(first, 2))) == 2
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert resumed.state_dict()["specs"]["features"].keys() == {"tokens", "stars"}
    assert exact(list(resumed)) == exact(whole[2:])
    pytest.importorskip("pyarrow")
    assert client.table(sources=sources).num_rows == listing["records"] == 40


def test_what_packing_cuts_is_counted(client, sources):
    pack = {"length": 4, "method": "best_fit", "too_long": "truncate"}
    stream = client.stream(features=["tokens"], pack=pack, num_epochs=1, **sources["b"])
    assert sum(int((batch["segment_ids"] > 0).sum()) for batch in stream) == 28
    assert (stream.end["too_long"], stream.end["truncated"]) == (2, 2)


def test_a_file_rewritten_at_the_same_size_ends_the_pass(client, folder):
    write_records(folder / "part", [example(id=[n]) for n in range(100)])
    stream = client.stream(folder.name, features=["id"], batch_size=10, num_epochs=1)
    assert len(list(islice(stream, 2))) == 2
    state = stream.state_dict()
    write_records(folder / "new", [example(id=[99 - n]) for n in range(100)]).replace(
        folder / "part"
    )
    with pytest.raises(recordfeed.Error, match="data_loss"):
        next(iter(stream))
    stream.load_state_dict(state)
    with pytest.raises(recordfeed.Error, match="written again"):
        next(iter(stream))


def test_the_servers_warnings_are_raised(client, folder):
    write_records(folder / "part-00000-of-00002", [example(id=[1])])
    with pytest.warns(recordfeed.Warning) as caught:
        named = f"{folder.name}/part-00000-of-00002"  # which is therefore not refused
        assert len(list(client.stream(named, features="auto", num_epochs=1))) == 1
    assert [each.message.code for each in caught] == ["missing_shards"]


@pytest.mark.parametrize(
    "grouping",
    [{"pack": {"length": 8}}, {"batch_by_length": {"by": "tokens", "max_tokens": 12}}],
    ids=["pack", "batch_by_length"],
)
def test_a_torch_loader_shares_a_grouped_mix_among_workers(server, sources, grouping):
    pytest.importorskip("torch")
    options = {"sources": sources, "features": ["tokens"], "num_epochs": 1, **grouping}
    options |= {"on_exhausted": "continue", "extras": ["seed"], "rank": 1, "world_size": 2}
    options |= {"batch_size": 2} if "pack" in grouping else {}
    stream = recordfeed.Client(server.url).stream(**options)
    loader = recordfeed.torch.Loader(recordfeed.torch.Dataset(server.url, **options), 2)
    for _ in range(2):
        assert exact(list(loader)) == exact(list(stream)) != []
