"""The language model under real torchrun: killed, and resumed on two ranks and on three."""

import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.support.http import Server, eventually
from tests.support.network import isolated

torch = pytest.importorskip("torch")

SCRIPT = Path(__file__).parents[2] / "examples" / "torch_language_model.py"
SAVE_EVERY = 5
# The ranks are forked from it, so that the slow imports are paid once a run.
TORCHRUN = "import torch._dynamo, torch.distributed.run as run; run.main()"


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(SCRIPT))


@contextmanager
def torchrun(server, folder, ranks, steps):
    """Leaving the block kills the ranks and torchrun with SIGKILL."""
    command = [sys.executable, "-c", TORCHRUN, "--start-method=fork", "--run-path"]
    command += [f"--nproc-per-node={ranks}"]
    command += ["--master-addr=127.0.0.1", SCRIPT, f"--url={server.url}", f"--steps={steps}"]
    command += ["--length=48", "--rows=6", f"--save-every={SAVE_EVERY}"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    folder.mkdir(exist_ok=True)
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
    try:
        yield process
    finally:
        if process.poll() is None:
            for children in Path(f"/proc/{process.pid}/task").glob("*/children"):
                with suppress(FileNotFoundError, ProcessLookupError):
                    for child in children.read_text().split():
                        os.kill(int(child), signal.SIGKILL)
            process.kill()
            process.wait()


def finish(server, folder, ranks, steps):
    """Each step's number and checksum of rows, its loss, and the last weights' bytes."""
    with torchrun(server, folder, ranks, steps) as process:
        assert process.wait() == 0, (folder / "log").read_text()[-6000:]
    lines = re.findall(r"step (\d+): loss (\S+), rows (\w+)", (folder / "log").read_text())
    model = torch.load(folder / "checkpoint.pt")["model"]
    return (
        [(int(step), rows) for step, _, rows in lines],
        [float(loss) for _, loss, _ in lines],
        {name: each.numpy().tobytes() for name, each in model.items()},
    )


def test_it_resumes_to_the_same_weights_and_rows(example, tmp_path):
    root, two, three = tmp_path / "root", tmp_path / "two", tmp_path / "three"
    example["write_sources"](root, "inputs")
    if real := os.environ.get("RECORDFEED_REAL_DATA"):
        shutil.copytree(Path(real, "lingvo-wmt-tokens"), root / "wmt")
    else:
        example["write_sources"](root / "wmt", "inputs")

    with isolated(), Server(root) as server:
        with torchrun(server, two, 2, steps=10**6) as process:
            log, awaited = two / "log", f"step {SAVE_EVERY + 2}:"
            eventually(lambda: awaited in log.read_text() or process.poll() is not None, 200)
            assert process.poll() is None, log.read_text()[-6000:]
        saved = torch.load(two / "checkpoint.pt")["step"]
        shutil.copytree(two, three)
        steps = saved + 20
        rows, losses, weights = finish(server, tmp_path / "unbroken", 2, steps)
        assert len({checksum for _, checksum in rows}) == steps
        assert sum(losses[-5:]) < sum(losses[:5])
        assert finish(server, two, 2, steps) == (rows[saved:], losses[saved:], weights)
        rows_on_three, losses_on_three, _ = finish(server, three, 3, steps)
    assert rows_on_three == rows[saved:]
    assert losses_on_three == pytest.approx(losses[saved:], abs=0.01)


def test_packed_records_do_not_see_each_other(example):
    model, ignored = example["LanguageModel"](7), example["IGNORED"]
    tokens = torch.tensor([[5, 6, 7, 8, 9, 0, 0]])
    segment_ids = torch.tensor([[1, 1, 2, 2, 2, 0, 0]])
    positions = torch.tensor([[0, 1, 0, 1, 2, 0, 0]])
    packed = model(tokens, segment_ids, positions)
    start_alone = model(tokens[:, 2:4], torch.ones(1, 2), torch.arange(2)[None])
    assert torch.allclose(packed[:, 2:4], start_alone, atol=1e-5)
    targets = example["targets_of"](tokens, positions)
    assert targets.tolist() == [[6, ignored, 8, 9, ignored, ignored, ignored]]
