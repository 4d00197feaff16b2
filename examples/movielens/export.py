"""Writes model.onnx: a matrix factorization as one user's device holds it."""

from pathlib import Path

import torch
from torch import Tensor, nn

FACTORS = 8
DECAY = 0.1


def predict(
    mean: Tensor, user: Tensor, item: Tensor, rating: Tensor
) -> tuple[Tensor, Tensor]:
    """Each row's score and loss. A user and an item are their factors, and then a bias."""
    score = mean + user[:, -1] + item[:, -1] + (user[:, :-1] * item[:, :-1]).sum(1)
    size = (user * user).sum(1) + (item * item).sum(1)
    return score, (score - rating) ** 2 + DECAY * size


class Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        # The task makes this a table, so its number of rows does not matter.
        self.items = nn.Embedding(2, FACTORS + 1)
        self.user = nn.Parameter(torch.zeros(1, FACTORS + 1))
        self.mean = nn.Parameter(torch.tensor([3.5]))

    def forward(self, item: Tensor, rating: Tensor) -> tuple[Tensor, Tensor]:
        return predict(self.mean, self.user, self.items(item), rating)


if __name__ == "__main__":
    torch.manual_seed(0)
    program = torch.onnx.export(
        Recommender(),
        (torch.zeros(2, dtype=torch.int64), torch.zeros(2)),
        input_names=["item", "rating"],
        output_names=["score", "loss"],
        optimize=False,
        dynamic_shapes=({0: "N"}, {0: "N"}),
    )
    for node in program.model.graph:
        node.metadata_props.pop("pkg.torch.onnx.stack_trace", None)  # has local paths
    program.save(Path(__file__).with_name("model.onnx"))
