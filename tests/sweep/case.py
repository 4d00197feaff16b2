"""What a PyTorch case is, and the parts that most are made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from records import ROWS
from torch import Tensor, nn

Input = Callable[[], Tensor]
WORDS, TOKENS = 20, 6


@dataclass
class Case:
    # Gives the model in the modes in which it trains.
    build: Callable[[], nn.Module]
    inputs: Sequence[Input]
    # A key of `SCORES` in export_torch.py.
    score: str = "mse"
    is_random: bool = False
    # The task's `train.trainable`.
    trainable: Sequence[str] = ()


def reals(*shape: int) -> Input:
    return lambda: torch.randn(ROWS, *shape)


def fractions(*shape: int) -> Input:
    return lambda: torch.rand(ROWS, *shape)


def integers(below: int, *shape: int) -> Input:
    return lambda: torch.randint(below, (ROWS, *shape))


def bits(*shape: int) -> Input:
    return lambda: torch.randint(2, (ROWS, *shape)).float()


def signs(*shape: int) -> Input:
    return lambda: bits(*shape)() * 2 - 1


def lengths() -> Tensor:
    return TOKENS - torch.arange(ROWS) % 4


def right_mask() -> Tensor:
    """0 for the padding at the end of a row."""
    return (torch.arange(TOKENS) < lengths()[:, None]).long()


def left_mask() -> Tensor:
    return right_mask().flip(1)


def tokens(mask: Input = right_mask) -> Input:
    return lambda: torch.randint(3, WORDS, (ROWS, TOKENS)) * mask()


class Affine(nn.Module):
    """Gives each value of a row parameters of its own, which show its gradient."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.rand(shape) + 0.5)
        self.bias = nn.Parameter(torch.randn(shape) / 4)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight + self.bias


class Net(nn.Module):
    """A module with these attributes, whose `forward` is `call(self, *inputs)`."""

    def __init__(self, call: Callable[..., Tensor], **parts: Any) -> None:
        super().__init__()
        self.call = call
        for name, part in parts.items():
            if isinstance(part, Tensor) and not isinstance(part, nn.Parameter):
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.call(self, *inputs)


def layer(make: Callable[[], nn.Module], *shape: int, **options: Any) -> Case:
    return Case(
        lambda: nn.Sequential(Affine(*shape), make()), [reals(*shape)], **options
    )


def function(
    call: Callable[..., Tensor], shape: Sequence[int], *others: Input, **options: Any
) -> Case:
    """`call` takes a tensor with rows of this shape, and then the other inputs."""

    def forward(net: Net, x: Tensor, *rest: Tensor) -> Tensor:
        return call(net.first(x), *rest)

    inputs = [reals(*shape), *others]
    return Case(lambda: Net(forward, first=Affine(*shape)), inputs, **options)


def around(
    make: Callable[[], nn.Module],
    call: Callable[..., Tensor],
    shape: Sequence[int],
    *others: Input,
    **options: Any,
) -> Case:
    """The same, where `call` first takes the module."""

    def forward(net: Net, x: Tensor, *rest: Tensor) -> Tensor:
        return call(net.inner, net.first(x), *rest)

    inputs = [reals(*shape), *others]
    return Case(
        lambda: Net(forward, first=Affine(*shape), inner=make()), inputs, **options
    )
