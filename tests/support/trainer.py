"""Writes a model, a test set, and trained weights in the ways that PyTorch's users save them.

It prints what PyTorch scores each file at.
"""

import copy
import gzip
import json
import struct

import torch
from safetensors.torch import save_file, save_model
from torch import nn

SIDE, CLASSES, ROWS = 4, 3, 200


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("centre", torch.rand(SIDE * SIDE))
        self.stem = nn.Linear(SIDE * SIDE, 8)
        self.norm = nn.BatchNorm1d(8)
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.second.weight = self.first.weight
        self.drop = nn.Dropout(0.3)
        self.head = nn.Linear(8, CLASSES)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.norm(self.stem(x - self.centre)).relu()
        return self.head(self.drop(self.second(self.first(x).tanh())))


def state(model: nn.Module) -> dict[str, torch.Tensor]:
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def score(model: nn.Module) -> dict[str, float]:
    logits = model.eval()(x)
    loss = nn.functional.cross_entropy(logits, y).item()
    return {"loss": loss, "accuracy": (logits.argmax(1) == y).double().mean().item()}


def export(model: nn.Module, path: str) -> None:
    """The weights go to a second file, as they do by default."""
    torch.onnx.export(model.eval(), (x[:2],), path, optimize=False, verbose=False)


def write_idx(path: str, array: torch.Tensor) -> None:
    with gzip.open(path, "wb") as file:
        file.write(
            struct.pack(f">3sB{array.dim()}I", b"\0\0\x08", array.dim(), *array.shape)
        )
        file.write(bytes(array.flatten().tolist()))


torch.manual_seed(0)
pixels = torch.randint(256, (ROWS, SIDE, SIDE))
x, y = pixels.flatten(1) / 256, pixels[:, :CLASSES].sum(2).argmax(1)
write_idx("t10k-images-idx3-ubyte.gz", pixels)
write_idx("t10k-labels-idx1-ubyte.gz", y)

model = Net()
export(model, "model.onnx")
scores = {"model.onnx": score(model)}

model.stem.requires_grad_(False)
optimizer = torch.optim.Adam(model.parameters(), 0.03)
for _ in range(30):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model.train()(x), y).backward()
    optimizer.step()
model.stem.requires_grad_(True)

export(model, "trained.onnx")
save_file(state(model), "state.safetensors")
save_model(model, "tied.safetensors")
save_file(state(nn.DataParallel(model)), "parallel.safetensors")
save_file(state(torch.compile(model)), "compiled.safetensors")
save_file(state(copy.deepcopy(model).double()), "double.safetensors")
names = ["state", "tied", "parallel", "compiled", "double"]
scores |= dict.fromkeys(
    ["trained.onnx", *(f"{name}.safetensors" for name in names)], score(model)
)

for name, kind in [
    ("half.safetensors", torch.float16),
    ("brain.safetensors", torch.bfloat16),
]:
    rounded = copy.deepcopy(model).to(kind)
    save_file(state(rounded), name)
    # The task keeps its own copies of what it does not train.
    rounded.float().stem, rounded.centre = model.stem, model.centre
    scores[name] = score(rounded)

torch.save(model.state_dict(), "pickle.safetensors")
save_file(
    {name: tensor.detach() for name, tensor in model.named_parameters()},
    "bare.safetensors",
)
save_file(state(model) | {"second.weight": torch.zeros(8, 8)}, "untied.safetensors")
save_file(state(model) | {"stem.bias": torch.zeros(8)}, "thawed.safetensors")
print(json.dumps(scores))
