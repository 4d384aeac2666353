"""The adapter works under the oldest torch that it claims, and refuses an older one.

RECORDFEED_OLDEST_TORCH names a Python that has torch 2.6 and numpy.
"""

import importlib
import os

import pytest

import recordfeed
from tests.support.launching import launch
from tests.support.records import write_ids

PROGRAM = """
import os, sys, torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
import recordfeed.torch
from recordfeed.torch import Dataset, Loader

assert torch.__version__.startswith("2.6.")

def run_rank(rank):
    dist.init_process_group("gloo", f"file://{os.getcwd()}/group", rank=rank, world_size=2)
    options = {"features": ["id"], "batch_size": 4, "num_epochs": 1}
    stream = recordfeed.Client(sys.argv[1]).stream(sys.argv[2], rank=rank, world_size=2, **options)
    expected = [batch["id"].tolist() for batch in stream]
    for workers in (0, 2):
        loader = Loader(Dataset(*sys.argv[1:], **options), workers, pin_memory=True, device="cpu")
        ids, states = zip(*((batch["id"].tolist(), loader.state_dict()) for batch in loader))
        loader.load_state_dict(states[1])
        assert list(ids) == expected and [b["id"].tolist() for b in loader] == expected[2:]
    plain = torch.utils.data.DataLoader(Dataset(*sys.argv[1:], **options), None, num_workers=2)
    assert [batch["id"].tolist() for batch in plain] == expected
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    assert "data-parallel" in recordfeed.torch._ranks.find_place().doubt
    dist.barrier()
    os._exit(0)

torch.multiprocessing.start_processes(run_rank, nprocs=2, start_method="fork")
"""


def test_two_ranks_load_and_resume_under_torch_2_6(server, folder, tmp_path):
    if not (python := os.environ.get("RECORDFEED_OLDEST_TORCH")):
        pytest.skip("RECORDFEED_OLDEST_TORCH does not name a Python that has torch 2.6")
    write_ids(folder, [20, 15])
    launch([python, "-c", PROGRAM, server.url, folder.name], tmp_path)


def test_an_older_torch_is_refused_by_name(monkeypatch):
    torch, adapter = pytest.importorskip("torch"), recordfeed.torch
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.5.1"))
    with pytest.raises(ImportError, match=r"needs torch 2\.6 or later, not 2\.5\.1"):
        importlib.reload(adapter)
