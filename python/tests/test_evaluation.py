"""`client.evaluate`, against PyTorch's own arithmetic and beside the engine's clients."""

import json
import re
import subprocess
import sys
from pathlib import Path

import covey
import numpy as np
import onnx
import pytest
import torch
from federation import PATIENCE, START, results, shown, start, write_task
from safetensors.numpy import save_file
from torch import nn
from torch.nn import functional as F

TWO = "[round]\nclients = 2\n[evaluate]\npublic = true\nshare = 1\n"
FAINT = "noise_multiplier = 0.001\nmax_participations = 1\n"
SUMS = {
    "cohorts": "",
    "noised cohorts": f"max_examples = 40\n[privacy]\n{FAINT}",
    "helper": '[helper]\n[privacy]\nmechanism = "none"\n',
    "noised helper": f"max_examples = 40\n[helper]\n[privacy]\n{FAINT}",
}


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def classes(count, *shape):
    return torch.randint(count, shape, generator=torch.Generator().manual_seed(count))


def linear():
    model = nn.Linear(3, 2)
    model.load_state_dict({name: torch.tensor(array) for name, array in START.items()})
    return model


def connect(server):
    return covey.connect(server.url, policy=covey.Policy(min_clients=2))


def evaluate(server, predict, model=None, task="t", **options):
    model = {} if model is None else model
    options = {"max_wait": PATIENCE, "progress": False} | options
    return start(connect(server).evaluate, task, model, predict, **options)


def area(scores, labels):
    """The share of the pairs of a yes and a no that are in order."""
    return (scores[labels == 1, None] > scores[labels == 0]).double().mean().item()


@pytest.mark.parametrize("sums", SUMS)
def test_the_figures_are_pytorchs(serve, tmp_path, sums):
    server = serve(write_task(tmp_path, TWO + SUMS[sums]))
    x, y = random(50, 3), classes(2, 50)

    def batches(model):
        for inputs, labels in zip(x[:30].split(8), y[:30].split(8), strict=True):
            yield model(inputs), labels

    def arrays(model):
        return x[30:].numpy() @ model["weight"].T + model["bias"], y[30:].tolist()

    for call in evaluate(server, batches, nn.Linear(3, 2)), evaluate(server, arrays):
        assert call.result(PATIENCE) == covey.EvaluateResult(True, "done", 0)

    found, logits = results("evaluations", server), linear()(x).detach()
    # Noise moves a count by a deviation of about 0.1, and a mean by 0.003.
    counts, means = (1.5, 0.04) if "noised" in sums else (1e-6, 1e-6)
    confusion = torch.bincount(2 * y + logits.argmax(1), minlength=4).reshape(2, 2)
    assert (found["clients"], found["examples"]) == (2, pytest.approx(50, abs=counts))
    np.testing.assert_allclose(found["confusion"], confusion, rtol=0, atol=counts)
    assert found["loss"] == pytest.approx(F.cross_entropy(logits, y).item(), abs=means)
    assert found["accuracy"] == pytest.approx(confusion.trace().item() / 50, abs=means)
    if "noised" not in sums:
        assert (
            abs(found["auc"] - area(logits[:, 1] - logits[:, 0], y))
            <= found["auc_error"] + 1e-9
        )
        assert found["auc_error"] < 0.01


@pytest.mark.parametrize("ending", ["Softmax", "LogSoftmax"])
def test_a_module_and_the_engine_count_alike(serve, tmp_path, ending):
    task = write_task(tmp_path, TWO)
    file = onnx.load(tmp_path / "linear.onnx")
    file.graph.node[0].output[0] = "logits"
    file.graph.node.append(onnx.helper.make_node(ending, ["logits"], ["y"], axis=1))
    onnx.save(file, tmp_path / "linear.onnx")
    server, x, y = serve(task), random(40, 3), classes(2, 40)
    rows = [
        f"{a},{b},{c},{label}"
        for (a, b, c), label in zip(x.tolist(), y.tolist(), strict=True)
    ]
    (tmp_path / "rows.csv").write_text("\n".join(["a,b,c,label", *rows]))

    command = [sys.executable, "-m", "covey", "join", server.url, "t", "--evaluate"]
    command += ["--data", tmp_path / "rows.csv", "--min-clients", "2"]
    join = start(subprocess.run, command, check=True, timeout=PATIENCE)
    last = getattr(nn, ending)(dim=1)
    call = evaluate(server, lambda model: (last(model(x)), y), nn.Linear(3, 2))
    assert call.result(PATIENCE).counted and join.result(PATIENCE)

    found, logits = results("evaluations", server), linear()(x).detach()
    confusion = torch.bincount(2 * y + logits.argmax(1), minlength=4).reshape(2, 2)
    assert found["confusion"] == (2 * confusion).tolist()
    assert found["loss"] == pytest.approx(F.cross_entropy(logits, y).item(), abs=1e-6)
    assert (
        abs(found["auc"] - area(logits[:, 1] - logits[:, 0], y))
        <= found["auc_error"] + 1e-9
    )


def test_the_guides_block_runs_in_eval_mode_and_modes_come_back(serve, tmp_path):
    task = write_task(tmp_path, TWO)
    task.write_text(task.read_text().replace('"t"', '"penguins"'))
    server, model, seen = serve(task), nn.Linear(3, 2), []
    model.fixed, model.dropout = nn.Dropout().eval(), nn.Dropout()
    model.register_forward_hook(
        lambda *_: seen.append((model.dropout.training, torch.is_grad_enabled()))
    )
    other = evaluate(server, lambda _: (random(4, 2), classes(2, 4)), task="penguins")
    guide = (Path(__file__).parents[2] / "docs/evaluation.md").read_text()
    names = {"client": connect(server), "model": model}
    names["held_out"] = [(random(5, 3), classes(2, 5))] * 2
    start(exec, re.search("```python\n(.*?)```", guide, re.DOTALL)[1], names).result(
        PATIENCE
    )

    assert names["result"].counted and other.result(PATIENCE).counted
    assert seen == [(False, False)] * 2
    assert [each.training for each in model.modules()] == [True, False, True]
    again = names["client"].evaluate("penguins", model, pytest.fail, progress=False)
    assert again == covey.EvaluateResult(False, "already-evaluated", 0)


def test_under_noise_a_failure_is_raised_only_after_the_upload(serve, tmp_path):
    server = serve(write_task(tmp_path, TWO.replace("2", "4") + SUMS["noised cohorts"]))
    y = classes(2, 40)
    calls = [
        evaluate(server, predict)
        for predict in (
            lambda _: (random(40, 2), y),
            lambda _: (random(40, 2), y + 5),
            lambda _: (random(40, 2) * np.nan, y),
            lambda _: 1 / 0,
        )
    ]
    assert calls[0].result(PATIENCE).counted
    assert [call.exception(PATIENCE).code for call in calls[1:3]] == [
        "invalid-data",
        "diverged",
    ]
    assert isinstance(calls[3].exception(PATIENCE), ZeroDivisionError)
    found = results("evaluations", server)
    assert (found["clients"], found["examples"]) == (4, pytest.approx(40, abs=2))


def without_graph(folder, name, loss, listed=None):
    save_file(START, folder / "model.safetensors")
    data = f"[data]\nclasses = {json.dumps(list('abcde'[:listed]))}\n" if listed else ""
    text = f'name = "{name}"\nmodel = "model.safetensors"\n{data}[train]\nloss = {loss}\n{TWO}'
    (folder / f"{name}.toml").write_text(text)
    return folder / f"{name}.toml"


def right(scores, labels):
    return (scores == labels).double().mean()


def test_each_loss_and_shape_in_a_task_with_no_graph(serve, tmp_path):
    x, y, weights = random(12, 5), classes(5, 12), random(12).abs()
    maps, pixels = random(3, 5, 4, 2), classes(5, 3, 4, 2)
    words, tokens = random(3, 7, 150), classes(150, 3, 7)
    tokens[:, 5:] = -100
    scores, yes = random(12, 1), classes(2, 12)
    entropy, accuracy = F.cross_entropy(x, y), right(x.argmax(1), y)
    binary = F.binary_cross_entropy_with_logits(scores[:, 0], yes.float())
    said = right(scores[:, 0] > 0, yes)
    entropies = F.cross_entropy(x, y, reduction="none")
    half = x.bfloat16()
    ENTROPY, BINARY, OWN = (
        '"cross-entropy"',
        '"binary-cross-entropy"',
        '{ output = "loss" }',
    )
    # The loss, the classes listed, a batch, `probabilities`, and the expected loss and accuracy.
    cases = [
        (ENTROPY, 5, [x, y[:, None]], None, entropy, accuracy),
        (ENTROPY, 5, (x.softmax(1), y), True, entropy, accuracy),
        (ENTROPY, 5, (half, y), None, F.cross_entropy(half.float(), y), right(half.argmax(1), y)),
        (
            *(ENTROPY, 5, (x, y, weights), None),
            entropies @ weights / weights.sum(),
            (x.argmax(1) == y).float() @ weights / weights.sum(),
        ),
        (ENTROPY, 5, (maps, pixels), None, F.cross_entropy(maps, pixels), right(maps.argmax(1), pixels)),
        (
            *(ENTROPY, None, (words, tokens), None),
            F.cross_entropy(words.transpose(1, 2), tokens),
            right(words.argmax(2)[:, :5], tokens[:, :5]),
        ),
        (ENTROPY, None, [covey.Scored(1, 4.0, 1), covey.Scored(3, torch.tensor(2.0), 0)], None, 2.5, 0.25),
        (BINARY, 2, (scores, yes.bool()), None, binary, said),
        (BINARY, None, (scores.sigmoid(), yes), True, binary, said),
        ('"hinge"', 5, (x, y), None, F.multi_margin_loss(x, y), accuracy),
        ('"hinge"', 2, (scores, 2 * yes - 1), None, (1 - scores[:, 0] * (2 * yes - 1)).relu().mean(), said),
        ('"mse"', None, (x.T, x.flip(0).T), None, F.mse_loss(x, x.flip(0)), None),
        ('"mae"', None, (scores, y), None, F.l1_loss(scores[:, 0], y.float()), None),
        ('"mse"', None, covey.Scored(7, 1.5), None, 1.5, None),
        (OWN, None, (entropies, None), None, entropy, None),
        (OWN, None, [(entropies[:2].mean(), y[:2]), (entropies[2:].mean(), y[2:])], None, entropy, None),
    ]  # fmt: skip
    server = serve(
        *(without_graph(tmp_path, at, *case[:2]) for at, case in enumerate(cases))
    )
    calls = [
        evaluate(
            server, lambda _, batch=case[2]: batch, task=str(at), probabilities=case[3]
        )
        for at, case in [*enumerate(cases)] * 2
    ]
    assert all(call.result(PATIENCE).counted for call in calls)
    for at, (_, listed, _, _, loss, accuracy) in enumerate(cases):
        found = results("evaluations", server, str(at))
        assert found["loss"] == pytest.approx(float(loss), rel=1e-5), at
        expected = (
            None if accuracy is None else pytest.approx(float(accuracy), abs=1e-5)
        )
        assert found.get("accuracy") == expected, at
        assert len(found.get("confusion") or []) == (listed or 0), at


def test_what_would_falsify_a_figure_is_refused_before_any_upload(serve, tmp_path):
    tasks = {
        "t": ('"cross-entropy"', 5),
        "open": ('"cross-entropy"',),
        "mse": ('"mse"',),
    }
    tasks["binary"] = ('"binary-cross-entropy"',)
    server = serve(
        *(without_graph(tmp_path, name, *task) for name, task in tasks.items())
    )
    x, y, model = random(6, 5), classes(5, 6), nn.Linear(3, 2)
    for task, batch, expected in [
        ("t", (x[:, :4], y % 4), "for 4 classes, and the task has 5"),
        ("t", (x, y[:5]), r"shape \[6, 5\] and the labels \[5\]"),
        ("t", (x, F.one_hot(y, 5)), "a label is the index of its class"),
        (
            "t",
            [(x, y), (x, y + 0.5)],
            "the label of row 6 is .*a whole number from 0 to 4",
        ),
        ("t", (x, list("abcdea")), "a class is given by its index"),
        ("t", (x, None), "needs labels"),
        ("t", (x, y, -torch.ones(6)), "the weight of row 0 is -1"),
        ("t", (x, y, torch.ones(2)), "6 rows but 2 weights"),
        ("t", (x, torch.full_like(y, -100)), "not ignored"),
        ("t", (random(2, 5, 5), classes(5, 2, 5)), "the second axis or the last"),
        ("t", (x.softmax(1), y), "probabilities=True"),
        ("t", ({"logits": x}, y), "the outputs must be a tensor"),
        ("t", x, "gave a Tensor"),
        ("t", None, "gave a NoneType"),
        ("t", [], "no rows"),
        ("t", covey.Scored(6, 1.0, 0.5), "confusion matrix"),
        ("open", covey.Scored(6, 1.0), "need an accuracy"),
        ("open", covey.Scored(6, 1.0, 85), "from 0 to 1"),
        ("open", covey.Scored(0.7, 6, 0.5), "`examples` must be a whole number"),
        ("mse", (x, y), "a label for each output"),
        ("binary", (x[:, 0].sigmoid(), y > 2), "probabilities=True"),
    ]:
        error = evaluate(server, lambda _, batch=batch: batch, model, task).exception(
            PATIENCE
        )
        assert error.code == "invalid-data" and re.search(expected, str(error)), error
    error = evaluate(server, lambda _: (x, y), probabilities=True).exception(PATIENCE)
    assert "probabilities=False" in str(error)
    assert model.training and not shown(server).get("evaluations")
