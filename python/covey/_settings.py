"""A task file and its `set=`, as the command's `--set` takes them."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ._errors import CoveyError


def task_file(path: str | os.PathLike[str]) -> Path:
    """A folder stands for the task.toml that `covey.export` wrote into it."""
    path = Path(path)
    return path / "task.toml" if path.is_dir() else path


def assignments(settings: Mapping[str, Any] | None) -> list[str]:
    """`KEY=VALUE` for each dotted key. A value may be a table, and None is the default."""
    if not isinstance(settings, Mapping | None):
        example = '{"train.learning_rate": 0.1}'
        raise CoveyError(f"`set` must be a dict, such as {example}", "invalid-options")
    written = [_assignment(key, value) for key, value in (settings or {}).items()]
    # A table would replace the keys inside it that came before.
    return sorted(written, key=lambda each: each.partition("=")[0].count("."))


def _assignment(key: object, value: object) -> str:
    if not isinstance(key, str) or "=" in key:
        raise CoveyError(f"`set` has {key!r}, which is no key", "invalid-options")
    try:
        return f"{key}={json.dumps(value, allow_nan=False, default=_plain)}"
    except (TypeError, ValueError) as error:
        raise CoveyError(
            f"`set` cannot give `{key}` that value: {error}", "invalid-options"
        ) from None


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"a task file holds no {type(value).__name__}")
