"""Turns a call of `forward` into named inputs, and its result into named outputs."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._errors import ExportError
from .stand_in import on_cpu

LOSS = "loss"


def mapped(value: Any, change: Callable[[Any, str], Any], name: str = "") -> Any:
    """Changes each array in a nest of containers. `change` also gets a name for it."""
    if isinstance(value, Tensor | np.ndarray):
        return change(value, name)
    if isinstance(value, MutableMapping):
        changed = copy.copy(value)
        for key, inner in value.items():
            changed[key] = mapped(inner, change, str(key))
        return changed
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        pairs = zip(value, value._fields, strict=True)
        return type(value)(*(mapped(inner, change, key) for inner, key in pairs))
    if type(value) in (list, tuple):
        return type(value)(
            mapped(inner, change, f"{name}_{at}") for at, inner in enumerate(value)
        )
    return value


class Example:
    """The arguments of one call. Its tensors are the file's inputs, and the rest is fixed."""

    def __init__(self, model: nn.Module, given: object) -> None:
        signature = inspect.signature(model.forward)
        self._args, self._kwargs = _arguments(signature, given)
        try:
            signature.bind(*self._args, **self._kwargs)
        except TypeError as error:
            raise _refusal(f"does not fit forward{signature}: {error}") from None
        positional = [
            one.name
            for one in signature.parameters.values()
            if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)
        ]
        self._positional = [
            positional[at] if at < len(positional) else f"input_{at}"
            for at in range(len(self._args))
        ]
        # A graph has one set of names for its inputs, its outputs and its tensors.
        self._taken = {*model._parameters, *model._buffers}
        self.names: list[str] = []
        self.tensors: list[Tensor] = []
        self._fill(self._note)
        self._check()

    def _fill(self, change: Callable[[Any, str], Any]) -> tuple[list[Any], Any]:
        pairs = zip(self._args, self._positional, strict=True)
        args = [mapped(value, change, name) for value, name in pairs]
        return args, mapped(self._kwargs, change)

    def _note(self, array: Any, name: str) -> Any:
        self.names.append(_unused(name, self._taken))
        self._taken.add(self.names[-1])
        self.tensors.append(on_cpu(torch.as_tensor(array, device="cpu")))
        return array

    def _check(self) -> None:
        if not self.tensors:
            raise _refusal('has no tensor. Give a tokenizer return_tensors="pt"')
        for name, tensor in zip(self.names, self.tensors, strict=True):
            if tensor.ndim == 0 or tensor.numel() == 0:
                raise _refusal(f'has no rows in "{name}", of shape {[*tensor.shape]}')
            if len(tensor) != len(self.tensors[0]):
                raise _refusal(
                    f'has {len(self.tensors[0])} rows in "{self.names[0]}" and '
                    f'{len(tensor)} in "{name}". The first axis of each input is the batch'
                )

    def rows(self, count: int) -> list[Tensor]:
        """The first rows, over and over if there are too few."""
        return [one[torch.arange(count) % len(one)] for one in self.tensors]

    def call(self, model: nn.Module, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        """The model's outputs by name, with any loss last."""
        remaining = iter(inputs)
        # A module may change its input in place.
        args, kwargs = self._fill(lambda _array, _name: next(remaining).clone())
        outputs = _outputs(model(*args, **kwargs))
        order = sorted(outputs, key=lambda name: name == LOSS)
        return {_unused(name, self._taken): outputs[name] for name in order}


def _arguments(
    signature: inspect.Signature, given: object
) -> tuple[Sequence[Any], dict[str, Any]]:
    args = given if type(given) in (list, tuple) else (given,)
    assert isinstance(args, Sequence)
    if len(args) == 1 and isinstance(args[0], Mapping):
        try:
            signature.bind(**args[0])
            return (), dict(args[0])
        except TypeError:
            if args is not given and len(signature.parameters) > 1:
                return (), dict(args[0])
    return args, {}


def _outputs(result: Any) -> dict[str, Tensor]:
    """The tensors at the top of a result. Below it are caches and hidden states."""
    if isinstance(result, tuple) and hasattr(result, "_asdict"):
        result = result._asdict()
    elif dataclasses.is_dataclass(result) and not isinstance(result, Mapping):
        result = {
            one.name: getattr(result, one.name) for one in dataclasses.fields(result)
        }

    if isinstance(result, Mapping):
        outputs = {
            str(key): one for key, one in result.items() if isinstance(one, Tensor)
        }
    else:
        outputs = {}
        for at, one in enumerate(
            result if isinstance(result, list | tuple) else [result]
        ):
            if isinstance(one, Tensor):
                is_loss = (
                    one.ndim == 0 and one.is_floating_point() and LOSS not in outputs
                )
                name = f"output_{at}" if "output" in outputs else "output"
                outputs[LOSS if is_loss else name] = one
    if not outputs:
        raise ExportError(
            f"The model returns a {type(result).__name__}. It must return a tensor, or a "
            "tuple, dict or dataclass of tensors."
        )
    return outputs


def _unused(name: str, taken: set[str]) -> str:
    while name in taken or not name:
        name += "_"
    return name


def _refusal(fault: str) -> ExportError:
    return ExportError(f"The example {fault}.", "invalid-data")
