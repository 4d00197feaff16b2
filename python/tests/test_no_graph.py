"""Tasks whose model is a safetensors file, from the export to the pulled weights."""

import copy
import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import covey
import numpy as np
import pytest
import safetensors.numpy
import torch
from federation import THREE, shown, together
from safetensors import safe_open
from safetensors.torch import load_file, save_file, save_model
from torch import nn
from torch.testing import assert_close

GUIDE = Path(__file__).parents[2] / "docs" / "organizations.md"
INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.uint16, torch.int16]
INTEGERS += [torch.uint32, torch.int32, torch.uint64, torch.int64]


def command(*args, server=None, fails=False):
    """Gives the JSON that the command prints, or its error."""
    line = [sys.executable, "-m", "covey", *map(str, args), *["--json"] * (not fails)]
    environment = dict(os.environ)
    if server:
        environment |= {"COVEY_SERVER": server.url, "COVEY_ADMIN_TOKEN": server.token}
    done = subprocess.run(
        line, check=False, capture_output=True, text=True, env=environment, timeout=60
    )
    assert (done.returncode != 0) == fails, done.stderr
    return done.stderr if fails else json.loads(done.stdout.splitlines()[-1])


def write_task(folder, settings=THREE, model="model.safetensors"):
    (folder / "task.toml").write_text(f'name = "t"\nmodel = "{model}"\n{settings}')
    return folder / "task.toml"


def pull(server, folder, *flags):
    command(
        "model", "pull", "t", "-o", folder / "out.safetensors", *flags, server=server
    )
    return {
        name: one.clone() for name, one in load_file(folder / "out.safetensors").items()
    }


def roles(task):
    found = command("check", task)
    kinds = ["trained", "statistics", "frozen", "local"]
    return {kind: [one["name"] for one in found[kind]] for kind in kinds if found[kind]}


class Solver(nn.Module):
    """Iterates until it settles, in NumPy's judgement, which ONNX cannot hold."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(4, 6).requires_grad_(False)
        self.norm = nn.BatchNorm1d(6)
        self.step = nn.Linear(6, 6)
        self.again = nn.Linear(6, 6)
        self.again.weight = self.step.weight
        self.head = nn.Linear(6, 3)
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.register_buffer("average", torch.zeros(6))
        self.register_buffer("mask", torch.tensor([0, 0, -torch.inf]))
        self.register_buffer("ids", torch.tensor([2**62 + 1, -5]))

    def forward(self, x):
        x = self.norm(self.stem(x))
        self.average.lerp_(x.detach().abs().mean(0), 0.2)
        while np.linalg.norm(x.detach().numpy(), ord=np.inf) > 6:
            x = self.step(x).tanh()
        return self.head(self.again(self.step(x).tanh())) * self.scale + self.mask


def hospital(seed, rows, spread=1.0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, 4, generator=generator) * spread
    y = (x[:, 0] > 0).long()

    def fit(model, plan=None):
        # Neither the rate nor the steps are the task's.
        optimizer = torch.optim.Adam(model.parameters(), lr=0.05, eps=1e-3)
        for _ in range(5):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        return rows

    return fit


def fedavg(model, fits):
    copies = [copy.deepcopy(model) for _ in fits]
    counts = [fit(one) for fit, one in zip(fits, copies)]
    mean = model.state_dict()
    for name, tensor in mean.items():
        if tensor.is_floating_point():
            parts = (
                n * one.state_dict()[name].double() for n, one in zip(counts, copies)
            )
            mean[name] = sum(parts) / sum(counts)
    model.load_state_dict(mean)


@pytest.fixture
def solver(tmp_path):
    torch.manual_seed(0)
    model = Solver()
    covey.export(model, None, tmp_path)
    return model


@pytest.mark.parametrize(
    "settings",
    [THREE, THREE + '[helper]\n[privacy]\nmechanism = "none"'],
    ids=["cohorts", "helper"],
)
def test_rounds_are_fedavg_by_hand(solver, tmp_path, serve, settings):
    server = serve(write_task(tmp_path, settings))
    fits = [hospital(1, 8), hospital(2, 3000), hospital(3, 200, spread=300)]
    for version in (1, 2, 3):
        together(server, [Solver() for _ in fits], fits)
        fedavg(solver, fits)
        wait_for(server, version)
        pulled = Solver()
        pulled.load_state_dict(pull(server, tmp_path), strict=True)
        assert_close(pulled.state_dict(), solver.state_dict(), rtol=1e-4, atol=1e-4)
        assert torch.equal(pulled.ids, torch.tensor([2**62 + 1, -5]))
        solver = pulled


def wait_for(server, version):
    """A helper's clients leave before their round commits."""
    for _ in range(300):
        if shown(server)["version"] == version:
            return
        time.sleep(0.1)
    raise AssertionError(f"version {version} never came")


def test_no_update_is_taken_for_an_outlier(tmp_path, serve):
    covey.export({"w": np.zeros(50)}, None, tmp_path)
    server = serve(write_task(tmp_path))
    examples = [2_000_000, 1_000_000, 5]
    rounds = [[300, 1, 0.001], [20, -10, 30], [900, 1, -2]]
    calls = []

    def fit_of(place):
        def fit(model, plan):
            calls.append(plan.version)
            model["w"] += rounds[plan.version][place]
            return examples[place]

        return fit

    models = [{}, {}, {}]
    together(server, models, map(fit_of, range(3)), rounds=3)
    means = np.average(rounds, axis=1, weights=examples)
    np.testing.assert_allclose(models[0]["w"], sum(means), rtol=1e-5)
    assert sorted(calls) == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def test_statistics_are_averaged_whatever_the_optimizer_and_compression(
    solver, tmp_path, serve
):
    settings = (
        '[server]\noptimizer = "adam"\n[compression]\nkeep = 0.5\ndownload_bits = 16'
    )
    server = serve(write_task(tmp_path, THREE + settings))

    def fit_of(variance):
        def fit(model, plan):
            model.norm.running_var.fill_(variance)
            model.average.fill_(-variance)
            model.head.bias.data += 1
            return 10

        return fit

    together(
        server, [Solver() for _ in range(3)], map(fit_of, [1e-4, 2e-4, 6e-4]), rounds=2
    )
    state = pull(server, tmp_path)
    assert_close(state["norm.running_var"], torch.full([6], 3e-4), rtol=0, atol=2e-7)
    assert_close(state["average"], torch.full([6], -3e-4), rtol=0, atol=2e-7)


def test_noise_needs_the_buffers_set_aside_and_leaves_them_alone(
    solver, tmp_path, serve
):
    noise = "[privacy]\nclip_norm = 0.01\nnoise_multiplier = 0.005\nmax_participations = 1\n"
    task = write_task(tmp_path, THREE + "min_clients = 3\n" + noise)
    assert 'buffers such as "average"' in command("check", task, fails=True)
    task.write_text(task.read_text() + '[train]\nlocal = ["norm", "average"]')
    server, models = serve(task), [Solver() for _ in range(3)]
    together(server, models, [hospital(1, 30)] * 3)

    old, new = solver.state_dict(), pull(server, tmp_path)
    moved = {name for name in old if not torch.equal(old[name], new[name])}
    assert {name.split(".")[0] for name in moved} == {"step", "again", "head", "scale"}
    change = torch.cat(
        [(new[name] - old[name]).flatten() for name in moved - {"again.weight"}]
    )
    assert change.norm().item() == pytest.approx(0.01, rel=0.05)
    assert models[0].average.min() > 0


def test_the_export_records_each_role_and_the_order(solver, tmp_path):
    assert roles(tmp_path / "task.toml") == {
        "trained": ["scale", "norm.weight", "norm.bias", "step.weight", "step.bias"]
        + ["again.bias", "head.weight", "head.bias"],
        "statistics": ["average", "norm.running_mean", "norm.running_var"],
        "frozen": [
            "mask",
            "ids",
            "stem.weight",
            "stem.bias",
            "norm.num_batches_tracked",
        ],
    }
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        assert json.loads(file.metadata()["covey.order"]) == list(solver.state_dict())
    Solver().load_state_dict(load_file(tmp_path / "model.safetensors"), strict=True)

    task = write_task(
        tmp_path, '[train]\ntrainable = ["head", "again"]\nlocal = ["head.bias"]'
    )
    covey.export(nn.DataParallel(solver), None, tmp_path)
    found = roles(task)
    assert found["trained"] == ["step.weight", "again.bias", "head.weight"]
    assert found["local"] == ["head.bias"]


@pytest.mark.parametrize(
    "model, fault",
    [
        ({"w": np.array([1, np.nan])}, '"w" has NaN'),
        ({"w": np.ones(2, complex)}, '"w" holds complex'),
        ({"w": torch.eye(2).to_sparse()}, '"w" must be a dense tensor'),
        ({"w": np.broadcast_to(np.float32(0), [2**28])}, "the limit is 1000 MiB"),
        ({1: np.ones(2)}, "cannot be named 1"),
        ({}, "no arrays"),
        ("model.pt", "is a str"),
        (nn.Linear(2, 2).requires_grad_(False), "requires a gradient"),
    ],
)
def test_a_refused_export_keeps_the_last_file(solver, tmp_path, model, fault):
    before = (tmp_path / "model.safetensors").read_bytes()
    with pytest.raises(covey.ExportError, match=fault):
        covey.export(model, None, tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes() == before


def test_the_export_says_that_the_task_names_another_format(tmp_path):
    write_task(tmp_path, model="model.onnx")
    with pytest.warns(UserWarning, match="still names model.onnx"):
        covey.export({"w": np.ones(2)}, None, tmp_path)


def test_every_kind_of_tensor_comes_back(tmp_path, serve):
    fixed = {str(kind): torch.tensor([0, 1, -1, 2**40]).to(kind) for kind in INTEGERS}
    fixed |= {
        "mask": torch.tensor([0, -torch.inf], dtype=torch.float16),
        "least": torch.tensor(
            [0.1, torch.finfo(torch.float64).min], dtype=torch.float64
        ),
        "empty": torch.zeros(0, 3),
        "bn.num_batches_tracked": torch.tensor(7),
    }
    trained = {
        "half": torch.tensor([0.1, -3], dtype=torch.float16),
        "bfloat": torch.tensor([0.1, 1e20], dtype=torch.bfloat16),
        "double": torch.tensor([0.1], dtype=torch.float64),
        "scalar": torch.tensor(2.5),
        "ten axes": torch.rand([2] * 10),
        'tied to "é"/\n=': torch.ones(1),
        "": torch.ones(1),
    }
    save_file(
        fixed | trained | {"bn.running_var": torch.ones(2)},
        tmp_path / "model.safetensors",
    )
    task = write_task(tmp_path)
    assert roles(task) == {
        "trained": sorted(trained),
        "statistics": ["bn.running_var"],
        "frozen": sorted(fixed),
    }
    server = serve(task)
    wanted = fixed | {name: one.float() for name, one in trained.items()}
    state = pull(server, tmp_path)
    assert state.pop("bn.running_var").tolist() == [1, 1]
    assert {
        name: (one.dtype, one.shape, one.tolist()) for name, one in state.items()
    } == {name: (one.dtype, one.shape, one.tolist()) for name, one in wanted.items()}
    arrays = {name: np.zeros_like(one.numpy()) for name, one in wanted.items()}
    covey.connect(server.url).load("t", arrays | {"bn.running_var": np.zeros(2)})
    for name, one in wanted.items():
        np.testing.assert_array_equal(arrays[name], one.numpy(), name, strict=True)


def test_save_model_keeps_its_ties(solver, tmp_path, serve):
    save_model(solver, tmp_path / "model.safetensors")
    task = write_task(tmp_path)
    assert len({"step.weight", "again.weight"} & set(roles(task)["trained"])) == 1
    assert_close(pull(serve(task), tmp_path), dict(solver.state_dict()), rtol=0, atol=0)


def test_a_list_of_arrays_keeps_its_order(tmp_path, serve):
    arrays = [np.arange(6.0).reshape(2, 3).T + place for place in range(12)]
    covey.export(arrays, None, tmp_path)
    loaded = {}
    covey.connect(serve(write_task(tmp_path)).url).load("t", loaded)
    np.testing.assert_array_equal(list(loaded.values()), arrays)


def language_model(lora):
    from peft import LoraConfig, get_peft_model
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    torch.manual_seed(0)
    model = GPT2LMHeadModel(config).eval()
    adapter = LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    return get_peft_model(model, adapter).eval() if lora else model


@pytest.mark.parametrize("way", ["save_pretrained", "peft", "keep_frozen"])
def test_hugging_face_models(tmp_path, serve, way):
    model = language_model(lora=way != "save_pretrained")
    if way == "keep_frozen":
        covey.export(model, None, tmp_path, keep_frozen=False)
        assert all(
            "lora_" in name for name in load_file(tmp_path / "model.safetensors")
        )
    else:
        model.save_pretrained(tmp_path)
    (file,) = tmp_path.glob("*.safetensors")
    server = serve(write_task(tmp_path, model=file.name))

    def fit_of(rows):
        ids = torch.arange(8 * rows).reshape(rows, 8) % 19

        def fit(model, plan=None):
            model.zero_grad()
            model(input_ids=ids, labels=ids).loss.backward()
            torch.optim.SGD(model.parameters(), lr=1).step()
            return rows

        return fit

    fits, models = (
        [fit_of(rows) for rows in (1, 2, 5)],
        [copy.deepcopy(model) for _ in range(3)],
    )
    together(server, models, fits)
    fedavg(model, fits)
    assert_close(models[0].state_dict(), model.state_dict())

    command("model", "pull", "t", "-o", file, server=server)
    if way == "save_pretrained":
        assert_close(
            type(model).from_pretrained(tmp_path).state_dict(), model.state_dict()
        )
    elif way == "peft":
        loaded = type(model).from_pretrained(language_model(lora=False), tmp_path)
        assert_close(loaded.state_dict(), model.state_dict())
    else:
        save_model(model, tmp_path / "whole.safetensors")
        command("model", "push", "t", tmp_path / "whole.safetensors", server=server)


def test_an_operator_makes_changes_and_restarts_a_task(solver, tmp_path, serve):
    server, task = serve(), write_task(tmp_path, THREE + '[train]\nfreeze = ["head"]')
    first = dict(solver.state_dict())
    command("task", "create", task, server=server)
    assert_close(pull(server, tmp_path), first, rtol=0, atol=0)
    bytes_once = (tmp_path / "out.safetensors").read_bytes()
    command("task", "update", task, "--set", "rounds=9", server=server)
    command("task", "update", "t", "--set", "train.learning_rate=0.5", server=server)
    pull(server, tmp_path)
    assert (tmp_path / "out.safetensors").read_bytes() == bytes_once

    other = copy.deepcopy(solver)
    other.step.bias.data += 1
    save_model(other, tmp_path / "other.safetensors")
    command("model", "push", "t", tmp_path / "other.safetensors", server=server)
    assert_close(pull(server, tmp_path), dict(other.state_dict()), rtol=0, atol=0)
    other.head.bias.data += 1
    save_model(other, tmp_path / "other.safetensors")
    push = ["model", "push", "t", tmp_path / "other.safetensors"]
    assert '"head.bias" differs' in command(*push, server=server, fails=True)

    # The pulled file has the roles of the first, and the stored model thaws.
    assert roles(write_task(tmp_path, model="out.safetensors")) == roles(
        write_task(tmp_path)
    )
    command("task", "restart", "t", "--set", "train.freeze=[]", server=server)
    assert_close(pull(server, tmp_path), first, rtol=0, atol=0)
    command(*push, server=server)

    onnx = ["model", "pull", "t", "-o", tmp_path / "out.onnx"]
    assert "has no graph" in command(*onnx, server=server, fails=True)
    assert not (tmp_path / "out.onnx").exists()
    (tmp_path / "data.csv").write_text("a,label\n1,0\n")
    data = ["--data", tmp_path / "data.csv"]
    assert "has no graph" in command("join", server.url, "t", *data, fails=True)
    assert "has no graph" in command("simulate", task, *data, fails=True)

    command("backup", tmp_path / "saved", "--data-dir", tmp_path / "covey-data-0")
    (tmp_path / "saved").rename(tmp_path / "covey-data-1")
    assert_close(pull(serve(), tmp_path), dict(other.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize(
    "settings, key",
    [
        ('[test]\ndata = "test.csv"', "test.data"),
        ("[tables.w]", "tables"),
        ('[data]\nlabel = "y"', "data.label"),
    ],
)
def test_what_needs_a_graph_is_refused(tmp_path, settings, key):
    error = command("check", write_task(tmp_path, settings), fails=True)
    assert f"`{key}` does not apply to a task with no graph" in error


def test_a_long_fit_has_time_by_default(solver, tmp_path):
    found = command("check", write_task(tmp_path, '[round]\nstep_timeout = "5s"'))
    assert [found["task"]["round"][key] for key in ("deadline", "step_timeout")] == [
        "1h",
        "5s",
    ]
    assert "set `round.clients`" in found["warnings"][0]


def test_a_file_that_is_something_else(solver, tmp_path):
    file, task = tmp_path / "model.safetensors", write_task(tmp_path)
    whole, save = file.read_bytes(), safetensors.numpy.save
    torch.save(solver.state_dict(), file)
    pair = {"a": np.ones(1), "b": np.zeros(1)}
    for content, fault in [
        (file.read_bytes(), "not with torch.save"),
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n",
            "git lfs pull",
        ),
        (b"", "is empty"),
        (whole[:-1], "not a whole safetensors file"),
        (save({"w": np.array([np.nan])}), '"w" has NaN'),
        (save({"w": np.ones(1, np.complex64)}), '"w" is complex'),
        (save({"w": np.arange(3)}), "0 parameters to train"),
        (save(pair, {"covey.ties": '{"b": "a"}'}), "are tied, but differ"),
        (save(pair, {"covey.ties": '{"b": "b"}'}), "not a tensor of its own"),
        (save(pair, {"covey.order": "a,b"}), "`covey.order` in its metadata"),
    ]:
        file.write_bytes(content)
        assert fault in command("check", task, fails=True)


def test_the_guide(tmp_path, serve, monkeypatch):
    def blocks(language):
        return re.findall(
            rf"^```{language}\n(.*?)^```", GUIDE.read_text(), re.MULTILINE | re.DOTALL
        )

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(
        "COVEY_JWT_SECRET", "a secret that is long enough to be accepted"
    )
    model, export, train, adapter = blocks("python")
    exec(model + export, {})  # noqa: S102
    Path("sepsis/task.toml").write_text(blocks("toml")[0])
    (needs,) = command("check", "sepsis/task.toml")["elsewhere"]
    assert re.search(r"covey.Policy\(.*?\)", needs["python"])[0] in train
    server = serve("sepsis/task.toml")

    def run(seed):
        x = torch.randn(96, 20, generator=torch.Generator().manual_seed(seed))
        token = command(
            "token", f"hospital-{seed}", "--task", "sepsis", "--expires-in", "30days"
        )
        names = {
            "url": server.url,
            "token": token["token"],
            "x": x,
            "y": (x[:, 3] > 0).long(),
        }
        exec(model + train, names)  # noqa: S102
        return names

    with ThreadPoolExecutor(3) as pool:
        names, *_ = pool.map(run, range(3))
    x = torch.randn(2000, 20)
    assert (names["model"].eval()(x).argmax(1) == (x[:, 3] > 0)).float().mean() > 0.75
    exec(adapter, names)  # noqa: S102
    assert "0.weight" in roles("adapter/task.toml")["trained"]


def test_a_variance_that_passes_for_a_weight_does_not_drown_the_weights(
    serve, tmp_path
):
    steps = [np.linspace(-1e-3, 1e-3, 200, dtype="f"), np.full(4, 1e4, "f")]
    covey.export([np.zeros_like(step) for step in steps], None, tmp_path)
    server, models = serve(write_task(tmp_path)), [{}, {}, {}]

    def fit(model, plan):
        for array, step in zip(model.values(), steps, strict=True):
            array += step
        return 10

    together(server, models, [fit] * 3, rounds=3)
    np.testing.assert_allclose(models[0]["0"], 3 * steps[0], rtol=0, atol=1e-6)
    np.testing.assert_allclose(models[0]["1"], 3 * steps[1], rtol=1e-6)
