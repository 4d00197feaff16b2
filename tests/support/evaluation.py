"""Writes evaluation.json: what PyTorch and scikit-learn make of the engine's fixtures."""

import json
import sys
from pathlib import Path
from typing import Any

import onnx
import torch
from sklearn import metrics

FIXTURES = Path(__file__).parents[2] / "engine/tests/fixtures"
sys.path.append(str(FIXTURES))
from reference import score

CASES = [
    "weighted",
    "tied_legacy",
    "binary_cross_entropy",
    "hinge",
    "multi_margin",
    "mse",
    "mae",
    "second_output",
    "ranking",
]


def expect(case: dict[str, Any], rows: int) -> dict[str, Any]:
    options, loss = case["options"], case["options"]["loss"]
    name = (loss if isinstance(loss, dict) else options).get("output")
    out = torch.tensor(case["outputs"][name] if name else case["output"]).double()
    out = out.view(rows, -1)
    weight = torch.tensor(case.get("weight", [1] * rows)).double().view(rows, 1)
    if isinstance(loss, dict):
        return {"loss": ((out * weight).sum() / weight.sum()).item()}

    y = torch.tensor(case["y"]).view(rows, -1)
    weight = weight.expand_as(y).flatten()
    if y.shape == out.shape:
        y = y.double().view(-1, 1)
    else:
        y = y.long().flatten()
    out = out.view(len(y), -1)
    weight = weight * (y.flatten() != options.get("ignoreLabel", -100))
    losses, hits = score(out, y, options)
    result: dict[str, Any] = {"loss": (losses.flatten() @ weight / weight.sum()).item()}
    if hits is None:
        return result

    if out.size(1) == 1:
        y, out = (y.flatten() > 0.5).long(), torch.cat([0 * out, out], 1)
    kept = weight > 0
    y, out, weighted = y[kept], out[kept], {"sample_weight": weight[kept]}
    classes, guess, chances = range(out.size(1)), out.argmax(1), out.softmax(1)
    return result | {
        "accuracy": metrics.accuracy_score(y, guess, **weighted),
        "confusion": metrics.confusion_matrix(
            y, guess, labels=classes, **weighted
        ).tolist(),
        "classAuc": [
            metrics.roc_auc_score(y == c, chances[:, c], **weighted) if c in y else None
            for c in classes
        ],
    }


def main() -> None:
    lines = []
    for name in CASES:
        case = json.loads((FIXTURES / f"{name}.json").read_text())
        port = onnx.load(FIXTURES / f"{name}.onnx").graph.input[0]
        width = torch.Size(d.dim_value for d in port.type.tensor_type.shape.dim[1:])
        x = case["x"][port.name] if isinstance(case["x"], dict) else case["x"]
        rows = len(x) // width.numel()
        lines.append(f'"{name}": {json.dumps({"rows": rows} | expect(case, rows))}')
    Path(__file__).with_suffix(".json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
