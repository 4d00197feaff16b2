"""Federated training in plain PyTorch. Writes model.onnx and expected.json beside it.

For each task, expected.json has its settings, the shared weights after the last round,
and each client's local ones.
"""

import json
import tomllib
from copy import deepcopy
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor, nn
from torch.optim import lr_scheduler

FOLDER = Path(__file__).parent
ROUNDS, RATE, BATCH = 5, 0.1, 4
SIZES = (6, 12, 22)
Table = dict[str, Any]
Weights = dict[str, Tensor]

# Each goes on from the middle of `[train]`.
TASKS = {
    "a server rate and linear decay": (
        "[server]\nlearning_rate = 0.5\n[schedule]\ndecay = 'linear'\nrounds = 3"
    ),
    "momentum": "[server]\noptimizer = 'momentum'",
    "adam": "[server]\noptimizer = 'adam'\nbeta2 = 0.6",
    "yogi": "[server]\noptimizer = 'yogi'\nbeta2 = 0.6",
    "adagrad and step decay": (
        "[server]\noptimizer = 'adagrad'\nlearning_rate = 0.05\ntau = 0.01\n"
        "[schedule]\ndecay = 'step'\nrounds = 2\nfactor = 0.5"
    ),
    "FedProx, a warm-up and cosine decay": (
        "proximal = 2\n[schedule]\ndecay = 'cosine'\nwarmup = 2\nfactor = 0"
    ),
    "FedNova": "normalize_steps = true",
    "FedNova, FedProx and momentum on clients": (
        "normalize_steps = true\nproximal = 1\noptimizer = 'momentum'\nmomentum = 0.5"
    ),
    "a local BatchNorm": "local = ['1']\nproximal = 1\n[server]\noptimizer = 'adam'",
    "adam and then yogi": "[server]\noptimizer = 'adam'",
    "momentum and exponential decay": (
        "[server]\noptimizer = 'momentum'\n[schedule]\ndecay = 'exponential'"
    ),
}
# What happens after two rounds. Otherwise the server crashes, which changes nothing.
EVENTS = {"adam and then yogi": "update", "momentum and exponential decay": "push"}


def rates(schedule: Table) -> list[float]:
    """The clients' learning rate in each round."""
    warmup, factor = schedule.get("warmup", 0), schedule.get("factor", 0.1)
    period = schedule.get("rounds", ROUNDS - warmup)
    sgd = torch.optim.SGD([torch.zeros(1)], RATE)
    scheduler: Any = {
        "none": lambda: lr_scheduler.ConstantLR(sgd, 1),
        "linear": lambda: lr_scheduler.LinearLR(sgd, 1, factor, period),
        "cosine": lambda: lr_scheduler.CosineAnnealingLR(sgd, period, RATE * factor),
        "exponential": lambda: lr_scheduler.ExponentialLR(sgd, factor ** (1 / period)),
        "step": lambda: lr_scheduler.StepLR(sgd, period, factor),
    }[schedule.get("decay", "none")]()
    found = [RATE * (done + 1) / warmup for done in range(warmup)]
    while len(found) < ROUNDS:
        found += scheduler.get_last_lr()
        sgd.step()
        scheduler.step()
    return found


def fit(
    model: nn.Module, x: Tensor, y: Tensor, rate: float, train: Table, shared: Weights
) -> float:
    """Trains for an epoch, and gives FedNova's norm of the gradients' coefficients."""
    mu, momentum = train.get("proximal", 0), train.get("momentum", 0)
    sgd = torch.optim.SGD(model.parameters(), rate, momentum)
    # A scalar whose loss has a slope of 1 moves by the sum of those coefficients.
    probe = torch.zeros((), requires_grad=True)
    sgd.add_param_group({"params": [probe]})
    for rows, labels in zip(x.split(BATCH), y.split(BATCH)):
        loss = nn.functional.cross_entropy(model(rows), labels) + probe
        drifts = [p - shared[k] for k, p in model.named_parameters() if k in shared]
        loss = loss + mu / 2 * sum(each.square().sum() for each in [probe, *drifts])
        sgd.zero_grad()
        loss.backward()
        sgd.step()
    return -probe.item() / rate


class Adaptive:
    """FedAdam and FedYogi: algorithm 2 of Reddi et al. (2021)."""

    def __init__(self, weights: list[Tensor], server: Table) -> None:
        self.weights, self.server = weights, server
        self.m = [torch.zeros_like(weight) for weight in weights]
        self.v = [torch.full_like(weight, 1e-3**2) for weight in weights]

    def step(self) -> None:
        beta2 = self.server.get("beta2", 0.99)
        for weight, m, v in zip(self.weights, self.m, self.v):
            delta = -weight.grad
            m.copy_(0.9 * m + 0.1 * delta)
            if self.server["optimizer"] == "adam":
                v.copy_(beta2 * v + (1 - beta2) * delta**2)
            else:
                v -= (1 - beta2) * delta**2 * torch.sign(v - delta**2)
            weight += 0.01 * m / (v.sqrt() + 1e-3)


def server_optimizer(weights: list[Tensor], server: Table) -> Any:
    rate = server.get("learning_rate", 1)
    match server.get("optimizer"):
        case None:
            return torch.optim.SGD(weights, rate)
        case "momentum":
            return torch.optim.SGD(weights, rate, momentum=0.9)
        case "adagrad":
            tau = server["tau"]
            return torch.optim.Adagrad(
                weights, rate, initial_accumulator_value=tau**2, eps=tau
            )
    return Adaptive(weights, server)


def listed(weights: Weights) -> dict[str, list[float]]:
    return {
        name: [round(value, 6) for value in tensor.flatten().tolist()]
        for name, tensor in weights.items()
    }


def federate(
    first: nn.Module, data: list[tuple[Tensor, Tensor]], task: Table, event: str
) -> Table:
    train = task["train"]
    floats = {k: v for k, v in first.state_dict().items() if v.is_floating_point()}
    local = [k for k in floats if k.split(".")[0] in train.get("local", [])]
    shared = {k: v.clone() for k, v in floats.items() if k not in local}
    trained = [v for k, v in shared.items() if "running" not in k]
    server = task.get("server", {})
    optimizer = server_optimizer(trained, server)
    models = [deepcopy(first) for _ in data]
    shares = torch.tensor(SIZES) / sum(SIZES)
    for done, rate in enumerate(rates(task.get("schedule", {}))):
        if done == 2 and event != "crash":
            change = {"optimizer": "yogi"} if event == "update" else {}
            optimizer = server_optimizer(trained, server | change)
        steps = torch.ones(len(data))
        for i, (model, (x, y)) in enumerate(zip(models, data)):
            model.load_state_dict(shared, strict=False)
            steps[i] = fit(model, x, y, rate, train, shared)
        nova = shares / steps * (shares @ steps)
        for name, weight in shared.items():
            updates = torch.stack([m.state_dict()[name] - weight for m in models], -1)
            if "running" in name:
                weight += updates @ shares
            else:
                weight.grad = -updates @ (
                    nova if "normalize_steps" in train else shares
                )
        optimizer.step()
    own = [listed({k: model.state_dict()[k] for k in local}) for model in models]
    return {"shared": listed(shared), "local": own}


def export(model: nn.Module, x: Tensor) -> None:
    path = FOLDER / "model.onnx"
    torch.onnx.export(
        deepcopy(model), (x,), path, optimize=False, external_data=False, verbose=False
    )
    # The exporter notes a stack trace, with local paths, on every node.
    exported = onnx.load(path)
    for node in exported.graph.node:
        kept = [note for note in node.metadata_props if "stack_trace" not in note.key]
        del node.metadata_props[:]
        node.metadata_props.extend(kept)
    onnx.save(exported, path)


def main() -> None:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 3)
    )
    inputs = [(torch.randn(n, 3) + i).round(decimals=2) for i, n in enumerate(SIZES)]
    data = [(x, x.argmax(1)) for x in inputs]
    export(model, inputs[0])

    usual = (
        f"rounds = {ROUNDS}\n[round]\nclients = {len(SIZES)}\n"
        f"[train]\nlearning_rate = {RATE}\nbatch_size = {BATCH}\nshuffle = false\n"
    )
    tasks = []
    for name, rest in TASKS.items():
        settings, event = usual + rest, EVENTS.get(name, "crash")
        weights = federate(model, data, tomllib.loads(settings), event)
        tasks.append({"name": name, "settings": settings, "event": event} | weights)
    clients = json.dumps([listed({"x": x, "y": y}) for x, y in data])
    lines = ",\n".join(json.dumps(task) for task in tasks)
    text = f'{{"clients": {clients},\n"tasks": [\n{lines}\n]}}\n'
    (FOLDER / "expected.json").write_text(text)


if __name__ == "__main__":
    main()
