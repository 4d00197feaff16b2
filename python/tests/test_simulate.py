"""`covey.simulate` and the command under it, against PyTorch and plain arithmetic."""

import copy
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import covey
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch
from covey._command import COMMAND
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

# One step on all of a client's rows does not depend on their order.
FULL_BATCH = {"round.clients": 3, "train.batch_size": 1000, "train.learning_rate": 0.3}

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def simulate(task, data, **options):
    options["set"] = FULL_BATCH | options.get("set", {})
    return covey.simulate(task, data, **{"rounds": 1, "progress": False} | options)


def exported(folder, model, inputs, loss="cross-entropy", names=("input",)):
    """The older exporter takes a tenth of the time."""
    torch.onnx.export(
        model,
        inputs,
        folder / "model.onnx",
        dynamo=False,
        input_names=list(names),
        dynamic_axes={name: {0: "batch"} for name in names},
        do_constant_folding=False,
    )
    (folder / "task.toml").write_text(
        f"name = 't'\nmodel = 'model.onnx'\n[train]\nloss = '{loss}'"
    )
    return folder


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 3))
    return exported(
        tmp_path_factory.mktemp("classifier"), model, (torch.zeros(2, 4),)
    ), model


def examples(rows, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, 4, generator=generator)
    return x, (x[:, :3] + torch.randn(rows, 3, generator=generator)).argmax(1)


def fedavg(model, shares, rounds, loss=functional.cross_entropy, epochs=1, local=()):
    """McMahan et al. 2017. Each client keeps its own tensors of those named in `local`."""
    state, total = copy.deepcopy(model.state_dict()), sum(len(y) for _, y in shares)
    kept = [{} for _ in shares]
    for _ in range(rounds):
        mean = dict.fromkeys(state.keys() - set(local), 0)
        for (x, y), own in zip(shares, kept, strict=True):
            client = copy.deepcopy(model)
            client.load_state_dict(state | own)
            optimizer = torch.optim.SGD(client.parameters(), lr=0.3)
            for _ in range(epochs):
                optimizer.zero_grad()
                loss(client(**x) if isinstance(x, dict) else client(x), y).backward()
                optimizer.step()
            trained = client.state_dict()
            own |= {name: trained[name] for name in local}
            mean = {
                name: sum_ + trained[name] * len(y) / total
                for name, sum_ in mean.items()
            }
        state |= mean
    return state


def assert_same(state, expected):
    torch.testing.assert_close(state, dict(expected), atol=2e-5, rtol=0)


def exact_auc(scores, is_positive):
    """The share of pairs in the right order, as Mann and Whitney count them."""
    gaps = scores[is_positive][:, None] - scores[~is_positive][None, :]
    return ((gaps.sign() + 1) / 2).double().mean().item()


def outputs(model, run, x):
    model = copy.deepcopy(model)
    model.load_state_dict(run.state_dict)
    return model(x).detach().double()


@pytest.mark.parametrize(
    "settings",
    [{}, {"helper": {}, "privacy.mechanism": "none"}, {"round.mode": "async"}],
    ids=["cohort", "helper", "async"],
)
def test_it_trains_as_fedavg_does_and_scores_as_pytorch_does(classifier, settings):
    folder, model = classifier
    shares, (x, y) = [examples(20 + 7 * at, at) for at in range(7)], examples(300, 9)
    seen, settings = [], settings | {"train.epochs": 2, "round.clients": 7}
    run = simulate(
        folder, shares, test_data=(x, y), rounds=3, set=settings, on_round=seen.append
    )
    assert_same(run.state_dict, fedavg(model, shares, 3, epochs=2))

    table, logits = pd.DataFrame(run.records), outputs(model, run, x)
    assert seen == run.records
    assert table["round"].tolist() == [1, 2, 3] and (table.examples == 287).all()
    assert not table.map(lambda cell: isinstance(cell, dict | list)).any(axis=None)
    last = run.records[-1]
    assert last["test_loss"] == pytest.approx(
        functional.cross_entropy(logits, y).item(), abs=1e-6
    )
    assert last["test_accuracy"] == (logits.argmax(1) == y).double().mean()
    auc = np.mean(
        [exact_auc(logits.softmax(1)[:, each], y == each) for each in range(3)]
    )
    assert abs(last["test_auc"] - auc) <= last["test_auc_error"] + 1e-9 < 1e-3


def test_each_client_keeps_its_local_parameters(classifier):
    folder, model = classifier
    shares, local = [examples(30, at) for at in range(5)], ["2.weight", "2.bias"]
    settings = {"train.local": local, "round.clients": 5}
    with pytest.warns(UserWarning, match="the test set is nobody's"):
        run = simulate(folder, shares, test_data=examples(9), rounds=3, set=settings)
    assert_same(run.state_dict, fedavg(model, shares, 3, local=local))


def test_large_local_parameters_last_in_files(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(4, 1200), nn.Linear(1200, 1200, bias=False), nn.Linear(1200, 3)
    )
    shares, files = [examples(2, at) for at in range(3)], []
    with pytest.warns(UserWarning, match="the test set is nobody's"):
        run = simulate(
            exported(tmp_path, model, (torch.zeros(2, 4),)),
            shares,
            test_data=examples(2),
            rounds=2,
            set={"train.local": ["1.weight"]},
            on_round=lambda _: files.extend(tmp_path.glob(".*/clients/*/*.local")),
        )
    expected = fedavg(model, shares, 2, local=["1.weight"])
    torch.testing.assert_close(run.state_dict, dict(expected), atol=1e-3, rtol=1e-3)
    assert len(set(files)) == 3


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.pixels = nn.Embedding(50, 2), nn.Conv2d(3, 2, 3)
        self.out = nn.Linear(2, 1)

    def forward(self, tokens, image):
        return self.out(self.words(tokens).mean(1) + self.pixels(image).mean((2, 3)))


def test_named_inputs_take_tokens_and_images_and_a_single_score_has_an_auc(tmp_path):
    torch.manual_seed(1)
    x = {"tokens": torch.randint(50, (90, 5)), "image": torch.rand(90, 3, 4, 6)}
    model, y = Tagger(), torch.rand(90) < 0.4
    exported(tmp_path, model, tuple(x.values()), "binary-cross-entropy", x)
    data = {**x, "labels": y, "user": ["ann", "bo", "cy"] * 30}
    data["tokens"] = x["tokens"].numpy().astype(">i2")
    run = simulate(tmp_path, data, test_data=(x, y), partition="column:user")

    def loss(logits, y):
        return functional.binary_cross_entropy_with_logits(logits[:, 0], y.float())

    shares = [
        ({name: each[at::3] for name, each in x.items()}, y[at::3]) for at in range(3)
    ]
    assert_same(run.state_dict, fedavg(model, shares, 1, loss))
    model.load_state_dict(run.state_dict)
    logits, (record,) = model(**x).detach(), run.records
    assert record["test_loss"] == pytest.approx(loss(logits, y).item(), abs=1e-6)
    assert record["test_auc"] == pytest.approx(exact_auc(logits[:, 0], y), abs=1e-3)

    last = x | {"image": x["image"].permute(0, 2, 3, 1)}
    for wrong, message in [
        (
            last,
            r'"image" has the shape \[90, 4, 6, 3\], and the model needs \[90, 3, 4, 6\]',
        ),
        (x | {"tokens": x["tokens"] + 50}, r'"tokens" .* row 0'),
        (x["image"], r'no array for the input "tokens"'),
    ]:
        with pytest.raises(covey.CoveyError, match=message):
            simulate(tmp_path, (wrong, y), clients=3)


def test_a_regression_has_no_auc_and_nor_has_a_test_set_of_one_class(
    tmp_path, classifier
):
    model, (x, y) = nn.Linear(4, 1), examples(60)
    exported(tmp_path, model, (x,), "mse")
    run = simulate(
        tmp_path, TensorDataset(x, x.sum(1)), test_data=(x, x.sum(1)), clients=3
    )
    errors, (record,) = outputs(model, run, x)[:, 0] - x.sum(1), run.records
    assert record["test_loss"] == pytest.approx(errors.square().mean().item(), rel=1e-5)
    assert record["test_mae"] == pytest.approx(errors.abs().mean().item(), rel=1e-5)
    assert record["test_accuracy"] is None and "test_auc" not in record
    (record,) = simulate(classifier[0], (x, y), test_data=(x, 0 * y), clients=3).records
    assert record["test_loss"] > 0 and "test_auc" not in record


def test_scores_count_each_row_by_its_weight(classifier):
    (folder, model), (x, y) = classifier, examples(60)
    weights = torch.arange(60) % 3 * 1e-12
    run = simulate(
        folder, (x, y), test_data={"x": x, "y": y, "weights": weights}, clients=3
    )
    losses = functional.cross_entropy(outputs(model, run, x), y, reduction="none")
    assert run.records[0]["test_loss"] == pytest.approx(
        np.average(losses, weights=weights)
    )


def test_a_frame_gives_what_its_csv_file_does(classifier, tmp_path):
    (folder, model), rng = classifier, np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "user": ["Zoë", 'the "b",\nteam', "c"] * 20,
            "size": 1e6 + rng.normal(size=60),
            "count": pd.array([1, None, 3, 2] * 15, dtype="Int64"),
            "kind": pd.Categorical(rng.choice(["é", "b"], 60)),
            "label": rng.choice(["no", "maybe", "yes"], 60),
        },
        index=range(100, 160),
    )
    data = {"features": ["size", "count", "kind"], "classes": ["no", "maybe", "yes"]}
    data |= {"categories": {"kind": ["é", "b"]}, "offset": [-1e6, 0], "fill": 0}
    # The task's dialect is that of the file, and must not be applied to the frame.
    data |= {"delimiter": ";", "decimal": ",", "encoding": "windows-1252"}
    file = tmp_path / "rows.csv"
    frame.to_csv(file, sep=";", decimal=",", encoding="cp1252", index=False)

    columns = [
        frame["size"] - 1e6,
        frame["count"].fillna(0),
        frame.kind == "é",
        frame.kind == "b",
    ]
    x = torch.tensor(np.column_stack([each.astype("float32") for each in columns]))
    y = torch.tensor(frame.label.map(data["classes"].index).to_numpy())
    expected = fedavg(model, [(x[at::3], y[at::3]) for at in range(3)], 1, epochs=2)
    options = {"partition": "column:user", "set": {"data": data, "train.epochs": 2}}
    for train, test in [(frame, file), (file, frame)]:
        with pytest.warns(UserWarning, match="filled 15 missing cells"):
            assert_same(
                simulate(folder, train, test_data=test, **options).state_dict, expected
            )


def test_keys_of_64_bits_reach_the_same_rows_from_arrays_as_from_a_frame(tmp_path):
    model = Path(__file__).parents[2] / "tests/tables/pairs.onnx"
    (tmp_path / "task.toml").write_text(f"name = 't'\nmodel = {json.dumps(str(model))}")
    inputs = {"item": {"features": ["item"]}, "seen": {"features": ["a", "b"]}}
    settings = {"tables": {"items": {}, "bias.weight": {}}, "data.inputs": inputs}
    settings |= {"train.loss": "mse", "train.learning_rate": 0.05}
    # As floats, these would all be one key.
    item, y = 2**62 + np.arange(48) % 8, np.arange(48) % 8 / 8
    frame = pd.DataFrame({"item": item, "a": 1, "b": 2, "label": y})
    arrays = {"item": item, "seen": frame[["a", "b"]]}, y
    first, second = (
        simulate(tmp_path, data, clients=3, rounds=2, set=settings).records[-1]
        for data in (arrays, frame)
    )
    assert first["tables.items.rows"] == second["tables.items.rows"] == 10
    assert first["test_loss"] == pytest.approx(second["test_loss"], rel=1e-4)


def frame_of(x, y):
    return pd.DataFrame(x.numpy(), columns=list("abcd")).assign(label=y.numpy())


def test_a_list_has_a_frame_for_each_client(classifier):
    (folder, model), shares = classifier, [examples(10 + at, at) for at in range(3)]
    frames = [frame_of(*share) for share in shares]
    frames[1] = frames[1][list("dcba") + ["label"]]
    run = simulate(folder, frames, test_data=frames, set={"train.epochs": 2})
    assert_same(run.state_dict, fedavg(model, shares, 1, epochs=2))


X, Y = examples(30)
WITH_NAN = X.index_put((torch.tensor(7), torch.tensor(2)), torch.tensor(torch.nan))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((WITH_NAN, Y), 'data: .*"input" has NaN or infinity in row 7.$'),
        ([(X, Y), (WITH_NAN, Y), (X, Y)], r"NaN or infinity in row 7 of data\[1\]"),
        (frame_of(WITH_NAN, Y), r'data.iloc\[7\], column "c": an empty cell'),
        ((X[:, :3], Y), r'"x" has the shape \[30, 3\], and the model needs \[30, 4\]'),
        ((X, Y + 3), "the label of row 0 is"),
        (
            (X, functional.one_hot(Y)),
            r'"y" has the shape \[30, 3\], and the model needs \[30\]',
        ),
        ((X, Y[:5]), "differ in their numbers of rows: {'x': 30, 'y': 5}"),
        ((X, ["a"] * 30), '"y" of data holds <U1'),
        ({"x": X}, "the loss needs labels"),
        ([(X, Y), (X[:, :2], Y), (X, Y)], r"data\[1\] has rows with the shapes"),
        (X, "must be a path, a DataFrame"),
        ("absent.csv", "absent.csv: No such file"),
    ],
)
def test_wrong_data_is_named(classifier, data, message):
    with pytest.raises(covey.CoveyError, match=message) as raised:
        simulate(classifier[0], data, clients=3)
    assert raised.value.code == "invalid-data"


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        ({"set": {"train.learning_rat": 1}}, "invalid-options", "train.learning_rate"),
        ({"set": {"train.max_step": None}}, "invalid-options", "train.max_steps"),
        ({"set": {"model": __file__}}, "invalid-model", "test_simulate.py"),
        (
            {"set": {"train.learning_rate": 1e38, "train.epochs": 9}},
            "diverged",
            "round 1",
        ),
        (
            {"partition": "shards:0"},
            "invalid-options",
            "^invalid value 'shards:0'.*column:NAME$",
        ),
        (
            {"output": "absent/model.onnx"},
            "invalid-options",
            "cannot write absent/model.onnx",
        ),
        (
            {"output": "model.pt"},
            "invalid-options",
            "must end in .onnx or .safetensors",
        ),
    ],
)
def test_a_failure_has_the_commands_message_and_a_code(
    classifier, options, code, message
):
    with pytest.raises(covey.CoveyError, match=message) as raised:
        simulate(classifier[0], (X, Y), clients=3, on_round=pytest.fail, **options)
    assert raised.value.code == code


def test_a_call_without_rounds_ends_and_ignores_the_environment(
    classifier, monkeypatch, capsys
):
    monkeypatch.setenv("COVEY_ROUNDS", "2")
    monkeypatch.setenv("COVEY_DROPOUT", "0.9")
    with pytest.warns(UserWarning, match="gives `rounds`, so this runs 10"):
        run = simulate(classifier[0], (X, Y), clients=3, rounds=None, progress=True)
    assert len(run.records) == 10
    assert "10/10" in capsys.readouterr().err


def test_set_equals_editing_the_file_and_the_output_is_the_last_version(
    classifier, tmp_path
):
    (folder, model), arrays = classifier, {"x": X.double().numpy(), "y": Y.numpy()}
    safetensors.numpy.save_file(arrays, tmp_path / "rows.safetensors")
    (tmp_path / "start.onnx").write_bytes((folder / "model.onnx").read_bytes())
    (tmp_path / "tasks").mkdir()
    written = "name = 't'\nmodel = 'absent.onnx'\nrounds = 50\n[round]\nclients = 0\n"
    written += "[schedule]\ndecay = 'linear'\nfactor = 0\n[train]\nmax_steps = 1\n"
    edited = "name = 't'\nmodel = '../start.onnx'\nrounds = 3\n[round]\nclients = 3\n"
    edited += "[schedule]\ndecay = 'linear'\nfactor = 0\n"
    edited += "[train]\nbatch_size = 2\nfreeze = ['0.*']\noptimizer = 'momentum'"
    changes = (
        "model=start.onnx rounds=3 round.clients=3 train.max_steps= train.batch_size=2"
    )
    changes += " train.freeze=['0.*'] train.optimizer=momentum privacy.epsilon="

    def run(text, *flags):
        (tmp_path / "tasks/task.toml").write_text(text)
        words = [
            "simulate",
            "tasks/task.toml",
            "--data",
            "rows.safetensors",
            "--clients",
            "3",
        ]
        printed = subprocess.check_output(
            [*COMMAND, *words, *flags], cwd=tmp_path, timeout=60
        )
        return [json.loads(line)["test_loss"] for line in printed.splitlines()]

    losses = run(edited, "-o", "edited.safetensors")
    flags = [f"--set={each}" for each in changes.split()]
    assert len(losses) == 3
    assert run(written, *flags, "-o", "trained.onnx") == pytest.approx(losses, abs=1e-5)
    state = safetensors.numpy.load_file(tmp_path / "edited.safetensors")
    assert (state["0.weight"] == model[0].weight.detach().numpy()).all()
    assert (state["2.weight"] != model[2].weight.detach().numpy()).all()
    # A run from the ONNX file that barely moves ends where the other did.
    settings = {"model": tmp_path / "trained.onnx", "train.learning_rate": 1e-9}
    again = simulate(folder, (X, Y), clients=3, set=settings)
    assert_same(
        again.state_dict, {name: torch.tensor(each) for name, each in state.items()}
    )


def test_an_interrupt_writes_the_output_and_leaves_nothing_else(
    classifier, tmp_path, monkeypatch
):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (folder, model), output = classifier, tmp_path / "last.safetensors"
    with pytest.raises(KeyboardInterrupt):
        options = {"clients": 3, "rounds": 10**6, "output": output}
        simulate(
            folder,
            (X, Y),
            on_round=lambda _: signal.raise_signal(signal.SIGINT),
            **options,
        )
    assert list(tmp_path.iterdir()) == [output]
    assert safetensors.numpy.load_file(output).keys() == model.state_dict().keys()


def test_ctrl_c_has_the_command_write_the_version_that_it_printed_last(
    classifier, tmp_path
):
    (folder, model), rows = classifier, tmp_path / "rows.csv"
    frame_of(X, Y).to_csv(rows, index=False)
    flags = [
        "--data",
        rows,
        "--test-data",
        rows,
        "--clients",
        "10",
        "-o",
        "last.safetensors",
    ]
    command = [*COMMAND, "simulate", folder / "task.toml", *flags]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        first = process.stdout.readline()
        process.send_signal(signal.SIGINT)
        last = json.loads([first, *process.stdout][-1])
    assert process.returncode == 0
    state = safetensors.numpy.load_file(tmp_path / "last.safetensors")
    run = covey.Run([], {name: torch.tensor(each) for name, each in state.items()})
    loss = functional.cross_entropy(outputs(model, run, X), Y).item()
    assert last["test_loss"] == pytest.approx(loss, abs=1e-6)


WITHOUT_TORCH = """
import sys
sys.modules["torch"] = sys.modules["pandas"] = None
import covey, numpy as np
data = np.zeros((30, 4)), np.zeros(30)
run = covey.simulate(sys.argv[1], data, clients=10, rounds=1)
print(type(run.state_dict["0.bias"]).__name__, flush=True)
covey.simulate(sys.argv[1], data, clients=10, rounds=10**6, on_round=lambda _: input("waits\\n"))
"""


def test_it_runs_without_pytorch_and_ends_with_a_parent_that_is_killed(
    classifier, tmp_path
):
    with subprocess.Popen(
        [sys.executable, "-u", "-c", WITHOUT_TORCH, classifier[0]],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(tmp_path)},
    ) as parent:
        printed = [parent.stdout.readline() for _ in range(2)]
        had_folder = any(tmp_path.iterdir())
        parent.kill()
    assert printed == [b"ndarray\n", b"waits\n"] and had_folder
    # Removing its folder is the last that the child does.
    for _ in range(600):
        if not any(tmp_path.iterdir()):
            return
        time.sleep(0.1)
    pytest.fail("the child's folder is still there")
