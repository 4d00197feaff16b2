"""Shows how a call is getting on, in a bar or through the user's function."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

log = logging.getLogger("covey")

WARNINGS = {
    "failed": "sending zeros in place of a failure, which this call raises when it ends",
    "missed": "missed a round",
    "offline": "trying again",
}


@dataclass(frozen=True)
class Progress:
    """The phase that a call has come to. None of this goes to the server."""

    phase: str
    version: int | None = None
    """In `downloading`, `committed` and `uploaded`."""
    rounds: int | None = None
    """In `committed` and `uploaded`: how many of this call's contributions have counted."""
    joined: int | None = None
    """In `waiting`: how many of the `needed` clients the cohort has."""
    needed: int | None = None
    cause: str | None = None
    """In `held`, `offline`, `missed` and `failed`."""

    def __str__(self) -> str:
        if self.joined is not None:
            return f"{self.phase}, {self.joined} of {self.needed} clients"
        if self.version is not None:
            return f"{self.phase}, version {self.version}"
        return f"{self.phase}, {self.cause}" if self.phase == "held" else self.phase


@contextmanager
def watch(
    progress: bool | Callable[[Progress], object], task: str, rounds: int | None
) -> Iterator[Callable[[Progress], object]]:
    """Gives the function that hears each phase."""
    if callable(progress):
        yield progress
        return

    def warn(event: Progress) -> None:
        if event.phase in WARNINGS:
            log.warning("%s: %s: %s", task, WARNINGS[event.phase], event.cause)

    if not progress:
        yield warn
        return

    # A notebook without widgets gets a bar of text, which is no cause for alarm.
    warnings.filterwarnings("ignore", "IProgress not found")
    from tqdm.auto import tqdm

    with tqdm(desc=task, total=rounds, unit="round") as bar:

        def show(event: Progress) -> None:
            if event.phase in WARNINGS:
                with bar.external_write_mode():
                    warn(event)
            if event.rounds is not None:
                bar.update(event.rounds - bar.n)
            bar.set_postfix_str(str(event))

        yield show
