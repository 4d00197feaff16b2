"""The model. Running this file writes it, with fresh weights, to model.onnx."""

from pathlib import Path

import torch
from torch import nn

# Two numbers, and one input for each kind of soil. task.toml lists the columns.
INPUTS = 4
CLASSES = 3


def build() -> nn.Module:
    return nn.Sequential(nn.Linear(INPUTS, 16), nn.ReLU(), nn.Linear(16, CLASSES))


if __name__ == "__main__":
    torch.manual_seed(0)
    program = torch.onnx.export(
        build(),
        (torch.zeros(2, INPUTS),),
        optimize=False,  # keeps every parameter, under its name in state_dict
        dynamic_shapes=({0: "N"},),
        verbose=False,
    )
    for node in program.model.graph:
        node.metadata_props.pop("pkg.torch.onnx.stack_trace", None)  # has local paths
    program.save(Path(__file__).with_name("model.onnx"))
