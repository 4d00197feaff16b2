"""Trains a file in the engine beside its module in PyTorch, and finds what differs.

Two float32 programs never agree exactly, and a deep model magnifies the gap. So PyTorch
also runs with its weights off by a rounding error, which shows how large the gap may be.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from .._errors import ExportError
from .batches import batches, move
from .draws import FixedDraws
from .example import Example
from .losses import Objective
from .places import failure
from .stand_in import stand_in
from .state import entries
from .steps import Engine, predicting, tensors
from .trace import Trace

Kind = Literal["prediction", "loss", "state", "gradient"]
Results = dict[tuple[Kind, str], Tensor]

# The share of its length by which a result may be off, besides what rounding explains.
SHARES: dict[Kind, float] = {
    "prediction": 2e-4,
    "loss": 2e-4,
    "state": 1e-4,
    "gradient": 5e-4,
}
ROUNDING = 1e-6
MARGIN = 4
# A value next to a ReLU's corner may fall on either side, but not on batch after batch. So
# a difference must recur: eight times, or three if it is too large to be of that kind.
ATTEMPTS, FEWER_ATTEMPTS, LARGE = 8, 3, 0.25
# Each step's rows, and a factor for its loss. A true gradient grows by that factor, and one
# that a hook or a custom backward clips does not.
STEPS = (5, 1.0), (4, 1.0), (5, 4096.0)


@dataclass(frozen=True)
class Difference:
    kind: Kind
    # Of the output or the tensor.
    name: str
    # Of the longer of the two results.
    share: float
    # The batches on which something differed, and their factor.
    batches: Sequence[Sequence[Tensor]]
    gain: float


class Check:
    """It trains `model`, so that must be a stand-in."""

    def __init__(
        self,
        model: nn.Module,
        example: Example,
        trace: Trace,
        task: str,
        loss: str | None,
    ) -> None:
        self._model, self._example = model, example
        self._engine = self._fixed = Engine(model, trace.file, task)
        if (fixed := trace.fixed_file()) is not trace.file:
            self._fixed = Engine(model, fixed, task)
        self._objective = Objective(loss, *self._engine.native.objective())
        _freeze(model, self._engine.native.frozen)
        # Those on which the two have agreed.
        self.batches: list[list[Tensor]] = []

    def run(self) -> Difference | None:
        for number, (rows, gain) in enumerate(STEPS):
            # The task's batch may be all that fits in memory.
            rows = min(rows, max(self._engine.native.batch_size, 3))
            if number == 1:
                move(self._model)
            if difference := self._confirmed(rows, gain, is_first=number == 0):
                return difference
        return None

    def _confirmed(self, rows: int, gain: float, is_first: bool) -> Difference | None:
        tried, found = [], []
        for _ in range(ATTEMPTS):
            drawn = self._draw(rows, gain, is_first)
            if drawn is None:
                return None
            inputs, labels, rounded = drawn
            ours = self._in_engine(inputs, labels, rounded)
            theirs = self._in_pytorch(inputs, labels, gain)[1]
            first = next(_differences(ours, theirs, rounded), None)
            if first is None:
                self.batches.append(inputs)
                return None
            tried.append(inputs)
            found.append(first)
            if sum(share > LARGE for *_, share in found) == FEWER_ATTEMPTS:
                break
        return Difference(*max(found, key=lambda one: one[2]), tried, gain)

    def _draw(
        self, rows: int, gain: float, is_first: bool
    ) -> tuple[list[Tensor], Tensor | None, Results] | None:
        """A batch that the module takes, its labels, and its results after rounding."""
        error = ExportError(
            "The model's loss or gradient is NaN or infinite in PyTorch, so it cannot be "
            "checked. Give an example of real rows.",
            "invalid-data",
        )
        for inputs in batches(self._example, self._engine.native.bounds, rows):
            seed = int(torch.randint(1 << 31, ()))
            with stand_in(self._model):
                torch.default_generator.manual_seed(seed)
                for parameter in self._model.parameters():
                    if parameter.is_floating_point():
                        parameter.data *= 1 + ROUNDING * torch.randn(parameter.shape)
                try:
                    labels, results = self._in_pytorch(inputs, None, gain)
                except Exception as cause:  # noqa: BLE001 - the module may raise anything
                    what = f"The model fails in PyTorch on a batch of {rows} rows"
                    error = failure(self._model, what, cause)
                    error.__cause__ = cause
                    continue
            trained = (
                one for (kind, _), one in results.items() if kind != "prediction"
            )
            if all(one.isfinite().all() for one in trained):
                return inputs, labels, results
        # The later steps have made-up weights, which need not suit the module.
        if is_first or error.__cause__:
            raise error
        return None

    def _in_engine(
        self, inputs: Sequence[Tensor], labels: Tensor | None, wanted: Results
    ) -> Results:
        results: Results = {}
        for kind, name in wanted:
            if kind == "prediction":
                results[kind, name] = self._engine.predict(inputs, name)
            elif kind == "state":
                results[kind, name] = tensors(self._model)[name].detach().clone()
        loss, gradients, statistics = self._fixed.step(inputs, labels)
        results["loss", ""] = torch.tensor(loss)
        results |= {("gradient", name): one for name, one in gradients.items()}
        return results | {("state", name): one for name, one in statistics.items()}

    def _in_pytorch(
        self, inputs: Sequence[Tensor], labels: Tensor | None, gain: float
    ) -> tuple[Tensor | None, Results]:
        """Draws the labels if there are none yet."""
        model, objective = self._model, self._objective
        trained = dict(self._engine.native.trained)
        # Of a tied tensor's names, the engine's comes last and so stays.
        state = sorted(entries(model), key=lambda entry: entry.name in trained)
        held = {entry.first: entry for entry in state}.values()
        before = {entry.name: entry.tensor.detach().clone() for entry in held}
        parameters = {entry.name: entry.tensor for entry in held if entry.trains}

        with FixedDraws():
            with predicting(model):
                predicted = [*self._example.call(model, inputs).items()]
            outputs = self._example.call(model, inputs)
            if labels is None:
                labels = objective.labels(outputs[objective.output])
            loss = objective.loss(outputs[objective.output], labels)
            model.zero_grad()
            if loss.requires_grad:
                (loss * gain).backward()  # type: ignore[no-untyped-call]

        # A model may return more in training, as Inception does.
        if not all(name in outputs for name, _ in predicted):
            predicted = [(next(iter(outputs)), predicted[0][1])]
        results: Results = {
            ("prediction", name): one.detach() for name, one in predicted
        }
        results["loss", ""] = loss.detach()
        after = tensors(model)
        for name, old in before.items():
            is_changed = not old.equal(after[name]) and not old.isnan().any()
            if trained.get(name) or (
                is_changed and not name.endswith("num_batches_tracked")
            ):
                results["state", name] = after[name].detach().clone()
        for name, one in reversed(parameters.items()):
            gradient = (
                torch.zeros_like(one) if one.grad is None else one.grad.to_dense()
            )
            results["gradient", name] = gradient / gain
        return labels, results


def _freeze(model: nn.Module, names: Sequence[str]) -> None:
    """Does to the module what the task's `freeze` and `trainable` do to the file."""
    state = tensors(model)
    for name in names:
        if not isinstance(state[name], nn.Parameter):
            model.get_submodule(name.rpartition(".")[0]).training = False
        state[name].requires_grad_(False)


def _length(values: Tensor) -> float:
    """Without the huge values that stand for minus infinity in a mask."""
    return float(values.double().where(values.double().abs() < 1e8, 0).norm())


def _distance(one: Tensor, other: Tensor) -> float:
    one, other = one.flatten().float(), other.flatten().float()
    if one.shape != other.shape:
        return torch.inf
    is_same = one.isclose(other, rtol=ROUNDING, atol=0, equal_nan=True)
    return float((one - other).masked_fill(is_same, 0).double().norm())


def _differences(
    ours: Results, theirs: Results, rounded: Results
) -> Iterator[tuple[Kind, str, float]]:
    lengths = {key: _length(values) for key, values in theirs.items()}
    whole = (
        sum(one**2 for (kind, _), one in lengths.items() if kind == "gradient") ** 0.5
    )
    for key, wanted in theirs.items():
        kind, name = key
        got = ours.get(key, torch.zeros_like(wanted))
        # Some gradients are 0 but for rounding, such as that of a bias before a BatchNorm.
        least = ROUNDING * (
            10 * whole + 0.01 if kind == "gradient" else wanted.numel() ** 0.5
        )
        gap, allowed = _distance(got, wanted), least + SHARES[kind] * lengths[key]
        if gap <= allowed or gap <= allowed + MARGIN * _distance(
            rounded.get(key, wanted), wanted
        ):
            continue
        yield kind, name, gap / max(lengths[key], _length(got), least)
