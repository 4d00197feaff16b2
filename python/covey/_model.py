"""The two kinds of model: a PyTorch module, and a dict of NumPy arrays."""

import sys
from collections.abc import MutableMapping
from typing import TYPE_CHECKING, TypeAlias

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
    """The model's `state_dict` on the CPU, with its floats as float32."""
    binding = binding_for(model)

    def array(tensor: "Array | torch.Tensor") -> Array:
        if binding._is_float(tensor):
            return binding.floats(tensor)
        return tensor.numpy(force=True) if hasattr(tensor, "numpy") else tensor

    return {name: array(tensor) for name, tensor in binding.tensors().items()}
