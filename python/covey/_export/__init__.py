"""`covey.export`: from a PyTorch module to a folder that `covey serve` takes."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._errors import CoveyError, ExportError
from .folder import TASK, Loss

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import nn


def export(
    model: nn.Module | Mapping[str, NDArray[Any]] | Sequence[NDArray[Any]],
    example: object,
    folder: str | os.PathLike[str],
    *,
    loss: Loss | None = None,
    keep_frozen: bool = True,
) -> Path:
    """Writes `model.onnx` into `folder`, and a `task.toml` if the folder has none.

    The file records what trains, each layer's mode, ties and buffers. It is written
    only if it trains in Covey's engine as the module does in PyTorch. The module is
    left as it was.

    Args:
        model: The module, in the modes in which it is to train.
        example: A batch for `forward`: a tensor, a tuple of arguments, or a mapping of
            keyword arguments. With None, only the tensors are written, as
            `model.safetensors`, for Python clients to train.
        folder: It is made if it is missing.
        loss: A name such as "mse", or `{"output": NAME}` for a loss that the module
            returns. The default is the module's own loss, or else "cross-entropy".
        keep_frozen: Without an example, False leaves frozen parameters out of the file.

    Returns:
        The path of the task file.

    Raises:
        ExportError: The module cannot be exported, or would train differently. The
            message names the first module that differs.
    """
    folder = Path(folder)
    is_output = isinstance(loss, Mapping) and list(loss) == ["output"]
    name = loss["output"] if isinstance(loss, Mapping) and is_output else loss
    if not isinstance(name, str) and loss is not None:
        raise ExportError(
            f'`loss` must be a name such as "mse", or {{"output": NAME}}, not {loss!r}.',
            "invalid-options",
        )
    if folder.suffix in (".onnx", ".safetensors") or folder.is_file():
        raise ExportError(
            f"Give a folder to write into, not the file {folder}.", "invalid-options"
        )

    if example is None:
        from .tensors import export_tensors

        loss = loss or "cross-entropy"
        export_tensors(model, folder, loss=loss, keep_frozen=keep_frozen)
        return folder / TASK

    if not keep_frozen:
        raise ExportError(
            "A graph needs its frozen parameters, so `keep_frozen` must be True.",
            "invalid-options",
        )
    if missing := [
        one for one in ("torch", "onnx", "onnxscript") if not find_spec(one)
    ]:
        raise ExportError(f"First run: pip install {' '.join(missing)}", "load")
    from .graph import export_graph

    try:
        export_graph(model, example, folder, loss)
    except ExportError:
        raise
    except CoveyError as error:
        raise ExportError(str(error), error.code) from None
    return folder / TASK
