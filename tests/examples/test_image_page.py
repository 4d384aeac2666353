"""The script in docs/images.md, under torchrun: unbroken, and stopped in mid-epoch and resumed."""

import subprocess
import sys

import pytest

from tests.test_manual import PROJECT, blocks

torch = pytest.importorskip("torch")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def test_two_ranks_count_each_image_once_and_resume_to_the_same_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-4000:]
        return done.stdout

    def train(script):
        (tmp_path / "train.py").write_text(script)
        output = run(*TORCHRUN, "--nproc-per-node=2", "train.py")
        return output.splitlines(), torch.load(tmp_path / "checkpoint.pt")["model"]

    make_images, convert, script = (
        code for _, code in blocks(PROJECT / "docs/images.md", "python|sh")
    )
    run(sys.executable, "-c", make_images)
    run("bash", "-ec", convert.replace("recordfeed", f"{sys.executable} -m recordfeed_server"))
    keep_a_checkpoint = "; epoch == 1 and is_first_rank and os.link(CHECKPOINT, 'kept.pt')\n"
    lines, unbroken = train(script.replace("  save(epoch)\n", f"  save(epoch){keep_a_checkpoint}"))
    assert lines[-1] == "epoch 2: 42 of 42 correct"

    (tmp_path / "kept.pt").replace(tmp_path / "checkpoint.pt")
    resumed_lines, resumed = train(script)
    assert resumed_lines == lines[1:]
    assert all(torch.equal(resumed[name], weights) for name, weights in unbroken.items())
