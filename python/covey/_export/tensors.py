"""Exports a model with no graph: its tensors, and what each is to training."""

import json
import math
import sys
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from .. import _native
from .._errors import CoveyError, ExportError
from .folder import Loss, task_text, write

MODEL = "model.safetensors"
ROUND = """
[round]
clients = 3 # a round waits for this many, so make it the number of organizations
"""

Tensors = dict[str, Any]
# The keys of the file's metadata, each of which is written as JSON.
Record = dict[str, object]


def export_tensors(
    model: object, folder: Path, *, loss: Loss, keep_frozen: bool
) -> None:
    """`model` is a module, a dict of arrays or tensors, or a list of them."""
    # Whoever holds a module or a tensor has imported torch.
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(model, torch.nn.Module):
        content = serialize(save_torch, *of_module(model, keep_frozen))
    else:
        tensors = named(model)
        record: Record = {"covey.order": list(tensors)}
        if torch is not None and all(map(torch.is_tensor, tensors.values())):
            content = serialize(save_torch, tensors, record)
        else:
            arrays = {name: as_array(name, one) for name, one in tensors.items()}
            content = serialize(save_numpy, arrays, record)
    try:
        notes = _native.check_tensors(content, loss if isinstance(loss, str) else None)
    except CoveyError as error:
        raise ExportError(str(error)) from None
    for note in notes:
        warnings.warn(note, stacklevel=3)
    write(folder, MODEL, content, task_text(folder, MODEL, loss) + ROUND)


def of_module(model: Any, keep_frozen: bool) -> tuple[Tensors, Record]:
    from .state import entries, unwrapped

    every = entries(unwrapped(model))
    if not any(one.trains for one in every):
        raise ExportError("No parameter of the model requires a gradient.")
    frozen = {one.name for one in every if one.is_parameter and not one.trains}
    kept = [one for one in every if keep_frozen or one.first not in frozen]
    record: Record = {
        "covey.order": [one.name for one in every],
        "covey.frozen": [one.name for one in kept if one.name in frozen],
        "covey.buffers": [one.name for one in kept if not one.is_parameter],
        "covey.ties": {one.name: one.first for one in kept if one.name != one.first},
    }
    return {one.name: one.tensor for one in kept}, record


def named(model: object) -> Tensors:
    """The arrays of a list are named by their places."""
    if isinstance(model, list | tuple):
        tensors = {str(place): one for place, one in enumerate(model)}
    elif isinstance(model, Mapping):
        tensors = dict(model)
    else:
        raise ExportError(
            "The model must be a torch.nn.Module, or a dict or list of arrays, "
            f"and is a {type(model).__name__}."
        )
    if not tensors:
        raise ExportError("The model has no arrays.")
    for name in tensors:
        if not isinstance(name, str) or name == "__metadata__":
            raise ExportError(f"An array cannot be named {name!r}.")
    return tensors


def as_array(name: str, values: object) -> Any:
    try:
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ExportError(f'"{name}" is not an array: {error}') from error
    if array.dtype.kind not in "biuf":
        raise ExportError(f'"{name}" holds {array.dtype}, and must hold real numbers.')
    return array


def save_numpy(arrays: Tensors, metadata: dict[str, str]) -> bytes:
    # The library writes an array's memory as it lies.
    rows = {name: np.asarray(one, order="C") for name, one in arrays.items()}
    return safetensors.numpy.save(rows, metadata)


def save_torch(tensors: Tensors, metadata: dict[str, str]) -> bytes:
    import torch
    from safetensors.torch import save

    copies = {}
    for name, tensor in tensors.items():
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_complex():
            raise ExportError(f'"{name}" must be a dense tensor of real numbers.')
        # The library refuses tensors that share memory, or are not contiguous.
        copies[name] = tensor.detach().to(
            "cpu", copy=True, memory_format=torch.contiguous_format
        )
    return save(copies, metadata | {"format": "pt"})


def serialize(
    save: Callable[[Tensors, dict[str, str]], bytes], tensors: Tensors, record: Record
) -> bytes:
    size = sum(math.prod(one.shape) * one.itemsize for one in tensors.values())
    limit = _native.SAFETENSORS_BYTES
    if size > limit:
        raise ExportError(
            f"The model has {size >> 20} MiB, and the limit is {limit >> 20} MiB. "
            "With keep_frozen=False, the frozen parameters stay out of the task."
        )
    try:
        return save(tensors, {key: json.dumps(value) for key, value in record.items()})
    except (SafetensorError, KeyError, ValueError) as error:
        raise ExportError(f"The model cannot be saved: {error}") from error
