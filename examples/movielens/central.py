"""Trains the same model on everyone's ratings at once, and prints its best held-out RMSE.

Usage: python central.py RATINGS [USERS]
"""

import sys
from collections import Counter
from pathlib import Path

import torch
from export import FACTORS, predict

EPOCHS = 40


def split(path: Path, users: int) -> list[torch.Tensor]:
    """As main.mjs does: each user's every fifth rating is held out."""
    seen: Counter[int] = Counter()
    parts: list[list[list[int]]] = [[], []]
    for line in path.read_text().splitlines():
        if line[:1].isdigit():
            user, item, rating = (int(float(cell)) for cell in line.split()[:3])
            seen[user] += 1
            if user <= users:
                parts[seen[user] % 5 == 0].append([user, item, rating])
    return [torch.tensor(part) for part in parts]


def main(path: str, count: str = "943") -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    train, test = split(Path(path), int(count))
    users = torch.zeros(int(count) + 1, FACTORS + 1, requires_grad=True)
    items = (0.1 * torch.randn(1683, FACTORS + 1)).requires_grad_()
    mean = torch.tensor([3.5], requires_grad=True)
    optimizer = torch.optim.Adam([mean, users, items], lr=0.005)
    errors = []
    for _ in range(EPOCHS):
        for user, item, rating in (
            rows.T for rows in train[torch.randperm(len(train))].split(512)
        ):
            optimizer.zero_grad()
            predict(mean, users[user], items[item], rating)[1].mean().backward()
            optimizer.step()
        user, item, rating = test.T
        score = predict(mean, users[user], items[item], rating)[0].detach()
        errors.append(float((score.clamp(1, 5) - rating).square().mean().sqrt()))
    best = min(errors)
    print(
        f"Held-out RMSE {best:.4f} on {len(test)} ratings, after epoch {errors.index(best) + 1}"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
