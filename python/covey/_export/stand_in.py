"""Lets the export run a user's module and leave no trace on it, or on the process."""

import copy
import io
import logging
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .state import identity


@contextmanager
def stand_in(model: nn.Module) -> Iterator[None]:
    """Swaps the contents of every module for copies, as float32 on the CPU.

    The modules themselves stay. In a `deepcopy` of one, a hook or a lambda that closes
    over `self` would go on using the original.
    """
    originals = [(module, vars(module)) for module in model.modules()]
    memo: dict[int, Any] = {id(module): module for module, _ in originals}
    copies: dict[object, Tensor] = {}
    for module, held in originals:
        for value in (
            *module._parameters.values(),
            *module._buffers.values(),
            *held.values(),
        ):
            if isinstance(value, Tensor):
                key = identity(value), isinstance(value, nn.Parameter)
                if key not in copies:
                    copies[key] = _tensor_copy(value)
                memo[id(value)] = copies[key]

    generators = torch.get_rng_state(), random.getstate(), np.random.get_state()
    try:
        for module, held in originals:
            contents = {name: _copy(value, memo) for name, value in held.items()}
            object.__setattr__(module, "__dict__", contents)
        yield
    finally:
        for module, held in originals:
            object.__setattr__(module, "__dict__", held)
        torch.set_rng_state(generators[0])
        random.setstate(generators[1])
        np.random.set_state(generators[2])


def on_cpu(tensor: Tensor) -> Tensor:
    """A copy, with any floats as float32."""
    kind = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to("cpu", kind, copy=True)


def _tensor_copy(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, nn.Parameter):
        return on_cpu(tensor)
    parameter = nn.Parameter(on_cpu(tensor), tensor.requires_grad)
    if tensor.requires_grad:
        for hook in (tensor._backward_hooks or {}).values():
            parameter.register_hook(hook)  # type: ignore[no-untyped-call]
    return parameter


def _copy(value: object, memo: dict[int, Any]) -> object:
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return torch.float32
    try:
        return copy.deepcopy(value, memo)
    except Exception:  # noqa: BLE001 - a lock or an open file may raise anything
        return copy.copy(value) if isinstance(value, dict | list | set) else value


@contextmanager
def plain_settings() -> Iterator[None]:
    """Float32 with gradients, whatever the caller is under, and nothing printed."""
    level, kind = logging.root.manager.disable, torch.get_default_dtype()
    logging.disable(logging.CRITICAL)
    torch.set_default_dtype(torch.float32)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            torch.compiler.set_stance("force_eager"),
        ):
            yield
    finally:
        torch.set_default_dtype(kind)
        logging.disable(level)
