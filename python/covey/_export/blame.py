"""Finds the first module in which the engine differs from PyTorch, and says what to change.

The engine shows nothing of what happens inside a graph. So the module is exported again
with a probe on every tensor that enters or leaves one of its modules.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import CoveyError, ExportError
from .check import Difference
from .draws import FixedDraws
from .example import Example
from .places import Crossing, described, watched
from .stand_in import stand_in
from .steps import Engine, predicting
from .trace import BATCH_CURE, Trace

PROBES = "covey_probes"
TASK = f"""
name = "probes"
model = "model.onnx"
train.loss = {{ output = "{PROBES}:loss" }}
"""
# A probe sums a wave of its tensor's values, in which differences do not cancel.
FREQUENCY = 8
# A probe that is off by less than the first is rounding, and by more than the second is not.
NOISE, CERTAIN = 1e-3, 0.05

REWRITE = (
    "Covey differentiates forward itself, so write the effect there with detach(): a "
    "gradient times k is x.detach() + k * (x - x.detach()), and a straight-through f is "
    "x + (f(x) - x).detach()."
)


@dataclass(frozen=True)
class Probe:
    place: int
    # The root mean square of its tensor.
    size: float
    has_gradient: bool


class Probes:
    """Probe i adds `parameter[0, i]`, which is 0, times a wave to its tensor, and its gradient
    then shows the tensor's. `parameter[1, i]` does likewise for the values, through the loss."""

    def __init__(
        self, model: nn.Module, example: Example, inputs: Sequence[Tensor]
    ) -> None:
        self._model, self._example = model, example
        self.all: dict[Crossing, Probe] = {}
        # The custom autograd.Functions that each module calls.
        self.functions: dict[str, str] = {}
        self._seen: set[Any] = set()
        with stand_in(model), FixedDraws(), watched(model, self._survey):
            example.call(model, inputs)
        self._seen.clear()
        self._sums: dict[Crossing, Tensor] = {}
        self._scales = torch.zeros(2, len(self.all))

    def _survey(self, crossing: Crossing, tensor: Tensor) -> Tensor:
        if tensor.is_floating_point() and tensor.numel():
            size = float(
                tensor.detach().where(tensor.abs() < 1e8, 0).square().mean().sqrt()
            )
            self.all[crossing] = Probe(len(self.all), size or 1, tensor.requires_grad)
        nodes = [tensor.grad_fn]
        while nodes:
            node: Any = nodes.pop()
            if node is not None and node not in self._seen:
                self._seen.add(node)
                nodes += [earlier for earlier, _ in node.next_functions]
                function = getattr(node, "_forward_cls", None)
                if function and not function.__module__.startswith("torch."):
                    self.functions[crossing.source] = function.__name__
        return tensor

    def _visit(self, crossing: Crossing, tensor: Tensor) -> Tensor:
        if (probe := self.all.get(crossing)) is None:
            return tensor
        phase = (tensor.detach() * (FREQUENCY / probe.size)).clamp(-1e3, 1e3)
        self._sums[crossing] = phase.sin().sum()
        wave = phase.cos() if probe.has_gradient else None
        if wave is not None:
            tensor = tensor + getattr(self._model, PROBES)[0, probe.place] * wave
        if not torch.compiler.is_exporting():
            self._scales[1, probe.place] = tensor.numel() ** 0.5
            if wave is not None:
                self._measure(tensor, probe.place)
        return tensor

    def _measure(self, tensor: Tensor, place: int) -> None:
        def note(gradient: Tensor | None) -> None:
            self._scales[0, place] = 0 if gradient is None else gradient.norm()

        if tensor.requires_grad:
            tensor.register_hook(note)  # type: ignore[no-untyped-call]

    def _forward(self, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        self._sums.clear()
        outputs = self._example.call(self._model, inputs).values()
        # In prediction, a module may take another way.
        missing = torch.tensor(torch.nan)
        sums = torch.stack([self._sums.get(crossing, missing) for crossing in self.all])
        loss = (getattr(self._model, PROBES)[1] * sums).sum()
        for output in outputs:
            if output.is_floating_point():
                loss = (
                    loss + (output * (output.detach().clamp(-1e3, 1e3) + 1).cos()).sum()
                )
        return {f"{PROBES}:loss": loss, f"{PROBES}:sums": sums}

    def gaps(self, batches: Sequence[Sequence[Tensor]], gain: float) -> Tensor:
        """How far each probe is off: in its gradient, in training, and in prediction."""
        try:
            return self._gaps(batches, gain)
        except (CoveyError, RuntimeError):
            # Not every module can take probes.
            return torch.zeros(3, len(self.all))

    def _gaps(self, batches: Sequence[Sequence[Tensor]], gain: float) -> Tensor:
        model, found = self._model, []
        parameter = nn.Parameter(torch.zeros(2, len(self.all)))
        with stand_in(model), watched(model, lambda *both: self._visit(*both)):
            model.register_parameter(PROBES, parameter)
            trace = Trace(model, self._example, lambda inputs: self._forward(inputs))
            engine, fixed = (
                Engine(model, one, TASK) for one in (trace.file, trace.fixed_file())
            )
            for inputs in batches:
                predicted = engine.predict(inputs, f"{PROBES}:sums")
                trained = fixed.step(inputs, None)[1][PROBES].view(2, -1)
                with FixedDraws():
                    with predicting(model):
                        predicted -= self._forward(inputs)[f"{PROBES}:sums"]
                    model.zero_grad()
                    loss = self._forward(inputs)[f"{PROBES}:loss"] * gain
                    loss.backward()  # type: ignore[no-untyped-call]
                assert parameter.grad is not None
                gaps = trained - parameter.grad / gain
                scales = self._scales / torch.tensor([[gain], [1]])
                scales[0] = scales[0].maximum(trained[0].abs()).clamp(min=1e-12)
                found.append(
                    torch.cat([gaps / scales, predicted[None] / scales[1]]).abs()
                )
        return torch.stack(found).nan_to_num(0).median(0).values


def _off(crossings: Sequence[Crossing], gaps: Tensor) -> list[Crossing]:
    least = min(max(float(gaps.max()) / 20, NOISE), CERTAIN)
    return [
        crossing for crossing, gap in zip(crossings, gaps, strict=True) if gap > least
    ]


def blame(
    model: nn.Module, example: Example, difference: Difference, is_batch_baked: bool
) -> ExportError:
    """Takes the stand-in as the check left it."""
    kind, name = difference.kind, difference.name
    owner = name.rpartition(".")[0] if kind in ("state", "gradient") else ""
    amount = f"by {difference.share:.1%}" if difference.share <= 2 else "entirely"
    if kind == "state":
        return ExportError(
            f"Covey would train {described(model, owner)} differently from PyTorch: after a "
            f'step, "{name}" is off {amount}. Covey changes only the running statistics of a '
            "BatchNorm that has a momentum. Take any other change out of forward."
        )

    probes = Probes(model, example, difference.batches[0])
    gaps = probes.gaps(difference.batches, difference.gain)
    gradients, values, predictions = (_off([*probes.all], one) for one in gaps)
    if values or kind == "loss":
        place = values[0].source if values else ""
        what = "in the forward pass"
        cure = BATCH_CURE if is_batch_baked else (
            "The file holds one run of forward, in which Python's numbers are constants. If "
            "none of those changes between steps, the exporter writes this layer wrongly, so "
            "compute it another way."
        )  # fmt: skip
    elif kind == "prediction":
        place = predictions[0].source if predictions else ""
        what = "in prediction"
        cure = (
            "Covey predicts by the code that runs in training, with dropout off. Pass "
            "self.training to F.dropout, and take other tests of it out of forward."
        )
    else:
        place = _backward_place(model, probes.functions, gradients, owner)
        what, cure = (
            "in the backward pass",
            _backward_cure(model, probes.functions, place, name),
        )
    subject = {"gradient": "A parameter's gradient", "loss": "The loss"}.get(
        kind, "The output"
    )
    return ExportError(
        f"Covey and PyTorch first differ in {described(model, place)}, {what}. {subject} "
        f"is then off {amount}. {cure}"
    )


def check_functions(
    model: nn.Module, example: Example, batches: Sequence[Sequence[Tensor]]
) -> None:
    """Looks right behind each custom backward. In a branch that starts out weak, a wrong one
    changes no parameter's gradient by much."""
    probes = Probes(model, example, batches[0])
    if not probes.functions:
        return
    gaps = probes.gaps(batches, 1)[0]
    off = _off([*probes.all], gaps)
    if (
        off
        and off[-1].target in probes.functions
        and gaps[probes.all[off[-1]].place] > CERTAIN
    ):
        place = off[-1].target
        raise ExportError(
            f"Covey and PyTorch first differ in {described(model, place)}, in the backward "
            f"pass. {_backward_cure(model, probes.functions, place, '')}"
        )


def _backward_place(
    model: nn.Module, functions: dict[str, str], off: Sequence[Crossing], owner: str
) -> str:
    if off:
        # Such a hook changes the gradient before it enters its module.
        is_hooked = model.get_submodule(off[-1].source)._backward_pre_hooks
        return off[-1].source if is_hooked else off[-1].target
    # A function of a weight may be called by any module above the weight's own.
    above = [one for one in functions if f"{owner}.".startswith(f"{one}.") or not one]
    return max(above, key=len, default=owner)


def _backward_cure(
    model: nn.Module, functions: dict[str, str], place: str, name: str
) -> str:
    module = model.get_submodule(place)
    if place in functions:
        return f"The module calls {functions[place]}, which has a backward of its own. {REWRITE}"
    if module._backward_hooks or module._backward_pre_hooks:
        return f"The module has a backward hook. {REWRITE}"
    if model.get_parameter(name)._backward_hooks:
        return f'"{name}" has a hook on its gradient. {REWRITE}'
    return f"Look for a hook on a tensor, .data or inference_mode. {REWRITE}"
