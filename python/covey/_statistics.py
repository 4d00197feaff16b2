"""Gives a table's cells to Rust as a CSV file would have them, so that both are read alike."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from . import _native
from ._errors import CoveyError
from ._options import check_text, require

if TYPE_CHECKING:
    import pandas as pd

Records: TypeAlias = (
    "pd.DataFrame | Iterable[Mapping[Any, Any]] | str | os.PathLike[str]"
)

_SCALARS = (str, float, int, np.generic)


@dataclass(frozen=True)
class ReportResult:
    """How `Client.report` ended: whether the records counted, why it ended, and in which window."""

    counted: bool
    reason: str
    window: int


def source_of(
    records: Records, delimiter: str | None, decimal: str | None, encoding: str | None
) -> _native.Records:
    if isinstance(records, str | os.PathLike):
        for name, mark in ("delimiter", delimiter), ("decimal", decimal):
            is_mark = mark is None or isinstance(mark, str) and len(mark) == 1
            require(name, mark, is_mark, "one character")
        check_text("encoding", encoding)
        return _native.Records.csv(
            os.path.expanduser(records), delimiter, decimal, encoding
        )
    if (delimiter, decimal, encoding) != (None, None, None):
        message = "`delimiter`, `decimal` and `encoding` apply only to a CSV file"
        raise CoveyError(message, "invalid-options")
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(records, pandas.DataFrame):
        return _of_frame(records)
    is_iterable = isinstance(records, Iterable) and not isinstance(
        records, Mapping | bytes
    )
    rows: list[Any] = list(records) if is_iterable else [None]
    if not all(isinstance(row, Mapping) for row in rows):
        message = "the records must be a pandas DataFrame, a list of dicts, or a CSV file's path"
        raise CoveyError(message, "invalid-options")
    keys = list(dict.fromkeys(key for row in rows for key in row))
    return _table(
        keys, len(rows), lambda at: (row.get(keys[at]) for row in rows), is_ragged=True
    )


def _of_frame(frame: pd.DataFrame) -> _native.Records:
    # As in `to_csv`, a named index is a column too.
    levels: list[Any] = [
        name
        for name in frame.index.names
        if name is not None and name not in frame.columns
    ]
    width = len(frame.columns)

    def column(at: int) -> Iterable[object]:
        if at < width:
            return _values(frame.iloc[:, at].array)
        return _values(frame.index.get_level_values(levels[at - width]).array)

    return _table([*frame.columns, *levels], len(frame), column, is_ragged=False)


def _values(array: Any) -> list[object]:
    """Unlike `tolist`, this does not widen a float32, whose 0.1 must stay 0.1."""
    if array.dtype.name == "category":
        # The code of a missing value is -1.
        categories = [*_values(array.categories.array), None]
        return [categories[code] for code in array.codes]
    if array.dtype.kind in "Mm":
        # pandas leaves out the time of day where the whole column has none.
        return list(np.where(array.isna(), "", array.astype(str)))
    return list(array)


def _table(
    keys: list[Any],
    rows: int,
    column: Callable[[int], Iterable[object]],
    *,
    is_ragged: bool,
) -> _native.Records:
    names = [str(key) for key in keys]

    def read(at: int) -> list[str | list[str]]:
        try:
            return [_entry(value) for value in column(at)]
        except Exception as error:
            # The server chooses the columns, so under noise it must not see this failure either.
            raise CoveyError(
                f'column "{names[at]}": {error}', "invalid-data"
            ) from error

    return _native.Records.table(names, rows, read, is_ragged)


def _entry(value: Any) -> str | list[str]:
    if isinstance(value, _SCALARS):
        return _text(value)
    if hasattr(value, "__array__"):
        value = np.asarray(value.cpu() if hasattr(value, "cpu") else value)[()]
    if isinstance(value, list | tuple | np.ndarray):
        return [_text(element) for element in value]
    return _text(value)


def _text(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, (float, np.floating)):
        # pandas stores whole numbers as floats once one of them is missing.
        if value.is_integer() and abs(float(value)) <= 2**53:
            return str(int(value))
        return "" if math.isnan(value) else str(value)
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, Iterable):
        raise TypeError(f"a {type(value).__name__} is neither a number nor text")
    return "" if _is_missing(value) else str(value)


def _is_missing(value: object) -> bool:
    if isinstance(value, np.datetime64 | np.timedelta64):
        return bool(np.isnat(value))
    pandas = sys.modules.get("pandas")
    return (
        value is None
        or pandas is not None
        and (value is pandas.NA or value is pandas.NaT)
    )
