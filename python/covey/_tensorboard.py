"""Logs the records of rounds for TensorBoard."""

# mypy: disable-error-code="import-untyped"

import os
import time
import uuid
from datetime import datetime
from pathlib import Path
from typing import Any

from ._records import Record

# These say which round a record is of.
POSITION = {"run", "round", "version"}


class TensorBoard:
    """A callback that logs every number of a round's record, with the round as its step.

    Give it to `covey.simulate` as `on_round`, or call it with each record of `Admin.follow`.
    Each call writes through to the `folder`, so there is nothing to close.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        try:
            from tensorboard.compat.proto.event_pb2 import Event
            from tensorboard.summary.writer.record_writer import RecordWriter
        except ImportError as error:
            message = "covey.TensorBoard needs: pip install tensorboard"
            raise ImportError(message) from error
        self._event, self._writer = Event, RecordWriter
        self.folder = Path(folder).absolute()
        self.folder.mkdir(parents=True, exist_ok=True)
        # TensorBoard reads a folder's files in the order of their names.
        name = f"events.out.tfevents.{time.time():.6f}.{uuid.uuid4().hex}"
        self._file = self.folder / name
        self._append(wall_time=time.time(), file_version="brain.Event:2")

    def __call__(self, record: Record) -> None:
        if record.get("outcome") == "failed":
            return
        scalars = [
            {"tag": key.replace(".", "/"), "simple_value": value}
            for key, value in record.items()
            if key not in POSITION and _is_number(value)
        ]
        when = record.get("time")
        self._append(
            wall_time=datetime.fromisoformat(when).timestamp() if when else time.time(),
            step=record["round"],
            summary={"value": scalars},
        )

    def _append(self, **fields: Any) -> None:
        with self._file.open("ab") as file:
            self._writer(file).write(self._event(**fields).SerializeToString())


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
