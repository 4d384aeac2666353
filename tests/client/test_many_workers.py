"""A host's worth of loader workers share one small server."""

import io
from itertools import islice

import numpy as np
import pytest
from PIL import Image

import recordfeed
from tests.support.http import Server
from tests.support.records import example, write_records

pytest.importorskip("torch")

RANKS = WORKERS = 8
STEPS = 2 * WORKERS


def ids_and_shape(batch):
    return batch["id"].tolist(), tuple(batch["image"].shape)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_eight_ranks_of_eight_workers_on_photos_finish_under_512_mib(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
    Image.fromarray(pixels).resize((320, 240)).save(photo := io.BytesIO(), "JPEG")
    count = STEPS * RANKS * 32
    write_records(tmp_path / "a", [example(id=[n], image=[photo.getvalue()]) for n in range(count)])
    image = {"dtype": "string", "decode": {"image": "rgb", "size": [224, 224]}}
    options = {"features": {"id": "int64", "image": image}, "batch_size": 32, "prefetch": 1}
    options |= {"world_size": RANKS, "transform": ids_and_shape}
    with Server(tmp_path, "--memory-limit", "512MiB") as server:
        # With no patience, the client hides no refusal by asking again.
        client = recordfeed.Client(server.url, retry_seconds=0)
        datasets = [recordfeed.torch.Dataset(client, "a", rank=r, **options) for r in range(RANKS)]
        # The streams are endless, so all 64 stay open, and the server reads ahead for each.
        loaders = [recordfeed.torch.Loader(dataset, WORKERS) for dataset in datasets]
        steps = list(islice(zip(*loaders, strict=True), STEPS))
    assert {shape for step in steps for _, shape in step} == {(32, 224, 224, 3)}
    assert sorted(n for step in steps for ids, _ in step for n in ids) == list(range(count))
