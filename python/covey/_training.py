"""What the user's `fit` is given, and what it gives back."""

import inspect
import json
import operator
import reprlib
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, SupportsFloat, SupportsIndex

from ._binding import Binding
from ._errors import CoveyError
from ._options import LARGEST_COUNT, require


@dataclass(frozen=True, kw_only=True)
class Plan:
    """One round's work: the version that the model holds, and the task's `[train]`."""

    version: int
    loss: str | dict[str, str]
    output: str | None
    ignore_label: int
    optimizer: str
    learning_rate: float
    """That of this round, if the task has a schedule."""
    momentum: float
    """Only for the optimizer "momentum"."""
    weight_decay: float | None
    """`None` is PyTorch's default for the optimizer."""
    max_grad_norm: float | None
    proximal: float
    normalize_steps: bool
    """Covey does the dividing."""
    epochs: int
    batch_size: int
    shuffle: bool
    max_steps: int | None


@dataclass(frozen=True)
class Trained:
    """What `fit` may return in place of its number of examples."""

    examples: SupportsIndex
    """The client's weight in the average. An example counts once, however many the epochs."""
    loss: SupportsFloat | None = None
    """The mean over the examples."""
    accuracy: SupportsFloat | None = None
    """From 0 to 1."""
    steps: SupportsIndex | None = None
    """The optimizer's steps, if they were not those that the plan asks for."""


def check_function(name: str, function: object, *parameters: str) -> None:
    """Finds this mistake before a round, in which it might cost privacy."""
    expected = f"a function of ({', '.join(parameters)})"
    require(name, function, callable(function), expected)
    assert callable(function)
    try:
        inspect.signature(function, follow_wrapped=False).bind(*parameters)
    except TypeError as error:
        raise CoveyError(
            f"`{name}` must be {expected}: {error}", "invalid-options"
        ) from None
    except ValueError:
        # A built-in function may have no signature.
        pass


def run_fit(
    binding: Binding, fit: Callable[..., object], version: int, training: str
) -> Trained:
    """Runs one round's `fit`, and checks what it gave and what it did to the model."""
    settings = json.loads(training) | {"version": version}
    plan = Plan(**{field.name: settings[field.name] for field in fields(Plan)})
    with binding.frozen():
        result = fit(binding.model, plan)
    trained = result if isinstance(result, Trained) else Trained(result)  # type: ignore[arg-type]
    examples = _count(trained.examples, "its number of examples, or a covey.Trained")
    if examples == 0:
        raise CoveyError("`fit` had no examples to train on", "invalid-data")
    steps = (
        None
        if trained.steps is None
        else max(_count(trained.steps, "a number of steps"), 1)
    )
    binding.check_trained()
    loss, accuracy = (
        _figure(trained.loss, "loss"),
        _figure(trained.accuracy, "accuracy"),
    )
    if accuracy is not None and not 0 <= accuracy <= 1:
        raise _wrong(accuracy, "an accuracy from 0 to 1")
    return Trained(examples, loss, accuracy, steps)


def _wrong(value: object, expected: str) -> CoveyError:
    return CoveyError(
        f"`fit` must return {expected}, and gave {reprlib.repr(value)}", "callback"
    )


def _count(value: Any, expected: str) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise _wrong(value, expected) from None
    if isinstance(value, bool) or not 0 <= count <= LARGEST_COUNT:
        raise _wrong(value, expected)
    return count


def _figure(value: Any, name: str) -> float | None:
    """Rust checks that it is finite, after the tensors, whose names say more."""
    try:
        # PyTorch warns of `float` on a tensor that has a gradient.
        number = value.item() if hasattr(value, "item") else value
    except (ValueError, RuntimeError):
        number = value
    if not (number is None or isinstance(number, int | float)):
        raise _wrong(value, f"one number as its {name}")
    return number
