"""`covey.Admin` against a real server, with `covey join` as its clients."""

import json
import os
import subprocess
from pathlib import Path

import covey
import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from covey._command import COMMAND
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

ROOT = Path(__file__).parents[2]
PLANTS = "length,width,soil,plant\n2,1,clay,fern\n6,3,sand,ivy\n9,5,sand,moss\n3,2,clay,fern\n"
# The rows as the starter's [data] scales them.
X = torch.tensor([[-1, -1, 1, 0], [0, 0, 0, 1], [0.75, 1, 0, 1], [-0.75, -0.5, 1, 0]])
Y = torch.tensor([0, 1, 2, 0])


def starter_module():
    return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3))


@pytest.fixture
def server(serve):
    return serve()


@pytest.fixture
def admin(server):
    return covey.Admin(server.url, server.token)


@pytest.fixture
def plants(tmp_path):
    (tmp_path / "plants.csv").write_text(PLANTS)
    return tmp_path / "plants.csv"


@pytest.fixture
def starter(admin, plants):
    settings = {"rounds": 3, "test.data": plants, "evaluate": {}}
    return admin.create(ROOT / "aggregator/starter", set=settings)["name"]


@pytest.fixture
def join(server):
    """`join(task, file, *flags)` starts three clients."""
    clients = []

    def start(task, file, *flags):
        command = [*COMMAND, "join", server.url, task, "--data", file, *flags]
        clients.extend(
            subprocess.Popen(command, stdout=subprocess.DEVNULL) for _ in range(3)
        )
        return clients[-3:]

    yield start
    for client in clients:
        client.kill()
        client.wait()


def finish(clients):
    assert [client.wait(60) for client in clients] == [0, 0, 0]


def refusal(call, *args, **kwargs):
    with pytest.raises(covey.CoveyError) as raised:
        call(*args, **kwargs)
    return raised.value.code, str(raised.value)


def test_a_task_is_changed_paused_restarted_and_deleted(admin, starter, tmp_path):
    assert [(task["name"], task["state"]) for task in admin.tasks()] == [
        ("starter", "running")
    ]
    assert [node["state"] for node in admin.nodes()] == ["up"]
    assert admin.verify(starter) == {"damage": []}
    assert admin.pause(starter)["state"] == "paused"
    assert admin.resume(starter)["state"] == "running"

    changes = {"train.learning_rate": np.float64(0.25), "train": {"batch_size": None}}
    admin.update(starter, set=changes)
    train = admin.show(starter)["task"]["train"]
    assert (train["learning_rate"], train["batch_size"]) == (0.25, 32)

    # A number in quotes stays text.
    assert admin.restart(starter, set={"data.schema": "2"})["run"] == 2
    assert admin.show(starter)["task"]["data"]["schema"] == "2"
    assert admin.restart(starter, ROOT / "aggregator/starter/task.toml")["rounds"] == 20

    assert "name" in refusal(admin.restart, ROOT / "aggregator/starter")[1]

    admin.delete(starter)
    assert admin.tasks() == []
    assert refusal(admin.show, starter)[0] == "unknown-task"


def test_weaker_privacy_needs_its_keyword_and_then_warns(admin):
    privacy = {"helper": {}, "round.clients": 5000}
    admin.create(ROOT / "aggregator/starter", set=privacy)
    weaker = {"privacy.epsilon": 9}
    assert refusal(admin.update, "starter", set=weaker)[0] == "conflict"
    with pytest.warns(UserWarning, match="privacy") as warned:
        admin.update("starter", set=weaker, allow_weaker_privacy=True)
    assert warned[0].filename == __file__


def test_following_gives_each_round_with_its_score(
    admin, starter, join, plants, server, tmp_path
):
    board, followed = covey.TensorBoard(tmp_path / "logs"), []
    join(starter, plants)
    for record in admin.follow(starter, timeout=60):
        board(record)
        followed.append(record)

    assert [record["round"] for record in followed] == [1, 2, 3]
    for record in followed:
        model = starter_module()
        model.load_state_dict(admin.pull(starter, round=record["round"]))
        loss = nn.functional.cross_entropy(model(X), Y).item()
        assert record["test_loss"] == pytest.approx(loss, rel=1e-4)
    assert followed == admin.records(starter)
    assert (
        list(admin.follow(starter, after=2))
        == followed[2:]
        == admin.records(starter, after=2)
    )

    lines = subprocess.check_output(
        [*COMMAND, "task", "records", starter, "--server", server.url],
        env=os.environ | {"COVEY_ADMIN_TOKEN": server.token},
    )
    printed = pd.json_normalize([json.loads(line) for line in lines.splitlines()])
    pd.testing.assert_frame_equal(pd.DataFrame(followed), printed, check_like=True)

    logged = EventAccumulator(str(tmp_path / "logs")).Reload().Scalars("test_loss")
    assert [(event.step, event.value) for event in logged] == [
        (record["round"], pytest.approx(record["test_loss"])) for record in followed
    ]

    finish(join(starter, plants, "--evaluate"))
    [evaluation] = admin.evaluations(starter)
    assert (evaluation["version"], evaluation["examples"]) == (3, 12)
    assert evaluation["loss"] == pytest.approx(loss, abs=1e-3)
    assert admin.evaluations(starter, after=3) == []


def test_following_gives_up_after_its_timeout_and_stops_at_a_restart(admin, starter):
    assert refusal(next, admin.follow(starter, timeout=0))[0] == "timeout"
    rounds = admin.follow(starter, timeout=60)
    admin.restart(starter)
    assert list(rounds) == []
    assert refusal(admin.follow, "nobody")[0] == "unknown-task"


def test_modules_state_dicts_and_files_are_pushed_and_pulled(admin, starter, tmp_path):
    modules = [starter_module() for _ in range(4)]
    safetensors.torch.save_model(modules[3], tmp_path / "in.safetensors")
    arrays = {
        name: np.asfortranarray(each) for name, each in modules[2].state_dict().items()
    }
    # NumPy has no bfloat16.
    halves = dict(modules[1].bfloat16().named_parameters())
    halves = {name: each.clone() for name, each in halves.items()}
    modules[1].float()
    sources = [modules[0], halves, arrays, tmp_path / "in.safetensors"]
    for before, (module, source) in enumerate(zip(modules, sources)):
        assert admin.push(starter, source, if_version=before)["version"] == before + 1
        torch.testing.assert_close(
            admin.pull(starter), module.state_dict(), rtol=0, atol=0
        )

    onnx = tmp_path / "second.onnx"
    saved = admin.pull(starter, onnx, version=2)
    assert saved == {"file": str(onnx), "bytes": onnx.stat().st_size, "version": 2}
    admin.push(
        starter, str(onnx), metrics={"loss": np.float32(0.5)}, note="rolled back"
    )
    torch.testing.assert_close(
        admin.pull(starter), modules[1].state_dict(), rtol=0, atol=0
    )

    admin.metrics(starter, {"auc": 0.75})
    assert admin.publish(starter, version=5)["published"] == 5
    last = admin.versions(starter)[-1]
    assert (last["metrics"], last["note"]) == (
        {"auc": 0.75, "loss": 0.5},
        "rolled back",
    )
    assert last["published"]
    assert admin.unpublish(starter)["published"] is None


def test_a_wrong_push_is_named_and_changes_nothing(admin, starter, tmp_path):
    state = starter_module().state_dict()
    without = {name: each for name, each in state.items() if name != "2.bias"}
    for wrong in (
        {"2.bias": torch.zeros(4)},
        {"2.bias": torch.full([3], torch.nan)},
        {},
    ):
        assert "2.bias" in refusal(admin.push, starter, without | wrong)[1]
    assert (
        "'model' is a" in refusal(admin.push, starter, {"model": state, "epoch": 3})[1]
    )
    assert refusal(admin.push, starter, state, if_version=7)[0] == "conflict"
    assert "`if_version`" in refusal(admin.push, starter, state, if_version=-1)[1]
    assert (
        "loss" in refusal(admin.push, starter, state, metrics={"loss": float("nan")})[1]
    )
    assert "absent.onnx" in refusal(admin.push, starter, tmp_path / "absent.onnx")[1]
    assert len(admin.versions(starter)) == 1

    kept = tmp_path / "kept.safetensors"
    kept.write_text("the user's own")
    assert refusal(admin.pull, starter, kept, version=9)[0] == "unknown-version"
    assert kept.read_text() == "the user's own"


def test_a_tables_rows_are_imported_looked_up_and_exported(admin, tmp_path):
    with pytest.warns(UserWarning, match="the server learns the keys"):
        task = admin.create(ROOT / "examples/movielens/task.toml")["name"]
    [table] = admin.tables(task)
    row = [at / 4 for at in range(table["dim"])]
    (tmp_path / "rows.txt").write_text(f"71:{' '.join(map(str, row))}\n")
    assert admin.import_rows(task, "items", tmp_path / "rows.txt")["new"] == 1
    assert [admin.tables(task, version=version)[0]["rows"] for version in (0, 1)] == [
        0,
        1,
    ]

    known, unknown = admin.get_rows(task, "items", np.array([71, 5]))
    assert known == {"key": "71", "stored": True, "values": row}
    assert not unknown["stored"]
    admin.export_rows(task, "items", tmp_path / "rows.safetensors")
    assert safetensors.torch.load_file(tmp_path / "rows.safetensors")[
        "values"
    ].tolist() == [row]

    assert (
        "word2vec"
        in refusal(admin.export_rows, task, "items", tmp_path / "x", format="csv")[1]
    )
    assert refusal(admin.get_rows, task, "items", "71")[0] == "invalid-options"


def test_statistics_have_results_and_no_rounds(admin, join, plants, tmp_path):
    (tmp_path / "task.toml").write_text(
        'name = "lengths"\nround.clients = 3\n'
        'statistics.fields.length = { range = [0, 10], type = "integer", operators = ["sum"] }\n'
    )
    admin.create(tmp_path)
    assert admin.results("lengths") == []
    finish(join("lengths", plants))
    [window] = admin.results("lengths")
    assert window["fields"]["length"]["sum"] == 3 * (2 + 6 + 9 + 3)
    assert refusal(admin.follow, "lengths")[0] == "no-model"


def test_the_token_comes_from_the_environment_and_is_never_shown(server, monkeypatch):
    monkeypatch.delenv("COVEY_ADMIN_TOKEN", raising=False)
    assert "COVEY_ADMIN_TOKEN" in refusal(covey.Admin, server.url)[1]
    monkeypatch.setenv("COVEY_ADMIN_TOKEN", server.token + "\n")
    admin = covey.Admin(server.url)
    assert admin.tasks() == []
    assert server.token not in f"{admin!r} {vars(admin)}"

    failures = [
        refusal(covey.Admin(server.url, "s3cret").tasks),
        refusal(lambda: covey.Admin(server.url, "s3cret\nand more").tasks()),
        refusal(covey.Admin, "s3cret", server.url),
    ]
    assert [code for code, _ in failures] == [
        "unauthorized",
        "invalid-options",
        "invalid-options",
    ]
    assert "s3cret" not in str([failures, refusal(covey.Admin, server.url, b"s3cret")])


def test_a_name_cannot_reach_another_task_or_route(admin, starter):
    for name in (
        "starter?",
        "starter#",
        "starter/",
        "x/../starter",
        "%73tarter",
        "stärter",
    ):
        assert refusal(admin.delete, name)[0] == "unknown-task"
    for name in ("", ".", ".."):
        assert refusal(admin.delete, name)[0] == "invalid-options"
        assert refusal(admin.get_rows, starter, name, [1])[0] == "invalid-options"
    assert len(admin.tasks()) == 1


def test_each_admin_trusts_its_own_authority(serve, tmp_path):
    def certify(name, *more):
        request = "openssl req -x509 -nodes -days 1 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
        files = [
            "-subj",
            f"/CN={name}",
            "-out",
            f"{name}.pem",
            "-keyout",
            f"{name}.key",
        ]
        subprocess.run([*request.split(), *files, *more], cwd=tmp_path, check=True)
        return tmp_path / f"{name}.pem"

    ours, theirs = certify("ours"), certify("theirs")
    extensions = [
        "-addext",
        "basicConstraints=CA:FALSE",
        "-addext",
        "subjectAltName=IP:127.0.0.1",
    ]
    certificate = certify("server", "-CA", ours, "-CAkey", "ours.key", *extensions)
    server = serve("--tls-cert", certificate, "--tls-key", tmp_path / "server.key")

    assert covey.Admin(server.url, server.token, ca_cert=ours).tasks() == []
    assert (
        refusal(covey.Admin(server.url, server.token, ca_cert=theirs).tasks)[0]
        == "network"
    )
    assert (
        "ours.key"
        in refusal(covey.Admin, server.url, "t", ca_cert=tmp_path / "ours.key")[1]
    )
