"""Fixes random masks alike in PyTorch and in a file, so that the two can be compared.

Dropout keeps every value, and still scales it. So one that the file lacks, or has with
another rate, shows as a difference.
"""

from typing import Any

import onnx
import torch
from onnx.helper import make_node
from torch.utils._python_dispatch import TorchDispatchMode

# What every uniform number is. Near the middle, it falls on the likelier side of a test.
UNIFORM = 17 / 32

aten = torch.ops.aten


class FixedDraws(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """PyTorch's side. It is below autograd, so it also reaches into LSTMs and attention."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        packet = func.overloadpacket
        if packet in (aten.bernoulli, aten.bernoulli_):
            result.fill_(1)
        elif packet in (aten.rand, aten.rand_like):
            result.fill_(UNIFORM)
        elif packet is aten.uniform_:
            low = args[1] if len(args) > 1 else 0.0
            high = args[2] if len(args) > 2 else 1.0
            result.fill_(low + UNIFORM * (high - low))
        return result


def _number(name: str, value: float) -> onnx.NodeProto:
    return make_node("Constant", [], [name], value_float=value)


def fix_draws(exported: onnx.ModelProto) -> onnx.ModelProto | None:
    """A copy of the exporter's file with constants for its draws, if it has any."""
    kinds = "Bernoulli", "RandomUniform", "RandomUniformLike"
    if not any(node.op_type in kinds for node in exported.graph.node):
        return None
    model = onnx.ModelProto()
    model.CopyFrom(exported)
    del model.graph.node[:]
    for node in exported.graph.node:
        if node.op_type not in kinds:
            model.graph.node.append(node)
            continue
        settings = {
            one.name: onnx.helper.get_attribute_value(one) for one in node.attribute
        }
        low, high = settings.get("low", 0.0), settings.get("high", 1.0)
        value = low + UNIFORM * (high - low)
        if node.op_type == "Bernoulli":
            value = 1.0
        elif any(
            "target=torch.ops.aten.bernoulli" in one.value
            for one in node.metadata_props
        ):
            # The bit is whether this is below the chance.
            value = -1.0
        result = node.output[0]
        number, shape = f"{result}:number", f"{result}:shape"
        model.graph.node.extend(
            [
                _number(number, value),
                make_node("Shape", node.input, [shape])
                if node.input
                else make_node("Constant", [], [shape], value_ints=settings["shape"]),
                make_node("Expand", [number, shape], [result]),
            ]
        )
    return model


def fix_dropout(file: bytes) -> bytes:
    """Covey's file with each `Dropout` keeping all values. It is for training only."""
    model = onnx.load_from_string(file)
    nodes = []
    for node in model.graph.node:
        if node.op_type != "Dropout":
            nodes.append(node)
            continue
        (values, ratio), result = node.input, node.output[0]
        zero, one, rest, is_all, safe, factor, kept = (
            f"{result}:{part}"
            for part in ("zero", "one", "rest", "is_all", "safe", "factor", "kept")
        )
        nodes += [
            _number(zero, 0.0),
            _number(one, 1.0),
            make_node("Sub", [one, ratio], [rest]),
            make_node("Equal", [rest, zero], [is_all]),
            make_node("Reciprocal", [rest], [safe]),
            make_node("Where", [is_all, zero, safe], [factor]),
            make_node("Dropout", [values, zero], [kept, *node.output[1:]]),
            make_node("Mul", [kept, factor], [result]),
        ]
    if len(nodes) == len(model.graph.node):
        return file
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    fixed: bytes = model.SerializeToString()
    return fixed
