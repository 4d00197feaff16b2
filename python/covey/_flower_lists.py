"""Gives names to the arrays of a Flower client's lists.

Two tensors of one shape could be swapped without any error, so shapes never decide a name.
"""

import contextlib
import hashlib
import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ._arrays import Arrays
from ._binding import Array, Layout, listed, misfit
from ._errors import CoveyError

if TYPE_CHECKING:
    from ._module import Module

# The task's name for each array of a list. `None` is for one that the task does not hold.
Names = list[str | None]

NAMES_CURE = "give `names=`, with the task's name for each array of the client's list"


class Lists(Arrays):
    """The model of a client that takes and gives lists of arrays."""

    def __init__(self, client: object, names: Sequence[str] | None) -> None:
        super().__init__({})
        self._client = client
        self._given_names = names
        self._names: Names = []
        self._dtypes: dict[str, np.dtype[Any]] = {}
        # The client's own values of the arrays that have no name, by their place.
        self._unshared: dict[int, Array] = {}
        # A module whose order was assumed, until a list from the client shows that it is right.
        self._assumed: Module | None = None

    def bind(self, layout: Layout) -> None:
        getter = getattr(self._client, "get_parameters", None)
        # Flower's base class gives an empty list.
        own = _as_arrays(getter(config={}), "get_parameters") if getter else []
        self._names, own = self._find_names(layout, own)
        held = {tensor.name: tensor for tensor in layout.tensors}
        if not own:
            if unknown := [str(name) for name in self._names if name not in held]:
                raise misfit(
                    f"the task does not hold {listed(unknown)}, and the client has no "
                    "`get_parameters` that could give values in their place"
                )
            tensors = [held[str(name)] for name in self._names]
            own = [
                np.empty(each.shape, np.float32) if each.values is None else each.values
                for each in tensors
            ]
        if len(own) != len(self._names):
            source = "the task's export" if self._given_names is None else "`names`"
            raise misfit(
                f"the client's list has {len(own)} arrays, and {source} has "
                f"{len(self._names)}; {NAMES_CURE}"
            )
        # An export records the names of the frozen tensors that it leaves out.
        left_out = set(layout.order or []) - held.keys()
        self._names = [None if name in left_out else name for name in self._names]
        self.model.clear()
        self._take(own)
        self._dtypes = {name: array.dtype for name, array in self.model.items()}
        self.layout = layout
        self._match()

    def parameters(self) -> list[Array]:
        """The list for the client's `fit` or `evaluate`."""
        return [
            self._unshared[at] if name is None else self.model[name]
            for at, name in enumerate(self._names)
        ]

    def take_trained(self, parameters: object) -> None:
        """Takes the list that the client's `fit` gave."""
        arrays = _as_arrays(parameters, "fit")
        if len(arrays) != len(self._names):
            raise misfit(
                f"`fit` was given {len(self._names)} arrays and returned {len(arrays)}; if the "
                f"client's list is not the whole `state_dict`, {NAMES_CURE}"
            )
        if self._assumed is not None:
            if _locate(arrays, self._assumed) != self._names:
                raise misfit(
                    f"`fit` did not return its module's `state_dict`; {NAMES_CURE}"
                )
            self._assumed = None
        self._take(arrays)

    def _take(self, arrays: list[Array]) -> None:
        for at, (name, array) in enumerate(zip(self._names, arrays, strict=True)):
            if name is None:
                self._unshared[at] = array
            else:
                self.model[name] = array

    def _write(self, values: Mapping[str, Array]) -> None:
        # As in Flower, each call gets new arrays, which the client may change or keep.
        with np.errstate(over="ignore"):
            for name, new in values.items():
                self.model[name] = new.astype(self._dtypes[name])

    def _find_names(
        self, layout: Layout, own: list[Array]
    ) -> tuple[Names, list[Array]]:
        """Also gives the client's arrays, which are its module's if it lists none itself."""
        if self._given_names is not None:
            return list(self._given_names), own
        fault = ""
        for module in _modules_of(self._client):
            try:
                binding = _bound(module, layout)
            except CoveyError as error:
                fault = f" (the client has a {type(module).__name__}, but {error})"
                continue
            if not own:
                state = binding.tensors()
                names = _task_names(binding, list(state))
                self._assumed = None if names == layout.order else binding
                return names, [_as_array(binding, tensor) for tensor in state.values()]
            if (found := _locate(own, binding)) is not None:
                return found, own
        if layout.order is None:
            raise misfit(
                f"the client's list has no names, and the task's file records no order{fault}; "
                f"make the task with `covey.export`, or {NAMES_CURE}"
            )
        return list(layout.order), own


def _as_arrays(parameters: object, method: str) -> list[Array]:
    if not isinstance(parameters, list | tuple):
        kind = type(parameters).__name__
        raise CoveyError(
            f"`{method}` must give a list of arrays, and gave a {kind}", "callback"
        )
    return [np.asarray(array) for array in parameters]


def _modules_of(client: object) -> Iterator[Any]:
    """The PyTorch modules among the client's attributes, and those that its methods name."""
    if "torch" not in sys.modules:
        return
    values = list(getattr(client, "__dict__", {}).values())
    for method in ["get_parameters", "fit"]:
        with contextlib.suppress(AttributeError, TypeError, ValueError):
            named = inspect.getclosurevars(getattr(client, method))
            values += [*named.nonlocals.values(), *named.globals.values()]
    for value in {id(value): value for value in values}.values():
        if isinstance(value, sys.modules["torch"].nn.Module) and value.state_dict():
            yield value


def _bound(module: Any, layout: Layout) -> "Module":
    from ._module import Module

    binding = Module(module)
    binding.bind(layout)
    return binding


def _as_array(binding: "Module", tensor: Any) -> Array:
    try:
        return np.array(tensor.numpy(force=True))
    except TypeError:
        # NumPy has no bfloat16.
        return binding.floats(tensor)


def _task_names(binding: "Module", names: list[str]) -> Names:
    return [
        binding._matched[name].name if name in binding._matched else None
        for name in names
    ]


def _locate(arrays: list[Array], binding: "Module") -> Names | None:
    """Finds each array in the module by its values. `None` if any is not the module's."""

    def fingerprint(array: Array) -> tuple[tuple[int, ...], bytes]:
        return array.shape, hashlib.sha256(
            np.asarray(array, np.float32).tobytes()
        ).digest()

    state = binding.tensors()
    by_values: dict[object, list[str]] = {}
    for name, tensor in state.items():
        by_values.setdefault(fingerprint(_as_array(binding, tensor)), []).append(name)
    choices = [by_values.get(fingerprint(array), []) for array in arrays]
    if not all(choices):
        return None
    # A new module has tensors with equal values, such as biases of zeros. A list that equals
    # one of the usual listings from end to end is that listing.
    parameters = dict(binding.model.named_parameters())
    trainable = [
        name for name, parameter in parameters.items() if parameter.requires_grad
    ]
    for listing in [list(state), list(parameters), trainable]:
        if len(listing) == len(choices) and all(
            map(list.__contains__, choices, listing)
        ):
            return _task_names(binding, listing)
    for at, names in enumerate(choices):
        if len(names) > 1:
            raise misfit(
                f"array {at} of the list could be any of {listed(names)}; {NAMES_CURE}"
            )
    return _task_names(binding, [name for (name,) in choices])
