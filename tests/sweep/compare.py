"""Runs each exported case in Covey, compares it with its framework, and counts the outcomes."""

import json
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import records
from numpy.typing import ArrayLike
from records import Record
from unrecorded import UNRECORDED

OUTCOMES = ["matching", "refused", "differing", "not exported"]
# Shares of the largest value in a prediction, and of the largest change in a tensor.
PREDICTION, CHANGE = 2e-4, 2e-3
ROUNDING = 2e-6
STANDARD_ERRORS = 5.5


def far(what: str, ours: ArrayLike, theirs: ArrayLike, share: float) -> Iterator[str]:
    # JSON has null for what is not finite, and NumPy reads that as NaN.
    got, wanted = np.array(ours, float), np.array(theirs, float)
    if got.shape != wanted.shape:
        yield f"{what} has {got.size} values, not {wanted.size}"
        return
    gap, size = np.abs(got - wanted).max(), np.abs(wanted).max()
    if not gap <= ROUNDING + share * size:
        yield f"{what} is off by {gap:.2g} in {size:.2g}"


def changes(run: Record) -> dict[str, np.ndarray]:
    return {
        name: np.array(run["after"][name], float) - run["before"][name]
        for name in run["after"]
    }


def by_name(ours: Record, theirs: Record) -> Iterator[str]:
    """A tensor that only one side has must not change, unless it is tied to one that both have."""
    got, wanted = changes(ours), changes(theirs)
    shared = [
        (theirs["before"][one], theirs["after"][one]) for one in got.keys() & wanted
    ]
    for name in sorted(got | wanted):
        is_tied = (
            name not in got
            and (theirs["before"][name], theirs["after"][name]) in shared
        )
        if not is_tied and not name.endswith("num_batches_tracked"):
            still = np.zeros_like((got | wanted)[name])
            yield from far(
                f"the change of {name}",
                got.get(name, still),
                wanted.get(name, still),
                CHANGE,
            )


def by_size(ours: Record, theirs: Record) -> Iterator[str]:
    """Keras's converter renames and transposes tensors, so all the changes are sorted."""
    both = [np.concatenate(list(changes(run).values())) for run in (ours, theirs)]
    got, wanted = (
        np.sort(np.pad(one, (0, max(map(len, both)) - len(one)))) for one in both
    )
    yield from far("the change of the weights", got, wanted, CHANGE)


def by_distribution(ours: ArrayLike, theirs: ArrayLike) -> Iterator[str]:
    """The covariances show which values share a random number."""
    means, covariances = [], []
    for trials in np.array(ours, float), np.array(theirs, float):
        centered = trials - trials.mean(0)
        means.append(trials)
        covariances.append(centered[:, :, None] * centered[:, None, :])
    rounding = ROUNDING + PREDICTION * np.abs(means[1]).mean(0)
    for what, (got, wanted), slack in [
        ("mean", means, rounding),
        ("covariance", covariances, np.outer(rounding, rounding)),
    ]:
        error = np.sqrt((got.var(0) + wanted.var(0)) / len(got))
        gap = (
            np.abs(got.mean(0) - wanted.mean(0)) / (error + slack / STANDARD_ERRORS)
        ).max()
        if not gap <= STANDARD_ERRORS:
            yield f"a {what} over the trials is off by {gap:.1f} standard errors"


def differences(ours: Record, theirs: Record) -> Iterator[str]:
    yield from far("the prediction", ours["output"], theirs["output"], PREDICTION)
    if "trials" in theirs:
        yield from by_distribution(ours["trials"], theirs["trials"])
        return
    yield from (by_name if theirs["named"] else by_size)(ours, theirs)
    yield from far("the loss", ours["loss"], theirs["loss"], PREDICTION)
    yield from far(
        "the trained prediction", ours["trained"], theirs["trained"], PREDICTION
    )


def judge(path: Path, runner: str) -> tuple[str, str]:
    """Gives one of `OUTCOMES`, and its cause."""
    theirs = json.loads(path.read_text())
    if "failed" in theirs:
        return "not exported", theirs["failed"]
    command = [runner, str(path.with_suffix(".onnx"))]
    job = json.dumps(theirs["job"]).encode()
    ours = json.loads(subprocess.check_output(command, input=job))
    if "refused" in ours:
        return "refused", ours["refused"]
    found = list(differences(ours, theirs))
    if not found:
        return "matching", ""
    return "differing", " ".join(["; ".join(found[:3]) + ".", *ours["warnings"]])


def unrecorded(name: str) -> str | None:
    for lack, patterns in UNRECORDED.items():
        if any(fnmatch(name, pattern) for pattern in patterns):
            return lack
    return None


def main() -> None:
    given = records.arguments()
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    faults = []
    for path in sorted(given.folder.glob("*.json")):
        if not records.is_chosen(path.stem, given):
            continue
        outcome, cause = judge(path, given.runner)
        group, _, route = path.stem.split(".")
        counts[f"{group.split('-')[0]}, {route}"][outcome] += 1
        if outcome == "differing":
            lack = unrecorded(path.stem)
            faults += [] if lack else [path.stem]
            cause = lack or cause
        if outcome != "matching":
            print(f"{path.stem}: {outcome}: {cause}")

    print(f"\n{'':26}" + "".join(f"{outcome:>14}" for outcome in OUTCOMES))
    for row, count in counts.items():
        print(f"{row:26}" + "".join(f"{count[outcome]:14}" for outcome in OUTCOMES))
    if faults:
        sys.exit(f"\n{len(faults)} differ for no known reason: {' '.join(faults)}")


if __name__ == "__main__":
    main()
