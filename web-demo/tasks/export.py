"""Writes penguins.onnx beside this script: four measurements in, three species out."""

from pathlib import Path

import onnx
import torch
from torch import nn

path = Path(__file__).with_name("penguins.onnx")
torch.manual_seed(0)
torch.onnx.export(
    nn.Sequential(nn.Linear(4, 24), nn.ReLU(), nn.Linear(24, 3)),
    (torch.zeros(2, 4),),
    path,
    optimize=False,
    external_data=False,
    dynamic_shapes=({0: "N"},),
)

# The exporter's notes on nodes hold local paths, and this model needs none of them.
exported = onnx.load(path)
for node in exported.graph.node:
    del node.metadata_props[:]
onnx.save(exported, path)
