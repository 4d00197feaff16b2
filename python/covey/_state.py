"""A safetensors file's weights, in the form that their user can load."""

from importlib.util import find_spec
from typing import Any


def read_state_dict(file: bytes) -> dict[str, Any]:
    """PyTorch's tensors, or NumPy's arrays where PyTorch is not installed."""
    if find_spec("torch") is None:
        from safetensors.numpy import load as load_arrays

        return dict(sorted(load_arrays(file).items()))
    from safetensors.torch import load

    return dict(sorted(load(file).items()))
