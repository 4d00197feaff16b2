"""Checks arguments where they are given, so that a mistake names its keyword."""

import numbers
import reprlib
from collections.abc import Callable

from ._errors import CoveyError

LARGEST_COUNT = 2**32 - 1


def require(name: str, value: object, is_valid: bool, expected: str) -> None:
    if not is_valid:
        message = f"`{name}` must be {expected}, and is {reprlib.repr(value)}"
        raise CoveyError(message, "invalid-options")


def check_number(
    name: str, value: object, accepts: Callable[[float], bool], expected: str
) -> None:
    """Passes `None`, as do the checks below."""
    is_valid = isinstance(value, numbers.Real) and accepts(float(value))
    require(
        name, value, value is None or is_valid and not isinstance(value, bool), expected
    )


def check_count(name: str, value: object, least: int) -> None:
    def accepts(number: float) -> bool:
        return isinstance(value, numbers.Integral) and least <= number <= LARGEST_COUNT

    check_number(name, value, accepts, f"a whole number from {least}, or None")


def check_text(name: str, value: object) -> None:
    require(name, value, value is None or isinstance(value, str), "a string")


def check_task(task: object) -> None:
    # Dots alone would be read as another path.
    require(
        "task", task, isinstance(task, str) and bool(task.strip(".")), "a task's name"
    )
