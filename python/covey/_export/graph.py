"""The export of a module with its graph, from the first run to the written folder."""

import random
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn

from .. import _native
from .._errors import CoveyError, ExportError
from .blame import blame, check_functions
from .check import Check
from .example import LOSS, Example
from .folder import TASK, Loss, loss_text, task_text, write
from .modes import check_generators, mode_warnings
from .places import failure
from .stand_in import plain_settings, stand_in
from .state import entries, unwrapped
from .trace import BATCH_CURE, ROWS, Trace

MODEL = "model.onnx"
SMALLER_BATCHES = 16, 8, 4


def export_graph(model: object, given: object, folder: Path, loss: Loss | None) -> None:
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise ExportError(
            f"A graph needs a plain nn.Module, not a {type(model).__name__}."
        )
    model = unwrapped(model)
    _check_state(model)
    with plain_settings(), stand_in(model):
        # The same module always gets the same result.
        torch.default_generator.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        for module in model.modules():
            # A cache of keys and values is for generating text, and cannot be traced.
            if getattr(config := getattr(module, "config", None), "use_cache", False):
                setattr(config, "use_cache", False)  # noqa: B010 - it has no type
        file, task, notes = _checked(model, Example(model, given), folder, loss)
    for note in notes:
        warnings.warn(note, stacklevel=3)
    write(folder, MODEL, file, task)


def _check_state(model: nn.Module) -> None:
    state = entries(model)
    count = sum(
        one.tensor.numel()
        for one in state
        if one.is_parameter and one.first == one.name
    )
    if count > _native.MAX_VALUES:
        raise ExportError(
            f"The model has {count:,} parameters, and a graph may have {_native.MAX_VALUES:,}. "
            "With None for the example, Python clients can train a larger one."
        )
    if not any(entry.trains for entry in state):
        raise ExportError("The model has no parameter that requires a gradient.")
    saved = {entry.name: entry.tensor for entry in state}
    for name, parameter in model.named_parameters():
        if saved.get(name) is not parameter:
            raise ExportError(
                f'The state_dict does not have parameter "{name}" under that name. Remove the '
                "wrapper or the state_dict hook that changes it."
            )


def _checked(
    model: nn.Module, example: Example, folder: Path, loss: Loss | None
) -> tuple[bytes, str, list[str]]:
    """The model's file, a task for it, and the warnings."""
    notes = [*mode_warnings(model)]
    with stand_in(model):
        try:
            outputs = [*example.call(model, example.rows(ROWS))]
        except ExportError:
            raise
        except Exception as error:
            what = f"The model fails in PyTorch on {ROWS} rows of the example"
            raise failure(model, what, error) from error
    check_generators(model, example)

    usual = {"output": LOSS} if LOSS in outputs else "cross-entropy"
    kept = _kept_task(folder, loss, notes)
    task = kept or task_text(folder, MODEL, usual if loss is None else loss)
    trace = Trace(model, example, lambda inputs: example.call(model, inputs))
    check = Check(model, example, trace, task, _native.read_task(task)[1])
    difference, batches = check.run(), check.batches
    # The probes need the memory of its engines.
    del check
    if difference:
        raise blame(model, example, difference, trace.is_batch_baked)
    check_functions(model, example, batches)

    if trace.is_batch_baked:
        notes.append(
            f"A batch size of {ROWS} is baked into the file. Covey runs it at any size, but "
            f"other runtimes do not. {BATCH_CURE}"
        )
    if kept is None:
        return trace.file, _fitted(task, trace.file), notes
    try:
        _native.check_task(trace.file, kept)
    except CoveyError as error:
        notes.append(f"{folder / TASK} does not fit the new model yet: {error}")
    return trace.file, kept, notes


def _kept_task(folder: Path, loss: Loss | None, notes: list[str]) -> str | None:
    """The folder's task, if it is one for this file."""
    path = folder / TASK
    if not path.exists():
        return None
    try:
        task = path.read_text("utf-8")
        model, name, output = _native.read_task(task)
    except (CoveyError, UnicodeError) as error:
        notes.append(f"{path} is kept, but it is not a valid task: {error}")
        return None
    if (folder / model).resolve() != (folder / MODEL).resolve():
        notes.append(
            f'{path} is kept. To train the new file, set its `model` to "{MODEL}".'
        )
        return None
    stated = loss_text(name or {"output": output or ""})
    if loss is not None and loss_text(loss) != stated:
        notes.append(
            f"{path} is kept, and its loss is {stated}, not {loss_text(loss)}."
        )
    return task


def _fitted(task: str, file: bytes) -> str:
    """The task, with a smaller batch if the default one is past the engine's limits."""
    errors = []
    for line in "", *(f"batch_size = {size}\n" for size in SMALLER_BATCHES):
        try:
            _native.check_task(file, task + line)
            return task + line
        except CoveyError as error:
            errors.append(error)
    raise errors[-1]
