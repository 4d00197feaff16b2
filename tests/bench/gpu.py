"""Times Covey's shaders beside PyTorch on the same CUDA card, and compares their losses.

It needs torch, torchvision, transformers, onnx and onnxscript.
"""

import argparse
import json
import math
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any

import torch
from gpu_models import CASES, Case
from torch import Tensor, nn

ROOT = Path(__file__).resolve().parents[2]
BATCHES = 4
RATE = 0.01
FITS = 5
SECONDS = 0.3


def prepare(case: Case) -> tuple[nn.Module, Tensor, Tensor]:
    torch.manual_seed(0)
    rows = BATCHES * case.batch_size
    return case.build().train(), case.rows(rows), torch.randint(10, (rows,))


def export(name: str, folder: Path) -> None:
    model, x, y = prepare(CASES[name])
    folder.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(
        model,
        (x[:2],),
        folder / "model.onnx",
        optimize=False,
        external_data=False,
        dynamic_shapes=({0: "N"},),
        verbose=False,
    )
    x.float().numpy().tofile(folder / "x")
    y.float().numpy().tofile(folder / "y")
    trained = [key for key, one in model.named_parameters() if one.requires_grad]
    # A BatchNorm whose running statistics do not train acts as it does after `eval()`.
    trained += [key for key, _ in model.named_buffers() if "running_" in key]
    job = {
        "batch_size": CASES[name].batch_size,
        "learning_rate": RATE,
        "trainable": trained,
        "seconds": SECONDS,
        "fits": FITS,
    }
    (folder / "job.json").write_text(json.dumps(job))


def in_pytorch(case: Case, device: str) -> tuple[float, float]:
    """Gives the mean loss of the first epoch, and the seconds of a step."""
    model, x, y = (part.to(device) for part in prepare(case))
    batches = list(zip(x.split(case.batch_size), y.split(case.batch_size)))
    optimizer = torch.optim.SGD(
        [p for p in model.parameters() if p.requires_grad], RATE
    )

    def fit(epochs: int) -> tuple[float, float]:
        start, total = time.perf_counter(), torch.zeros((), device=device)
        for inputs, labels in batches * epochs:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(inputs), labels)
            loss.backward()
            optimizer.step()
            total += loss.detach()
        steps = epochs * BATCHES
        return total.item() / steps, (time.perf_counter() - start) / steps

    loss = fit(1)[0]
    epochs = math.ceil(SECONDS / (fit(1)[1] * BATCHES))
    return loss, median(fit(epochs)[1] for _ in range(FITS))


def in_covey(engine: Path, folder: Path, *backend: str) -> dict[str, Any]:
    return json.loads(subprocess.check_output([engine, folder, *backend]))


def build_engine() -> Path:
    build = "cargo build --locked --profile bench -p covey-engine --example speed"
    subprocess.run(build.split(), cwd=ROOT, check=True)
    return ROOT / "target/release/examples/speed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: {' '.join(CASES)}")
    parser.add_argument("--engine", type=Path, help="a build of the example `speed`")
    parser.add_argument("--device", default="cuda", help="PyTorch's device")
    parser.add_argument("--folder", type=Path, default=ROOT / "target/bench")
    args = parser.parse_args()
    names = args.names or list(CASES)
    engine = args.engine or build_engine()
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        list(pool.map(export, names, [args.folder / name for name in names]))

    # WGSL has no access to tensor cores, so PyTorch computes in plain float32 too.
    torch.backends.cudnn.allow_tf32 = False
    card = torch.cuda.get_device_name() if args.device == "cuda" else args.device
    print(f"{card}, PyTorch {torch.__version__}. Times are in milliseconds.\n")
    print(
        "| Model | Covey's step | PyTorch's | Speed ratio | First fit | Loss differs by |"
    )
    print("|---|---|---|---|---|---|")
    worst = 0.0
    for name in names:
        ours = in_covey(engine, args.folder / name)
        loss, theirs = in_pytorch(CASES[name], args.device)
        step, error = median(ours["steps"]), abs(ours["loss"] / loss - 1)
        worst = max(worst, error)
        print(
            f"| {name} | {1e3 * step:.3g} | {1e3 * theirs:.3g} | {theirs / step:.2f} "
            f"| {1e3 * ours['first_fit']:.0f} | {error:.0e} |",
            flush=True,
        )
    if worst > 1e-2:
        sys.exit("A loss is not PyTorch's.")


if __name__ == "__main__":
    main()
