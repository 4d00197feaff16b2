"""Runs PyTorch's exporter, and has the engine write into the file what that loses."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import onnx
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import _native
from .._errors import CoveyError, ExportError
from .draws import fix_draws, fix_dropout
from .example import Example, mapped
from .places import failure
from .stand_in import stand_in
from .state import entries

# With one row, the exporter takes the batch size for a plain 1.
ROWS = 2
BATCH_CURE = "Write x.size(0) for the batch size, and not len(x) or a number."

Forward = Callable[[Sequence[Tensor]], dict[str, Tensor]]


class Trace:
    """A module as an ONNX file, in the modes that it has."""

    def __init__(self, model: nn.Module, example: Example, forward: Forward) -> None:
        with stand_in(model):
            self._proto = _export(model, example, forward)
        self._state = _add_state(self._proto, model)
        shapes = (port.type.tensor_type.shape for port in self._proto.graph.input)
        self.is_batch_baked = any(shape.dim[0].dim_value for shape in shapes)
        self.file = self._record(self._proto)

    def fixed_file(self) -> bytes:
        """The file with the masks that `draws.FixedDraws` gives PyTorch."""
        fixed = fix_draws(self._proto)
        return fix_dropout(self.file if fixed is None else self._record(fixed))

    def _record(self, proto: onnx.ModelProto) -> bytes:
        try:
            return _native.record_export(proto.SerializeToString(), self._state)
        except CoveyError as error:
            # The engine's cure is the export that this already is.
            cure = f". {BATCH_CURE}" if self.is_batch_baked else "."
            message = re.sub(r"; export it with torch\.onnx.*", cure, str(error))
            raise ExportError(message, error.code) from None


class _Flat(nn.Module):
    """The model with tensors in and out. It shares the model's contents, and so their names."""

    def __init__(self, model: nn.Module, forward: Forward) -> None:
        super().__init__()
        for part in (
            "_modules",
            "_parameters",
            "_buffers",
            "_non_persistent_buffers_set",
        ):
            vars(self)[part] = vars(model)[part]
        vars(self)["_covey_forward"] = forward

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        with _Detaching():
            outputs = [*vars(self)["_covey_forward"](inputs).values()]
        # A value of the graph has only one name.
        return tuple(
            one.clone() if any(one is other for other in outputs[:at]) else one
            for at, one in enumerate(outputs)
        )


class _Detaching(TorchFunctionMode):
    """Writes `no_grad` as `detach()`, which the file keeps."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        # An autograd.Function's forward runs without both kinds of gradient. It stays as it
        # is, since its backward may well be the true one.
        if torch.is_grad_enabled() or not torch._C._is_fwd_grad_enabled():
            return result
        given: list[Any] = []
        mapped((args, kwargs), lambda tensor, _: given.append(tensor))
        if not any(isinstance(one, Tensor) and one.requires_grad for one in given):
            return result

        def detached(tensor: Any, _: str) -> Any:
            return tensor if any(tensor is one for one in given) else tensor.detach()

        return mapped(result, detached)


def _export(model: nn.Module, example: Example, forward: Forward) -> onnx.ModelProto:
    names: list[str] = []

    def noting(inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        outputs = forward(inputs)
        names[:] = outputs
        return outputs

    try:
        program = torch.onnx.export(
            _Flat(model, noting),
            tuple(example.rows(ROWS)),
            # The optimizer would fold and merge parameters.
            optimize=False,
            # The engine can often undo a batch size that `len(x)` bakes in.
            dynamic_shapes=(({0: torch.export.Dim.AUTO},) * len(example.names),),
            verbose=False,
        )
    except Exception as error:
        raise failure(
            model, "PyTorch's exporter cannot trace the model", error
        ) from error
    assert program is not None and program.exported_program is not None
    graph, ports = program.model.graph, [*example.names, *names]
    for value in (value for node in graph for value in node.outputs):
        if value.name in ports:
            value.name = f"{value.name}:inner"
    for value, name in zip([*graph.inputs, *graph.outputs], ports, strict=True):
        value.name = name
    proto: onnx.ModelProto = program.model_proto
    ranges = program.exported_program.range_constraints.values()
    _name_batch(proto.graph, any(one.lower == one.upper == ROWS for one in ranges))
    return proto


def _name_batch(graph: onnx.GraphProto, is_baked: bool) -> None:
    """The exporter leaves a symbol for the batch size, even where it has baked that in."""
    symbols = {port.type.tensor_type.shape.dim[0].dim_param for port in graph.input}
    for port in *graph.input, *graph.output:
        for axis in port.type.tensor_type.shape.dim:
            if axis.dim_param and axis.dim_param in symbols:
                if is_baked:
                    axis.dim_value = ROWS
                else:
                    axis.dim_param = "N"


def _add_state(
    proto: onnx.ModelProto, model: nn.Module
) -> list[tuple[str, str, bool | None]]:
    """Stores the tensors that the exporter left out. Gives what `record_export` takes."""
    state = entries(model)
    stored = {tensor.name for tensor in proto.graph.initializer}
    # Of a tied tensor's names, the exporter keeps any one.
    held = {entry.first: entry.name for entry in state if entry.name in stored}
    for entry in state:
        if entry.first not in held:
            held[entry.first] = entry.name
            values = entry.tensor.detach().numpy()
            proto.graph.initializer.append(
                onnx.numpy_helper.from_array(values, entry.name)
            )
    order = json.dumps([entry.name for entry in state])
    proto.metadata_props.add(key="covey.order", value=order)
    return [
        (entry.name, held[entry.first], entry.trains if entry.is_parameter else None)
        for entry in state
    ]
