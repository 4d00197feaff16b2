"""Makes up batches and weights on which a wrong file cannot pass for a right one.

Zeros hide differences: in an example, in a new LoRA's B, and in a layer that starts at 0.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from .example import Example

# Of a weight's own size, or of a layer's usual one where the weight is 0.
MOVE = 0.1

Bounds = Sequence[int | None]


def batches(
    example: Example, bounds: Sequence[Bounds], rows: int
) -> Iterator[list[Tensor]]:
    """The most telling first. A module may refuse all but the last, which is the example's."""
    for draw in torch.randn_like, torch.rand_like:
        pairs = zip(example.rows(rows), bounds, strict=True)
        yield [
            _floats(values, draw)
            if values.is_floating_point()
            else _integers(values, below)
            for values, below in pairs
        ]
    yield example.rows(rows)


def _floats(values: Tensor, draw: Callable[[Tensor], Tensor]) -> Tensor:
    if not values.any():
        return draw(values)
    if values.min() == values.max():
        # It may be a mask, which must leave something of each row.
        kept = torch.rand(values.shape) < 0.7
        kept.view(len(kept), -1)[:, 0] = True
        return values * kept
    # Whole numbers may be masks, labels or indexes.
    if values.equal(values.round()):
        return values
    others = values.flatten()[torch.randperm(values.numel())].view(values.shape)
    return values.lerp(others, torch.rand(values.shape) / 2)


def _integers(values: Tensor, bounds: Bounds) -> Tensor:
    is_constant = bool(values.min() == values.max())
    if values.dtype != torch.bool and any(bounds):
        below = torch.tensor([bound or 0 for bound in bounds])
        below = below.repeat(values.numel() // len(below)).view(values.shape)
        is_drawn = (torch.rand(values.shape) < 0.5) | is_constant
        # The other rows keep what a module may rely on, such as where padding is.
        is_drawn[::2] &= is_constant
        drawn = (torch.rand(values.shape) * below).to(values.dtype)
        return torch.where(is_drawn & (below > 0), drawn, values)
    is_mask = values.dtype == torch.bool or values.max() == 1
    if is_constant and is_mask and values.ndim > 1:
        start = values.size(-1) - values.size(-1) // 3
        values[1::2, ..., start:] = values[1::2, ..., start:].logical_not()
    return values


def move(model: nn.Module) -> None:
    """Takes the trained weights away from where they start, as training would."""
    for weights in model.parameters():
        if weights.requires_grad and weights.numel():
            width = weights[0].numel() if weights.ndim > 1 else 1
            usual = min(MOVE, width**-0.5 / 2)
            # No sign changes, since a module may take a weight's logarithm.
            size = torch.where(weights.data == 0, usual, weights.data.abs() * MOVE)
            weights.data += size * (torch.rand(weights.shape) * 2 - 1)
