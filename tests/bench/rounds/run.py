"""Runs one job in Covey and in Flower, checks the results, and prints the costs as JSON.

Usage: run.py CLIENTS ROUNDS WIDTH [covey] [deployed] [direct]
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

# Flower reads these as it is imported. With them it contacts no other machine.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"
os.environ["FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION"] = "1"

import covey
import numpy as np
from job import Arrays, Job, error, initial_weights, resnet18
from meters import HOST, Processes, Proxy, free_port, is_listening

HERE = Path(__file__).parent
# A mean that ignored the clients' weights would be off by 0.1.
TOLERANCE = 0.01
MODULES = [
    "covey",
    "flwr.cli.app",
    "flwr.client.mod",
    "flwr.server.workflow",
    "flwr.supercore.cli",
    "flwr.superlink.cli",
    "flwr.superlink.main",
    "flwr.supernode.cli",
    "flwr.supernode.main",
]
APP = """
[project]
name = "resnet"
version = "1.0.0"
description = "A benchmark"
license = "MIT"

[tool.flwr.app]
publisher = "bench"

[tool.flwr.app.components]
serverapp = "flower_app:server"
clientapp = "flower_app:client"
"""


def run_clients(job: Job, processes: Processes, command: list[object]) -> None:
    clients = [
        processes.start(command, replace(job, index=index).environment())
        for index in range(job.clients)
    ]
    processes.wait_until(lambda: all(each.poll() is not None for each in clients))


def in_covey(job: Job, processes: Processes, proxy: Proxy) -> Arrays:
    covey.export(initial_weights(job.width), None, job.folder)
    job.path("task.toml").write_text(
        f'name = "resnet"\nmodel = "model.safetensors"\nrounds = {job.rounds}\n'
        f"[round]\nclients = {job.clients}\n"
    )
    address = f"{HOST}:{proxy.server_port}"
    serve: list[object] = [
        sys.executable,
        "-m",
        "covey",
        "serve",
        job.path("task.toml"),
    ]
    serve += ["--listen", address, "--metrics-listen", f"{HOST}:0"]
    processes.start([*serve, "--data-dir", job.path("data")], {})
    processes.wait_until(lambda: "listening on" in processes.log.read_text())
    url = f"http://{HOST}:{proxy.port}"
    run_clients(job, processes, [sys.executable, HERE / "covey_client.py", url])
    final = resnet18(job.width)
    covey.connect(f"http://{address}").load("resnet", final)
    return list(final.values())


def in_deployed_flower(job: Job, processes: Processes, proxy: Proxy) -> Arrays:
    np.savez(job.path("initial.npz"), *initial_weights(job.width).values())
    app = job.path("app")
    app.mkdir()
    (app / "pyproject.toml").write_text(APP)
    for name in ["job.py", "flower_app.py"]:
        shutil.copy(HERE / name, app)
    job.path("link").mkdir()
    job.path("link/config.toml").write_text(
        '[superlink]\ndefault = "bench"\n[superlink.bench]\n'
        f'address = "{HOST}:{proxy.server_port}"\ninsecure = true\n'
    )

    def start(home: str, index: int, *command: object) -> None:
        environment = replace(job, index=index).environment()
        environment["FLWR_HOME"] = str(job.path(home))
        # Flower's commands start each other by name.
        environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        processes.start(list(command), environment)

    listen = ["--insecure", "--host", HOST, "--port"]
    start("link", 0, "flower-superlink", *listen, proxy.server_port)
    processes.wait_until(lambda: is_listening(proxy.server_port))
    link = ["--superlink", f"{HOST}:{proxy.port}"]
    for index in range(job.clients):
        start(f"node-{index}", index, "flower-supernode", *link, *listen, free_port())
    start("link", 0, "flwr", "run", app, "bench")

    def has_ended() -> bool:
        # A SuperNode would start the interpreter again, and that would count against Flower.
        if "task-token authentication failed" in processes.log.read_text():
            raise RuntimeError("the machine is too busy for Flower's time limits")
        return job.path("final.npz").exists()

    processes.wait_until(has_ended)
    return list(np.load(job.path("final.npz")).values())


def in_direct_flower(job: Job, processes: Processes, proxy: Proxy) -> Arrays:
    np.savez(job.path("initial.npz"), *initial_weights(job.width).values())
    script = [sys.executable, HERE / "flower_direct.py"]
    processes.start([*script, "server", proxy.server_port], job.environment())
    processes.wait_until(job.path("listening").exists)
    run_clients(job, processes, [*script, "client", proxy.port])
    return list(np.load(job.path("final.npz")).values())


SIDES: dict[str, Callable[[Job, Processes, Proxy], Arrays]] = {
    "covey": in_covey,
    "deployed": in_deployed_flower,
    "direct": in_direct_flower,
}


def compile_modules(cache: str) -> None:
    """In an install with no bytecode, each of Flower's processes would compile it anew."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPYCACHEPREFIX"] = cache
    subprocess.run([sys.executable, "-c", f"import {', '.join(MODULES)}"], check=True)


def measure(side: str, clients: int, rounds: int, width: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory(prefix="covey-bench-") as folder:
        job, proxy = Job(clients, rounds, width, folder), Proxy(free_port())
        with Processes(job.path("log")) as processes:
            began = time.monotonic()
            final = SIDES[side](job, processes, proxy)
            elapsed = time.monotonic() - began
        off = error(job, final)
        assert off < TOLERANCE, f"the weights of {side} are off by {off}"
        return {
            "cpu": processes.seconds,
            "start_up": job.start_up_seconds(),
            "elapsed": elapsed,
            "error": off,
            "values": sum(array.size for array in final),
            **proxy.bytes,
        }


if __name__ == "__main__":
    # The processes that it started then end with it.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sizes = [int(word) for word in sys.argv[1:4]]
    with tempfile.TemporaryDirectory(prefix="covey-bytecode-") as cache:
        compile_modules(cache)
        costs = {side: measure(side, *sizes) for side in sys.argv[4:] or SIDES}
    print(json.dumps(costs))
