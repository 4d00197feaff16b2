"""Unchanged Flower clients, with Flower's own FedAvg as the oracle."""

import re
from pathlib import Path

import covey
import numpy as np
import pytest
import torch
from federation import PATIENCE, shown, start, write_task
from flwr.client import NumPyClient
from flwr.common import FitIns, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server.strategy import FedAvg
from safetensors.numpy import save_file as save_arrays
from safetensors.torch import save_file
from torch import nn
from torch.nn.functional import cross_entropy

GUIDE = (Path(__file__).parents[2] / "docs/flower.md").read_text()
SETTINGS = "rounds = 2\n[train]\nlearning_rate = 0.1\n[round]\nclients = 3\n"


class Net(nn.Module):
    """Sorting its names would swap tensors of equal shape."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 4, 3)
        self.norm = nn.BatchNorm2d(4)
        self.second = nn.Linear(4, 4)
        self.head = nn.Linear(4, 4)

    def forward(self, x):
        features = self.norm(self.conv(x)).tanh().mean((2, 3))
        return self.head(self.second(features).tanh())


def get_weights(net):
    return [tensor.cpu().numpy() for tensor in net.state_dict().values()]


def set_weights(net, parameters):
    net.load_state_dict(dict(zip(net.state_dict(), map(torch.tensor, parameters))))


class WithoutGetter(NumPyClient):
    """Flower needs no `get_parameters` when its server has the first weights."""

    def __init__(self, net, train_data, test_data):
        self.net, self.train_data, self.test_data = net, train_data, test_data

    def fit(self, parameters, config):
        set_weights(self.net, parameters)
        self.net.train()
        optimizer = torch.optim.SGD(self.net.parameters(), config["lr"])
        x, y = self.train_data
        for _ in range(config["local_epochs"]):
            for rows in torch.arange(len(x)).split(config["batch_size"]):
                optimizer.zero_grad()
                loss = cross_entropy(self.net(x[rows]), y[rows])
                loss.backward()
                optimizer.step()
        return (
            get_weights(self.net),
            len(x),
            {"train_loss": loss.item(), "site": "secret"},
        )

    def evaluate(self, parameters, config):
        set_weights(self.net, parameters)
        x, y = self.test_data
        with torch.no_grad():
            scores = self.net.eval()(x)
        accuracy = (scores.argmax(1) == y).float().mean().item()
        return cross_entropy(scores, y).item(), len(x), {"accuracy": accuracy}


class FlowerClient(WithoutGetter):
    def get_parameters(self, config):
        return get_weights(self.net)


class Scaler(NumPyClient):
    """Has only arrays, as a client of Keras or scikit-learn does."""

    def __init__(self, arrays, factors=(2, 3), metrics=None):
        self.arrays, self.factors, self.metrics = arrays, factors, metrics or {}
        self.calls = []

    def get_parameters(self, config):
        return self.arrays

    def fit(self, parameters, config):
        self.calls.append((parameters, config))
        return (
            [each * factor for each, factor in zip(parameters, self.factors)],
            5,
            self.metrics,
        )


def data(seed):
    generator = torch.Generator().manual_seed(seed)
    rows = 40 + 10 * seed
    x = torch.randn(rows, 1, 6, 6, generator=generator) + seed / 4
    return x, torch.randint(4, [rows], generator=generator)


def three(kind):
    return [kind(Net(), data(seed), data(seed + 3)) for seed in range(3)]


def first_net():
    torch.manual_seed(0)
    return Net()


def in_flower(net):
    """The weights after two rounds of FedAvg, and each round's mean loss."""
    parameters, losses = ndarrays_to_parameters(get_weights(net)), []
    config = {"lr": 0.1, "local_epochs": 1, "batch_size": 32}
    for number in [1, 2]:
        fits = [
            each.to_client().fit(FitIns(parameters, config))
            for each in three(FlowerClient)
        ]
        results = [(None, fit) for fit in fits]
        parameters, _ = FedAvg(inplace=False).aggregate_fit(number, results, [])
        counts = [fit.num_examples for fit in fits]
        losses.append(
            np.average([fit.metrics["train_loss"] for fit in fits], weights=counts)
        )
    return parameters_to_ndarrays(parameters), losses


def assert_like_flower(trained, expected):
    for (name, tensor), array in zip(
        trained.state_dict().items(), expected, strict=True
    ):
        if tensor.is_floating_point():
            np.testing.assert_allclose(tensor, array, atol=2e-5, err_msg=name)


def serve_folder(serve, folder, settings=SETTINGS, model="model.safetensors"):
    return serve(write_task(folder, settings, model))


def together(call, server, clients, **options):
    options |= {"max_wait": PATIENCE, "progress": False}
    calls = [start(call, server.url, "t", client, **options) for client in clients]
    return [each.result(PATIENCE) for each in calls]


def loaded(server, model):
    covey.connect(server.url).load("t", model)
    return model


def test_the_guide_ends_with_the_weights_of_fedavg(serve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export, join, load, export_list = re.findall(
        r"```python\n(.*?)```", GUIDE, re.DOTALL
    )
    scope = {"Net": first_net, "FlowerClient": FlowerClient}
    exec(export, scope)  # noqa: S102
    Path("digits/task.toml").write_text(
        re.search(r"```toml\n(.*?)```", GUIDE, re.DOTALL)[1]
    )
    server = serve("digits/task.toml")

    def run(block, **names):
        exec(block.replace("http://127.0.0.1:8470", server.url), own := scope | names)  # noqa: S102
        return own

    def take_part(seed):
        return run(join, Net=Net, train_data=data(seed), test_data=None)["client"]

    calls = [start(take_part, seed) for seed in range(3)]
    clients = [each.result(PATIENCE) for each in calls]
    assert_like_flower(run(load)["net"], in_flower(first_net())[0])
    run(export_list, client=clients[0])
    assert Path("listed/model.safetensors").exists()


@pytest.mark.parametrize("file", ["plain", "graph"])
def test_clients_of_every_manner_share_a_round(serve, tmp_path, exporter, file):
    net = first_net()
    expected, losses = in_flower(net)
    if file == "plain":
        save_file(net.state_dict(), tmp_path / "model.safetensors")
        server = serve_folder(serve, tmp_path)
    else:
        covey.export(net, (data(0)[0][:8],), tmp_path)
        server = serve_folder(serve, tmp_path, model="model.onnx")
    clients = [
        three(FlowerClient)[0],
        three(WithoutGetter)[1],
        three(FlowerClient)[2].to_client(),
    ]
    assert [
        result.rounds for result in together(covey.flower.join, server, clients)
    ] == [2] * 3
    assert_like_flower(loaded(server, Net()), expected)
    records = shown(server)["history"]
    assert [record["loss"] for record in records] == pytest.approx(losses, abs=1e-4)


def test_a_list_in_another_order_is_matched_by_its_values(serve, tmp_path):
    def layers():
        return nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False))

    class Backwards(Scaler):
        def __init__(self):
            self.net = layers()
            super().__init__(get_weights(self.net)[::-1])

    first = layers()
    covey.export(first, None, tmp_path)
    server = serve_folder(serve, tmp_path)
    together(covey.flower.join, server, [Backwards() for _ in range(3)], rounds=1)
    trained = loaded(server, layers())
    torch.testing.assert_close(trained[0].weight, 3 * first[0].weight)
    torch.testing.assert_close(trained[1].weight, 2 * first[1].weight)


@pytest.mark.parametrize("keep_frozen", [True, False])
def test_a_list_may_have_or_lack_what_is_frozen(serve, tmp_path, keep_frozen):
    def tied():
        torch.manual_seed(0)
        net = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(3)))
        net[0].requires_grad_(False)
        net[2].weight = net[1].weight
        return net

    class Whole(Scaler):
        def __init__(self):
            super().__init__([each.copy() for each in get_weights(tied())], [1, 2, 2])

    net = tied()

    class Trainable(Scaler):
        """Its module is no attribute."""

        def get_parameters(self, config):
            return [
                each.detach().numpy() for each in net.parameters() if each.requires_grad
            ]

    covey.export(net, None, tmp_path, keep_frozen=keep_frozen)
    server = serve_folder(serve, tmp_path)
    clients = [Whole(), Whole(), Trainable(None, [5])]
    together(covey.flower.join, server, clients)
    frozen, first, _ = get_weights(tied())
    np.testing.assert_array_equal(clients[0].calls[1][0][0], frozen)
    np.testing.assert_allclose(loaded(server, {})["2.weight"], 9 * first, atol=1e-4)


def test_names_are_never_guessed(serve, tmp_path):
    save_file(first_net().state_dict(), tmp_path / "model.safetensors")
    server = serve_folder(serve, tmp_path)

    def refusal(client, **options):
        with pytest.raises(covey.CoveyError) as raised:
            together(covey.flower.join, server, [client], **options)
        return str(raised.value)

    arrays_only = Scaler(get_weights(Net()))
    assert re.search("records no order.*names=", refusal(arrays_only))
    assert "has 11 arrays, and `names` has 1" in refusal(
        arrays_only, names=["conv.weight"]
    )
    assert "has the shape" in refusal(arrays_only, names=sorted(Net().state_dict()))
    assert "different strings" in refusal(arrays_only, names=["a", "a"])
    assert "a list of" in refusal(arrays_only, names=set(Net().state_dict()))

    # A new BatchNorm's weight and variance are both all ones.
    backwards = Scaler([])
    backwards.net = Net()
    backwards.arrays = get_weights(backwards.net)[::-1]
    assert 'could be any of "norm.weight", "norm.running_var"' in refusal(backwards)
    assert not arrays_only.calls and not backwards.calls

    class Swapping(WithoutGetter):
        def fit(self, parameters, config):
            arrays, examples, metrics = super().fit(parameters, config)
            return [*arrays[:-4], *arrays[-2:], *arrays[-4:-2]], examples, metrics

    assert "did not return its module's `state_dict`" in refusal(three(Swapping)[0])
    assert "defines `fit`" in refusal(NumPyClient())
    assert "an instance" in refusal(FlowerClient)


@pytest.mark.parametrize("names", [None, ["z", "a"]])
def test_a_client_with_only_arrays_keeps_its_types(serve, tmp_path, names):
    first = [np.array([1.0, 2.0]), np.array([3.0, 4.0], np.float32)]
    if names:
        save_arrays(dict(zip(names, first)), tmp_path / "model.safetensors")
    else:
        covey.export(first, None, tmp_path)
    server = serve_folder(
        serve, tmp_path, SETTINGS.replace("[round]", "proximal = 0.5\n[round]")
    )
    metrics = {"loss": np.float32(0.25), "accuracy": 93.0}
    clients = [Scaler([0 * each for each in first], metrics=metrics) for _ in range(3)]

    def config(number):
        return {"lr": 1 / number, "own": "entry"}

    together(covey.flower.join, server, clients, names=names, config=config)

    (parameters, _), (_, given) = clients[0].calls
    for array, expected in zip(parameters, first, strict=True):
        np.testing.assert_array_equal(array, expected, strict=True)
    expected = {
        "server_round": 2,
        "lr": 0.5,
        "own": "entry",
        "proximal_mu": 0.5,
        "momentum": 0,
    }
    assert expected.items() <= given.items()
    trained = loaded(server, {})
    np.testing.assert_allclose(
        [trained[name] for name in names or trained], [[4, 8], [27, 36]], 1e-5
    )
    record = shown(server)["history"][0]
    assert (record["loss"], record["accuracy"]) == (0.25, None)


def test_evaluate_gives_the_figures_of_all_examples(serve, tmp_path):
    net = first_net()
    covey.export(net, None, tmp_path)
    server = serve_folder(serve, tmp_path, f"{SETTINGS}[evaluate]\n")
    clients = three(FlowerClient)
    assert all(
        result.counted for result in together(covey.flower.evaluate, server, clients)
    )

    x, y = map(torch.cat, zip(*(client.test_data for client in clients)))
    scores = net.eval()(x)
    [result] = shown(server)["evaluations"]
    assert result["examples"] == len(x)
    assert result["loss"] == pytest.approx(cross_entropy(scores, y).item(), abs=1e-5)
    assert result["accuracy"] == pytest.approx(
        (scores.argmax(1) == y).float().mean().item(), abs=1e-5
    )
