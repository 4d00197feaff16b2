"""Clients with arrays for a model: the arithmetic of a round, privacy, and refusals."""

import subprocess
import sys
import time
import traceback
from pathlib import Path

import covey
import numpy as np
import pytest
from federation import (
    PATIENCE,
    START,
    THREE,
    assert_moved,
    latest,
    moves,
    others,
    shown,
    start,
    together,
    train,
    write_task,
)

# The noise in a mean of three has a deviation of well under 0.01.
NOISE = f"{THREE}[privacy]\nnoise_multiplier = 0.01\nclip_norm = 1\n"
HELPER = '[helper]\n[round]\nclients = 3\n[privacy]\nmechanism = "none"\n'


def refusal(code, match):
    return pytest.raises(
        covey.CoveyError, match=match, check=lambda error: error.code == code
    )


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_round_is_the_mean_by_examples(serve, tmp_path):
    server = serve(
        write_task(tmp_path, f"rounds = 2\n[train]\nlearning_rate = 0.25\n{THREE}")
    )
    seen = []

    def fit(model, plan):
        seen.append(
            (plan.version, plan.learning_rate, plan.batch_size, model["bias"][0])
        )
        return moves(0.1, covey.Trained(np.int64(1), loss=4.0, accuracy=0.2))(
            model, plan
        )

    own = {name: np.zeros(array.shape) for name, array in START.items()}
    bias, models = own["bias"], [{}, own, {}]
    fits = [
        fit,
        moves(0.2, covey.Trained(3, 2.0, 0.4)),
        moves(-0.3, covey.Trained(6, 1.0, 1.0)),
    ]
    assert (
        together(server, models, fits, None) == [covey.Result(2, "task-ended", 2)] * 3
    )

    mean = (0.1 + 3 * 0.2 - 6 * 0.3) / 10
    np.testing.assert_allclose(
        seen, [(0, 0.25, 32, 0.3), (1, 0.25, 32, 0.3 + mean)], atol=1e-4
    )
    for model in [*models, latest(server)]:
        assert_moved(model, 2 * mean)
    assert own["bias"] is bias
    record = shown(server)["last"]
    assert [record[key] for key in ("examples", "loss", "accuracy")] == pytest.approx(
        [10, 1.6, 0.74], abs=1e-3
    )

    client, first = covey.connect(server.url), {}
    assert client.status("t")["version"] == client.load("t", {}) == 2
    assert client.load("t", first, version=0) == 0
    assert_moved(first, 0, tolerance=0)
    # A call that had no round leaves the model alone.
    assert train(client, first, fit) == covey.Result(0, "task-ended", 2)
    assert_moved(first, 0, tolerance=0)


def test_arrays_that_fit_puts_in_are_read_and_never_written(serve, tmp_path):
    server, target = serve(write_task(tmp_path)), START["bias"] + 3

    def fit(model, plan):
        model["bias"], model["weight"] = (
            target,
            np.asfortranarray(model["weight"], np.float64),
        )
        return 1

    model = {}
    with others(server):
        train(server, model, fit, 2, load_result=False)
    assert model["bias"] is target
    np.testing.assert_array_equal(target, START["bias"] + 3)
    np.testing.assert_allclose(
        latest(server)["bias"], START["bias"] + 1 + 2 / 3, atol=1e-4
    )
    np.testing.assert_allclose(latest(server)["weight"], START["weight"], atol=1e-4)


def test_fednova_counts_the_steps_that_fit_gives_or_the_plan_implies(serve, tmp_path):
    settings = (
        "[train]\nnormalize_steps = true\nbatch_size = 4\nepochs = 2\nmax_steps = 10\n"
    )
    server = serve(write_task(tmp_path, settings + THREE))
    fits = [moves(0.1, 5), moves(0.2, 30), moves(-0.1, covey.Trained(15, steps=1))]
    together(server, [{}, {}, {}], fits)
    shares, steps = np.array([5, 30, 15]) / 50, np.array([4, 10, 1])
    assert_moved(
        latest(server), (shares @ steps) * (shares @ ([0.1, 0.2, -0.1] / steps))
    )


def test_an_outlier_gives_up_weight(serve, tmp_path):
    server = serve(write_task(tmp_path))
    for last in (0.01, 0.01, 100):
        together(server, [{}, {}, {}], [moves(0.01), moves(0.01), moves(last)])
    outliers = {each["round"]: each["outliers"] for each in shown(server)["history"]}
    assert outliers == {1: 0, 2: 0, 3: 1}
    assert_moved(latest(server), 0, tolerance=1)


def test_local_parameters_stay_with_their_client(serve, tmp_path):
    server = serve(write_task(tmp_path, f'[train]\nlocal = ["bias"]\n{THREE}'))
    with others(server):
        train(covey.connect(server.url, state_dir=tmp_path / "own"), {}, moves(0.3), 2)
    own, common = {}, latest(server)
    covey.connect(server.url, state_dir=tmp_path / "own").load("t", own)
    np.testing.assert_allclose(own["bias"], START["bias"] + 0.6, atol=1e-6)
    np.testing.assert_array_equal(common["bias"], START["bias"])
    np.testing.assert_allclose(own["weight"], START["weight"] + 0.2, atol=1e-4)


def test_a_client_uploads_to_a_helpers_batch_and_leaves(serve, tmp_path):
    server = serve(write_task(tmp_path, HELPER))
    for by, examples in [(0.1, 1), (0.2, 3), (-0.3, 6)]:
        phases = []
        result = train(server, {}, moves(by, examples), progress=phases.append)
        assert (result.rounds, result.reason) == (1, "done")
        assert phases[-1] == covey.Progress("uploaded", version=0, rounds=1)
    until(lambda: covey.connect(server.url).status("t")["version"] == 1)
    assert_moved(latest(server), -0.11)


def test_an_update_is_clipped(serve, tmp_path):
    server = serve(write_task(tmp_path, NOISE))
    with others(server):
        train(server, {}, moves(100, 1000))
    # Eight equal values with a norm of 1, and each client counts the same.
    assert_moved(latest(server), 8**-0.5 / 3, tolerance=0.04)


def test_the_budget_outlasts_the_process(serve, tmp_path, monkeypatch):
    server = serve(write_task(tmp_path, f"{NOISE}max_participations = 1\n"))
    # The server is also the proxy, through which it looks as if it were elsewhere.
    for name in ("HTTP_PROXY", "http_proxy"):
        monkeypatch.setenv(name, server.url)
        monkeypatch.setenv(name.replace("HTTP", "NO").replace("http", "no"), "")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    program = """if True:
        import covey
        policy = covey.Policy(allow_http=True, allow_exact=True, min_clients=3)
        client = covey.connect("http://fl.test", policy=policy)
        result = client.train("t", {}, lambda model, plan: 1, max_wait=60, progress=False)
        print(result.rounds, result.reason)"""
    command = [sys.executable, "-c", program]
    with others(server):
        assert (
            subprocess.check_output(command, text=True, timeout=PATIENCE) == "1 done\n"
        )
    assert (
        subprocess.check_output(command, text=True, timeout=PATIENCE)
        == "0 budget-spent\n"
    )
    assert list((tmp_path / "state/covey").glob("*.ledger"))


def test_a_refusal_gives_the_cure_in_python(serve, tmp_path):
    with refusal(
        "policy", r"covey.connect\(url, policy=covey.Policy\(allow_http=True\)\)$"
    ):
        covey.connect("http://fl.test")
    server, model = serve(write_task(tmp_path)), {}
    client = covey.connect(
        server.url, policy=covey.Policy(max_epsilon=2, min_clients=5)
    )
    cure = r"covey.Policy\(allow_exact=True, max_epsilon=None, min_clients=3\)"
    with refusal("policy", rf"(?s)epsilon = 2.*{cure}"):
        train(client, model, moves(1))
    client = covey.connect(
        server.url, helper="A2sX0fLhLEJH-Lzm5WOkQPJ3A32BLeszoPShOUXYmMKW"
    )
    with refusal("policy", r"covey.connect\(url, helper=None\)$"):
        train(client, model, moves(1))
    assert not model


def test_a_model_that_does_not_fit_is_named_before_fit_runs(serve, tmp_path):
    # No zeros stand in for these, since they do not depend on the data.
    server, shared = serve(write_task(tmp_path, NOISE)), np.zeros(2)
    good = {name: array.copy() for name, array in START.items()}
    for model, fault in [
        (
            good | {"weight": np.zeros((3, 2))},
            r'"weight" has the shape \[3, 2\].* \[2, 3\]',
        ),
        (
            {"weight": good["weight"], "bais": shared},
            'lacks "bias", and has the unknown "bais"',
        ),
        (good | {"bias": np.zeros(2, int)}, '"bias" has the type int64'),
        (good | {"bias": [0.0, 0.0]}, "'bias' is a list"),
        (good | {"module.bias": shared}, '"bias" and "module.bias" both'),
    ]:
        with refusal("invalid-model", fault):
            train(
                server,
                model,
                lambda *_: pytest.fail("it ran"),
                progress=forbid("waiting"),
            )


def forbid(phase):
    def hear(progress):
        assert progress.phase != phase

    return hear


def test_a_bad_fit_is_named_before_anything_is_sent(serve, tmp_path):
    client = covey.connect(serve(write_task(tmp_path)).url)

    def sets(**arrays):
        return lambda model, plan: model.update(arrays) or 1

    for fit, code, fault in [
        (sets(bias=np.array([0, np.nan])), "diverged", '"bias" has NaN'),
        (
            sets(weight=np.full((2, 3), 1e300)),
            "diverged",
            '"weight" has NaN or infinity',
        ),
        (sets(bias=np.zeros(3)), "invalid-model", r'"bias" has the shape \[3\]'),
        (sets(Bias=np.zeros(2)), "invalid-model", 'unknown "Bias"'),
        (lambda model, plan: model.pop("bias").size, "invalid-model", 'lacks "bias"'),
        (moves(0, None), "callback", "number of examples.* gave None"),
        (moves(0, 0.53), "callback", "gave 0.53"),
        (moves(0, True), "callback", "gave True"),
        (moves(0, -1), "callback", "gave -1"),
        (moves(0, 0), "invalid-data", "no examples"),
        (moves(0, covey.Trained(1, loss=float("nan"))), "diverged", "the loss has NaN"),
        (
            moves(0, covey.Trained(1, loss=np.ones(2))),
            "callback",
            "one number as its loss",
        ),
        (moves(0, covey.Trained(1, accuracy=93)), "callback", "accuracy from 0 to 1"),
        (lambda model: 1, "invalid-options", r"function of \(model, plan\)"),
    ]:
        with refusal(code, fault):
            train(client, {}, fit, progress=forbid("waiting"))


def test_a_frozen_array_is_optional_and_must_not_change(serve, tmp_path):
    server = serve(write_task(tmp_path, f'[train]\nfreeze = ["bias"]\n{THREE}'))
    with refusal("invalid-model", '`fit` changed "bias"'):
        train(server, {}, moves(1))
    with others(server):
        train(
            server,
            {"weight": np.zeros((2, 3)), "steps": np.array(0.0, int)},
            lambda *_: 1,
        )
    assert_moved(latest(server), 0)


def test_an_exception_comes_back_as_itself(serve, tmp_path):
    error = KeyError("age")

    def failing_fit(model, plan):
        raise error

    with pytest.raises(KeyError) as raised:
        train(serve(write_task(tmp_path)), {}, failing_fit, progress=forbid("waiting"))
    assert raised.value is error
    assert traceback.extract_tb(error.__traceback__)[-1].name == "failing_fit"


def test_under_noise_zeros_hide_a_failure_until_the_call_ends(serve, tmp_path, caplog):
    server = serve(write_task(tmp_path, NOISE))

    def fit(model, plan):
        moves(5)(model, plan)
        return 1 // plan.version

    models, fits = [{}, {}, {}], [fit, moves(np.nan), moves(0, None)]
    calls = [start(train, server, *pair, 2) for pair in zip(models, fits, strict=True)]
    errors = [call.exception(PATIENCE) for call in calls]
    assert isinstance(errors[0], ZeroDivisionError)
    assert [error.code for error in errors[1:]] == ["diverged", "callback"]
    assert '"weight" has NaN' in str(errors[1]) and "sending zeros" in caplog.text
    # Only the first client's second round had an update.
    assert shown(server)["round"] == 2
    assert_moved(latest(server), 8**-0.5 / 3, tolerance=0.05)
    # Each has downloaded the result, as the server expects of any client.
    for model in models:
        np.testing.assert_equal(model, latest(server))


def test_a_token_function_is_asked_again_when_the_server_refuses(serve, tmp_path):
    secret = ["--jwt-secret", "a-secret-that-is-long-enough-for-these-tests"]
    server = serve(write_task(tmp_path), *secret)
    token = subprocess.check_output(
        [sys.executable, "-m", "covey", "token", "a", *secret], text=True
    )
    assert covey.connect(server.url, token).status("t")["version"] == 0

    def forged():
        return token.rpartition(".")[0] + ".AAAA"

    tokens = iter([forged(), token])
    assert covey.connect(server.url, lambda: next(tokens)).load("t", {}) == 0
    with refusal("unauthorized", "token"):
        covey.connect(server.url, forged).status("t")

    def nobody():
        raise covey.CoveyError("nobody is signed in", "unauthorized")

    with refusal("unauthorized", "nobody is signed in"):
        covey.connect(server.url, nobody).status("t")
    with refusal("callback", "ZeroDivisionError"):
        train(covey.connect(server.url, lambda: 1 / 0), {}, moves(0), max_wait=0.2)


def test_each_client_trusts_its_own_authority(serve, tmp_path):
    def certificate(name):
        files = tmp_path / f"{name}.pem", tmp_path / f"{name}.key"
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=t"
        extensions = (
            "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
        )
        command = [
            *command.split(),
            *extensions.split(),
            "-out",
            files[0],
            "-keyout",
            files[1],
        ]
        subprocess.run(command, check=True, capture_output=True)
        return files

    (own, key), (other, _) = certificate("own"), certificate("other")
    server = serve(write_task(tmp_path), "--tls-cert", own, "--tls-key", key)
    with refusal("network", "certificate"):
        train(covey.connect(server.url, ca_cert=other), {}, moves(0), max_wait=1)
    assert covey.connect(server.url, ca_cert=own).load("t", {}) == 0
    with refusal("invalid-options", "no certificate"):
        covey.connect(server.url, ca_cert=key)


def test_a_wrong_argument_is_named(serve, tmp_path):
    url = serve(write_task(tmp_path)).url
    client = covey.connect(url)
    for call, name in [
        (lambda: covey.Policy(allow_exact="false"), "allow_exact"),
        (lambda: covey.Policy(max_epsilon=float("nan")), "max_epsilon"),
        (lambda: covey.Policy(min_clients=1), "min_clients"),
        (lambda: covey.Policy(min_collusion=1), "min_collusion"),
        (lambda: covey.connect(url, policy=covey.Policy(max_delta=1e-6)), "max_delta"),
        (lambda: covey.connect(url, policy={"allow_exact": True}), "policy"),
        (lambda: covey.connect(url, helper=[]), "helper"),
        (lambda: covey.connect(url, helper="key"), "helper"),
        (lambda: covey.connect(url, token=b"secret"), "token"),
        (lambda: covey.connect(url.removeprefix("http://")), "URL"),
        (lambda: client.status(".."), "task"),
        (lambda: client.load("t", {}, version=-1), "version"),
        (lambda: client.load("t", [np.zeros(2)]), "model"),
        (lambda: train(client, {}, moves(0), 0), "rounds"),
        (lambda: train(client, {}, moves(0), max_wait="1m"), "max_wait"),
        (lambda: train(client, {}, None), "fit"),
    ]:
        with refusal("invalid-options", name):
            call()
    with refusal("unknown-task", "other"):
        client.status("other")


def test_a_task_with_tables_is_refused(serve):
    client = covey.connect(
        serve(Path(__file__).parents[2] / "examples/movielens/task.toml").url
    )
    with refusal("policy", "Python has no tables"):
        client.train("movielens", {}, moves(0), progress=False)
    with refusal("invalid-model", "embedding tables"):
        client.load("movielens", {})
