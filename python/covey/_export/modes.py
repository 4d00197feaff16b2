"""Notices the randomness that a trace would lose: dropout in eval mode, and Python's draws."""

import random
from collections.abc import Iterator

import numpy as np
from torch import Tensor, nn

from .._errors import ExportError
from .batches import move
from .draws import FixedDraws
from .example import Example
from .places import Crossing, described, watched
from .stand_in import stand_in
from .trace import ROWS

# A layer that is dropped one time in ten then shows, 99 times in 100.
RUNS = 44


def _run(model: nn.Module, example: Example) -> Tensor:
    with FixedDraws():
        outputs = example.call(model, example.rows(ROWS))
    return next(iter(outputs.values())).detach().nan_to_num()


def mode_warnings(model: nn.Module) -> Iterator[str]:
    """A layer in eval mode is a choice. A whole model, or a pretrained one, seldom is."""
    for name, module in model.named_modules():
        if module.training or (name and not hasattr(module, "from_pretrained")):
            continue
        if _has_modes(module):
            subject = f"The {described(model, name)}" if name else "The model"
            yield (
                f"{subject} is in eval mode, so it will train without dropout, and any "
                "BatchNorm in it keeps its statistics. Unless that is meant, call "
                "model.train() before the export."
            )
            return


def _has_modes(model: nn.Module) -> bool:
    """Whether training mode would change it. Transformers keep a rate in a plain attribute too."""
    return any(
        getattr(module, "running_mean", None) is not None
        or ("Drop" in type(module).__name__ and getattr(module, "p", 1) != 0)
        or any(
            "drop" in key and type(rate) is float and rate
            for key, rate in vars(module).items()
        )
        for module in model.modules()
    )


def check_generators(model: nn.Module, example: Example) -> None:
    """Refuses a model whose result depends on `random` or NumPy's generator."""
    drawers: list[str] = []
    last: object = None

    def state() -> object:
        _, keys, *rest = np.random.get_state()
        return random.getstate(), np.asarray(keys).tobytes(), rest

    def visit(crossing: Crossing, tensor: Tensor) -> Tensor:
        nonlocal last
        if (now := state()) != last:
            drawers.append(crossing.source)
            last = now
        return tensor

    with stand_in(model):
        move(model)
        last = state()
        first = _run(model, example)
        if state() == last or all(
            first.equal(_run(model, example)) for _ in range(RUNS)
        ):
            return
        last = state()
        with watched(model, visit):
            _run(model, example)
    raise ExportError(
        f"The file would hold one draw of the random numbers that "
        f"{described(model, drawers[0] if drawers else '')} takes from Python or NumPy. Make a "
        "mask with F.dropout(torch.ones(shape), p, self.training), or pass noise in as an input."
    )
