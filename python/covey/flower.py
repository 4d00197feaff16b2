"""Runs a Flower `NumPyClient`, unchanged, as a client of Covey. It does not import Flower."""

import contextlib
import os
import reprlib
import threading
from collections.abc import Callable, KeysView, Mapping, Sequence
from dataclasses import asdict
from typing import Any, Protocol

from ._client import Result, connect
from ._errors import CoveyError
from ._evaluation import EvaluateResult, Scored
from ._flower_lists import Lists
from ._options import require
from ._policy import Policy
from ._progress import Progress, log
from ._training import Plan, Trained, check_function

__all__ = ["NumPyClient", "evaluate", "join"]

Config = Mapping[str, Any]

# What Flower's strategies and examples call these settings.
OTHER_NAMES = {
    "epochs": ["local_epochs", "local-epochs"],
    "batch_size": ["batch-size"],
    "learning_rate": ["lr", "learning-rate"],
    "proximal": ["proximal_mu", "proximal-mu"],
    "server_round": ["current_round", "server-round"],
}


class NumPyClient(Protocol):
    """What is needed of a client. Any subclass of `flwr.client.NumPyClient` has it."""

    def fit(self, parameters: Any, config: Any, /) -> tuple[Any, int, Any]: ...


def join(
    url: str,
    task: str,
    numpy_client: NumPyClient,
    *,
    rounds: int | None = None,
    config: Config | Callable[[int], Config] | None = None,
    names: Sequence[str] | None = None,
    token: str | Callable[[], str] | None = None,
    helper: str | Sequence[str] | None = None,
    policy: Policy | None = None,
    state_dir: str | os.PathLike[str] | None = None,
    ca_cert: str | os.PathLike[str] | None = None,
    max_wait: float | None = None,
    schema: str | None = None,
    progress: bool | Callable[[Progress], object] = True,
    stop: threading.Event | None = None,
) -> Result:
    """Trains the task with the client's `fit`, and contributes each masked update.

    The options that are not listed here are those of `covey.connect` and `Client.train`.

    Args:
        rounds: How many rounds to contribute to. By default it goes on until the task ends.
        config: Entries to add to the `config` of `fit`, or a function of the round's number that
            gives them. They replace those that come from the task's `[train]`.
        names: The task's name for each array of the client's list. Without it, the names come
            from a PyTorch module that the client holds, or from the order of the task's export.
    """
    client, model = _prepare(numpy_client, "fit", names)
    if not (config is None or isinstance(config, Mapping)):
        check_function("config", config, "round")

    def fit(_: object, plan: Plan) -> Trained:
        result = client.fit(model.parameters(), _fit_config(plan, config))
        parameters, examples, metrics = _unpack(result, "fit", "parameters")
        model.take_trained(parameters)
        loss = _metric(metrics, "train_loss", "train-loss", "loss")
        accuracy = _metric(metrics, "train_accuracy", "train_acc", "accuracy", "acc")
        # Flower asks nothing of metrics, so a percentage must not cost the round.
        if accuracy is not None and not 0 <= accuracy <= 1:
            log.warning(
                "%s: the accuracy of `fit` is not from 0 to 1, and is left out", task
            )
            accuracy = None
        return Trained(examples, loss, accuracy)

    return connect(
        url, token, helper, policy, state_dir=state_dir, ca_cert=ca_cert
    ).train(
        task,
        model,  # type: ignore[type-var]
        fit,
        rounds,
        max_wait=max_wait,
        schema=schema,
        progress=progress,
        stop=stop,
        load_result=False,
    )


def evaluate(
    url: str,
    task: str,
    numpy_client: NumPyClient,
    *,
    version: int | None = None,
    config: Config | None = None,
    names: Sequence[str] | None = None,
    token: str | Callable[[], str] | None = None,
    helper: str | Sequence[str] | None = None,
    policy: Policy | None = None,
    state_dir: str | os.PathLike[str] | None = None,
    ca_cert: str | os.PathLike[str] | None = None,
    max_wait: float | None = None,
    schema: str | None = None,
    progress: bool | Callable[[Progress], object] = True,
    stop: threading.Event | None = None,
) -> EvaluateResult:
    """Scores a version with the client's `evaluate`, and contributes its masked loss and accuracy.

    `config` is given to `evaluate` as it is, and `names` is as for `join`. The other options are
    those of `covey.connect` and `Client.evaluate`.
    """
    client, model = _prepare(numpy_client, "evaluate", names)
    require("config", config, config is None or isinstance(config, Mapping), "a dict")

    def predict(_: object) -> Scored:
        result = client.evaluate(model.parameters(), dict(config or {}))
        loss, examples, metrics = _unpack(result, "evaluate", "loss")
        return Scored(examples, loss, _metric(metrics, "accuracy", "acc", "eval_acc"))

    return connect(
        url, token, helper, policy, state_dir=state_dir, ca_cert=ca_cert
    ).evaluate(
        task,
        model,  # type: ignore[type-var]
        predict,
        version,
        max_wait=max_wait,
        schema=schema,
        progress=progress,
        stop=stop,
    )


def _prepare(
    client: Any, method: str, names: Sequence[str] | None
) -> tuple[Any, Lists]:
    # A `client_fn` returns what `to_client()` made of the client.
    if type(client).__name__ == "NumPyClientWrapper":
        client = client.numpy_client
    function = getattr(client, method, None)
    is_own = callable(function) and not str(function.__module__).startswith("flwr.")
    expected = f"an instance of a NumPyClient that defines `{method}`"
    require("numpy_client", client, is_own and not isinstance(client, type), expected)
    if names is not None:
        # A dict's keys will do. A set has no order.
        is_ordered = isinstance(names, list | tuple | Mapping | KeysView)
        given = list(names) if is_ordered else []
        are_names = bool(given) and all(isinstance(name, str) for name in given)
        are_distinct = are_names and len(set(given)) == len(given)
        require("names", names, are_distinct, "a list of different strings")
        names = given
    return client, Lists(client, names)


def _fit_config(
    plan: Plan, own: Config | Callable[[int], Config] | None
) -> dict[str, Any]:
    settings = asdict(plan) | {"server_round": plan.version + 1}
    if plan.optimizer != "momentum":
        settings["momentum"] = 0.0
    # Flower's configs hold only numbers, booleans and text.
    config = {
        key: value
        for key, value in settings.items()
        if isinstance(value, int | float | str)
    }
    config |= {
        other: config[key] for key, others in OTHER_NAMES.items() for other in others
    }
    return config | dict((own(plan.version + 1) if callable(own) else own) or {})


def _unpack(result: object, method: str, first: str) -> tuple[Any, Any, Config]:
    match result:
        case [value, examples, Mapping() as metrics]:
            return value, examples, metrics
    expected = f"({first}, number of examples, dict of metrics)"
    raise CoveyError(
        f"`{method}` must return {expected}, and gave {reprlib.repr(result)}",
        "callback",
    )


def _metric(metrics: Config, *names: str) -> float | None:
    """The first of these that is a number."""
    for name in names:
        with contextlib.suppress(KeyError, TypeError, ValueError):
            return float(metrics[name])
    return None
