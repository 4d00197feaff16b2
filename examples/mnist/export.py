"""Exports the MNIST models of McMahan et al., and two smaller ones, as ONNX, with fresh weights.

python export.py        writes 2nn.onnx beside this script
python export.py cnn    writes cnn.onnx, and likewise linear and tanh

cnn.graph is the CNN without its weights, for benchmarks that have no PyTorch.
engine/examples/strip_weights.rs makes it from cnn.onnx.
"""

import argparse
from pathlib import Path

import onnx
import torch
from torch import nn


def two_nn() -> nn.Module:
    """Two hidden layers of 200 units: 199,210 parameters."""
    return nn.Sequential(
        nn.Linear(784, 200),
        nn.ReLU(),
        nn.Linear(200, 200),
        nn.ReLU(),
        nn.Linear(200, 10),
    )


def linear() -> nn.Module:
    """Softmax regression, for experiments in which each parameter costs noise: 7,850 of them."""
    return nn.Linear(784, 10)


def cnn() -> nn.Module:
    """Two 5x5 convolutions and a dense layer of 512 units: 1,663,370 parameters."""
    return nn.Sequential(
        nn.Conv2d(1, 32, 5, padding=2),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 5, padding=2),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(64 * 7 * 7, 512),
        nn.ReLU(),
        nn.Linear(512, 10),
    )


def tanh() -> nn.Module:
    """A small CNN whose bounded activations suit clipped updates: 25,386 parameters."""
    return nn.Sequential(
        nn.Conv2d(1, 16, 5),
        nn.MaxPool2d(2),
        nn.Tanh(),
        nn.Conv2d(16, 32, 4),
        nn.MaxPool2d(3, stride=2),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 32),
        nn.Tanh(),
        nn.Linear(32, 10),
    )


MODELS = {
    "2nn": (two_nn, (784,)),
    "linear": (linear, (784,)),
    "cnn": (cnn, (1, 28, 28)),
    "tanh": (tanh, (1, 28, 28)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Exports an MNIST model as ONNX.")
    parser.add_argument("model", nargs="?", choices=MODELS, default="2nn")
    parser.add_argument("-o", "--output", type=Path, help="default: beside this script")
    args = parser.parse_args()
    path = args.output or Path(__file__).with_name(f"{args.model}.onnx")

    torch.manual_seed(0)
    build, row_shape = MODELS[args.model]
    model, x = build(), torch.zeros(2, *row_shape)
    # Covey needs only optimize=False. The rest gives one file, with readable names,
    # that other runtimes also run at any batch size.
    torch.onnx.export(
        model,
        (x,),
        path,
        optimize=False,
        external_data=False,
        input_names=["x"],
        output_names=["logits"],
        dynamic_shapes=({0: torch.export.Dim("N")},),
    )

    # The exporter notes a stack trace, with local paths, on every node.
    exported = onnx.load(path)
    for node in exported.graph.node:
        kept = [note for note in node.metadata_props if "stack_trace" not in note.key]
        del node.metadata_props[:]
        node.metadata_props.extend(kept)
    onnx.save(exported, path)
    print(f"wrote {path}")


if __name__ == "__main__":
    main()
