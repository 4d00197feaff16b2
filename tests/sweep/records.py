"""Keeps what a framework did with each case, beside the file that it exported.

NAME.onnx is the export. NAME.json has `failed`, the exporter's error, or else:

job         what engine/examples/sweep.rs reads: the data, and how to train
output      the prediction before training
loss        the mean over the two steps
trained     the prediction after them
before      every tensor of the model's state, by name
after       the same, after training
trials      for a random model: the loss and the start of the prediction after one step
"""

import argparse
import json
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

Record = dict[str, Any]

EXAMPLE_ROWS = 2
BATCH = 5
ROWS = 2 * BATCH
# The learning rate is chosen to give the first step this length.
STEP = 0.1
TRIALS = 300
WATCHED = 24


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--again", action="store_true", help="export anew")
    parser.add_argument("--runner", help="the engine's example `sweep`")
    return parser.parse_intermixed_args()


def is_chosen(name: str, given: argparse.Namespace) -> bool:
    return any(fnmatch(name, pattern) for pattern in given.patterns)


class ExportFailed(Exception):
    """The framework ran the model, but could not write it."""


def keep(name: str, given: argparse.Namespace, make: Callable[[Path], Record]) -> None:
    """Calls `make` with the path of the export, unless an earlier run did."""
    path = given.folder / f"{name}.json"
    if not is_chosen(name, given) or (path.exists() and not given.again):
        return
    print(f"Exporting {name}", flush=True)
    given.folder.mkdir(parents=True, exist_ok=True)
    try:
        record = make(path.with_suffix(".onnx"))
    except ExportFailed as failure:
        cause = failure.__cause__
        while cause and cause.__cause__:
            cause = cause.__cause__
        record = {"failed": f"{type(cause).__name__}: {cause}".splitlines()[0][:200]}
    partial = path.with_suffix(".part")
    partial.write_text(json.dumps(record))
    partial.rename(path)
