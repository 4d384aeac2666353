"""A small language model on three mixed and packed sources, with exact resume.

    python examples/torch_language_model.py --write DATA    # beside the real tokens, in DATA/wmt
    recordfeed serve DATA
    torchrun --standalone --nproc-per-node 2 examples/torch_language_model.py --text 'wmt/*'

The real tokens are WMT's English-German ids, from lingvo/tasks/mt/testdata in tensorflow/lingvo.
Any files with a list of int64 under `--key` will do.

Kill it and run it again: the weights come out the same. On another number of ranks it goes on with
the same rows, as each step's printed checksum shows.
"""

import argparse
import os
import random
import zlib
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist

# Left to load itself later, this module keeps the process group, whose threads can abort the exit.
import torch.distributed.nn
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import recordfeed.torch

BUCKETS, WIDTH, HEADS, LAYERS = 2048, 64, 4, 2  # ids are hashed into so few, to keep it small
EOS, IGNORED = BUCKETS, -100
WEIGHTS = {"text": 6, "counting": 3, "echoes": 1}


class LanguageModel(nn.Module):
    def __init__(self, length: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(BUCKETS + 1, WIDTH), nn.Embedding(length, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, dropout=0, batch_first=True)
            for _ in range(LAYERS)
        )
        self.output = nn.Linear(WIDTH, BUCKETS + 1)

    def forward(
        self, tokens: torch.Tensor, segment_ids: torch.Tensor, positions: torch.Tensor
    ) -> torch.Tensor:
        """A token sees only itself and the earlier ones of its own segment."""
        visible = (segment_ids[:, :, None] == segment_ids[:, None, :]).tril()
        hidden = self.tokens(tokens) + self.positions(positions)
        for layer in self.layers:
            hidden = layer(hidden, src_mask=~visible.repeat_interleave(HEADS, 0))
        return self.output(hidden)


def targets_of(tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Each token's next, unless that has position 0: it begins a segment, or is padding."""
    return tokens.masked_fill(positions == 0, IGNORED).roll(-1, 1)


def open_loader(args: argparse.Namespace) -> recordfeed.torch.Loader:
    dataset = recordfeed.torch.Dataset(
        args.url,
        sources={
            name: {"file_pattern": getattr(args, name), "weight": weight}
            for name, weight in WEIGHTS.items()
        },
        features={
            "tokens": {"dtype": "int64", "kind": "ragged", "key": args.key, "hash_buckets": BUCKETS}
        },
        allow=["missing_shards"],  # the WMT sample is one shard of 512
        shuffle="global",
        pack={"length": args.length, "method": "best_fit", "too_long": "split"}
        | {"eos": {"tokens": EOS}},
        batch_size=args.rows // dist.get_world_size(),  # so a step is the same on any ranks
    )
    return recordfeed.torch.Loader(dataset, num_workers=args.workers)


def checksum_of_step(tokens: torch.Tensor) -> int:
    slices = [torch.empty_like(tokens) for _ in range(dist.get_world_size())]
    dist.all_gather(slices, tokens)
    return zlib.crc32(torch.cat(slices).numpy())


def save(checkpoint: dict, path: Path) -> None:
    """The weights and the data's position go into one file, which appears whole or not at all."""
    with open(partial := f"{path}.partial", "wb") as file:
        torch.save(checkpoint, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(partial, path)


def train(args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    model, loader = LanguageModel(args.length), open_loader(args)
    optimizer, done = torch.optim.Adam(model.parameters(), 3e-3), 0
    parts = {"model": model, "optimizer": optimizer, "data": loader}
    if args.checkpoint.exists():
        checkpoint = torch.load(args.checkpoint)
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])  # one state fits every rank
        done = checkpoint["step"]

    parallel = DistributedDataParallel(model)
    for step, batch in enumerate(islice(loader, max(args.steps - done, 0)), done + 1):
        scores = parallel(batch["tokens"], batch["segment_ids"], batch["positions"])
        targets = targets_of(batch["tokens"], batch["positions"])
        loss = nn.functional.cross_entropy(scores.flatten(0, 1), targets.flatten(), reduction="sum")
        # Ranks have different numbers of targets, so the mean is taken over the whole step.
        totals = torch.tensor([loss.item(), (targets != IGNORED).sum()])
        dist.all_reduce(totals)
        optimizer.zero_grad()
        (loss * dist.get_world_size() / totals[1]).backward()
        optimizer.step()
        rows = checksum_of_step(batch["tokens"])
        if dist.get_rank() == 0:
            print(f"step {step}: loss {totals[0] / totals[1]:.4f}, rows {rows:08x}", flush=True)
            if step % args.save_every == 0 or step == args.steps:
                states = {name: part.state_dict() for name, part in parts.items()}
                save(states | {"step": step}, args.checkpoint)


def write_sources(folder: Path, key: str) -> None:
    """Two made-up languages: runs of consecutive ids, and short phrases that repeat."""
    draw = random.Random(0).randint
    sources = {
        "counting": [list(range(first := draw(0, 99), first + draw(5, 150))) for _ in range(1000)],
        "echoes": [[draw(300, 340) for _ in range(draw(2, 4))] * draw(2, 15) for _ in range(1000)],
    }
    for name, records in sources.items():
        with recordfeed.Writer(folder / name, overwrite=True) as writer:
            writer.write_batch({key: records})


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--write", type=Path, help="only write the two made-up sources, here")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--text", default="wmt/*", help="a file pattern")
    parser.add_argument("--counting", default="counting-*", help="a file pattern")
    parser.add_argument("--echoes", default="echoes-*", help="a file pattern")
    parser.add_argument("--key", default="inputs", help="the int64 feature that all three store")
    parser.add_argument("--length", type=int, default=128, help="tokens in a row")
    parser.add_argument("--rows", type=int, default=12, help="in a step, over all ranks")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
    parser.add_argument("--save-every", type=int, default=50)
    args = parser.parse_args()
    if args.write:
        write_sources(args.write, args.key)
        return
    if args.rows % int(os.environ.get("WORLD_SIZE", 1)):
        parser.error("--rows must be a multiple of the number of ranks")
    dist.init_process_group("gloo")
    train(args)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
