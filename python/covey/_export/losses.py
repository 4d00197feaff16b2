"""The task's loss as PyTorch computes it, and labels for it."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

# PyTorch loses the gradient of a label that a probability all but rules out, and Covey does not.
LEAST_CHANCE = 1e-3


@dataclass(frozen=True)
class Objective:
    # None where the output is the loss.
    name: str | None
    # The rest is the engine's reading of the model.
    output: str
    form: str
    classes: int | None
    stride: int

    def _by_label(self, output: Tensor) -> Tensor:
        if self.classes is None:
            return output.flatten()
        return output.reshape(-1, self.classes, self.stride).mT.flatten(0, 1)

    def _chances(self, values: Tensor) -> Tensor:
        return (values.exp() if self.form == "log-probabilities" else values).clamp(
            0, 1
        )

    def labels(self, output: Tensor) -> Tensor | None:
        values = self._by_label(output.detach())
        if self.name is None:
            return None
        if self.name in ("mse", "mae"):
            return values + torch.randn_like(values)
        if self.classes is None:
            values = values[:, None].expand(-1, 2)
        draws = torch.rand(values.shape)
        if self.form != "logits":
            chances = self._chances(values)
            if self.classes is None:
                chances = torch.stack([1 - chances[:, 0], chances[:, 1]], 1)
            draws *= chances >= chances.amax(1, keepdim=True) * LEAST_CHANCE
        else:
            # A class that the model masks out has no finite loss.
            draws *= values > -1 / torch.finfo().eps
        return draws.argmax(1).float()

    def loss(self, output: Tensor, labels: Tensor | None) -> Tensor:
        values = self._by_label(output)
        if labels is None:
            return values.mean()
        match self.name, self.form:
            case "mse", _:
                return F.mse_loss(values, labels)
            case "mae", _:
                return F.l1_loss(values, labels)
            case "hinge", _ if self.classes is None:
                return (1 - (2 * labels - 1) * values).relu().mean()
            case "hinge", _:
                return F.multi_margin_loss(values, labels.long())
            case "binary-cross-entropy", "logits":
                return F.binary_cross_entropy_with_logits(values, labels)
            case "binary-cross-entropy", _:
                return F.binary_cross_entropy(self._chances(values), labels)
            case _, "logits":
                return F.cross_entropy(values, labels.long())
            case _, "probabilities":
                return -values.gather(1, labels.long()[:, None]).log().mean()
            case _:
                return F.nll_loss(values, labels.long())
