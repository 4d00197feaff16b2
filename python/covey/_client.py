"""A client of one aggregator. Its protocols, policy and privacy budget are the Rust client's."""

import json
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, SupportsIndex, TypeVar

from . import _native
from ._binding import Binding
from ._errors import CoveyError
from ._evaluation import EvaluateResult, Prediction, score
from ._model import Model, binding_for
from ._options import check_count, check_number, check_task, check_text, require
from ._policy import Policy
from ._progress import Progress, log, watch
from ._statistics import Records, ReportResult, source_of
from ._training import Plan, Trained, check_function, run_fit

M = TypeVar("M", bound=Model)


@dataclass(frozen=True)
class Result:
    """How a call to `train` ended."""

    rounds: int
    """How many rounds hold this client's update, or with a helper, how many uploads are stored."""
    reason: str
    """Such as "done", "task-ended", "max-wait" or "budget-spent"."""
    version: int
    """The newest version that the call heard of, or 0."""


def connect(
    url: str,
    token: str | Callable[[], str] | None = None,
    helper: str | Sequence[str] | None = None,
    policy: Policy | None = None,
    *,
    state_dir: str | os.PathLike[str] | None = None,
    ca_cert: str | os.PathLike[str] | None = None,
) -> "Client":
    """Makes a client of the aggregator at `url`. It sends no request yet.

    Args:
        token: This client's token, or a function that gives a new one when the server refuses the
            last. The function is called on another thread.
        helper: The key of the one helper that this client trusts, or a list of such keys.
        policy: The least privacy that this client accepts.
        state_dir: A folder for the privacy spent, local parameters and cached models. The default
            is the platform's state folder, or with a server on this machine, memory.
        ca_cert: A PEM file with the authorities to trust in place of the system's.
    """
    require("url", url, isinstance(url, str), "a string")
    if not (token is None or isinstance(token, str) or callable(token)):
        raise CoveyError("`token` must be a string or a function", "invalid-options")
    keys = [] if helper is None else [helper] if isinstance(helper, str) else helper
    are_keys = isinstance(keys, Sequence) and all(isinstance(key, str) for key in keys)
    # An empty list would pin nothing.
    require(
        "helper",
        helper,
        helper is None or are_keys and bool(keys),
        "a key or a list of keys",
    )
    require(
        "policy", policy, policy is None or isinstance(policy, Policy), "a covey.Policy"
    )
    source = None if token is None else partial(_read_token, token)
    paths = _path("state_dir", state_dir), _path("ca_cert", ca_cert)
    return Client(_native.Client(url, source, list(keys), policy or Policy(), *paths))


def _read_token(token: str | Callable[[], str]) -> str:
    text: object = token() if callable(token) else token
    if not isinstance(text, str):
        raise TypeError(
            f"the function must return a string, and gave a {type(text).__name__}"
        )
    return text.strip()


def _path(name: str, path: str | os.PathLike[str] | None) -> str | None:
    require(
        name,
        path,
        path is None or isinstance(path, str | os.PathLike) and path != "",
        "a path",
    )
    # The program may change its folder later, and must not find a fresh budget there.
    return None if path is None else os.path.abspath(os.path.expanduser(path))


@cache
def _warn_of_ledger(task: str) -> None:
    log.warning(
        "%s: without `state_dir`, the privacy spent is forgotten with the client", task
    )


class Client:
    """One participant, which `covey.connect` makes. Threads may share it for different tasks."""

    def __init__(self, native: _native.Client) -> None:
        self._native = native
        self._turns: dict[str, threading.Lock] = {}

    def train(
        self,
        task: str,
        model: M,
        fit: Callable[[M, Plan], SupportsIndex | Trained],
        rounds: int | None = 1,
        *,
        max_wait: float | None = None,
        schema: str | None = None,
        progress: bool | Callable[[Progress], object] = True,
        stop: threading.Event | None = None,
        load_result: bool = True,
    ) -> Result:
        """Trains the task's model with your own loop, and contributes each masked update.

        In each round this loads the round's version into `model`, and calls `fit(model, plan)` on
        this thread. `fit` trains in place, and returns its number of examples or a `Trained`.

        Args:
            model: A `torch.nn.Module`, or a dict of NumPy arrays. An empty dict is filled.
            rounds: How many rounds to contribute to. `None` goes on until the task ends.
            max_wait: The most seconds to wait for each round's other clients, or for the server.
            schema: The task's `data.schema`, if it has one.
            progress: Whether to show a bar, or a function to call with each `Progress`.
            stop: Setting it does what Ctrl-C does, and the call raises the code "aborted".
            load_result: Whether a model that has been trained then gets the result's version, in
                place of what the last `fit` left in it.
        """
        binding = binding_for(model)
        check_function("fit", fit, "model", "plan")
        with self._session(
            task,
            rounds=rounds,
            max_wait=max_wait,
            schema=schema,
            progress=progress,
            stop=stop,
        ) as session:
            try:
                return Result(
                    *_native.train(session, binding, partial(run_fit, binding, fit))
                )
            finally:
                # Also after a failure that zeros hid, which a missing download would give away.
                if load_result and binding.has_loaded and session.version is not None:
                    self._load_result(task, binding, session.version, schema)

    def _load_result(
        self, task: str, binding: Binding, version: int, schema: str | None
    ) -> None:
        try:
            self._native.load(task, binding, version, schema)
        except CoveyError as error:
            # The rounds have counted all the same.
            kept = "the model keeps this client's own weights, in place of version"
            log.warning("%s: %s %d: %s", task, kept, version, error)

    def evaluate(
        self,
        task: str,
        model: M,
        predict: Callable[[M], Prediction],
        version: int | None = None,
        *,
        probabilities: bool | None = None,
        max_wait: float | None = None,
        schema: str | None = None,
        progress: bool | Callable[[Progress], object] = True,
        stop: threading.Event | None = None,
    ) -> EvaluateResult:
        """Scores a version on held-out data, and contributes the masked counts.

        This loads the version into `model`, and calls `predict(model)` on this thread, in eval
        mode and without gradients. `predict` returns `(outputs, labels)`, or an iterable of such
        batches. The other options are those of `train`.

        Args:
            version: The default is the published version, or else the latest.
            probabilities: Whether the outputs are probabilities, and not logits. The default is
                what the task's graph gives, or with no graph, logits.
        """
        binding = binding_for(model)
        check_function("predict", predict, "model")
        check_count("version", version, 0)
        is_flag = isinstance(probabilities, bool | None)
        require("probabilities", probabilities, is_flag, "True or False")
        with self._session(
            task, max_wait=max_wait, schema=schema, progress=progress, stop=stop
        ) as session:
            fill = partial(score, binding.model, predict, probabilities)
            counted, reason, version = _native.evaluate(session, binding, fill, version)
        return EvaluateResult(counted > 0, reason, version)

    def report(
        self,
        task: str,
        frame: Records,
        *,
        delimiter: str | None = None,
        decimal: str | None = None,
        encoding: str | None = None,
        max_wait: float | None = None,
        schema: str | None = None,
        progress: bool | Callable[[Progress], object] = True,
        stop: threading.Event | None = None,
    ) -> ReportResult:
        """Contributes the masked totals of the records to a task of statistics.

        The task decides which columns are read, so pass only those that it may ask about. The
        last four options are those of `train`.

        Args:
            frame: A pandas DataFrame, a list of dicts, or the path of a CSV file.
            delimiter, decimal, encoding: Those of a CSV file that does not show them itself.
        """
        records = source_of(frame, delimiter, decimal, encoding)
        with self._session(
            task, max_wait=max_wait, schema=schema, progress=progress, stop=stop
        ) as session:
            counted, reason, window = _native.report(session, records)
        return ReportResult(counted > 0, reason, window)

    def load(
        self,
        task: str,
        model: Model,
        version: int | None = None,
        *,
        schema: str | None = None,
    ) -> int:
        """Loads the published version into `model`, or that version, and returns its number."""
        check_task(task)
        check_count("version", version, 0)
        check_text("schema", schema)
        return self._native.load(task, binding_for(model), version, schema)

    def status(self, task: str) -> dict[str, Any]:
        """What the server tells clients of the task, such as its `state` and its `version`."""
        check_task(task)
        try:
            return dict(json.loads(self._native.status(task)))
        except (TypeError, ValueError) as error:
            raise CoveyError(
                "the server's status of the task is not JSON", "protocol"
            ) from error

    @contextmanager
    def _session(
        self,
        task: str,
        *,
        rounds: int | None = 1,
        max_wait: float | None,
        schema: str | None,
        progress: bool | Callable[[Progress], object],
        stop: threading.Event | None,
    ) -> Iterator[_native.Session]:
        check_task(task)
        check_count("rounds", rounds, 1)
        check_number("max_wait", max_wait, lambda n: n >= 0, "a number of seconds")
        check_text("schema", schema)
        require(
            "stop", stop, stop is None or hasattr(stop, "is_set"), "a threading.Event"
        )
        if not isinstance(progress, bool):
            check_function("progress", progress, "progress")
        turn = self._turns.setdefault(task, threading.Lock())
        if not turn.acquire(blocking=False):
            raise CoveyError(
                f'this client is already at work on "{task}"; connect once for each participant',
                "busy",
            )
        try:
            with watch(progress, task, rounds) as hear:

                def report(phase: str, **fields: Any) -> None:
                    if self._native.will_lose_ledger(task):
                        _warn_of_ledger(task)
                    hear(Progress(phase, **fields))

                yield _native.Session(
                    self._native, task, rounds, max_wait, schema, report, stop
                )
        finally:
            turn.release()
