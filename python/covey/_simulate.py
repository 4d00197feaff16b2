"""`covey.simulate`, which runs the command as a child. Its `--piped` says what the two exchange."""

import json
import os
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any

from . import _examples
from ._command import COMMAND
from ._errors import CoveyError
from ._examples import Data
from ._records import OnRound, Record, flatten
from ._settings import assignments, task_file
from ._state import read_state_dict

SHOWN = ["loss", "test_loss", "test_accuracy"]


@dataclass(frozen=True, repr=False)
class Run:
    """What a simulation gave."""

    records: list[Record]
    """A flat dict for each round, so that `pandas.DataFrame(run.records)` is their table."""
    state_dict: dict[str, Any]
    """The last version, for `model.load_state_dict`. Without PyTorch, it holds NumPy arrays."""

    def __repr__(self) -> str:
        return f"<covey.Run of {len(self.records)} rounds, with {len(self.state_dict)} tensors>"


def simulate(
    task: str | os.PathLike[str],
    data: Data,
    *,
    test_data: "Data | None" = None,
    test_share: float | None = None,
    clients: int | None = None,
    partition: str | None = None,
    rounds: int | None = None,
    set: Mapping[str, Any] | None = None,
    seed: int | None = None,
    dropout: float | None = None,
    outlier_every: int | None = None,
    outlier_scale: float | None = None,
    speed: float | None = None,
    speed_spread: float | None = None,
    protocol_time: str | float | None = None,
    over_select: bool = False,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    output: str | os.PathLike[str] | None = None,
    on_round: OnRound | None = None,
    progress: bool = True,
) -> Run:
    """Trains a task with the real server and many clients on this machine.

    `task` is a task file, or the folder that `covey.export` wrote. `data` and `test_data` are each
    a path, a DataFrame, a PyTorch `Dataset`, `(x, y)` or a dict of arrays. A list has the data of
    one client in each item. `set` changes keys of the task, as in `{"train.learning_rate": 0.1}`,
    and `on_round` gets each round's record as it comes. The other keywords are the flags of
    `covey simulate`, and None is the flag's default.
    """
    if _examples.is_for_each_client(data):
        if partition is not None:
            message = "`partition` does not apply to a list, which has each client's data already"
            raise CoveyError(message, "invalid-options")
        partition = f"column:{_examples.OWNER}"
    if isinstance(protocol_time, int | float):
        protocol_time = f"{protocol_time * 1e6:.0f}us"
    flags = {
        "test-share": test_share,
        "clients": clients,
        "partition": partition,
        "rounds": rounds,
        "seed": seed,
        "dropout": dropout,
        "outlier-every": outlier_every,
        "outlier-scale": outlier_scale,
        "speed": speed,
        "speed-spread": speed_spread,
        "protocol-time": protocol_time,
        "delimiter": delimiter,
        "decimal": decimal,
        "encoding": encoding,
        "output": None if output is None else os.fspath(output),
    }
    args = [f"--{flag}={value}" for flag, value in flags.items() if value is not None]
    args += [f"--set={each}" for each in assignments(set)] + ["--over-select"] * bool(
        over_select
    )
    kind, _, column = str(partition).partition(":")

    with ExitStack() as stack:
        child = stack.enter_context(_Child())
        args += child.carry("data", data, column if kind == "column" else None)
        if test_data is not None:
            args += child.carry("test_data", test_data, None)
        lines = child.start([*args, "--", os.fspath(task_file(task))])
        total = next(lines)["rounds"]
        show = stack.enter_context(_bar(total)) if progress else None
        records = []
        while "state_dict" not in (line := next(lines)):
            records.append(flatten(line))
            for listener in (show, on_round):
                if listener is not None:
                    listener(flatten(line))
        return Run(records, read_state_dict(child.read(line["state_dict"])))


@contextmanager
def _bar(rounds: int | None) -> Iterator[OnRound]:
    # It looks for a notebook's widgets when it is imported, and may warn.
    from tqdm.auto import tqdm

    with tqdm(total=rounds, unit="round") as bar:

        def show(record: Record) -> None:
            bar.set_postfix(
                {key: record[key] for key in SHOWN if record[key] is not None}, False
            )
            bar.update()

        yield show


class _Child(ExitStack):
    """The command, with the files that it reads. They have no names, so no kill leaves them."""

    def __init__(self) -> None:
        super().__init__()
        self._files: dict[int, tuple[str, _examples.Written]] = {}
        self._log = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._logged = 0
        self._folder: str | None = None
        self._output: IO[bytes]

    def carry(self, name: str, data: Data, column: str | None) -> list[str]:
        """The flags that give the command this argument."""
        flag = "--" + name.replace("_", "-")
        if isinstance(data, str | os.PathLike):
            return [f"{flag}={os.fspath(data)}"]
        file = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        written = _examples.write(data, name, file, column)
        file.seek(0)
        file.flush()
        self._files[file.fileno()] = name, written
        path = f"/dev/fd/{file.fileno()}"
        return [f"{flag}={path}"] + [f"--frame={path}"] * written.is_frame

    def start(self, args: list[str]) -> Iterator[dict[str, Any]]:
        """Gives the lines of its output, and raises in place of any that is missing."""
        process = subprocess.Popen(
            [*COMMAND, "simulate", "--piped", "--log-format=json", *args],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            pass_fds=list(self._files),
            env={
                key: value
                for key, value in os.environ.items()
                if not key.startswith("COVEY_")
            },
            # A signal to this process's group would end it before it has removed its folder.
            start_new_session=True,
        )
        self.callback(self._stop, process)
        assert process.stdout is not None
        self._output = process.stdout
        for text in self._output:
            line = json.loads(text)
            self._warn()
            if "error" in line:
                raise CoveyError(self._reworded(line["error"]), line["code"])
            self._folder = line.get("folder", self._folder)
            yield line
        status, said = process.wait(), self._unread_log().strip()
        if status == 2:
            # The flags were refused. The lines after the first are on the command line's use.
            message = said.partition("\n\nUsage")[0].partition("\n\nFor more")[0]
            raise CoveyError(message.removeprefix("error: "), "invalid-options")
        ending = f"was ended by signal {-status}" if status < 0 else f"failed: {said}"
        raise CoveyError(f"the simulation {ending}", "internal")

    def read(self, size: int) -> bytes:
        file = self._output.read(size)
        if len(file) < size:
            raise CoveyError(
                "the simulation ended before it gave its weights", "internal"
            )
        return file

    def _stop(self, process: subprocess.Popen[bytes]) -> None:
        try:
            # A fork of this process may hold the pipe open, so closing it would not do.
            process.communicate(b"\n")
        finally:
            # Only a second Ctrl-C finds it running, and only a killed one leaves its folder.
            process.kill()
            process.wait()
            if self._folder is not None:
                shutil.rmtree(self._folder, ignore_errors=True)

    def _unread_log(self) -> str:
        size = os.fstat(self._log.fileno()).st_size
        text = os.pread(self._log.fileno(), size - self._logged, self._logged)
        text = text[: text.rfind(b"\n") + 1]
        self._logged += len(text)
        return text.decode(errors="replace")

    def _warn(self) -> None:
        for text in self._unread_log().split("\n"):
            with suppress(json.JSONDecodeError):
                entry = json.loads(text)
                if entry["level"] == "WARN":
                    more = entry.keys() - {"timestamp", "level", "message"}
                    facts = "".join(f"; {key}: {entry[key]}" for key in sorted(more))
                    warnings.warn(entry["message"] + facts, stacklevel=4)

    def _reworded(self, message: str) -> str:
        for number, (name, written) in self._files.items():
            if message.startswith(f"/dev/fd/{number}: "):
                return written.locate(message.replace(f"/dev/fd/{number}", name, 1))
        return message
