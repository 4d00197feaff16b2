"""The job that Covey and Flower both run: a model, a client, and the result to expect."""

import json
import math
import os
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from flwr.client import NumPyClient

Arrays = list[np.ndarray]


@dataclass(frozen=True)
class Job:
    """It reaches every process through the environment, since Flower starts its own."""

    clients: int
    rounds: int
    # The channels of the first layer. resnet18 has 64.
    width: int
    folder: str
    # Which client this process belongs to.
    index: int = 0

    @staticmethod
    def current() -> "Job":
        return Job(**json.loads(os.environ["BENCH_JOB"]))

    def environment(self) -> dict[str, str]:
        return {"BENCH_JOB": json.dumps(asdict(self))}

    def path(self, name: str) -> Path:
        return Path(self.folder, name)

    def note_start_up(self) -> None:
        """Records the CPU time that this process took to start and to import."""
        self.path(f"{os.getpid()}.start-up").write_text(str(time.process_time()))

    def start_up_seconds(self) -> float:
        notes = Path(self.folder).glob("*.start-up")
        return sum(float(note.read_text()) for note in notes)


def resnet18(width: int) -> dict[str, np.ndarray]:
    """Zeros in the shapes of torchvision's `state_dict`, without importing PyTorch."""
    state: dict[str, np.ndarray] = {}

    def layer(conv: str, norm: str, inputs: int, outputs: int, side: int) -> None:
        state[f"{conv}.weight"] = np.zeros((outputs, inputs, side, side), np.float32)
        for name in ["weight", "bias", "running_mean", "running_var"]:
            state[f"{norm}.{name}"] = np.zeros(outputs, np.float32)
        state[f"{norm}.num_batches_tracked"] = np.zeros((), np.int64)

    layer("conv1", "bn1", 3, width, 7)
    inputs = width
    for stage in range(4):
        outputs = width << stage
        for block in [f"layer{stage + 1}.0", f"layer{stage + 1}.1"]:
            layer(f"{block}.conv1", f"{block}.bn1", inputs, outputs, 3)
            layer(f"{block}.conv2", f"{block}.bn2", outputs, outputs, 3)
            if inputs != outputs:
                shortcut = f"{block}.downsample"
                layer(f"{shortcut}.0", f"{shortcut}.1", inputs, outputs, 1)
            inputs = outputs
    state["fc.weight"] = np.zeros((1000, inputs), np.float32)
    state["fc.bias"] = np.zeros(1000, np.float32)
    return state


def initial_weights(width: int) -> dict[str, np.ndarray]:
    random, state = np.random.default_rng(0), resnet18(width)
    for array in state.values():
        if array.dtype.kind == "f":
            array[...] = random.normal(0, 0.05, array.shape)
    return state


class Client(NumPyClient):
    """Scales the weights in place: next to no work, but every value gets an update."""

    def __init__(self, job: Job, index: int) -> None:
        self.width = job.width
        self.factor = 1 + 0.01 * (1 + index / job.clients)
        # SecAgg+ takes up to 1,000 examples by default.
        self.examples = 1000 * (index + 1) // job.clients

    def get_parameters(self, config: dict[str, Any]) -> Arrays:
        return list(resnet18(self.width).values())

    def fit(
        self, parameters: Arrays, config: dict[str, Any]
    ) -> tuple[Arrays, int, dict[str, Any]]:
        for array in parameters:
            if array.dtype.kind == "f":
                array *= self.factor
        return parameters, self.examples, {}


def error(job: Job, final: Arrays) -> float:
    """The distance from the exact result, as a share of the distance that was moved."""
    clients = [Client(job, index) for index in range(job.clients)]
    factors = [client.factor for client in clients]
    mean = np.average(factors, weights=[client.examples for client in clients])
    growth, off, moved = float(mean) ** job.rounds, 0.0, 0.0
    for first, last in zip(initial_weights(job.width).values(), final, strict=True):
        # Nothing trains BatchNorm's counters, and SecAgg+ does not keep their values.
        if first.dtype.kind != "f":
            continue
        start = first.astype(np.float64)
        off += np.sum((last - start * growth) ** 2)
        moved += np.sum((start * (growth - 1)) ** 2)
    return math.sqrt(off / moved)
