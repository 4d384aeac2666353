"""PyTorch DDP with exact resume: a classifier over every numeric column of a table.

    torchrun --standalone --nproc-per-node 2 examples/torch_ddp.py \\
        --train 'taxi/Split-train' --eval 'taxi/Split-eval' --label tips_xf

Kill the trainers and run it again, or kill and restart the server: the weights come out the same.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist

# Left to load itself later, this module keeps the process group, whose threads can abort the exit.
import torch.distributed.nn
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import recordfeed.torch

BUCKETS, WIDTH = 256, 32  # an integer column is a category, hashed into so many buckets


class Columns:
    """The per-batch transform. A class, so that spawned loader workers can unpickle it."""

    def __init__(self, specs: dict, label: str) -> None:
        self.label = label
        self.numbers, self.categories = (
            [name for name, spec in specs.items() if spec["dtype"] == dtype and name != label]
            for dtype in ("float32", "int64")
        )

    def __call__(self, batch: recordfeed.Batch) -> dict:
        def table(names: list[str]) -> torch.Tensor:
            return torch.column_stack(
                [torch.empty(batch.size, 0, dtype=int), *map(batch.get, names)]
            )

        offsets = BUCKETS * torch.arange(len(self.categories))
        return {
            "numbers": table(self.numbers).float(),
            "categories": table(self.categories) % BUCKETS + offsets,
            "label": batch[self.label].reshape(-1),
        }


class Classifier(nn.Module):
    def __init__(self, columns: Columns, classes: int) -> None:
        super().__init__()
        self.numbers = nn.Linear(len(columns.numbers), WIDTH)
        self.categories = nn.Embedding(BUCKETS * len(columns.categories), WIDTH)
        self.output = nn.Linear(WIDTH, classes)
        nn.init.zeros_(self.categories.weight)

    def forward(self, numbers: torch.Tensor, categories: torch.Tensor) -> torch.Tensor:
        return self.output((self.numbers(numbers) + self.categories(categories).sum(1)).relu())


def single_numbers(client: recordfeed.Client, pattern: str) -> dict:
    """The specs of the features that hold one number in every record."""
    return {
        name: spec
        for name, spec in client.schema(pattern)["features"].items()
        if spec["dtype"] != "string"
        and spec.get("kind", "dense") == "dense"
        and spec.get("shape", []) in ([], [1])
    }


def save(checkpoint: dict, path: Path) -> None:
    """The weights and the data's position go into one file, which appears whole or not at all."""
    partial = path.with_name(f"{path.name}.partial")
    with partial.open("wb") as file:
        torch.save(checkpoint, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def train(model: nn.Module, dataset: recordfeed.torch.Dataset, args: argparse.Namespace) -> None:
    optimizer, step = torch.optim.Adam(model.parameters(), 1e-3), 0
    if args.checkpoint.exists():
        checkpoint = torch.load(args.checkpoint)
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        dataset.load_state_dict(checkpoint["data"])  # one state fits every rank
        step = checkpoint["step"]
        print(f"rank {dist.get_rank()} resumes after step {step}", flush=True)

    parallel = DistributedDataParallel(model)
    for batch in DataLoader(dataset, batch_size=None, num_workers=args.workers):
        scores = parallel(batch["numbers"], batch["categories"])
        loss = nn.functional.cross_entropy(scores, batch["label"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
        if dist.get_rank() == 0 and (step % args.save_every == 0 or step == args.steps):
            states = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            save(states | {"data": dataset.state_dict(batch), "step": step}, args.checkpoint)
            print(f"step {step}: loss {loss.item():.3f}", flush=True)


@torch.no_grad()
def evaluate(model: nn.Module, dataset: recordfeed.torch.Dataset, classes: int) -> None:
    """Each rank takes its slice; together they see every record once."""
    correct, seen = torch.zeros((), dtype=int), torch.zeros(classes, dtype=int)
    for batch in dataset:
        guesses = model(batch["numbers"], batch["categories"]).argmax(1)
        correct += (guesses == batch["label"]).sum()
        seen += batch["label"].bincount(minlength=classes)
    dist.all_reduce(correct)
    dist.all_reduce(seen)
    if dist.get_rank() == 0:
        total = seen.sum()
        print(f"{total} records: accuracy {correct / total:.4f}, majority {seen.max() / total:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--train", required=True, help="a file pattern")
    parser.add_argument("--eval", required=True, help="a file pattern")
    parser.add_argument("--label", required=True, help="an int64 feature, from 0 to classes - 1")
    parser.add_argument("--classes", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
    parser.add_argument("--save-every", type=int, default=100)
    args = parser.parse_args()

    client = recordfeed.Client(args.url)
    specs = single_numbers(client, args.train)
    if specs.get(args.label, {}).get("dtype") != "int64":
        parser.error(f"--label names a feature with one int64 a record, among {list(specs)}")
    columns = Columns(specs, args.label)
    torch.manual_seed(0)
    model = Classifier(columns, args.classes)

    dist.init_process_group("gloo")
    common = {"features": specs, "batch_size": args.batch_size, "transform": columns}
    train(
        model, recordfeed.torch.Dataset(client, args.train, max_batches=args.steps, **common), args
    )
    held_out = recordfeed.torch.Dataset(client, args.eval, num_epochs=1, shuffle=False, **common)
    evaluate(model, held_out, args.classes)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
