"""The real launchers and trainers see every record once, and resume at the next batch."""

import json
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import recordfeed
from recordfeed_server.sample_data import write_sample
from tests.support.http import Server
from tests.support.launching import launch
from tests.support.network import isolated
from tests.support.records import write_ids

SCRIPT = Path(__file__).with_name("trainers.py")
RECORDS = 54  # 7 steps of 8


class Run:
    """What the ranks saw, and the batches that the plain client gets."""

    def __init__(self, folder, name, launcher, needs):
        if not all(map(find_spec, needs)):
            pytest.skip(f"needs {needs}")
        (root := folder / "root").mkdir()
        write_sample(root)
        write_ids(root / "ids", [20, RECORDS - 20])
        self._folder = folder
        with isolated(), Server(root) as server:
            launch([sys.executable, *launcher, SCRIPT, name, server.url, folder], folder)
            client = recordfeed.Client(server.url)

            def passes(count=4, **options):
                stream = client.stream("ids", features=["id"], **{"num_epochs": 1} | options)
                return [batch["id"].tolist() for _ in range(count) for batch in stream]

            self.ranks = [passes(batch_size=4, rank=rank, world_size=2) for rank in (0, 1)]
            self.alone = passes(batch_size=8)
            self.endless = passes(1, batch_size=8, num_epochs=0, max_batches=21)
        self.seen = self.reports(name)

    def reports(self, name):
        return [json.loads((self._folder / f"{name}-{r}.json").read_text()) for r in (0, 1)]

    def check(self, case, start, stop, reports=None):
        found = [seen[case] for seen in reports or self.seen]
        assert found == [batches[start:stop] for batches in self.ranks], case
        last_epoch = [n for batches in found for batch in batches[-7:] for n in batch]
        assert sorted(last_epoch) == list(range(RECORDS))


def test_torchrun_accelerate_and_hugging_face(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    run = Run(tmp_path, "torchrun", torchrun, ["torch", "accelerate", "transformers"])
    run.check("variables", 0, 14)
    for library in ("accelerate", "trainer"):
        run.check(library, 0, 21)
        run.check(f"{library} after 9", 9, 21)
        run.check(f"{library} after 14", 14, 21)
    for seen in run.seen:
        assert seen["synced"] == [step in (3, 6) for step in range(7)] * 3
        assert all("recordfeed.torch.Loader" in seen[f"dispatch {on}"] for on in (True, False))
        for case in ("skipping with no epoch", "skipping with no length"):
            assert "recordfeed.huggingface.Trainer" in seen[case]


def test_lightning_and_ranks_that_are_forked(tmp_path):
    run = Run(tmp_path, "lightning", [], ["torch", "accelerate", "lightning", "torchdata"])
    run.check("forked", 0, 14, run.reports("forks"))
    run.check("plain", 0, 21)
    resumes = {"": 0, " after step=9": 9, " after step=14": 14, " after epoch=1": 14}
    seen = run.seen[0]
    for resume, done in resumes.items():
        run.check(f"ddp{resume}", done, 21)
        assert seen[f"unsized{resume}"] == run.alone[done:21], resume
        assert seen[f"stretches{resume}"] == run.endless[done:], resume

    limited = [batch for step, batch in enumerate(run.alone[:21]) if step % 7 < 3]
    for resume, done in {
        "": 0,
        " after step=5": 5,
        " after step=6": 6,
        " after epoch=1": 6,
    }.items():
        assert seen[f"limited{resume}"] == limited[done:], resume
    assert seen["stopped"] == seen["stopped by steps"] == run.alone[:21]
    assert seen["endless"] == run.endless
    assert seen["half"] == seen["predict"] == run.alone[:7]
    assert seen["half, validation"] == run.alone[:2] + run.alone[:7]  # after its sanity check

    assert seen["limited, 0 workers"] == seen["limited, 1 workers"] == limited
    assert "recordfeed.torch.Loader" in seen["prepared alone"]
    assert "has no `_combined_loader_states_to_load`" in seen["other Lightning"]
