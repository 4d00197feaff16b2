"""The records of rounds, in the one form that simulations and servers both give."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

Record: TypeAlias = dict[str, Any]
OnRound: TypeAlias = Callable[[Record], object]


def flatten(record: Mapping[str, Any]) -> Record:
    """Joins nested keys with dots, so that each figure is a column of a DataFrame."""
    flat: Record = {}
    for key, value in record.items():
        if key == "tables" and isinstance(value, list):
            value = {table["name"]: _without_name(table) for table in value}
        if isinstance(value, Mapping):
            flat |= {f"{key}.{inner}": each for inner, each in flatten(value).items()}
        else:
            flat[key] = value
    return flat


def _without_name(table: Mapping[str, Any]) -> Record:
    return {key: value for key, value in table.items() if key != "name"}
