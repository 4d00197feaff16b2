"""Writes the models of the tests of embedding tables, and what PyTorch makes of them."""

import json
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

HERE = Path(__file__).parent
DIM = 3


class Pairs(nn.Module):
    """Two tables: `items` is looked up by two inputs, and `bias` by one of them."""

    def __init__(self) -> None:
        super().__init__()
        self.items = nn.Embedding(2, DIM)
        self.bias = nn.Embedding(2, 1)
        self.out = nn.Linear(DIM, 1)

    def forward(self, item: Tensor, seen: Tensor) -> Tensor:
        return self.out(self.items(item) * self.items(seen).mean(1)) + self.bias(item)


class Masked(nn.Module):
    """Compares its keys with a number, which a table cannot allow."""

    def __init__(self) -> None:
        super().__init__()
        self.items = nn.Embedding(2, DIM)

    def forward(self, seen: Tensor) -> Tensor:
        return (self.items(seen).sum(2) * (seen > 0)).sum(1, keepdim=True)


def export(model: nn.Module, name: str, **inputs: Tensor) -> None:
    shapes = tuple({0: "N"} for _ in inputs)
    program = torch.onnx.export(
        model,
        (*inputs.values(),),
        input_names=[*inputs],
        optimize=False,
        dynamic_shapes=shapes,
    )
    for node in program.model.graph:
        node.metadata_props.pop("pkg.torch.onnx.stack_trace", None)  # has local paths
    program.save(HERE / name)


def federate(model: Pairs) -> dict:
    """Two rounds of federated averaging on plain dense tables, of which row 7 is never used."""
    model.items, model.bias = nn.Embedding(8, DIM), nn.Embedding(8, 1)
    clients = [
        (torch.randint(low, low + 3, (rows,)), torch.randint(low, low + 3, (rows, 2)))
        for low, rows in [(0, 4), (2, 9), (4, 6)]
    ]
    labels = [torch.randn(len(item), 1) for item, _ in clients]
    states = [{name: value.clone() for name, value in model.state_dict().items()}]
    for _ in range(2):
        mean = {name: torch.zeros_like(value) for name, value in states[-1].items()}
        for (item, seen), y in zip(clients, labels, strict=True):
            model.load_state_dict(states[-1])
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for rows in torch.arange(len(y)).split(4):
                optimizer.zero_grad()
                nn.functional.mse_loss(
                    model(item[rows], seen[rows]), y[rows]
                ).backward()
                optimizer.step()
            for name, value in model.state_dict().items():
                mean[name] += value * len(y) / sum(map(len, labels))
        states.append(mean)
    model.load_state_dict(states[-1])
    return {
        "states": [
            {name: value.tolist() for name, value in each.items()} for each in states
        ],
        "clients": [
            {
                "item": item.tolist(),
                "seen": seen.flatten().tolist(),
                "y": y.flatten().tolist(),
                "predicted": model(item, seen).flatten().tolist(),
            }
            for (item, seen), y in zip(clients, labels, strict=True)
        ],
    }


class Ftrl:
    """Algorithm 1 of McMahan et al. (2013), with the weights worked out after each step."""

    def __init__(
        self, weight: Tensor, alpha: float, beta: float, l1: float, l2: float
    ) -> None:
        self.weight, self.settings = weight, (alpha, beta, l1, l2)
        self.z, self.n = torch.zeros_like(weight), torch.zeros_like(weight)
        self.adopt(list(range(len(weight))))

    @torch.no_grad()
    def adopt(self, i: list[int]) -> None:
        """Gives imported rows the `z` from which their weights follow."""
        alpha, beta, l1, l2 = self.settings
        w = self.weight[i]
        self.z[i] = -w * ((beta + self.n[i].sqrt()) / alpha + l2) - w.sign() * l1

    @torch.no_grad()
    def step(self) -> None:
        alpha, beta, l1, l2 = self.settings
        gradient = self.weight.grad.coalesce()
        for i, g in zip(gradient.indices()[0], gradient.values(), strict=True):
            sigma = ((self.n[i] + g * g).sqrt() - self.n[i].sqrt()) / alpha
            self.z[i] += g - sigma * self.weight[i]
            self.n[i] += g * g
            z = self.z[i]
            value = -(z - z.sign() * l1) / ((beta + self.n[i].sqrt()) / alpha + l2)
            self.weight[i] = torch.where(z.abs() <= l1, 0.0, value)


def optimize() -> dict:
    """Each optimizer's rows after each step. Before the third, an import sets rows 1 and 5."""
    optimizers: dict[str, Callable] = {
        "optimizer = 'sgd'\nlearning_rate = 0.5": lambda w: torch.optim.SGD([w], 0.5),
        "optimizer = 'momentum'\nmomentum = 0.8": lambda w: torch.optim.SGD(
            [w], 1.0, 0.8
        ),
        "optimizer = 'adagrad'\nepsilon = 0.01": lambda w: torch.optim.Adagrad(
            [w], 0.1, eps=0.01
        ),
        "optimizer = 'adam'\nepsilon = 0.01": lambda w: torch.optim.Adam(
            [w], 0.01, eps=0.01
        ),
        "optimizer = 'lazy-adam'\nepsilon = 0.01\nbeta2 = 0.9": lambda w: (
            torch.optim.SparseAdam([w], 0.01, (0.9, 0.9), 0.01)
        ),
        "optimizer = 'ftrl'\nbeta = 0.2\nl1 = 0.6\nl2 = 0.3": lambda w: Ftrl(
            w, 0.1, 0.2, 0.6, 0.3
        ),
    }
    start, imported = torch.randn(6, 2).double(), torch.randn(2, 2).double()
    keys = [[0, 1, 1, 4], [2, 0], [5, 1, 3, 3], [4], [0, 5, 2]]
    updates = [torch.randn(len(each), 2).double() for each in keys]
    results: dict[str, list] = {}
    for settings, make in optimizers.items():
        weight = nn.Parameter(start.clone())
        optimizer, results[settings] = make(weight), []
        for step, (touched, update) in enumerate(zip(keys, updates, strict=True)):
            if step == 2:
                weight.data[[1, 5]] = imported
                if isinstance(optimizer, Ftrl):
                    optimizer.adopt([1, 5])
            gradient = torch.sparse_coo_tensor([touched], -update, weight.shape)
            is_dense = isinstance(optimizer, torch.optim.Adam)
            weight.grad = gradient.to_dense() if is_dense else gradient
            optimizer.step()
            results[settings].append(weight.tolist())
    return {
        "start": start.tolist(),
        "imported": imported.tolist(),
        "keys": keys,
        "updates": [update.tolist() for update in updates],
        "results": results,
    }


if __name__ == "__main__":
    torch.manual_seed(0)
    pairs, keys = Pairs(), torch.zeros(2, 2, dtype=torch.int64)
    export(pairs, "pairs.onnx", item=keys[:, 0].clone(), seen=keys)
    export(Masked(), "masked.onnx", seen=keys)
    for name, results in [("rounds", federate(pairs)), ("optimizers", optimize())]:
        (HERE / f"{name}.json").write_text(json.dumps(results) + "\n")
