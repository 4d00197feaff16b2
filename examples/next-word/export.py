"""Writes model.onnx: scores for the next word, from the ids of the three before it."""

import tomllib
from pathlib import Path

import covey
import torch
from torch import nn

CONTEXT = 3

if __name__ == "__main__":
    task = tomllib.loads(Path(__file__).with_name("task.toml").read_text())
    words = len(task["data"]["classes"])
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(words, 12),
        nn.Flatten(),
        nn.Linear(CONTEXT * 12, 32),
        nn.Tanh(),
        nn.Linear(32, words),
    )
    ids = torch.zeros(2, CONTEXT, dtype=torch.int64)
    covey.export(model, (ids,), Path(__file__).parent)
