"""A real server for each test that asks for one."""

import functools
import json
import os
import subprocess
import sys
from dataclasses import dataclass

import pytest

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


@dataclass
class Server:
    url: str
    token: str
    process: subprocess.Popen


@pytest.fixture
def serve(tmp_path):
    """`serve(task_file, *flags)` starts `covey serve` on a free port."""
    processes = []

    def start(*args):
        token = "an-admin-token-that-is-long-enough-for-tests"
        command = [sys.executable, "-m", "covey", "--json", "serve", *map(str, args)]
        command += ["--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0"]
        command += ["--data-dir", str(tmp_path / f"covey-data-{len(processes)}")]
        environment = os.environ | {"COVEY_ADMIN_TOKEN": token}
        process = subprocess.Popen(command, stdout=subprocess.PIPE, env=environment)
        processes.append(process)
        return Server(
            json.loads(process.stdout.readline())["listening"], token, process
        )

    yield start
    for process in processes:
        process.kill()
        process.wait()
        process.stdout.close()


@pytest.fixture(scope="session")
def _registry():
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    return ONNXRegistry, functools.cache(ONNXRegistry.from_torchlib)


@pytest.fixture
def exporter(_registry, monkeypatch):
    """Seeds PyTorch, and saves the second that its exporter spends listing operators."""
    import torch

    torch.manual_seed(0)
    registry, cached = _registry
    monkeypatch.setattr(registry, "from_torchlib", staticmethod(cached))
