"""Writes model.onnx: the logit of a click, from an offer's numbers and its item's id."""

from pathlib import Path

import covey
import torch
from torch import Tensor, nn

ITEMS = 9  # those in task.toml, and one for any other


class Ranker(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.items = nn.Embedding(ITEMS, 4)
        self.score = nn.Sequential(nn.Linear(2 + 4, 16), nn.ReLU(), nn.Linear(16, 1))

    def forward(self, numbers: Tensor, item: Tensor) -> Tensor:
        return self.score(torch.cat([numbers, self.items(item)], dim=1))


if __name__ == "__main__":
    torch.manual_seed(0)
    example = torch.zeros(2, 2), torch.zeros(2, dtype=torch.int64)
    covey.export(Ranker(), example, Path(__file__).parent)
