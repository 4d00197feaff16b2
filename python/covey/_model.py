"""The two kinds of model: a PyTorch module, and a dict of NumPy arrays."""

import sys
from collections.abc import Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ._arrays import Arrays
from ._binding import Array, Binding
from ._errors import CoveyError

if TYPE_CHECKING:
    import torch

Model: TypeAlias = "torch.nn.Module | MutableMapping[str, Array]"


def binding_for(model: object) -> Binding:
    if isinstance(model, Binding):
        return model
    # Whoever has a module has imported PyTorch.
    if "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module):
        from ._module import Module

        return Module(model)
    if isinstance(model, MutableMapping):
        return Arrays(model)
    raise CoveyError(
        "`model` must be a torch.nn.Module or a dict of NumPy arrays, "
        f"and is a {type(model).__name__}",
        "invalid-options",
    )


def arrays_of(model: object) -> dict[str, Array]:
    """A model's `state_dict`, or PyTorch's own, on the CPU and with floats as float32."""
    state = model if isinstance(model, Mapping) else binding_for(model).tensors()
    return {name: _array(name, tensor) for name, tensor in state.items()}


def _array(name: object, tensor: Any) -> Array:
    if "torch" in sys.modules and isinstance(tensor, sys.modules["torch"].Tensor):
        tensor = tensor.float() if tensor.is_floating_point() else tensor
        tensor = tensor.numpy(force=True)
    if not isinstance(name, str) or not isinstance(tensor, np.ndarray | np.generic):
        raise CoveyError(
            f"a `state_dict` has tensors by name, and {name!r} is a {type(tensor).__name__}",
            "invalid-options",
        )
    with np.errstate(over="ignore"):
        return np.asarray(tensor, np.float32 if tensor.dtype.kind == "f" else None, "C")
