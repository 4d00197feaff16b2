"""Writes model.onnx: one logit for readmission, from two numbers and a one-hot ward."""

from pathlib import Path

import covey
import torch
from torch import nn

if __name__ == "__main__":
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 1))
    covey.export(model, (torch.zeros(2, 5),), Path(__file__).parent)
