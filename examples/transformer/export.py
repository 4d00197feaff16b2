"""Exports a small causal language model as ONNX, with fresh weights.

It takes 32 token ids below 256, such as bytes of text, and gives logits for the token
after each. python export.py writes transformer.onnx beside this script.
"""

import argparse
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional as F

VOCABULARY, TOKENS, WIDTH, LAYERS, HEADS = 256, 32, 64, 2, 4


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.mix = nn.Linear(WIDTH, 3 * WIDTH)
        self.project = nn.Linear(WIDTH, WIDTH)
        self.feed = nn.Sequential(
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 4 * WIDTH),
            nn.GELU(),
            nn.Linear(4 * WIDTH, WIDTH),
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            part.unflatten(2, (HEADS, -1)).transpose(1, 2)
            for part in self.mix(self.norm(x)).split(WIDTH, 2)
        )
        seen = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.project(seen.transpose(1, 2).flatten(2))
        return x + self.feed(x)


class Transformer(nn.Module):
    """135,168 parameters."""

    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, WIDTH)
        self.places = nn.Parameter(torch.randn(TOKENS, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.words(x) + self.places)))


def main() -> None:
    parser = argparse.ArgumentParser(description="Exports a transformer as ONNX.")
    parser.add_argument("-o", "--output", type=Path, help="default: beside this script")
    path = parser.parse_args().output or Path(__file__).with_name("transformer.onnx")

    torch.manual_seed(0)
    # Covey needs only optimize=False. The rest gives one file, with readable names,
    # that other runtimes also run at any batch size.
    torch.onnx.export(
        Transformer(),
        (torch.zeros(2, TOKENS, dtype=torch.long),),
        path,
        optimize=False,
        external_data=False,
        input_names=["x"],
        output_names=["logits"],
        dynamic_shapes=({0: torch.export.Dim("N")},),
    )

    # The exporter notes a stack trace, with local paths, on every node. Nothing that
    # it notes there matters to this model.
    exported = onnx.load(path)
    for node in exported.graph.node:
        del node.metadata_props[:]
    del exported.graph.value_info[:]
    onnx.save(exported, path)
    print(f"wrote {path}")


if __name__ == "__main__":
    main()
