"""What a user does with the wheel and PyTorch, from an export to trained weights."""

import copy
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import covey

assert Path(covey.__file__).is_relative_to(sys.prefix)
assert not {"torch", "onnx", "pandas", "flwr"} & sys.modules.keys()

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
x, y = torch.randn(30, 4), torch.arange(30) % 3
covey.export(model, (x[:2],), "plants")
with open("plants/task.toml", "a") as file:
    file.write("\n[round]\nclients = 3\n")


def step(module: nn.Module, rows: slice) -> int:
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    optimizer.zero_grad()
    nn.functional.cross_entropy(module(x[rows]), y[rows]).backward()
    optimizer.step()
    return len(y[rows])


command = "covey serve plants/task.toml --json --listen 127.0.0.1:0"
command += " --metrics-listen 127.0.0.1:0"
with subprocess.Popen(command.split(), stdout=subprocess.PIPE) as server:
    try:
        assert server.stdout
        url = json.loads(server.stdout.readline())["listening"]

        def take_part(rows: slice) -> None:
            covey.connect(url).train(
                "plants",
                copy.deepcopy(model),
                lambda module, _: step(module, rows),
                rounds=2,
                max_wait=60,
                progress=False,
            )

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(take_part, [slice(0, 5), slice(5, 15), slice(15, 30)]))
        trained = copy.deepcopy(model)
        covey.connect(url).load("plants", trained)
    finally:
        server.terminate()

# The weighted mean of one step on each part is one step on the whole.
for _ in range(2):
    step(model, slice(None))
torch.testing.assert_close(trained.state_dict(), model.state_dict(), rtol=0, atol=1e-4)
