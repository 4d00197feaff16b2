"""Gives a model's outputs on held-out data to Rust, which scores them as it does a browser's."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, SupportsFloat, SupportsIndex, TypeAlias

import numpy as np

from ._errors import CoveyError
from ._options import LARGEST_COUNT

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from . import _native


@dataclass(frozen=True)
class Scored:
    """The mean loss and the accuracy, from 0 to 1, of so many examples.

    A `predict` that has no outputs to give returns this instead. It serves only in a task whose
    results have no confusion matrix.
    """

    examples: SupportsIndex
    loss: SupportsFloat
    accuracy: SupportsFloat | None = None


@dataclass(frozen=True)
class EvaluateResult:
    """How `Client.evaluate` ended: whether the client counted, why it ended, and for which version."""

    counted: bool
    reason: str
    version: int


Batch: TypeAlias = tuple[Any, Any] | tuple[Any, Any, Any] | Scored
Prediction: TypeAlias = Batch | Iterable[Batch]

_EXPECTED = (
    "`predict` must give (outputs, labels), a covey.Scored, or an iterable of those"
)


def score(
    model: object,
    predict: Callable[[Any], Prediction],
    probabilities: bool | None,
    scorer: _native.Scorer,
) -> None:
    if probabilities is not None:
        scorer.expect_probabilities(probabilities)
    # A generator runs the model while it is read, so that too is done in this mode.
    with _predicting(model):
        for batch in _batches(predict(model)):
            _add(scorer, batch)


@contextmanager
def _predicting(model: object) -> Iterator[None]:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(model, torch.nn.Module):
        yield
        return
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        # Some modules do more in `train` than set the flag, such as taking an adapter out of a weight.
        model.train(modes[0][1])
        for module, mode in modes:
            module.training = mode


def _batches(result: object) -> Iterable[object]:
    if isinstance(result, tuple | list) and result:
        # Outputs may be a plain list, so within a tuple, a list is no batch.
        return (
            result if isinstance(result[0], (Scored, tuple, type(result))) else [result]
        )
    is_lone_array = hasattr(result, "shape")
    return result if isinstance(result, Iterable) and not is_lone_array else [result]


def _add(scorer: _native.Scorer, batch: object) -> None:
    if isinstance(batch, Scored):
        accuracy = None if batch.accuracy is None else float(batch.accuracy)
        scorer.add_means(_count(batch.examples), float(batch.loss), accuracy)
        return
    if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
        raise CoveyError(
            f"{_EXPECTED}, and gave a {type(batch).__name__}", "invalid-data"
        )
    outputs, labels, weights = (*batch, None)[:3]
    scorer.add(
        _floats(outputs, "outputs"),
        None if labels is None else _floats(labels, "labels"),
        None if weights is None else _floats(weights, "weights"),
    )


def _count(examples: SupportsIndex) -> int:
    if not (
        hasattr(examples, "__index__")
        and 0 <= operator.index(examples) <= LARGEST_COUNT
    ):
        raise CoveyError(
            f"`examples` must be a whole number, not {examples!r}", "invalid-data"
        )
    return operator.index(examples)


def _floats(values: Any, name: str) -> tuple[NDArray[np.float32], tuple[int, ...]]:
    """The values in row-major order, and their shape."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(values, torch.Tensor):
        values = values.detach().cpu().float().numpy()
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        hint = "; a class is given by its index" if name == "labels" else ""
        kind = type(values).__name__
        raise CoveyError(
            f"the {name} must be a tensor or an array of numbers, and are a {kind} of "
            f"{array.dtype}{hint}",
            "invalid-data",
        )
    return np.ascontiguousarray(array, np.float32).reshape(-1), array.shape
