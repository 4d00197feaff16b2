"""Follows a task's run on a server, round by round."""

import json
import time
from collections.abc import Iterator
from typing import Any

from . import _native
from ._errors import CoveyError
from ._records import Record, flatten

# These three are in seconds.
POLL = 0.25
# A version that cannot be scored looks like one whose score is still to come.
SCORE_PATIENCE = 60.0
# Enough for a server to be restarted.
OUTAGE_PATIENCE = 120.0

PASSING_CODES = {"network", "unavailable", "rate-limited", "timeout"}


def follow(
    admin: _native.Admin, task: str, after: int, timeout: float | None
) -> Iterator[Record]:
    """Chooses the run at once, so that a wrong name fails here and not in a later loop."""
    status = json.loads(admin.status(task, 1))
    if status.get("statistics") is not None:
        message = (
            f"task {task!r} gathers statistics and has no rounds, so use `results`"
        )
        raise CoveyError(message, "no-model")
    return _rounds(admin, status, after, timeout)


def _rounds(
    admin: _native.Admin, first: dict[str, Any], after: int, timeout: float | None
) -> Iterator[Record]:
    task, run = first["name"], first["run"]
    waiting_since = answered = time.monotonic()
    unscored_since = None
    while True:
        try:
            status = json.loads(admin.status_after(task, run, after))
        except CoveyError as error:
            if (
                error.code not in PASSING_CODES
                or time.monotonic() > answered + OUTAGE_PATIENCE
            ):
                raise
            _wait(task, waiting_since, timeout)
            continue
        answered = time.monotonic()
        if status["created"] != first["created"]:
            raise CoveyError(
                f"task {task!r} was deleted, and made again", "unknown-task"
            )

        rounds, is_current = status["history"], status["run"] == run
        if not rounds:
            if not is_current or status["state"] == "ended":
                return
            _wait(task, waiting_since, timeout)
            continue

        # The server scores only the current run.
        if is_current and status["task"].get("test", {}).get("data"):
            unscored_since = unscored_since or answered
            if answered < unscored_since + SCORE_PATIENCE:
                rounds = _scored(rounds)
        if not rounds:
            time.sleep(POLL)
            continue
        for record in rounds:
            yield flatten({"outcome": "committed", **record})
        after, unscored_since = rounds[-1]["version"], None
        waiting_since = answered = time.monotonic()


def _scored(rounds: list[Record]) -> list[Record]:
    """The server scores in order, so the rounds up to the last one with a score are final."""
    scored = (
        at
        for at, each in enumerate(rounds)
        if each.keys() & {"test_loss", "test_accuracy"}
    )
    return rounds[: max(scored, default=-1) + 1]


def _wait(task: str, since: float, timeout: float | None) -> None:
    if timeout is not None and time.monotonic() >= since + timeout:
        raise CoveyError(
            f"no round of task {task!r} has come in {timeout:g} s", "timeout"
        )
    time.sleep(POLL)
