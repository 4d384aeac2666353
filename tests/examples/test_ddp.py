"""Two real DDP processes end with the same weights, whatever is killed on the way."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest

from tests.support.http import Server, eventually
from tests.support.records import example, write_records

torch = pytest.importorskip("torch")

SCRIPT = Path(__file__).parents[2] / "examples" / "torch_ddp.py"
# About 35 MB for each rank, which is several times what the sockets' buffers hold.
STEPS, BATCH_SIZE, SAVE_EVERY = 250, 1024, 20


def write_table(folder):
    """A stand-in with the taxi data's layout, for a machine that lacks it."""
    rng = np.random.default_rng(0)
    for split, count in (("train", 10_000), ("eval", 5000)):
        records = []
        for fare, ids in zip(
            rng.normal(size=count), rng.integers(9, size=(count, 15)), strict=True
        ):
            columns = {f"id{n}": [value] for n, value in enumerate(ids)}
            records.append(example(columns, fare=[fare], tips_xf=[int(fare + ids[0] % 2 > 1)]))
        write_records(folder / f"Split-{split}" / "part", records, "GZIP")
    return folder


@pytest.fixture(scope="module")
def taxi_server(tmp_path_factory):
    real = os.environ.get("RECORDFEED_REAL_DATA")
    root = Path(real, "tfx-taxi-transformed") if real else write_table(tmp_path_factory.mktemp("t"))
    with Server(root) as running:
        yield running


class Run:
    def __init__(self, processes, log, checkpoint):
        self._processes, self._log, self._checkpoint = processes, log, checkpoint

    def wait_for(self, text):
        eventually(lambda: text in self._log.read_text() or not self.is_alive(), 200)
        assert self.is_alive(), self._log.read_text()

    def is_alive(self):
        return all(process.poll() is None for process in self._processes)

    def finish(self):
        """The output, and the weights' bytes."""
        eventually(lambda: not self.is_alive(), 200)
        assert not any(process.poll() for process in self._processes), self._log.read_text()
        assert [process.wait(60) for process in self._processes] == [0, 0], self._log.read_text()
        checkpoint = torch.load(self._checkpoint)
        assert checkpoint["step"] == STEPS
        weights = {name: each.numpy().tobytes() for name, each in checkpoint["model"].items()}
        return self._log.read_text(), weights


@contextmanager
def trainers(server, folder, workers=0):
    """Leaving the block kills both ranks and their loader workers with SIGKILL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    env |= {"WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    flags = {"url": server.url, "train": "Split-train", "eval": "Split-eval", "label": "tips_xf"}
    flags |= {"steps": STEPS, "batch-size": BATCH_SIZE, "save-every": SAVE_EVERY}
    flags |= {"checkpoint": folder / "checkpoint.pt", "workers": workers}
    command = [sys.executable, SCRIPT, *(f"--{name}={value}" for name, value in flags.items())]
    with (folder / "log").open("w") as log:
        processes = [
            subprocess.Popen(
                command,
                env=os.environ | env | {"RANK": rank},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            for rank in "01"
        ]
    try:
        yield Run(processes, folder / "log", flags["checkpoint"])
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@pytest.fixture(scope="module")
def unbroken(taxi_server, tmp_path_factory):
    with trainers(taxi_server, tmp_path_factory.mktemp("unbroken")) as run:
        return run.finish()


def test_it_beats_the_majority_class(unbroken):
    found = re.search(r"(\d+) records: accuracy (\S+), majority (\S+)", unbroken[0])
    assert int(found[1]) > 4000 and float(found[2]) > float(found[3]) + 0.05


def test_killed_trainers_and_a_killed_server_change_nothing(taxi_server, unbroken, tmp_path):
    with trainers(taxi_server, tmp_path, workers=2) as run:
        run.wait_for(f"step {SAVE_EVERY}:")
    saved = torch.load(tmp_path / "checkpoint.pt")["step"]
    assert 0 < saved < STEPS
    with trainers(taxi_server, tmp_path, workers=1) as run:
        run.wait_for(f"step {saved + SAVE_EVERY}:")
        taxi_server.kill()
        taxi_server.start()
        output, weights = run.finish()
    # The kill landed mid-stream: the new server sent both ranks the rest of their batches.
    rest = re.findall(r"reason='max_batches'.* batches=(\d+)", taxi_server.log())
    assert len(rest) == 2 and all(0 < int(n) < STEPS - saved for n in rest), taxi_server.log()
    assert output.count(f"resumes after step {saved}") == 2
    assert weights == unbroken[1]
