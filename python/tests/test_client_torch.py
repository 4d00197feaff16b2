"""Clients with a PyTorch module, beside the engine's clients and against PyTorch's own results."""

import copy
import re
import subprocess
import sys
from pathlib import Path

import covey
import pytest
import torch
from federation import (
    PATIENCE,
    THREE,
    latest,
    others,
    start,
    together,
    train,
    write_task,
)
from torch import nn

SGD = "[train]\nlearning_rate = 0.1\nbatch_size = 4\nshuffle = false\n"


def network(seed=0):
    torch.manual_seed(seed)
    image = [
        nn.Unflatten(1, (2, 3, 3)),
        nn.Conv2d(2, 3, 2),
        nn.BatchNorm2d(3),
        nn.Tanh(),
    ]
    return nn.Sequential(*image, nn.Flatten(), nn.Linear(12, 2))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A plain export of `network()`."""
    file = tmp_path_factory.mktemp("export") / "model.onnx"
    shapes = ({0: torch.export.Dim("rows")},)
    options = {"dynamic_shapes": shapes, "optimize": False, "external_data": False}
    torch.onnx.export(network(), (torch.zeros(4, 18),), file, verbose=False, **options)
    return file


def examples(count):
    x = torch.randn(count, 18, generator=torch.Generator().manual_seed(count))
    return x, (x[:, 0] > 0).long()


def loop(x, y):
    def fit(model, plan=None):
        optimizer = torch.optim.SGD(model.train().parameters(), lr=0.1)
        for inputs, labels in zip(x.split(4), y.split(4), strict=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
        return len(x)

    return fit


def assert_state(state, expected, tolerance=1e-4):
    for name, tensor in expected.items():
        if tensor.is_floating_point():
            actual = torch.as_tensor(state[name]).float()
            torch.testing.assert_close(actual, tensor, rtol=0, atol=tolerance, msg=name)


@pytest.mark.parametrize("freeze", [[], ["1", "2"]])
def test_a_module_and_the_engine_share_rounds(serve, tmp_path, exported, freeze):
    server = serve(write_task(tmp_path, f"{SGD}freeze = {freeze}\n{THREE}", exported))
    data, joins = [examples(count) for count in (8, 12, 20)], []
    for at, (x, y) in enumerate(data[1:]):
        rows = [[*(f"x{i}" for i in range(18)), "label"]]
        rows += [
            [*row, label] for row, label in zip(x.tolist(), y.tolist(), strict=True)
        ]
        file = tmp_path / f"{at}.csv"
        file.write_text("\n".join(",".join(map(str, row)) for row in rows))
        command = [
            sys.executable,
            "-m",
            "covey",
            "join",
            server.url,
            "t",
            "--data",
            file,
        ]
        joins.append(
            start(
                subprocess.run,
                [*command, "--rounds", "2"],
                check=True,
                timeout=PATIENCE,
            )
        )
    # Its own values, frozen ones too, must give way to the task's.
    model = network(seed=1)
    assert train(server, model, loop(*data[0]), 2) == covey.Result(2, "done", 2)
    for join in joins:
        join.result(PATIENCE)

    expected = network()
    for at in freeze:
        layer = expected[int(at)].eval().requires_grad_(False)
        layer.train = lambda mode=True: None
    for _ in range(2):
        states = []
        for x, y in data:
            loop(x, y)(own := copy.deepcopy(expected))
            states.append(
                {name: len(x) / 40 * each for name, each in own.state_dict().items()}
            )
        expected.load_state_dict(
            {name: sum(each[name] for each in states) for name in states[0]}
        )
    assert_state(model.state_dict(), expected.state_dict())
    assert all(each.requires_grad for each in model.parameters())
    assert model[2].training and not model[2]._forward_pre_hooks


def test_rounding_to_fewer_bits_is_no_update(serve, tmp_path, exported):
    server = serve(write_task(tmp_path, THREE, exported))
    models = [
        network().to(kind) for kind in (torch.bfloat16, torch.float16, torch.float64)
    ]
    together(server, models, [lambda *_: 1] * 3)
    # bfloat16 moves these weights by up to 1e-3.
    assert_state(latest(server), network().state_dict(), tolerance=1e-6)
    assert models[0][1].weight.dtype == torch.bfloat16


def test_wrappers_and_memory_formats_change_nothing(serve, tmp_path, exported):
    server = serve(write_task(tmp_path, THREE, exported))
    strided = network(1).to(memory_format=torch.channels_last)
    strided[5].weight = nn.Parameter(torch.zeros(12, 2).T)
    models = [
        strided,
        torch.compile(network(2), backend="eager"),
        nn.DataParallel(network(3)),
    ]

    def fit(model, plan=None):
        with torch.no_grad():
            for each in model.parameters():
                each += torch.arange(each.numel()).reshape(each.shape) / 100
        return 1

    together(server, models, [fit] * 3)
    fit(expected := network())
    assert_state(latest(server), expected.state_dict())
    assert_state(strided.state_dict(), expected.state_dict())
    assert (
        not strided[1].weight.is_contiguous() and not strided[5].weight.is_contiguous()
    )


def test_a_module_that_does_not_fit_is_named(serve, tmp_path, exported):
    server = serve(write_task(tmp_path, f'[train]\nfreeze = ["1"]\n{THREE}', exported))

    def having(at, layer):
        model = network()
        model[at] = layer
        return model

    tied = network()
    tied[2].bias = tied[2].weight
    for model, fault in [
        (having(5, nn.Linear(12, 3)), r'"5.weight" has the shape \[3, 12\]'),
        (having(1, nn.Identity()), 'lacks "1.weight", "1.bias"'),
        (having(3, nn.PReLU()), 'has the unknown "3.weight"'),
        (having(5, nn.LazyLinear(2)), '"5.weight" has no values'),
        (network().to("meta"), '"1.weight" has no values'),
        (tied, '"2.weight" and "2.bias" are tied in the model'),
        (network().state_dict(), "give the module itself"),
    ]:
        with pytest.raises(covey.CoveyError, match=fault):
            train(server, model, lambda *_: pytest.fail("it ran"))

    def changes(name, value):
        return lambda model, plan: model.state_dict()[name].fill_(value).numel()

    with pytest.raises(covey.CoveyError, match='`fit` changed "1.bias"'):
        train(server, network(), changes("1.bias", 1))
    with pytest.raises(covey.CoveyError, match='"2.running_var" has NaN'):
        train(server, network(), changes("2.running_var", torch.nan))
    # A figure may be a tensor with a gradient.
    with others(server):
        figure = torch.ones((), requires_grad=True) / 2
        trained = covey.Trained(torch.tensor(3), loss=figure, accuracy=figure)
        assert train(server, network(), lambda *_: trained).rounds == 1


def test_tied_tensors_are_one_parameter(serve, tmp_path):
    def pair(is_tied):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
        if is_tied:
            model[1].weight = model[0].weight
        return model

    covey.export(pair(True), None, tmp_path)
    server = serve(write_task(tmp_path, THREE, tmp_path / "model.safetensors"))
    with pytest.raises(covey.CoveyError, match='"1.weight" are tied in the task'):
        train(server, pair(False), lambda *_: pytest.fail("it ran"))

    def fit(model, plan):
        (model if isinstance(model, dict) else model.state_dict())["1.weight"] += 0.1
        return 1

    apart = {name: each.numpy() for name, each in pair(False).state_dict().items()}
    with pytest.raises(covey.CoveyError, match="are tied, but differ"):
        train(server, apart, fit)
    together(server, [pair(True), pair(True), {}], [fit] * 3)
    expected = {name: each + 0.1 for name, each in pair(True).state_dict().items()}
    assert_state(latest(server), expected)


def test_the_guide_runs(serve, tmp_path, monkeypatch):
    guide = (Path(__file__).parents[2] / "docs/python.md").read_text()
    net, export, client, connect = re.findall(r"(?s)```python\n(.*?)```", guide)
    (tmp_path / "net.py").write_text(net)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))

    def run(code):
        exec(code, names := {"covey": covey})  # noqa: S102
        return names

    torch.manual_seed(0)
    run(export)
    client = client.replace("http://127.0.0.1:8470", serve("demo/task.toml").url)
    for call in [start(run, client) for _ in range(3)]:
        names = call.result(PATIENCE)
        assert names["result"] == covey.Result(5, "done", 5) and names["accuracy"] > 0.8
    # It sends no request.
    assert isinstance(run(connect)["client"], covey.Client)
    del sys.modules["net"]
