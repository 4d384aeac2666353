"""A small robot policy on globally shuffled clips of two robots, with exact resume.

    python examples/torch_policy.py DATA

It writes made-up episodes to the folder DATA, unless they are there already. In each, a dot moves
towards the middle of the picture. From two images, the policy predicts the next four moves.

Kill it and run it again: the weights come out the same, bit for bit.
"""

import argparse
import io
import os
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn

import recordfeed

SIDE, HISTORY, HORIZON = 32, [-1, 0], [0, 1, 2, 3]
ACTION_UNITS = {"arm": 0.01, "rover": 5.0}  # each robot measures its moves in a unit of its own
STEPS = {
    "camera": {"dtype": "string", "decode": {"image": "rgb"}},
    "action": {"dtype": "float32", "shape": [2]},
}


def picture_of(dot: np.ndarray) -> bytes:
    picture = Image.new("RGB", (SIDE, SIDE))
    ImageDraw.Draw(picture).ellipse([*(dot - 3), *(dot + 3)], "orange")
    picture.save(jpeg := io.BytesIO(), "JPEG")
    return jpeg.getvalue()


def write_episodes(folder: Path, robot: str, seed: int) -> None:
    random = np.random.default_rng(seed)
    with recordfeed.Writer(folder / robot) as writer:
        for frames in random.integers(6, 16, size=60):
            start = random.uniform(-SIDE / 2, SIDE / 2, size=2)
            path = SIDE / 2 + start * 0.9 ** np.arange(frames + 1)[:, None]
            steps = {
                "camera": [picture_of(dot) for dot in path[:-1]],
                "action": np.diff(path, axis=0) * ACTION_UNITS[robot],
            }
            writer.write({"robot": robot}, sequence_features=steps)


def action_statistics(client: recordfeed.Client, robot: str) -> torch.Tensor:
    """Return the mean and the standard deviation of each dimension."""
    every_frame = {"offsets": {"action": 0}}
    stream = client.stream(
        f"{robot}-*", clips=every_frame, shuffle=False, num_epochs=1, batch_size=4096
    )
    actions = torch.cat([torch.from_numpy(batch["action"]) for batch in stream])
    return torch.stack([actions.mean(0), actions.std(0)])


def network() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(3 * len(HISTORY), 16, 4, stride=4), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(16 * (SIDE // 4) ** 2, 64), nn.ReLU()),
        *(nn.Linear(64, 2 * len(HORIZON)), nn.Unflatten(1, (len(HORIZON), 2))),
    )


def loss_of(model: nn.Module, batch: recordfeed.Batch, statistics: torch.Tensor) -> torch.Tensor:
    # Images arrive as uint8 [batch, history, height, width, channels].
    images = torch.from_numpy(batch["camera"]).permute(0, 1, 4, 2, 3).flatten(1, 2) / 255
    mean, deviation = statistics[torch.from_numpy(batch["_source"]), :, None].unbind(1)
    actions = (torch.from_numpy(batch["action"]) - mean) / deviation
    # Past an episode's end its last action is repeated, and those repeats are not trained on.
    is_real = ~torch.from_numpy(batch["action_is_pad"])
    return nn.functional.mse_loss(model(images)[is_real], actions[is_real])


def save(checkpoint: dict, path: Path) -> None:
    """The weights and the data's position go into one file, which appears whole or not at all."""
    with open(partial := f"{path}.partial", "wb") as file:
        torch.save(checkpoint, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(partial, path)


def train(client: recordfeed.Client, args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    # `_source` numbers the robots by their sorted names.
    statistics = torch.stack([action_statistics(client, robot) for robot in sorted(ACTION_UNITS)])
    stream = client.stream(
        sources={robot: {"file_pattern": f"{robot}-*"} for robot in ACTION_UNITS},
        sequence_features=STEPS,
        clips={"offsets": {"camera": HISTORY, "action": HORIZON}},
        shuffle="global",
        extras=["source"],
    )
    parts, done = {"model": model, "optimizer": optimizer, "data": stream}, 0
    if args.checkpoint.exists():
        checkpoint = torch.load(args.checkpoint)
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])
        done = checkpoint["step"]

    for step, batch in enumerate(islice(stream, max(args.steps - done, 0)), done + 1):
        loss = loss_of(model, batch, statistics)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % args.save_every == 0 or step == args.steps:
            states = {name: part.state_dict() for name, part in parts.items()}
            save(states | {"step": step}, args.checkpoint)
            print(f"step {step}: loss {loss.item():.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--checkpoint", type=Path, default=Path("policy.pt"))
    parser.add_argument("--save-every", type=int, default=50)
    args = parser.parse_args()
    for seed, robot in enumerate(ACTION_UNITS):
        if not any(args.data.glob(f"{robot}-*")):
            write_episodes(args.data, robot, seed)
    with recordfeed.local(args.data) as client:
        train(client, args)


if __name__ == "__main__":
    main()
