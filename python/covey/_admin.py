"""Runs the tasks of a server, as `covey task`, `covey model` and `covey table` do."""

from __future__ import annotations

import json
import operator
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex, TypeAlias

import safetensors.numpy

from . import _native
from ._errors import CoveyError
from ._follow import follow
from ._model import arrays_of
from ._options import check_count, check_number, require
from ._records import Record, flatten
from ._settings import assignments, task_file
from ._state import read_state_dict

if TYPE_CHECKING:
    import torch

File: TypeAlias = str | os.PathLike[str]
Reply: TypeAlias = dict[str, Any]
TableFormat: TypeAlias = Literal["text", "word2vec", "safetensors"]


class Admin:
    """A server's admin API. Replies are its JSON, as dicts and lists.

    `token` is the admin token, which is otherwise read from `COVEY_ADMIN_TOKEN`. `ca_cert` is a
    PEM file of the authorities to trust in place of the system's.

    A method that takes `version`, or `round` and perhaps `run`, otherwise means the latest version.
    """

    def __init__(
        self, url: str, token: str | None = None, *, ca_cert: File | None = None
    ) -> None:
        token = os.environ.get("COVEY_ADMIN_TOKEN") if token is None else token
        if not isinstance(token, str) or not token:
            message = "give the admin token as text, in `token` or COVEY_ADMIN_TOKEN"
            raise CoveyError(message, "invalid-options")
        # The error about a wrong URL would quote the token.
        if token.startswith(("http://", "https://")):
            raise CoveyError(
                "give the URL first, and then the token", "invalid-options"
            )
        self.url = url
        self._admin = _native.Admin(url, token, ca_cert)

    def __repr__(self) -> str:
        return f"covey.Admin({self.url!r})"

    # Tasks

    def tasks(self) -> list[Reply]:
        """Lists the tasks, each with its state and its latest round."""
        return _list(self._admin.tasks())

    def create(self, file: File, *, set: Mapping[str, Any] | None = None) -> Reply:
        """Starts the task of a task file, or of a folder that `covey.export` wrote.

        `set` changes single keys, as in `{"train.learning_rate": 0.1}`.
        """
        return _warned(self._admin.create(_change(file, set, False)))

    def update(
        self,
        task: str,
        file: File | None = None,
        *,
        set: Mapping[str, Any] | None = None,
        allow_weaker_privacy: bool = False,
    ) -> Reply:
        """Changes a task's settings from the next round on. A file replaces all of them."""
        if file is None and not set:
            raise CoveyError("give a task file, or `set`", "invalid-options")
        return _warned(
            self._admin.update(_name(task), _change(file, set, allow_weaker_privacy))
        )

    def restart(
        self,
        task: str,
        file: File | None = None,
        *,
        set: Mapping[str, Any] | None = None,
        allow_weaker_privacy: bool = False,
    ) -> Reply:
        """Begins a new run, from the model that the last one began with or from a task file's."""
        return _warned(
            self._admin.restart(_name(task), _change(file, set, allow_weaker_privacy))
        )

    def pause(self, task: str) -> Reply:
        """Admits no more clients. Cohorts that have sealed still finish."""
        return _reply(self._admin.pause(task))

    def resume(self, task: str) -> Reply:
        """Admits clients again."""
        return _reply(self._admin.resume(task))

    def delete(self, task: str) -> None:
        """Deletes a task, with all its versions and records."""
        self._admin.delete(task)

    def show(self, task: str) -> Reply:
        """Gives a task's status, with its settings and every round of its current run."""
        return _reply(self._admin.whole_status(task))

    def verify(self, task: str) -> Reply:
        """Has the server read the stored files of the versions in use, and gives any `damage`."""
        return _reply(self._admin.verify(task))

    def records(
        self, task: str, *, run: int | None = None, after: int | None = None
    ) -> list[Record]:
        """Gives a flat record of each committed round and each failure, ready for pandas.

        They are of every run unless `run` names one. `after` is a version.
        """
        lines = self._admin.records(
            task, _count("run", run), _count("after", after)
        ).splitlines()
        return [flatten(json.loads(line)) for line in lines]

    def follow(
        self, task: str, *, after: int | None = None, timeout: float | None = None
    ) -> Iterator[Record]:
        """Yields the record of each round of the current run, and waits for those still to come.

        It starts after the version `after`, and stops when the run ends or a restart replaces it.
        If no round comes for `timeout` seconds, it raises an error with the code `timeout`.
        """
        check_number(
            "timeout", timeout, lambda seconds: seconds >= 0, "seconds, or None"
        )
        return follow(self._admin, task, _count("after", after) or 0, timeout)

    def evaluations(self, task: str, *, after: int | None = None) -> list[Reply]:
        """Gives the clients' scores of each version, or of those `after` one."""
        return _list(self._admin.evaluations(task, _count("after", after)))

    def results(
        self, task: str, *, run: int | None = None, after: int | None = None
    ) -> list[Reply]:
        """Gives the results of a task's statistics for each window, or for those `after` one."""
        return _list(
            self._admin.results(task, _count("run", run), _count("after", after))
        )

    # Versions

    def versions(self, task: str, *, run: int | None = None) -> list[Reply]:
        """Lists a task's versions, with their scores and metrics."""
        return _list(self._admin.versions(task, _count("run", run)))

    def pull(
        self,
        task: str,
        file: File | None = None,
        *,
        version: int | None = None,
        round: int | None = None,
        run: int | None = None,
    ) -> dict[str, Any]:
        """Gives a version as a `state_dict`, of NumPy arrays if PyTorch is not installed.

        With a `file`, which ends in .onnx or .safetensors, it saves the version there instead,
        and gives the `version` and the `bytes` that it wrote.
        """
        if file is not None:
            return _reply(self._admin.pull_to(task, file, _chosen(version, round, run)))
        return read_state_dict(self._admin.pull(task, _chosen(version, round, run)))

    def push(
        self,
        task: str,
        weights: torch.nn.Module | Mapping[str, Any] | File,
        *,
        if_version: int | None = None,
        metrics: Mapping[str, float] | None = None,
        note: str | None = None,
    ) -> Reply:
        """Makes a module, a `state_dict`, or an .onnx or .safetensors file the next version.

        With `if_version`, it fails with `conflict` unless that is still the latest version.
        """
        sent: File | bytes
        if isinstance(weights, str | os.PathLike):
            sent = weights
        else:
            is_model = isinstance(weights, Mapping) or hasattr(weights, "state_dict")
            require("weights", weights, is_model, "a module, a `state_dict` or a path")
            sent = safetensors.numpy.save(arrays_of(weights))
        return _reply(
            self._admin.push(
                task,
                sent,
                (dict(metrics or {}), note),
                _count("if_version", if_version),
            )
        )

    def metrics(
        self,
        task: str,
        metrics: Mapping[str, float] | None = None,
        *,
        note: str | None = None,
        version: int | None = None,
        round: int | None = None,
        run: int | None = None,
    ) -> Reply:
        """Adds numbers or a note to a version."""
        return _reply(
            self._admin.metrics(
                task, (dict(metrics or {}), note), _chosen(version, round, run)
            )
        )

    def publish(
        self,
        task: str,
        *,
        version: int | None = None,
        round: int | None = None,
        run: int | None = None,
    ) -> Reply:
        """Gives apps this version to predict with, while training goes on."""
        return _reply(self._admin.publish(task, _chosen(version, round, run)))

    def unpublish(self, task: str, *, schema: str | None = None) -> Reply:
        """Gives apps the latest version again."""
        return _reply(self._admin.unpublish(task, schema))

    # Embedding tables

    def tables(
        self,
        task: str,
        *,
        version: int | None = None,
        round: int | None = None,
        run: int | None = None,
    ) -> list[Reply]:
        """Lists a version's embedding tables, with their sizes."""
        return _list(self._admin.tables(task, _chosen(version, round, run)))

    def import_rows(
        self,
        task: str,
        table: str,
        file: File,
        *,
        format: TableFormat | None = None,
        words: bool = False,
        encoding: str | None = None,
        replace: bool = False,
    ) -> Reply:
        """Makes a file's rows part of the next version. `replace` drops the table's other rows."""
        return _warned(
            self._admin.import_rows(
                task, table, file, (format, words, encoding, replace)
            )
        )

    def export_rows(
        self,
        task: str,
        table: str,
        file: File,
        *,
        format: TableFormat | None = None,
        version: int | None = None,
        round: int | None = None,
        run: int | None = None,
    ) -> Reply:
        """Saves a table's stored rows. With no `format`, the file's ending chooses it."""
        return _reply(
            self._admin.export_rows(
                task, table, file, format, _chosen(version, round, run)
            )
        )

    def get_rows(
        self,
        task: str,
        table: str,
        keys: Iterable[int | str],
        *,
        words: bool = False,
        version: int | None = None,
        round: int | None = None,
        run: int | None = None,
    ) -> list[Reply]:
        """Gives the rows with these keys. With `words`, each key is a word to hash."""
        is_list = isinstance(keys, Iterable) and not isinstance(keys, str | bytes)
        require("keys", keys, is_list, "a list")
        texts = [
            str(operator.index(key) if isinstance(key, SupportsIndex) else key)
            for key in keys
        ]
        return _list(
            self._admin.get_rows(
                task, table, texts, words, _chosen(version, round, run)
            )
        )

    # The server

    def nodes(self) -> list[Reply]:
        """Lists the server's nodes, with their tasks and their load."""
        return list(_reply(self._admin.nodes())["nodes"])

    def openapi(self) -> Reply:
        """Gives the OpenAPI description of the server's admin API."""
        return _reply(self._admin.openapi())


def _name(task: str) -> str:
    """The command takes a task file in place of a name, which invites the same here."""
    is_name = isinstance(task, str) and "/" not in task
    require("task", task, is_name, "the task's name, with any file after it")
    return task


def _count(name: str, value: int | None) -> int | None:
    check_count(name, value, 0)
    return value


def _chosen(
    version: int | None, round: int | None, run: int | None
) -> tuple[int | None, int | None, int | None]:
    return _count("version", version), _count("round", round), _count("run", run)


def _change(
    file: File | None, settings: Mapping[str, Any] | None, allow_weaker_privacy: bool
) -> tuple[File | None, list[str], bool]:
    return (
        None if file is None else task_file(file),
        assignments(settings),
        allow_weaker_privacy,
    )


def _reply(text: str) -> Reply:
    return dict(json.loads(text))


def _list(text: str) -> list[Reply]:
    return list(json.loads(text))


def _warned(text: str) -> Reply:
    reply = _reply(text)
    for warning in reply["warnings"]:
        warnings.warn(warning, stacklevel=3)
    return reply
