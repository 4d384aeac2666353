"""Evaluation, tensor parallelism and resuming are right under the real frameworks."""

import json
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import recordfeed
from tests.support.http import Server
from tests.support.launching import launch
from tests.support.network import isolated
from tests.support.records import example, write_ids, write_records

# With batches of 8 on two or three ranks: fewer records than ranks, just past a whole step, and
# in between.
COUNTS = [1, 2, 49, 35, 44]
every_count = pytest.mark.parametrize("count", COUNTS)
two_and_three_ranks = pytest.mark.parametrize("world_size", [2, 3])


class Jobs:
    def __init__(self, folder):
        root, other_root = folder / "root", folder / "other"
        for count in COUNTS:
            write_ids(root / f"counts/{count}", [count])
        documents = [example(input_ids=[n + 1] * (n % 5) + [n, 49, n]) for n in range(28)]
        write_records(root / "documents/part", documents)
        shutil.copytree(root, other_root)
        write_records(other_root / "counts/49/part-00001", [example(id=[49])])
        with isolated(), Server(root) as server, Server(other_root) as other:
            script = Path(__file__).with_name("jobs.py")
            launch([sys.executable, script, server.url, other.url, folder], folder)
            client = recordfeed.Client(server.url)
            self.order = {}
            for count in COUNTS:
                stream = client.stream(f"counts/{count}", features=["id"], num_epochs=1)
                self.order[count] = [n for batch in stream for n in batch["id"].tolist()]
        self._folder = folder

    def seen(self, world_size, name):
        """What each rank noted under this name."""
        paths = [self._folder / f"seen-{world_size}-{rank}.json" for rank in range(world_size)]
        return [json.loads(path.read_text())[name] for path in paths]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    if not all(map(find_spec, ["torch", "accelerate", "lightning", "transformers"])):
        pytest.skip("needs the training frameworks")
    return Jobs(tmp_path_factory.mktemp("jobs"))


@two_and_three_ranks
@every_count
def test_every_framework_gives_the_one_process_metric(jobs, world_size, count):
    def on_every_rank(name):
        first, *others = jobs.seen(world_size, f"{name} {count}")
        assert all(each == first for each in others)
        return first

    order, total, mean = jobs.order[count], sum(range(count)), (count - 1) / 2
    assert on_every_rank("by hand") == [total, count]
    assert on_every_rank("accelerate") == on_every_rank("padded") == order
    assert sum(jobs.seen(world_size, f"copies {count}")) == -count % world_size
    assert on_every_rank("lightning") == pytest.approx([mean, mean])
    predicted = jobs.seen(world_size, f"predicted {count}")
    assert sorted(n for rank in predicted for batch in rank for n in batch) == sorted(order)
    assert on_every_rank("trainer") == pytest.approx([mean, count, total])
    assert jobs.seen(1, f"trainer {count}") == [pytest.approx([mean, count, total])]
    assert on_every_rank("trainer predicted") == [2 * n for n in order]


@two_and_three_ranks
def test_a_language_models_loss_does_not_depend_on_the_ranks(jobs, world_size):
    [alone] = jobs.seen(1, "language loss")
    assert jobs.seen(world_size, "language loss") == [pytest.approx(alone)] * world_size


@pytest.mark.parametrize(
    "how", ["lightning", "lightning, DataLoader", "accelerate", "own mesh, told"]
)
def test_a_replicas_ranks_get_the_same_batches(jobs, how):
    first, first_twin, second, second_twin = jobs.seen(4, how)
    assert first == first_twin and second == second_twin
    assert sorted(n for batch in first + second for n in batch) == list(range(44))


def test_the_trainer_counts_a_replicas_records_once(jobs):
    assert jobs.seen(4, "trainer, told") == [[2 * n for n in jobs.order[49]]] * 4


def test_a_mesh_that_no_framework_explains_is_refused(jobs):
    assert all("data-parallel rank and world_size" in error for error in jobs.seen(4, "own mesh"))


@pytest.mark.parametrize("stream", ["finite", "endless", "sized"])
def test_the_trainer_resumes_at_the_next_batch(jobs, stream):
    for runs in jobs.seen(2, stream):
        unbroken = runs.pop("unbroken")
        assert len({cursor for _, cursor in unbroken["cursors"]}) == len(unbroken["cursors"]) > 6
        for name, resumed in runs.items():
            done = int(name.split()[0])
            assert resumed["cursors"] == [each for each in unbroken["cursors"] if each[0] >= done]
            assert resumed["weights"] == unbroken["weights"], name


def test_what_the_trainer_refuses(jobs):
    assert "transform=recordfeed.huggingface.causal_lm" in jobs.seen(1, "no causal_lm")[0]
    assert "takes no position_ids" in jobs.seen(1, "no position_ids")[0]
    assert "data_collator would not run" in jobs.seen(1, "collator")[0]
    assert "use recordfeed.huggingface.Trainer" in jobs.seen(1, "stock trainer")[0]


@pytest.mark.parametrize("workers", [0, 1])
def test_ranks_on_two_servers_get_the_same_files_or_an_error(jobs, workers):
    assert jobs.seen(2, f"replicas 35 {workers}") == [None, None]
    first, second = jobs.seen(2, f"replicas 49 {workers}")
    assert first is None and second.startswith("conflict: rank 1 began this pass on other files")
