"""Runs the example notebook, and the blocks of the guide that goes with it."""

import base64
import io
import json
import re
import subprocess
from pathlib import Path

import matplotlib.image
import nbformat
import numpy as np
import pytest
import torch
from covey._command import COMMAND
from matplotlib import pyplot
from nbclient import NotebookClient
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

ROOT = Path(__file__).parents[2]
# One more cell, which scores the loaded module with PyTorch and scikit-learn.
REPORT = """
import json
from sklearn.metrics import log_loss, roc_auc_score

chances = model(pixels).double().softmax(1).detach().numpy()
print(json.dumps({
    "final": final.to_dict("index"),
    "best": best,
    "test_accuracy": accuracy,
    "test_loss": log_loss(test["label"], chances),
    "test_auc": roc_auc_score(test["label"], chances, multi_class="ovr"),
    "points": [[len(line.get_ydata()) for line in plot.lines] for plot in axes],
}))
"""


def test_the_notebook_compares_its_runs_and_draws_them(tmp_path, monkeypatch):
    notebook = nbformat.read(ROOT / "examples/notebook/digits.ipynb", 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    notebook.cells.append(nbformat.v4.new_code_cell(REPORT))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    NotebookClient(
        notebook, timeout=300, resources={"metadata": {"path": tmp_path}}
    ).execute()

    report = json.loads("".join(output.text for output in notebook.cells[-1].outputs))
    final = report["final"]
    assert final["baseline"]["test_accuracy"] > 0.85
    assert final["baseline"]["test_loss"] < final["skewed"]["test_loss"]
    assert final["baseline"]["test_loss"] < final["low rate"]["test_loss"]
    assert 7.9 < final["private"]["epsilon"] <= 8
    assert final["private"]["test_auc"] > 0.7
    for score in ("test_accuracy", "test_loss", "test_auc"):
        assert final[report["best"]][score] == pytest.approx(report[score], abs=0.003)

    assert report["points"] == [[12] * 4] * 2
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    [png] = [
        each.data["image/png"]
        for each in outputs
        if "image/png" in each.get("data", {})
    ]
    picture = matplotlib.image.imread(io.BytesIO(base64.b64decode(png)))
    # Each of the two plots has every curve, below the legend.
    for half in np.array_split(picture[len(picture) // 10 :, :, :3], 2, axis=1):
        for colour in ("C0", "C1", "C2", "C3"):
            distance = np.abs(half - matplotlib.colors.to_rgb(colour)).max(axis=2)
            assert (distance < 0.02).sum() > 20


def test_the_guide_goes_from_a_simulation_to_a_published_version(
    serve, exporter, tmp_path, monkeypatch
):
    server = serve()
    monkeypatch.chdir(tmp_path)
    Path("covey-data").mkdir()
    Path("covey-data/admin-token").write_text(server.token + "\n")
    guide = (
        (ROOT / "docs/experiments.md")
        .read_text()
        .replace("http://127.0.0.1:8470", server.url)
    )
    *before, last = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)
    pyplot.switch_backend("agg")
    names = {}
    for block in before:
        exec(block, names)  # noqa: S102
    pyplot.close("all")
    assert names["best"] == 1.0

    join = [*COMMAND, "join", server.url, "digits", "--max-wait", "60s", "--data"]
    clients = [subprocess.Popen([*join, f"client-{n}.csv"]) for n in range(3)]
    assert [client.wait(120) for client in clients] == [0, 0, 0]
    exec(last, names)  # noqa: S102

    test, admin = names["test"], names["admin"]
    outputs = names["model"](
        torch.tensor(test.drop(columns="label").to_numpy()).float()
    )
    loss = torch.nn.functional.cross_entropy(
        outputs, torch.tensor(test["label"].to_numpy())
    ).item()
    [published] = [
        version for version in admin.versions("digits") if version["published"]
    ]
    assert published["test_loss"] == pytest.approx(loss, rel=1e-4)
    assert loss < 0.5

    logs = {"rate-1.0": names["runs"][1.0].records, "server": admin.records("digits")}
    for folder, records in logs.items():
        logged = EventAccumulator(f"runs/{folder}").Reload().Scalars("test_loss")
        assert [event.step for event in logged] == [1, 2, 3, 4, 5]
        assert [event.value for event in logged] == pytest.approx(
            [r["test_loss"] for r in records]
        )
