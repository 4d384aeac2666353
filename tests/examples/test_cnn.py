"""Training on augmented images ends with the same weights, wherever it is killed."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import recordfeed
from recordfeed_server.sample_data import write_sample
from tests.support.http import Server

torch = pytest.importorskip("torch")

SCRIPT = Path(__file__).parents[2] / "examples" / "torch_cnn.py"


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    write_sample(root := tmp_path_factory.mktemp("demo"))
    with Server(root) as running:
        yield running


@pytest.fixture
def one_thread():
    """Sums are the same bit for bit only with the same number of threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield os.environ | {"OMP_NUM_THREADS": "1"}
    torch.set_num_threads(before)


def test_killed_and_resumed_it_ends_with_the_same_weights(demo, tmp_path, one_thread, capsys):
    def arguments(checkpoint):
        return ["--url", demo.url, "--checkpoint", str(tmp_path / checkpoint)]

    def weights(checkpoint):
        saved = torch.load(tmp_path / checkpoint)["model"]
        return {name: tensor.numpy().tobytes() for name, tensor in saved.items()}

    main = runpy.run_path(str(SCRIPT))["main"]
    main(arguments("unbroken.pt"))
    assert (
        float(re.search(r"500 held-out images: accuracy (\S+)", capsys.readouterr().out)[1]) > 0.8
    )

    command = [sys.executable, SCRIPT, *arguments("broken.pt")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=one_thread) as broken:
        assert any(line.startswith("step 60:") for line in broken.stdout)  # in the second epoch
        broken.kill()
    assert weights("broken.pt") != weights("unbroken.pt")
    main(arguments("broken.pt"))
    assert capsys.readouterr().out.startswith("resumed after step")
    assert weights("broken.pt") == weights("unbroken.pt")


def test_any_world_size_sees_the_same_pixels_and_each_epoch_others(demo):
    example, client = runpy.run_path(str(SCRIPT)), recordfeed.Client(demo.url)
    features = example["features"](example["TRAIN"]) | {"radius": "float32"}

    def pixels(world_size, batch_size, **options):
        """By each record's radius, which no other has."""
        options |= {"features": features, "num_epochs": 1, "batch_size": batch_size}
        return {
            radius: image.tobytes()
            for rank in range(world_size)
            for batch in client.stream("train-00000-*", rank=rank, world_size=world_size, **options)
            for radius, image in zip(batch["radius"].tolist(), batch["image"], strict=True)
        }

    alone = pixels(1, 32)
    assert len(alone) == 500
    assert pixels(3, 7) == alone == pixels(2, 64, shuffle="global")
    later = pixels(1, 32, start_epoch=1)
    assert sum(later[radius] == alone[radius] for radius in alone) < 25
