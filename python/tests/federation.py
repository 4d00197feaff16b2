"""Small tasks, and clients that take part in them from threads."""

import json
import threading
import time
from concurrent.futures import Future
from contextlib import contextmanager

import covey
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

PATIENCE = 60
THREE = "[round]\nclients = 3\n"
START = {
    "weight": np.arange(6, dtype=np.float32).reshape(2, 3) / 7,
    "bias": np.array([0.3, -0.7], np.float32),
}


def write_task(folder, settings=THREE, model=None):
    """The task "t". Its model is `nn.Linear(3, 2)` with `START`, unless another file is given."""
    if model is None:
        model = folder / "linear.onnx"
        graph = helper.make_graph(
            [helper.make_node("Gemm", ["x", "weight", "bias"], ["y"], transB=1)],
            "linear",
            [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", 3])],
            [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["rows", 2])],
            [numpy_helper.from_array(array, name) for name, array in START.items()],
        )
        onnx.save(
            helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]), model
        )
    task = folder / "task.toml"
    task.write_text(f'name = "t"\nmodel = {json.dumps(str(model))}\n{settings}')
    return task


def start(function, *args, **options):
    """A test that fails leaves no thread for the interpreter to wait for."""
    future = Future()

    def run():
        try:
            future.set_result(function(*args, **options))
        except BaseException as error:  # noqa: BLE001
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def train(client, model, fit, rounds=1, **options):
    """`client` may be a server, to which a new one connects."""
    if not isinstance(client, covey.Client):
        client = covey.connect(client.url)
    return client.train(
        "t", model, fit, rounds, **{"max_wait": PATIENCE, "progress": False} | options
    )


def together(server, models, fits, rounds=1):
    calls = [
        start(train, server, *pair, rounds) for pair in zip(models, fits, strict=True)
    ]
    return [call.result(PATIENCE) for call in calls]


def moves(by, result=1):
    """A `fit` that adds to each array."""

    def fit(model, plan):
        for array in model.values():
            array += by
        return result

    return fit


@contextmanager
def others(server, count=2):
    """Clients with one example, which change nothing, fill every round meanwhile."""
    stop = threading.Event()
    calls = [
        start(train, server, {}, lambda *_: 1, None, stop=stop) for _ in range(count)
    ]
    try:
        yield
    finally:
        stop.set()
        for call in calls:
            error = call.exception(PATIENCE)
            assert error is None or error.code == "aborted"


def latest(server):
    model = {}
    covey.connect(server.url).load("t", model)
    return model


def results(kind, server, task="t"):
    """A helper's batch is released a moment after its last upload."""
    client = covey.connect(server.url)
    for _ in range(PATIENCE * 50):
        if found := client.status(task).get(kind):
            return found[-1]
        time.sleep(0.02)
    raise AssertionError(f"there are no {kind}")


def shown(server):
    """What the operator sees."""
    return covey.Admin(server.url, server.token).show("t")


def assert_moved(model, by, tolerance=1e-4):
    assert list(model) == list(START)
    for name, start in START.items():
        np.testing.assert_allclose(model[name], start + by, rtol=0, atol=tolerance)
