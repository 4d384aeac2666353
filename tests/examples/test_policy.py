"""The robot policy learns, and ends with the same weights when it is killed and run again."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

SCRIPT = Path(__file__).parents[2] / "examples" / "torch_policy.py"
ENV = os.environ | {"OMP_NUM_THREADS": "1"}


def command(folder, checkpoint, steps):
    flags = [f"--checkpoint={folder / checkpoint}", f"--steps={steps}", "--save-every=10"]
    return [sys.executable, SCRIPT, folder / "data", *flags]


def finish(folder, checkpoint, steps):
    """Return the loss at each step that was saved, and the last weights' bytes."""
    log = subprocess.check_output(command(folder, checkpoint, steps), env=ENV, text=True)
    losses = {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (\S+)", log)}
    model = torch.load(folder / checkpoint)["model"]
    return losses, {name: each.numpy().tobytes() for name, each in model.items()}


def test_it_learns_and_resumes_to_the_same_weights(tmp_path):
    endless = command(tmp_path, "killed.pt", 10**6)
    with subprocess.Popen(endless, env=ENV, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline().startswith("step 10:")
        finally:
            process.kill()
    saved = torch.load(tmp_path / "killed.pt")["step"]
    steps = saved + 100  # which is more than two epochs of each robot
    losses, weights = finish(tmp_path, "unbroken.pt", steps)
    assert losses[steps] < 0.2  # predicting the mean would give about 1
    later = {step: loss for step, loss in losses.items() if step > saved}
    assert finish(tmp_path, "killed.pt", steps) == (later, weights)
