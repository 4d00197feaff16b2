"""Predicts and takes a step of training, in the engine and in PyTorch, on the same weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from .. import _native

# The engine gives no gradients. After so long a step, a weight's change holds all of one's digits.
RATE = 2.0**30


def tensors(model: nn.Module) -> dict[str, Tensor]:
    return model.state_dict(keep_vars=True)


@contextmanager
def predicting(model: nn.Module) -> Iterator[None]:
    """Sets the modes without `eval()`, in which some layers merge their weights."""
    modes = [(module, module.training) for module in model.modules()]
    for module, _ in modes:
        module.training = False
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


class Engine:
    """A file in Covey's engine, which takes the module's present weights at each call."""

    def __init__(self, model: nn.Module, file: bytes, task: str) -> None:
        self.native = _native.Engine(file, task)
        self._model = model

    def _weights(self) -> list[Tensor]:
        state = tensors(self._model)
        return [state[name].detach().flatten() for name, _ in self.native.trained]

    def predict(self, inputs: Sequence[Tensor], output: str) -> Tensor:
        weights = _array(torch.cat(self._weights()))
        return _tensor(self.native.predict(weights, [*map(_array, inputs)], output))

    def step(
        self, inputs: Sequence[Tensor], labels: Tensor | None
    ) -> tuple[float, dict[str, Tensor], dict[str, Tensor]]:
        """The loss, the gradients, and the running statistics after the step."""
        before = self._weights()
        loss, after = self.native.step(
            _array(torch.cat(before)),
            [*map(_array, inputs)],
            None if labels is None else _array(labels),
            RATE,
        )
        gradients, statistics = {}, {}
        parts = torch.split(_tensor(after), [len(one) for one in before])
        for (name, is_statistic), old, new in zip(self.native.trained, before, parts):
            if is_statistic:
                statistics[name] = new
            else:
                gradients[name] = (old - new) / RATE
        return loss, gradients, statistics


def _array(values: Tensor) -> NDArray[np.float32]:
    return values.float().flatten().contiguous().numpy()


def _tensor(values: bytearray) -> Tensor:
    return torch.from_numpy(np.frombuffer(values, np.float32))
