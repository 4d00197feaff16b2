"""The check of `covey.export`: what it must catch and name, and what it must let pass."""

import random

import covey
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torchvision.models.resnet import BasicBlock
from torchvision.ops import StochasticDepth

pytestmark = pytest.mark.usefixtures("exporter")


class Call(nn.Module):
    """Its `forward` is `call(self, x)`."""

    def __init__(self, call, **parts):
        super().__init__()
        self.call = call
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.call(self, x)


def custom(forward, backward):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(context, gradient):
            return backward(gradient, *context.saved_tensors)

    return Custom.apply


def applying(forward, backward):
    function = custom(forward, backward)
    return Call(lambda _, x: function(x))


def true_sine():
    return applying(torch.sin, lambda gradient, x: gradient * x.cos())


def around(middle):
    """Its zeros hide every gradient before the last layer, as those of a new LoRA do."""
    model = nn.Sequential(nn.Linear(3, 4), middle, true_sine(), nn.Linear(4, 2))
    nn.init.zeros_(model[3].weight)
    return model


def with_module_hook():
    layer = nn.Tanh()
    layer.register_full_backward_hook(lambda _, inputs, __: (inputs[0] * 2,))
    return layer


def with_weight_hook():
    layer = nn.Linear(4, 4)
    layer.weight.register_hook(lambda gradient: gradient.tril())
    return layer


def with_binary_weights():
    sign = custom(torch.sign, lambda gradient, _: gradient)
    return Call(lambda m, x: F.linear(x, sign(m.inner.weight)), inner=nn.Linear(4, 4))


def in_a_weak_branch():
    reverse = custom(torch.clone, lambda gradient, _: -gradient)
    return Call(
        lambda m, x: x + m.branch(x) * 1e-5, branch=Call(lambda _, x: reverse(x))
    )


def warming_up(module, x):
    module.steps += 1
    return x * module.steps / 10


CAUGHT = {
    "reversal": (lambda: applying(torch.clone, lambda g, _: -g), "calls Custom"),
    "slight scale": (
        lambda: applying(torch.clone, lambda g, _: g * 0.98),
        "calls Custom",
    ),
    "clipping": (
        lambda: applying(torch.clone, lambda g, _: g.clamp(-1, 1)),
        "calls Custom",
    ),
    "straight-through weights": (with_binary_weights, "calls Custom"),
    "module hook": (with_module_hook, "backward hook"),
    "weight hook": (with_weight_hook, '"1.weight" has a hook'),
    "batch size": (lambda: Call(lambda _, x: x / len(x)), r"x\.size\(0\)"),
    "schedule": (lambda: Call(warming_up, steps=0), "Python's numbers"),
    "layer drop": (
        lambda: Call(lambda _, x: x if random.random() < 0.2 else x.tanh()),
        "from Python or NumPy",
    ),
    "branch on the mode": (
        lambda: Call(lambda m, x: x if m.training else x.tanh()),
        "in prediction",
    ),
    "branch on the data": (
        lambda: Call(lambda _, x: x if x.sum() > 0 else -x),
        "cannot trace.*torch.where",
    ),
    "operator": (lambda: Call(lambda _, x: x.sort().values), "TopK"),
}


@pytest.mark.parametrize("case", CAUGHT)
def test_the_module_that_differs_is_named(tmp_path, case):
    build, cure = CAUGHT[case]
    with pytest.raises(covey.ExportError, match=cure) as raised:
        covey.export(around(build()), torch.zeros(2, 3), tmp_path)
    assert '"1"' in str(raised.value)
    assert not any(tmp_path.iterdir())


def test_a_backward_that_barely_shows_is_found(tmp_path):
    with pytest.raises(covey.ExportError, match=r'"1\.branch" .* calls Custom'):
        covey.export(around(in_a_weak_branch()), torch.zeros(2, 3), tmp_path)


def test_dropout_that_the_exporter_loses_is_found(tmp_path):
    rnn = nn.RNN(3, 4, num_layers=2, dropout=0.2, batch_first=True)
    model = Call(lambda m, x: m.rnn(x)[0][:, -1], rnn=rnn)
    with pytest.raises(covey.ExportError, match='"rnn" .* forward pass'):
        covey.export(model, torch.zeros(2, 3, 3), tmp_path)


def test_a_buffer_that_changes_is_refused(tmp_path):
    def centered(module, x):
        module.center.lerp_(x.detach().mean(0), 0.1)
        return x - module.center

    model = around(Call(centered, center=nn.Buffer(torch.zeros(4))))
    with pytest.raises(covey.ExportError, match=r'changes "1\.center"'):
        covey.export(model, torch.zeros(2, 3), tmp_path)


def taught(module, x):
    with torch.no_grad():
        target = module.inner(x)
    return checkpoint(module.inner, x, use_reentrant=False) * target


def images():
    return nn.Sequential(
        nn.Conv2d(1, 4, 3),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        BasicBlock(4, 4),
        nn.Dropout2d(0.6),
        StochasticDepth(0.2, "row"),
        nn.Conv2d(4, 3, 1),
    )


def words():
    return Call(
        lambda m, x: m.head(m.lstm(m.words(x))[0][:, -1]).softmax(1),
        words=nn.Embedding(9, 4, padding_idx=0),
        lstm=nn.LSTM(4, 4, num_layers=2, dropout=0.5, batch_first=True),
        head=nn.Linear(4, 3),
    )


def saturated():
    return nn.Sequential(nn.Linear(3, 2), nn.Sigmoid())


PASSING = {
    "no_grad, checkpoint and a true backward": (
        lambda: around(Call(taught, inner=nn.Linear(4, 4))),
        torch.zeros(2, 3),
        "hinge",
    ),
    "ties, masks and BatchNorm on zeros": (
        images,
        torch.zeros(1, 1, 8, 8),
        "cross-entropy",
    ),
    "an LSTM with dropout": (
        words,
        torch.zeros(2, 3, dtype=torch.long),
        "cross-entropy",
    ),
    "confident probabilities": (
        saturated,
        torch.tensor([[90.5, -40, 3], [0.5, 0.1, 1]]),
        "binary-cross-entropy",
    ),
}


@pytest.mark.parametrize("case", PASSING)
def test_a_model_that_trains_alike_passes(tmp_path, case):
    build, example, loss = PASSING[case]
    covey.export(build(), example, tmp_path, loss=loss)
    assert sorted(one.name for one in tmp_path.iterdir()) == ["model.onnx", "task.toml"]


def test_a_baked_batch_size_passes_where_it_only_shapes(tmp_path):
    model = around(Call(lambda _, x: x.view(len(x), 2, 2).flip(1).flatten(1)))
    with pytest.warns(UserWarning, match="baked"):
        covey.export(model, torch.zeros(2, 3), tmp_path)
