"""Writes a model's file into a folder, and a task for it if the folder has none."""

import json
import re
import secrets
import tomllib
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

TASK = "task.toml"
LONGEST_NAME = 64

# The name of a loss, or `{"output": NAME}`, as in a task file.
Loss = str | Mapping[str, str]


def quoted(text: str) -> str:
    """As a TOML string, which differs from JSON's in having no surrogates or DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def loss_text(loss: Loss) -> str:
    if isinstance(loss, str):
        return quoted(loss)
    return f"{{ output = {quoted(loss['output'])} }}"


def task_text(folder: Path, model: str, loss: Loss) -> str:
    """A task that is named after its folder. It ends in its `[train]`."""
    name = re.sub(r"[^A-Za-z0-9_.]+", "-", folder.resolve().name).strip("-_.")
    return (
        f"name = {quoted(name[:LONGEST_NAME] or 'model')}\n"
        f"model = {quoted(model)}\n"
        f"\n[train]\nloss = {loss_text(loss)}\n"
    )


def write(folder: Path, model: str, content: bytes, task: str) -> None:
    """An earlier model is replaced only by a whole one, and an earlier task never."""
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f".{model}.{secrets.token_hex(4)}"
    try:
        partial.write_bytes(content)
        partial.replace(folder / model)
    finally:
        partial.unlink(missing_ok=True)
    if not (folder / TASK).exists():
        with (folder / TASK).open("x", encoding="utf-8") as file:
            file.write(task)
        return
    # A fault in the task is for `covey check` to name.
    with suppress(OSError, ValueError):
        named = tomllib.loads((folder / TASK).read_text("utf-8-sig")).get("model")
        if isinstance(named, str) and Path(named).suffix != Path(model).suffix:
            warnings.warn(
                f"{folder / TASK} still names {named}; set model = {quoted(model)}.",
                stacklevel=4,
            )
