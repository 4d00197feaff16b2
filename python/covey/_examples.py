"""Writes a simulation's DataFrames and arrays as the files that the command reads."""

import os
import re
import sys
from bisect import bisect_right
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import IO, TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray
from safetensors.numpy import save

from ._errors import CoveyError

if TYPE_CHECKING:
    from pandas import DataFrame
    from torch.utils.data import Dataset

Named: TypeAlias = Mapping[str, ArrayLike]
Examples: TypeAlias = (
    "DataFrame | Dataset[Any] | Named | tuple[ArrayLike | Named, ArrayLike]"
)
Data: TypeAlias = "str | os.PathLike[str] | Examples | list[Any]"
Arrays: TypeAlias = dict[str, NDArray[Any]]

# Says whose each row is. A column with no name is never taken for a feature.
OWNER = " "


@dataclass
class Written:
    is_frame: bool
    # Puts the caller's name for a row in place of the file's, in one of the command's messages.
    locate: Callable[[str], str]


def is_for_each_client(data: object) -> bool:
    """`[x, y]` is one client's, as `(x, y)` is."""
    return isinstance(data, list) and not (len(data) == 2 and _is_array(data[1]))


def write(data: Any, name: str, file: IO[bytes], column: str | None) -> Written:
    """`name` is the argument's, and `column` is the one by which the rows are split."""
    if is_for_each_client(data):
        parts = {f"{name}[{at}]": part for at, part in enumerate(data)}
    else:
        parts = {name: data}
    if not parts:
        raise _invalid(f"{name} is an empty list")
    if all(_is_instance(part, "pandas", "DataFrame") for part in parts.values()):
        return _write_frames(parts, file, column)
    return _write_arrays(
        {at: _arrays(part, at, column) for at, part in parts.items()}, file, column
    )


def _write_frames(
    frames: "dict[str, DataFrame]", file: IO[bytes], column: str | None
) -> Written:
    _check_alike(
        {at: sorted(map(str, frame.columns)) for at, frame in frames.items()}, "columns"
    )
    columns = next(iter(frames.values())).columns
    for client, (at, frame) in enumerate(frames.items()):
        if frame.columns.nlevels > 1:
            raise _invalid(
                f"the columns of {at} have several levels; give each one name"
            )
        if not frame.columns.equals(columns):
            frame = frame[columns]
        if column == OWNER:
            frame = frame.assign(**{OWNER: client})
        # With both characters at a line's end, a cell that holds either is quoted.
        frame.to_csv(
            file,
            index=False,
            header=client == 0,
            lineterminator="\r\n",
            errors="replace",
        )
    file.seek(0)
    # A cell with several lines would shift the rows below it.
    is_aligned = sum(1 for _ in file) == 1 + sum(map(len, frames.values()))

    def locate(found: re.Match[str]) -> str:
        place = _find(
            int(found[1]) - 2, {at: len(frame) for at, frame in frames.items()}
        )
        if place is None or not is_aligned:
            return f"line {found[1]} of its to_csv()"
        return f"{place[0]}.iloc[{place[1]}]"

    return Written(
        True, lambda text: re.sub(r"(?<=: )row (\d+)", locate, text, count=1)
    )


def _write_arrays(
    parts: dict[str, Arrays], file: IO[bytes], column: str | None
) -> Written:
    shapes = {
        at: {key: list(array.shape[1:]) for key, array in arrays.items()}
        for at, arrays in parts.items()
    }
    _check_alike(shapes, "rows with the shapes")
    sizes = {at: len(next(iter(arrays.values()))) for at, arrays in parts.items()}
    first, *others = parts.values()
    if others:
        first = {
            key: np.concatenate([each[key] for each in parts.values()]) for key in first
        }
    if column == OWNER:
        first[OWNER] = np.repeat(np.arange(len(parts)), list(sizes.values()))
    file.write(save({key: np.ascontiguousarray(array) for key, array in first.items()}))

    def locate(found: re.Match[str]) -> str:
        place = _find(int(found[1]), sizes)
        return f"row {place[1]} of {place[0]}" if place and others else found[0]

    return Written(False, lambda text: re.sub(r"\brow (\d+)", locate, text, count=1))


def _find(row: int, sizes: dict[str, int]) -> tuple[str, int] | None:
    """The part that has this row of them all, and its place there."""
    starts = [0, *accumulate(sizes.values())]
    at = bisect_right(starts, row) - 1
    return (list(sizes)[at], row - starts[at]) if 0 <= at < len(sizes) else None


def _check_alike(parts: Mapping[str, object], what: str) -> None:
    (first, wanted), *others = parts.items()
    for at, own in others:
        if own != wanted:
            raise _invalid(f"{at} has {what} {own}, and {first} has {wanted}")


def _arrays(data: Any, name: str, column: str | None) -> Arrays:
    if _is_instance(data, "torch.utils.data", "Dataset"):
        data = _collated(data, name)
    if isinstance(data, tuple | list) and len(data) == 2:
        x, y = data
        data = {**(x if isinstance(x, Mapping) else {"x": x})}
        data["labels" if "y" in data else "y"] = y
    if not isinstance(data, Mapping) or not data:
        raise _invalid(
            f"{name} must be a path, a DataFrame, a Dataset, (x, y) or a dict of arrays, and not "
            f"this {type(data).__name__}. A list has a DataFrame for each client, or arrays for each"
        )
    arrays = {
        str(key): _array(value, f'"{key}" of {name}', key == column)
        for key, value in data.items()
    }
    rows = {key: len(array) for key, array in arrays.items()}
    if len(set(rows.values())) > 1:
        raise _invalid(f"the arrays of {name} differ in their numbers of rows: {rows}")
    return arrays


def _collated(dataset: Any, name: str) -> Any:
    from torch.utils.data import IterableDataset, default_collate

    is_iterable = isinstance(dataset, IterableDataset)
    examples = (
        [*dataset] if is_iterable else [dataset[at] for at in range(len(dataset))]
    )
    if not examples:
        raise _invalid(f"{name} has no examples")
    try:
        return default_collate(examples)
    except (TypeError, RuntimeError) as error:
        raise _invalid(
            f"the examples of {name} do not make one batch: {error}"
        ) from None


def _array(value: Any, name: str, names_owners: bool) -> NDArray[Any]:
    if _is_instance(value, "torch", "Tensor"):
        value = value.detach().cpu()
        # NumPy has no bfloat16.
        value = (value.float() if value.is_floating_point() else value).numpy()
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise _invalid(f"{name} is no array: {error}") from None
    if array.ndim == 0:
        raise _invalid(f"{name} is no array, but a {type(value).__name__}")
    if np.ma.is_masked(value):
        raise _invalid(f"{name} has masked values; fill them")
    if names_owners and array.dtype.kind not in "iu":
        return np.unique(array.astype(str), return_inverse=True)[1]
    if array.dtype.kind not in "biuf":
        raise _invalid(f"{name} holds {array.dtype}, and must hold real numbers")
    if array.dtype.kind == "f":
        # What is too large becomes infinite, and the command names its row.
        with np.errstate(over="ignore"):
            return array.astype(np.float32, copy=False)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _is_array(value: object) -> bool:
    return hasattr(value, "__array__") and not _is_instance(
        value, "pandas", "DataFrame"
    )


def _is_instance(value: object, module: str, name: str) -> bool:
    """Imports nothing: whoever has such a value has imported its module."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _invalid(message: str) -> CoveyError:
    return CoveyError(message, "invalid-data")
