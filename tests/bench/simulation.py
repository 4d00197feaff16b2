"""Measures the peak memory and the time of `covey simulate`, by the clients in a round.

Usage: simulation.py COVEY… [--clients N…] [--kinds KIND…]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

VALUES, INPUTS, ROWS_EACH, ROUNDS = 1_000_000, 1000, 10, 2
KINDS = {
    "cohort": "",
    "async": "mode = 'async'",
    "helper": "[helper]\n[privacy]\nmechanism = 'none'",
}


def write_rows(path: Path, count: int) -> None:
    rows = np.random.default_rng(count).integers(0, 2, (count, INPUTS + 1))
    header = ",".join([*(f"x{at}" for at in range(INPUTS)), "label"])
    np.savetxt(path, rows, fmt="%d", delimiter=",", header=header, comments="")


def measure(covey: Path, folder: Path, clients: int) -> str:
    flags = (
        f"--data train.csv --test-data test.csv --clients {clients} --rounds {ROUNDS}"
    )
    command = [str(covey.absolute()), "simulate", "task.toml", *flags.split()]
    start = time.perf_counter()
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"{covey} failed")
    seconds, cpu = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return f"{peak / 1e6:6.0f} MB {seconds:6.1f} s {cpu:6.1f} s of CPU"


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("covey", type=Path, nargs="+", help="the binaries to compare")
parser.add_argument("--clients", type=int, nargs="+", default=[10, 40, 160])
parser.add_argument("--kinds", choices=KINDS, nargs="+", default=KINDS)
args = parser.parse_args()

with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    linear = Path(__file__).with_name("linear.py")
    subprocess.run(
        [sys.executable, linear, str(VALUES), folder / "model.onnx"], check=True
    )
    write_rows(folder / "test.csv", 100)
    for kind in args.kinds:
        for clients in args.clients:
            write_rows(folder / "train.csv", clients * ROWS_EACH)
            task = f"name = 't'\nmodel = 'model.onnx'\n[round]\nclients = {clients}\n{KINDS[kind]}"
            (folder / "task.toml").write_text(task)
            cells = [measure(covey, folder, clients) for covey in args.covey]
            print(f"{kind:6} {clients:4} clients:", " |".join(cells), flush=True)
