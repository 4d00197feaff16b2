"""Exports the cases of torch.nn, timm and transformers, and trains each in PyTorch."""

import importlib
import logging
import warnings
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import records
import torch
from case import Case
from records import BATCH, EXAMPLE_ROWS, ROWS, STEP, TRIALS, WATCHED, Record
from torch import Tensor, nn
from torch.nn import functional as F

# The module that lists each group's cases.
GROUPS = {
    "torch-layer": "torch_layers",
    "torch-loss": "torch_losses",
    "torch-idiom": "torch_idioms",
    "timm": "timm_cases",
    "transformers": "transformers_cases",
}


def classes(out: Tensor) -> Tensor:
    return torch.randint(out.size(-1), out.shape[:-1])


def bits(out: Tensor) -> Tensor:
    return torch.rand_like(out).round()


# Covey's loss, the one that PyTorch's users would take for such an output, and its labels.
SCORES: dict[str, tuple[str | None, Callable[..., Tensor], Callable[..., Tensor]]] = {
    "mse": ("mse", F.mse_loss, torch.randn_like),
    "logits": (
        "cross-entropy",
        lambda out, y: F.cross_entropy(out.movedim(-1, 1), y),
        classes,
    ),
    "softmax": ("cross-entropy", lambda out, y: F.nll_loss(out.log(), y), classes),
    "log-softmax": ("cross-entropy", F.nll_loss, classes),
    "sigmoid": ("binary-cross-entropy", F.binary_cross_entropy, bits),
    "own": (None, lambda out, _: out.mean(), lambda _: torch.zeros(ROWS)),
}


def build(case: Case, route: str) -> nn.Module:
    torch.manual_seed(1)
    model = case.build()
    # Zeros, ones and tiny weights hide wrong gradients. The other routes keep a fresh model's,
    # which exporters merge.
    if route == "documented":
        for name, value in [*model.named_parameters(), *model.named_buffers()]:
            is_learned = isinstance(value, nn.Parameter) or "running_" in name
            if is_learned and value.min() == value.max():
                value.data += torch.rand_like(value) / 4
            elif is_learned and value.std() < 0.025:
                value.data *= 10
    return model


def export(model: nn.Module, inputs: list[Tensor], route: str, path: Path) -> None:
    names = [f"x{at}" for at in range(len(inputs))]
    shapes = ({0: "N"},) * len(inputs)
    # `forward(*inputs)` takes them as one argument.
    is_packed = model.forward.__code__.co_argcount == 1
    routes: dict[str, dict[str, Any]] = {
        "documented": {
            "optimize": False,
            "external_data": False,
            "dynamic_shapes": (shapes,) if is_packed else shapes,
        },
        "default": {},
        "legacy": {"dynamo": False, "dynamic_axes": {name: {0: "N"} for name in names}},
    }
    example = tuple(values[:EXAMPLE_ROWS].clone() for values in inputs)
    try:
        torch.onnx.export(
            model, example, path, input_names=names, verbose=False, **routes[route]
        )
    except Exception as error:
        raise records.ExportFailed from error


def listed(values: Tensor) -> list[float]:
    return values.detach().flatten().double().tolist()


def state(model: nn.Module) -> dict[str, list[float]]:
    return {name: listed(value) for name, value in model.state_dict().items()}


def record(case: Case, route: str, path: Path) -> Record:
    torch.manual_seed(2)
    inputs = [make() for make in case.inputs]
    loss_name, score, make_labels = SCORES[case.score]

    def predict(model: nn.Module) -> Tensor:
        modes = [(module, module.training) for module in model.modules()]
        out = model.eval()(*inputs)
        for module, mode in modes:
            module.training = mode
        return out

    def step(model: nn.Module, start: int, rate: float) -> float:
        rows = slice(start, start + BATCH)
        model.zero_grad()
        loss = score(model(*(values[rows] for values in inputs)), labels[rows])
        loss.backward()
        torch.optim.SGD(model.parameters(), rate).step()
        return loss.item()

    model = build(case, route)
    output = predict(model)
    labels = make_labels(output)
    step(model, 0, 0)
    gradients = [one.grad for one in model.parameters() if one.grad is not None]
    rate = STEP / nn.utils.get_total_norm(gradients).item()
    job = {
        "inputs": [listed(values) for values in inputs],
        "labels": listed(labels) if loss_name else None,
        "loss": loss_name,
        "learningRate": rate,
        "batchSize": BATCH,
        "trainable": case.trainable,
        "trials": TRIALS * case.is_random,
        "watched": WATCHED,
    }
    made: Record = {"job": job, "output": listed(output), "named": True}

    model = build(case, route)
    made["before"] = state(model)
    if case.is_random:
        initial = {name: value.clone() for name, value in model.state_dict().items()}
        made["trials"] = []
        for _ in range(TRIALS):
            model.load_state_dict(initial)
            loss = step(model, 0, rate)
            made["trials"].append([loss, *listed(predict(model))[:WATCHED]])
    else:
        made["loss"] = (step(model, 0, rate) + step(model, BATCH, rate)) / 2
        made |= {"after": state(model), "trained": listed(predict(model))}
    export(build(case, route), inputs, route, path)
    return made


def main() -> None:
    given = records.arguments()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    for group, module in GROUPS.items():
        # Importing timm or transformers takes seconds.
        starts = [pattern.split("*")[0].split(".")[0] for pattern in given.patterns]
        if not any(map(group.startswith, starts)):
            continue
        for name, case in importlib.import_module(module).CASES.items():
            # The default exporter is slow, so its plain form gets one case in five.
            is_drawn = zlib.crc32(name.encode()) % 5 == 0
            for route in ["documented", "legacy", *["default"] * is_drawn]:
                records.keep(
                    f"{group}.{name}.{route}", given, partial(record, case, route)
                )


if __name__ == "__main__":
    main()
