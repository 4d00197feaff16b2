"""Writes model.onnx: one logit for readmission, from two numbers and a one-hot ward."""

from pathlib import Path

import torch
from torch import nn

if __name__ == "__main__":
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 1))
    program = torch.onnx.export(
        model, (torch.zeros(2, 5),), optimize=False, dynamic_shapes=({0: "N"},)
    )
    for node in program.model.graph:
        node.metadata_props.pop("pkg.torch.onnx.stack_trace", None)  # has local paths
    program.save(Path(__file__).with_name("model.onnx"))
