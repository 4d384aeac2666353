"""A small CNN on images that the server crops and flips, from the data of `recordfeed demo`.

    python examples/torch_cnn.py [--url URL]

Kill it and run it again: the weights come out the same, bit for bit. A record's crop follows from
the record and the epoch, so the checkpoint needs no random state, only the data's position.
"""

import argparse
from pathlib import Path

import torch
from torch import nn

import recordfeed

CLASSES = 3
IMAGE = {"image": "rgb", "size": [24, 24]}
TRAIN = IMAGE | {"crop": "random", "scale": [0.6, 1], "flip": True}
EVAL = IMAGE | {"crop": "center"}


def features(recipe: dict) -> dict:
    return {"image": {"dtype": "string", "decode": recipe}, "label": "int64"}


def tensors(batch: recordfeed.Batch) -> tuple[torch.Tensor, torch.Tensor]:
    """Images arrive as uint8 `[batch, height, width, channels]`."""
    images = torch.from_numpy(batch["image"]).permute(0, 3, 1, 2)
    return 1 - images / 255, torch.from_numpy(batch["label"])


def network() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 16, 3, stride=2), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(32, CLASSES)),
    )


def train(model: nn.Module, client: recordfeed.Client, args: argparse.Namespace) -> None:
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    stream = client.stream("train-0000[012]-*", features=features(TRAIN), max_batches=args.steps)
    parts, done = {"model": model, "optimizer": optimizer, "data": stream}, 0
    if args.checkpoint.exists():
        checkpoint = torch.load(args.checkpoint)
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])
        done = checkpoint["step"]
        print(f"resumed after step {done}", flush=True)

    for step, batch in zip(range(done + 1, args.steps + 1), stream, strict=False):
        images, labels = tensors(batch)
        loss = nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % args.save_every == 0 or step == args.steps:
            states = {name: part.state_dict() for name, part in parts.items()}
            torch.save(states | {"step": step}, partial := args.checkpoint.with_suffix(".partial"))
            partial.replace(args.checkpoint)  # so that it appears whole or not at all
            print(f"step {step}: loss {loss.item():.3f}", flush=True)


@torch.no_grad()
def evaluate(model: nn.Module, client: recordfeed.Client) -> None:
    model.eval()
    correct = seen = 0
    for batch in client.stream("train-00003-*", features=features(EVAL), num_epochs=1):
        images, labels = tensors(batch)
        correct, seen = correct + (model(images).argmax(1) == labels).sum(), seen + batch.size
    print(f"{seen} held-out images: accuracy {correct / seen:.3f}")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--checkpoint", type=Path, default=Path("cnn.pt"))
    parser.add_argument("--save-every", type=int, default=20)
    args = parser.parse_args(arguments)

    torch.manual_seed(0)
    model, client = network(), recordfeed.Client(args.url)
    train(model, client, args)
    evaluate(model, client)


if __name__ == "__main__":
    main()
