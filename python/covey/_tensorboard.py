"""Logs the records of rounds for TensorBoard."""

import os
import time
import uuid
from datetime import datetime
from pathlib import Path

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
        except ImportError as error:
            raise ImportError(
                "covey.TensorBoard needs: pip install tensorboard"
            ) from error
        self.folder = Path(folder).absolute()
        self.folder.mkdir(parents=True, exist_ok=True)
        # TensorBoard reads a folder's files in the order of their names.
        self._file = (
            self.folder / f"events.out.tfevents.{time.time():.6f}.{uuid.uuid4().hex}"
        )
        self._append(
            Event(
                wall_time=time.time(), file_version="brain.Event:2"
            ).SerializeToString()
        )

    def __call__(self, record: Record) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        if record.get("outcome") == "failed":
            return
        when = (
            datetime.fromisoformat(record["time"]).timestamp()
            if "time" in record
            else time.time()
        )
        event = Event(wall_time=when, step=record["round"])
        for key, value in record.items():
            if (
                key not in POSITION
                and isinstance(value, int | float)
                and not isinstance(value, bool)
            ):
                event.summary.value.add(tag=key.replace(".", "/"), simple_value=value)
        self._append(event.SerializeToString())

    def _append(self, event: bytes) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        with self._file.open("ab") as file:
            RecordWriter(file).write(event)
