"""The recipe of visitors.toml in plain PyTorch, for three models and four levels of noise.

python reference.py FOLDER    FOLDER holds MNIST's IDX files; prints a table of test accuracies

It shares no code with Covey, so it also shows what `covey simulate` should reach.
"""

import argparse
import math
from pathlib import Path

import torch
from export import MODELS
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

ROUNDS, VISITORS, IMAGES = 60, 100, 10
# The second is what epsilon 8 takes.
MULTIPLIERS = (0.0, 0.7, 1.4, 2.1)

Examples = tuple[Tensor, Tensor]


def read(folder: Path, name: str) -> Examples:
    def values(kind: str, header: int) -> Tensor:
        data = bytearray((folder / f"{name}-{kind}-ubyte").read_bytes())
        return torch.frombuffer(data, dtype=torch.uint8, offset=header)

    pixels = values("images-idx3", 16).view(-1, 784)
    return pixels / 255 * 3 - 0.4, values("labels-idx1", 8).long()


def accuracy(name: str, multiplier: float, train: Examples, test: Examples) -> float:
    torch.manual_seed(0)
    build, shape = MODELS[name]
    model = build()
    weights = {key: value.detach() for key, value in model.named_parameters()}
    velocity = {key: torch.zeros_like(value) for key, value in weights.items()}

    def loss(weights: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        logits = functional_call(model, weights, (x.view(-1, *shape),))
        return nn.functional.cross_entropy(logits, y)

    # More noise needs shorter steps.
    rate = MULTIPLIERS[1] / max(multiplier, MULTIPLIERS[1])
    for done, rows in enumerate(torch.randperm(60_000).view(ROUNDS, VISITORS, IMAGES)):
        each = vmap(grad(loss), (None, 0, 0))(weights, train[0][rows], train[1][rows])
        norms = torch.cat([part.flatten(1) for part in each.values()], 1).norm(dim=1)
        for key, part in each.items():
            clipped = torch.tensordot(-(1 / norms).clamp(max=100), part, 1)
            # The helper and the aggregator each add the whole noise.
            noise = math.sqrt(2) * multiplier * torch.randn_like(clipped)
            velocity[key] = 0.5 * velocity[key] + (clipped + noise) / VISITORS
            weights[key] += rate * (1 - done / ROUNDS) * velocity[key]

    with torch.no_grad():
        guesses = model(test[0].view(-1, *shape)).argmax(1)
    return 100 * float((guesses == test[1]).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Trains on MNIST as visitors.toml does."
    )
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    train, test = read(folder, "train"), read(folder, "t10k")
    for name in ("linear", "tanh", "2nn"):
        size = sum(value.numel() for value in MODELS[name][0]().parameters())
        cells = (
            f"{accuracy(name, z, train, test):.1f} ({z * math.sqrt(2 * size) / VISITORS:.1f})"
            for z in MULTIPLIERS
        )
        print(f"| `{name}` | {size:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
