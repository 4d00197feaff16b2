"""The model. Running this file writes it, with fresh weights, to model.onnx."""

from pathlib import Path

import covey
import torch
from torch import nn

# Two numbers, and one input for each kind of soil. task.toml lists the columns.
INPUTS = 4
CLASSES = 3


def build() -> nn.Module:
    return nn.Sequential(nn.Linear(INPUTS, 16), nn.ReLU(), nn.Linear(16, CLASSES))


if __name__ == "__main__":
    torch.manual_seed(0)
    covey.export(build(), (torch.zeros(2, INPUTS),), Path(__file__).parent)
