"""A model that is a PyTorch module, on any device and in any type of float."""

import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from ._binding import Array, Binding, Layout, Tensor, misfit
from ._export.state import identity


class Module(Binding):
    model: nn.Module

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        own = self.tensors()
        for name, tensor in own.items():
            if nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise misfit(
                    f'"{name}" has no values yet, since it is lazy or on the meta device'
                )
        self._saved_names = _saved_names(model, own)

    def bind(self, layout: Layout) -> None:
        super().bind(layout)
        own = self.tensors()
        first: dict[int, str] = {}
        for name, tensor in self._matched.items():
            other = (
                name
                if tensor.parameter is None
                else first.setdefault(tensor.parameter, name)
            )
            if self._identity(own[other]) != self._identity(own[name]):
                raise misfit(
                    f'"{other}" and "{name}" are tied in the task, and not in the model'
                )

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Makes a plain loop train what the engine does."""
        own = self.tensors()
        frozen = [
            own[name]
            for name, tensor in self._matched.items()
            if tensor.parameter is None
        ]
        identities = {self._identity(tensor) for tensor in frozen}
        modules = list(self.model.modules())
        with ExitStack() as undo:
            # That wrapper would wait for the gradients that it has been told to expect.
            if not any(
                isinstance(each, nn.parallel.DistributedDataParallel)
                for each in modules
            ):
                for tensor in frozen:
                    if tensor.requires_grad and tensor.is_leaf:
                        tensor.requires_grad_(False).grad = None
                        undo.callback(tensor.requires_grad_)
            for module in modules:
                if (
                    isinstance(module, nn.modules.batchnorm._NormBase)
                    and module.running_mean is not None
                    and self._identity(module.running_mean) in identities
                ):
                    undo.callback(module.train, module.training)
                    # A hook, because the loop will call `model.train()`.
                    undo.enter_context(
                        module.register_forward_pre_hook(_use_statistics)
                    )
            yield

    def tensors(self) -> Mapping[str, torch.Tensor]:
        state = self.model.state_dict(keep_vars=True)
        return {
            name: each for name, each in state.items() if isinstance(each, torch.Tensor)
        }

    def floats(self, tensor: torch.Tensor) -> NDArray[np.float32]:
        return tensor.detach().cpu().float().contiguous().numpy()

    def _write(self, values: Mapping[str, Array]) -> None:
        state = self.model.state_dict()
        # Some modules read the version of their format from the dict.
        for name in list(state):
            if name in values:
                # Rounded here, so that every device holds the same values.
                state[name] = torch.from_numpy(values[name]).to(state[name].dtype)
            else:
                del state[name]
        self.model.load_state_dict(state, strict=False)

    def _holds(self, tensor: torch.Tensor, values: Array) -> bool:
        loaded = torch.from_numpy(values).to(tensor.dtype).to(tensor.device)
        return torch.equal(tensor, loaded) or torch.allclose(
            tensor, loaded, 0, 0, equal_nan=True
        )

    def _is_float(self, tensor: torch.Tensor) -> bool:
        return tensor.is_floating_point()

    def _identity(self, tensor: torch.Tensor) -> Hashable:
        return identity(tensor)

    def _needs(self, tensor: Tensor) -> bool:
        return not tensor.is_buffer

    def _may_add(self, name: str, tensor: torch.Tensor) -> bool:
        # A task without a graph may leave out a frozen base, which each client then brings.
        is_base = not self.layout.has_graph and not tensor.requires_grad
        return is_base or name.endswith("num_batches_tracked")

    def _spellings(self, name: str) -> Iterable[str]:
        return *super()._spellings(name), self._saved_names.get(name, name)


def _saved_names(model: nn.Module, own: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """The names under which peft saves an adapter, which lack the adapter's own name."""
    adapters = list(getattr(model, "peft_config", ()))
    if not adapters or "peft" not in sys.modules:
        return {}
    active = getattr(model, "active_adapter", None)
    saved = sys.modules["peft"].get_peft_model_state_dict(
        model,
        adapter_name=active if active in adapters else adapters[0],
        # The default would ask the hub for the base's vocabulary.
        save_embedding_layers=False,
    )
    names = {identity(tensor): name for name, tensor in own.items()}
    return {
        names[identity(each)]: name
        for name, each in saved.items()
        if identity(each) in names
    }


def _use_statistics(module: nn.Module, _: object) -> None:
    module.training = False
