"""A model that is a dict of NumPy arrays."""

from collections.abc import Hashable, Mapping, MutableMapping

import numpy as np
from numpy.typing import NDArray

from ._binding import Array, Binding, Layout, Tensor, misfit


class Arrays(Binding):
    def __init__(self, model: MutableMapping[str, Array]) -> None:
        super().__init__(model)
        # Weights go only into these. One that `fit` puts in their place may have other uses.
        self._arrays: dict[str, Array] = {}

    def bind(self, layout: Layout) -> None:
        if not self.model:
            self.model.update(_room_for(layout))
        for name, array in self.model.items():
            if name in self._arrays:
                continue
            if not isinstance(name, str) or not isinstance(
                array, np.ndarray | np.generic
            ):
                raise misfit(
                    f"a dict must have NumPy arrays by name, and {name!r} is a "
                    f"{type(array).__name__}; for PyTorch, give the module itself"
                )
            self._arrays[name] = array if array.flags.writeable else np.array(array)  # type: ignore[assignment]
        self.model.update(self._arrays)
        super().bind(layout)

    def tensors(self) -> Mapping[str, Array]:
        return {name: np.asarray(array) for name, array in self.model.items()}

    def floats(self, tensor: Array) -> NDArray[np.float32]:
        with np.errstate(over="ignore"):
            return np.asarray(tensor, np.float32, order="C")

    def _write(self, values: Mapping[str, Array]) -> None:
        for name, new in values.items():
            if name not in self._arrays:
                self._arrays[name] = np.empty_like(new)
            with np.errstate(over="ignore"):
                np.copyto(self._arrays[name], new, casting="unsafe")
            self.model[name] = self._arrays[name]

    def _holds(self, tensor: Array, values: Array) -> bool:
        return np.array_equal(
            tensor, values.astype(tensor.dtype, copy=False), equal_nan=True
        )

    def _is_float(self, tensor: Array) -> bool:
        return tensor.dtype.kind == "f"

    def _identity(self, tensor: Array) -> Hashable:
        return tensor.__array_interface__["data"][0], tensor.shape, tensor.strides

    def _needs(self, tensor: Tensor) -> bool:
        # A dict may be just the trained part of a model that is kept elsewhere.
        return tensor.parameter is not None

    def _may_add(self, name: str, tensor: Array) -> bool:
        return tensor.dtype.kind in "iub"


def _room_for(layout: Layout) -> dict[str, Array]:
    """An array for each of the task's tensors, in the order of its export."""
    places = {name: at for at, name in enumerate(layout.order or [])}
    arrays: dict[str, Array] = {}
    trained: dict[int, Array] = {}
    for tensor in sorted(
        layout.tensors, key=lambda each: places.get(each.name, len(places))
    ):
        if tensor.parameter is None:
            arrays[tensor.name] = np.zeros_like(tensor.values)
        else:
            room = np.zeros(tensor.shape, np.float32)
            arrays[tensor.name] = trained.setdefault(tensor.parameter, room)
    return arrays
