"""The models that gpu.py trains, with random weights and without dropout."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn


def dense(width: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(784, width),
        nn.ReLU(),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, 10),
    )


def cnn() -> nn.Module:
    """The CNN of examples/mnist."""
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


def resnet() -> nn.Module:
    from torchvision.models import resnet18

    return resnet18(num_classes=10)


class Lora(nn.Module):
    def __init__(self, base: nn.Linear, rank: int = 8) -> None:
        super().__init__()
        self.base = base
        self.lora_down = nn.Linear(base.in_features, rank, bias=False)
        self.lora_up = nn.Linear(rank, base.out_features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.lora_up(self.lora_down(x))


class MiniLm(nn.Module):
    """The architecture of all-MiniLM-L6-v2, with adapters on its queries and values."""

    def __init__(self) -> None:
        from transformers import BertConfig, BertModel

        super().__init__()
        config = BertConfig(
            hidden_size=384,
            num_hidden_layers=6,
            num_attention_heads=12,
            intermediate_size=1536,
            hidden_dropout_prob=0.0,
            attention_probs_dropout_prob=0.0,
        )
        self.bert = BertModel(config, add_pooling_layer=False).requires_grad_(False)
        for layer in self.bert.encoder.layer:
            attention = layer.attention.self
            attention.query = Lora(attention.query)
            attention.value = Lora(attention.value)
        self.head = nn.Linear(384, 10)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.bert(tokens).last_hidden_state.mean(1))


@dataclass
class Case:
    build: Callable[[], nn.Module]
    row_shape: tuple[int, ...]
    batch_size: int
    has_tokens: bool = False

    def rows(self, count: int) -> Tensor:
        shape = (count, *self.row_shape)
        return torch.randint(1, 30000, shape) if self.has_tokens else torch.rand(shape)


CASES = {
    "2nn-10": Case(lambda: dense(200), (784,), 10),
    "wide-128": Case(lambda: dense(1024), (784,), 128),
    "wide-2048": Case(lambda: dense(1024), (784,), 2048),
    "cnn-10": Case(cnn, (1, 28, 28), 10),
    "cnn-64": Case(cnn, (1, 28, 28), 64),
    "minilm-8x24": Case(MiniLm, (24,), 8, has_tokens=True),
    "minilm-32x128": Case(MiniLm, (128,), 32, has_tokens=True),
    "resnet18-8": Case(resnet, (3, 224, 224), 8),
}
