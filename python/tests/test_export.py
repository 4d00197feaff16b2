"""What `covey.export` writes, and what it leaves alone."""

import json
import random
import re
import subprocess
import sys
import threading
import tomllib
from pathlib import Path

import covey
import numpy as np
import onnx
import peft
import pytest
import torch
import transformers as hf
from onnx.reference import ReferenceEvaluator
from safetensors.torch import load_file
from torch import nn

ROOT = Path(__file__).parents[2]
SIZES = {
    "vocab_size": 20,
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 8,
    "bos_token_id": 1,
    "eos_token_id": 2,
}

pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning"),
    pytest.mark.usefixtures("exporter"),
]


def command(*args):
    line = [sys.executable, "-m", "covey", "--json", *map(str, args)]
    return subprocess.run(line, check=True, stdout=subprocess.PIPE, timeout=60).stdout


def checked(task):
    """What `covey check` says, with only the names of tensors."""
    found = json.loads(command("check", task))
    for key in "trained", "statistics", "frozen":
        found[key] = {tensor["name"] for tensor in found[key]}
    return found


def ports(folder):
    graph = onnx.load(folder / "model.onnx").graph
    return [port.name for port in graph.input], [port.name for port in graph.output]


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.kept = nn.BatchNorm1d(4).eval()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.moving = nn.BatchNorm1d(4)
        self.drop = nn.Dropout(0.3)
        self.unused = nn.Linear(2, 2)
        self.register_buffer("scale", torch.rand(4) + 1)
        self.register_buffer("note", torch.tensor([7, 8]))
        self.register_buffer("scratch", torch.ones(4), persistent=False)
        self.moving.num_batches_tracked += 5
        # None of these survives a deepcopy of the module.
        self.head = lambda x: self.second(x) * self.scratch
        self.lock = threading.Lock()
        self.calls = []

    def forward(self, x):
        self.calls.append(random.random())
        x = self.kept(self.frozen(x * self.scale))
        return self.head(self.drop(self.moving(self.first(x)).tanh()))


def test_the_file_records_what_the_exporter_loses(tmp_path, serve, capfd, monkeypatch):
    model, x = Everything(), torch.randn(1, 4)
    model.first.bias.grad = torch.ones(4)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    objects = [*model.parameters(), *model.buffers()]
    modes = [module.training for module in model.modules()]
    generators = torch.get_rng_state(), random.getstate()

    with torch.no_grad():
        task = covey.export(model, (x,), tmp_path / "my plants!", loss="mse")

    assert capfd.readouterr() == ("", "")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert [*map(id, objects)] == [*map(id, [*model.parameters(), *model.buffers()])]
    assert [module.training for module in model.modules()] == modes
    assert (
        model.first.bias.grad.equal(torch.ones(4)) and model.first.weight.grad is None
    )
    assert model.calls == []
    assert torch.get_rng_state().equal(generators[0])
    assert random.getstate() == generators[1]

    assert tomllib.loads(task.read_text()) == {
        "name": "my-plants",
        "model": "model.onnx",
        "train": {"loss": "mse"},
    }
    found = checked(task)
    assert found["warnings"] == []
    assert found["frozen"] == {
        "frozen.weight",
        "frozen.bias",
        "unused.weight",
        "unused.bias",
    }
    assert found["statistics"] == {"moving.running_mean", "moving.running_var"}
    assert found["parameters"] == 16 + 8 * 4

    file = task.with_name("model.onnx")
    assert b".py" not in file.read_bytes()
    onnx.checker.check_model(file, full_check=True)
    order = {one.key: one.value for one in onnx.load(file).metadata_props}[
        "covey.order"
    ]
    assert json.loads(order) == list(before)
    rows = torch.randn(7, 4)
    [output] = ReferenceEvaluator(str(file)).run(None, {"x": rows.numpy()})
    np.testing.assert_allclose(output, model.eval()(rows).detach(), atol=1e-5)

    server = serve(task)
    monkeypatch.setenv("COVEY_ADMIN_TOKEN", server.token)
    pulled = tmp_path / "pulled.safetensors"
    command("model", "pull", "my-plants", "-o", pulled, "--server", server.url)
    torch.testing.assert_close(load_file(pulled), before, rtol=0, atol=0)


def test_the_only_batch_norm_stays_in_eval_mode(tmp_path):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4).eval(), nn.Linear(4, 2))
    found = checked(covey.export(model, torch.zeros(2, 3), tmp_path))
    assert found["statistics"] == set()
    assert found["trained"] == {name for name, _ in model.named_parameters()}


def test_a_peft_model_trains_its_adapters_and_warns_of_eval_mode(tmp_path):
    config = hf.BertConfig(**SIZES, intermediate_size=8)
    base = hf.BertForSequenceClassification(config).eval()
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", r=2))
    ids = torch.tensor([[1, 5, 6, 2]])
    example = hf.BatchEncoding(
        {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    )

    with pytest.warns(UserWarning, match=r"without dropout.*model\.train\(\)"):
        task = covey.export(model, example, tmp_path)

    found = checked(task)
    wanted = {name for name, one in model.named_parameters() if one.requires_grad}
    assert found["trained"] == wanted and found["warnings"] == []
    assert "trainable" not in task.read_text()
    assert ports(tmp_path) == (["input_ids", "attention_mask"], ["logits"])


def test_a_language_model_brings_its_loss_and_its_ties(tmp_path):
    model = hf.GPT2LMHeadModel(hf.GPT2Config(**SIZES)).to(torch.bfloat16)
    ids = torch.randint(20, (2, 5))

    found = checked(covey.export(model, ({"input_ids": ids, "labels": ids},), tmp_path))

    assert found["task"]["train"]["loss"] == {"output": "loss"}
    assert found["parameters"] == sum(one.numel() for one in model.parameters())
    assert ports(tmp_path) == (["input_ids", "labels"], ["logits", "loss"])
    assert model.config.use_cache and model.dtype == torch.bfloat16


def test_wrappers_are_left_out_of_the_names(tmp_path):
    model = torch.compile(nn.DataParallel(nn.Linear(3, 1).double()))
    task = covey.export(model, np.ones((4, 3)), tmp_path, loss="binary-cross-entropy")
    assert checked(task)["trained"] == {"weight", "bias"}


def test_outputs_are_named_by_their_places(tmp_path):
    class Several(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y.square().mean(), y, y, x, y.argmax(1)

    task = covey.export(Several(3, 2), torch.ones(2, 3), tmp_path)
    assert ports(tmp_path)[1] == ["output", "output_2", "output_3", "output_4", "loss"]
    assert tomllib.loads(task.read_text())["train"]["loss"] == {"output": "loss"}


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -gradient


class Adversary(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        return self.head(Reversal.apply(self.body(x)))


def test_an_existing_task_is_kept_and_is_what_trains(tmp_path):
    task, file = tmp_path / "task.toml", tmp_path / "model.onnx"
    text = 'name = "mine"\nmodel = "model.onnx"\n[train]\nloss = "mae"\n'
    task.write_text(text)
    file.write_bytes(b"earlier")

    with pytest.raises(covey.ExportError, match=r"own code \(Adversary\).*Reversal"):
        covey.export(Adversary(), torch.randn(2, 3), tmp_path)
    assert sorted(tmp_path.iterdir()) == [file, task]
    assert file.read_bytes() == b"earlier"

    # No trained parameter is behind the reversal now.
    text += 'freeze = ["body"]\n[data]\nfeatures = ["a"]\n'
    task.write_text(text)
    with pytest.warns(UserWarning) as heard:
        covey.export(Adversary(), torch.randn(2, 3), tmp_path, loss="mse")
    assert 'its loss is "mae", not "mse"' in str(heard[0].message)
    assert "does not fit the new model" in str(heard[1].message)
    assert task.read_text() == text
    onnx.checker.check_model(file)


class Pair(nn.Linear):
    def forward(self, x, y):
        return super().forward(x) + y


@pytest.mark.parametrize(
    ("model", "example", "options", "message"),
    [
        (nn.Linear(3, 2), torch.ones(2, 4), {}, "fails in PyTorch.*shapes"),
        (nn.Linear(3, 2), ([1, 2, 3],), {}, "has no tensor"),
        (nn.Linear(3, 2), torch.ones(0, 3), {}, 'no rows in "input"'),
        (nn.Linear(3, 2), torch.ones(2, 3), {"loss": nn.MSELoss()}, "must be a name"),
        (nn.Linear(3, 2), torch.ones(2, 3), {"loss": "l2"}, '"l2" is not supported'),
        (nn.Linear(3, 1), torch.ones(2, 3), {}, "two or more classes"),
        (nn.Linear(3, 2), torch.full((2, 3), torch.nan), {}, "NaN"),
        (Pair(3, 2), torch.ones(2, 3), {}, "does not fit forward.*'y'"),
        (Pair(3, 2), (torch.ones(2, 3), torch.ones(3, 2)), {}, '2 rows in "x" and 3'),
        (nn.Linear(3, 2).requires_grad_(False), torch.ones(2, 3), {}, "no parameter"),
        (nn.Linear(3, 2, device="meta"), torch.ones(2, 3), {}, "meta device"),
        (nn.LazyLinear(2), torch.ones(2, 3), {}, "Run the model once"),
        (torch.relu, torch.ones(2, 3), {}, "needs a plain nn.Module"),
    ],
)
def test_wrong_input_is_named(tmp_path, model, example, options, message):
    with pytest.raises(covey.ExportError, match=message):
        covey.export(model, example, tmp_path / "new", **options)
    assert not (tmp_path / "new").exists()


def test_the_guide_runs(tmp_path, monkeypatch):
    guide = (ROOT / "docs/model.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", guide, re.DOTALL)[1], {})  # noqa: S102
    assert checked("plants/task.toml")["parameters"] == 4 * 16 + 16 + 16 * 3 + 3
