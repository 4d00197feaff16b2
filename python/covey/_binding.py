"""Matches a task's tensors to a model's by name, and checks what training did to them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._errors import CoveyError

Array = NDArray[Any]
# A tensor's name, shape, parameter, bytes with their type, and whether it is a buffer.
Description = tuple[str, list[int], int | None, tuple[bytearray, str] | None, bool]

LISTED_NAMES = 5


@dataclass(frozen=True)
class Tensor:
    """One entry of the task's `state_dict`."""

    name: str
    shape: tuple[int, ...]
    parameter: int | None
    """Its place among the trained tensors. Tied names have the same."""
    values: Array | None
    """If it is not trained."""
    is_buffer: bool
    """Neither trained nor frozen. It may be a constant that only the exporter has named."""


@dataclass(frozen=True)
class Layout:
    tensors: list[Tensor]
    starts: list[int]
    """Where each parameter begins in the flat weights."""
    order: list[str] | None
    """The names of the `state_dict` that was exported, if the export recorded them."""
    has_graph: bool


def misfit(fault: str) -> CoveyError:
    return CoveyError(f"the model does not fit the task: {fault}", "invalid-model")


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - LISTED_NAMES} more" if len(names) > LISTED_NAMES else ""
    return ", ".join(f'"{name}"' for name in names[:LISTED_NAMES]) + more


class Binding(ABC):
    """The user's model as Rust sees it. Rust calls `describe`, `load` and `read`."""

    layout: Layout

    def __init__(self, model: Any) -> None:
        self.model = model
        self.has_loaded = False
        # By the model's own names.
        self._matched: dict[str, Tensor] = {}
        # The model's tensors, by their place among the trained ones.
        self._trained: dict[int, Any] = {}

    def describe(
        self,
        tensors: list[Description],
        starts: list[int],
        order: list[str] | None,
        graph: bool,
    ) -> None:
        def tensor(description: Description) -> Tensor:
            name, shape, parameter, data, is_buffer = description
            values = (
                None if data is None else np.frombuffer(data[0], data[1]).reshape(shape)
            )
            return Tensor(name, tuple(shape), parameter, values, is_buffer)

        self.bind(Layout([tensor(each) for each in tensors], starts, order, graph))

    def bind(self, layout: Layout) -> None:
        """Comes once for each graph, before anything that depends on the client's data."""
        self.layout = layout
        self._match()

    def load(self, flat: NDArray[np.float32]) -> bool:
        """Says whether the model has rounded any trained tensor."""

        def values(tensor: Tensor) -> Array:
            if tensor.parameter is None:
                assert tensor.values is not None
                return tensor.values
            start = self.layout.starts[tensor.parameter]
            return flat[start : start + math.prod(tensor.shape)].reshape(tensor.shape)

        self._write({name: values(tensor) for name, tensor in self._matched.items()})
        self.has_loaded = True
        own = self._match()
        rounded = [
            (name, tensor)
            for name, tensor in self._matched.items()
            if tensor.parameter is not None and own[name].itemsize < flat.itemsize
        ]
        for name, _ in rounded:
            if not np.isfinite(self.floats(own[name])).all():
                raise misfit(
                    f'"{name}" has values that are too large for {own[name].dtype}'
                )
        return bool(rounded)

    def read(self, parameter: int) -> NDArray[np.float32]:
        return self.floats(self._trained[parameter]).reshape(-1)

    def frozen(self) -> AbstractContextManager[None]:
        """Keeps training from what the task has frozen, where that can be done."""
        return nullcontext()

    def check_trained(self) -> None:
        own = self._match()
        first: dict[int, str] = {}
        for name, tensor in self._matched.items():
            if tensor.parameter is not None:
                other = first.setdefault(tensor.parameter, name)
                if self._identity(own[other]) != self._identity(own[name]):
                    pair = self.floats(own[other]), self.floats(own[name])
                    if not np.array_equal(*pair, equal_nan=True):
                        raise misfit(
                            f'"{other}" and "{name}" are tied, but differ after `fit`'
                        )
            # Integers are counters, such as `num_batches_tracked`.
            elif self._is_float(own[name]) and not self._holds(
                own[name], tensor.values
            ):
                raise misfit(
                    f'`fit` changed "{name}", which the task does not train, so the change would '
                    "be lost; leave it as it is (for a BatchNorm, with `eval()`), or have the task "
                    "train it"
                )

    def _match(self) -> Mapping[str, Any]:
        """Gives the model's tensors as they are now, since `fit` may have replaced any."""
        own, wanted = self.tensors(), {each.name: each for each in self.layout.tensors}
        found: dict[str, str] = {}
        for name in own:
            task_name = next(
                (each for each in self._spellings(name) if each in wanted), None
            )
            if task_name is not None and found.setdefault(task_name, name) != name:
                raise misfit(
                    f'"{found[task_name]}" and "{name}" both stand for "{task_name}"'
                )
        matched = {name: wanted[task_name] for task_name, name in found.items()}
        self._check_names(own, matched)

        sharing: dict[Hashable, str] = {}
        for name, tensor in matched.items():
            if (shape := tuple(own[name].shape)) != tensor.shape:
                raise misfit(
                    f'"{name}" has the shape {list(shape)}, and the task\'s has {list(tensor.shape)}'
                )
            if tensor.parameter is not None and not self._is_float(own[name]):
                raise misfit(
                    f'"{name}" has the type {own[name].dtype}, and must hold floats'
                )
            other = sharing.setdefault(self._identity(own[name]), name)
            if matched[other].parameter != tensor.parameter:
                raise misfit(
                    f'"{other}" and "{name}" are tied in the model, and not in the task'
                )
        self._matched = matched
        self._trained = {
            tensor.parameter: own[name]
            for name, tensor in matched.items()
            if tensor.parameter is not None
        }
        return own

    def _check_names(
        self, own: Mapping[str, Any], matched: Mapping[str, Tensor]
    ) -> None:
        names = {tensor.name for tensor in matched.values()}
        # Any one name of a tied parameter will do.
        trained = {tensor.parameter for tensor in matched.values()} - {None}
        missing = [
            each.name
            for each in self.layout.tensors
            if each.name not in names
            and each.parameter not in trained
            and self._needs(each)
        ]
        known = {self._identity(own[name]) for name in matched}
        unknown = [
            name
            for name, tensor in own.items()
            if self._identity(tensor) not in known and not self._may_add(name, tensor)
        ]
        faults = [("lacks", missing), ("has the unknown", unknown)]
        if missing or unknown:
            said = [f"{verb} {listed(names)}" for verb, names in faults if names]
            raise misfit(f"it {', and '.join(said)}")

    def _spellings(self, name: str) -> Iterable[str]:
        """The names that a task may have for this tensor of the model, the likeliest first."""
        return name, _native.unwrapped(name)

    @abstractmethod
    def tensors(self) -> Mapping[str, Any]:
        """The model's own, by its own names."""

    @abstractmethod
    def floats(self, tensor: Any) -> NDArray[np.float32]:
        """Row-major and on the CPU. It is a copy only if it must be."""

    @abstractmethod
    def _write(self, values: Mapping[str, Array]) -> None: ...

    @abstractmethod
    def _holds(self, tensor: Any, values: Any) -> bool:
        """Whether the tensor is still what `_write` made of these values."""

    @abstractmethod
    def _is_float(self, tensor: Any) -> bool: ...

    @abstractmethod
    def _identity(self, tensor: Any) -> Hashable:
        """The same for tensors that are tied."""

    @abstractmethod
    def _needs(self, tensor: Tensor) -> bool:
        """Whether the model must have this tensor of the task."""

    @abstractmethod
    def _may_add(self, name: str, tensor: Any) -> bool:
        """Whether the model may have this tensor, which the task lacks. It is left alone."""
