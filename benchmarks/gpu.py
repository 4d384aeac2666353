"""Training on a GPU, and scaling with --threads: `python -m benchmarks.gpu DATA`.

A loop's share of waiting is how much longer it takes on streamed batches than on the same
batches held in the host's memory. Both copy each batch to the GPU.
"""

import sys
import time
from itertools import cycle, islice
from statistics import median

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

import recordfeed.torch
from benchmarks import measure
from benchmarks.datasets import options_of, write_missing
from benchmarks.server import ServerProcess

_HASHED, _VOCABULARY, _CONTEXT = 100_000, 50_000, 1024


class ClickModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(26 * _HASHED, 32)
        layers = [nn.Linear(26 * 32 + 13, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU()]
        self.layers = nn.Sequential(*layers, nn.Linear(1024, 1))

    def forward(self, batch):
        ids = torch.stack([batch[f"c{n}"].cuda() for n in range(26)], 1) % _HASHED
        numbers = torch.stack([batch[f"f{n}"].cuda() for n in range(13)], 1)
        embedded = self.embedding(ids + _HASHED * torch.arange(26, device="cuda")).flatten(1)
        logits = self.layers(torch.cat([embedded, numbers], 1))[:, 0]
        return nn.functional.binary_cross_entropy_with_logits(logits, batch["label"].cuda().float())


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(_VOCABULARY, 512)
        layer = nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True)
        self.layers, self.head = nn.TransformerEncoder(layer, 6), nn.Linear(512, _VOCABULARY)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(_CONTEXT))

    def forward(self, batch):
        tokens = batch["tokens"].values.cuda()
        hidden = self.layers(self.embedding(tokens[:, :-1]), self.mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), tokens[:, 1:].flatten())


def seconds_per_step(model, optimizer, batches, steps):
    """The whole step, and the part of it spent inside `next`."""
    for count in (steps // 4, steps):
        torch.cuda.synchronize()
        start, fetching = time.perf_counter(), 0
        for _ in range(count):
            asked = time.perf_counter()
            batch = next(batches)
            fetching += time.perf_counter() - asked
            with torch.autocast("cuda", torch.bfloat16):
                model(batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / steps, fetching / steps


def waiting(url, label, model, options, steps):
    optimizer = torch.optim.SGD(model.cuda().parameters(), 0.001)
    loader = DataLoader(recordfeed.torch.Dataset(url, **options), batch_size=None)
    held, streamed, in_memory = cycle(list(islice(loader, 50))), [], []
    for _ in range(3):
        in_memory.append(seconds_per_step(model, optimizer, held, steps))
        streamed.append(seconds_per_step(model, optimizer, iter(loader), steps))
    (step, fetching), (ideal, _) = np.median(streamed, 0), np.median(in_memory, 0)
    print(
        f"{label}: {1000 * step:.2f} ms a step streamed, {1000 * ideal:.2f} ms from memory, "
        f"{1 - ideal / step:.1%} lost, {fetching / step:.1%} inside next(), "
        f"{options['batch_size'] / step:,.0f} records/s"
    )


def main(root):
    workloads = ["tabular", "tabular-gzip", "sequences", "tokens", "images"]
    write_missing(root, workloads)
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    padded = {"tokens": {"dtype": "int64", "kind": "padded", "length": _CONTEXT + 1}}
    with ServerProcess(root) as server:
        waiting(
            server.url,
            "click model",
            ClickModel(),
            options_of(root, "tabular", batch_size=8192),
            400,
        )
        waiting(
            server.url,
            "language model",
            LanguageModel(),
            options_of(root, "tokens", batch_size=32, features=padded),
            40,
        )
    print("threads", *workloads)
    for threads in (1, 2, 4, 8, 16):
        with ServerProcess(root, "--threads", threads) as server:
            rates = [
                median(measure.ours(server.url, options_of(root, name), 1) for _ in range(3))
                for name in workloads
            ]
        print(threads, *(f"{rate / 1000:,.1f}" for rate in rates), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
