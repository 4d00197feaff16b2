"""What a module's `state_dict` holds, with what no file of tensors says of it."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .._errors import ExportError


@dataclass(frozen=True)
class Entry:
    name: str
    tensor: Tensor
    is_parameter: bool
    trains: bool
    # The first name of the same tensor, which is `name` unless it is tied.
    first: str


def unwrapped(model: nn.Module) -> nn.Module:
    """The module inside `torch.compile` and the wrappers for several devices."""
    while True:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif (inner := model._modules.get("_orig_mod")) is not None:
            model = inner
        else:
            return model


def identity(tensor: Tensor) -> object:
    """Equal for two tensors that are the same values in memory."""
    if tensor.layout != torch.strided or tensor.numel() == 0:
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def entries(model: nn.Module) -> list[Entry]:
    """The tensors of the `state_dict`, in its order."""
    found = []
    firsts: dict[object, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        # Any other value is a module's `get_extra_state`.
        if not isinstance(tensor, Tensor):
            continue
        if nn.parameter.is_lazy(tensor):
            raise ExportError(f'"{name}" has no shape yet. Run the model once first.')
        if tensor.is_meta:
            raise ExportError(f'"{name}" has no values: it is on the meta device.')
        is_parameter = isinstance(tensor, nn.Parameter)
        trains = is_parameter and tensor.requires_grad
        first = firsts.setdefault(identity(tensor), name)
        found.append(Entry(name, tensor, is_parameter, trains, first))
    return found
