"""Writes model.onnx: a linear score of four features, which starts at zero."""

from pathlib import Path

import torch
from torch import nn

if __name__ == "__main__":
    model = nn.Linear(4, 1)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    program = torch.onnx.export(
        model, (torch.zeros(2, 4),), optimize=False, dynamic_shapes=({0: "N"},)
    )
    for node in program.model.graph:
        node.metadata_props.pop("pkg.torch.onnx.stack_trace", None)  # has local paths
    program.save(Path(__file__).with_name("model.onnx"))
