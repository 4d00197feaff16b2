"""Tells which module's code is running, and names modules in messages."""

import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from .._errors import ExportError
from .example import mapped

LONGEST_CAUSE = 300


@dataclass(frozen=True)
class Crossing:
    """A tensor that passes from one module's code to another's, in a call or a return."""

    source: str
    target: str
    # How many have passed that way before it.
    number: int


@contextmanager
def watched(
    model: nn.Module, visit: Callable[[Crossing, Tensor], Tensor]
) -> Iterator[None]:
    """Replaces each tensor that enters or leaves a module with what `visit` gives."""
    stack: list[str] = []
    counts: Counter[tuple[str, str]] = Counter()

    def cross(source: str, target: str, value: Any) -> Any:
        def change(tensor: Any, _: str) -> Any:
            if not isinstance(tensor, Tensor):
                return tensor
            counts[source, target] += 1
            return visit(Crossing(source, target, counts[source, target] - 1), tensor)

        return mapped(value, change)

    def watch(name: str, module: nn.Module) -> None:
        def enter(_: nn.Module, *arguments: Any) -> Any:
            if module is model:
                stack.clear()
                counts.clear()
            stack.append(name)
            return cross(stack[-2] if len(stack) > 1 else "", name, arguments)

        def leave(_: nn.Module, __: Any, result: Any) -> Any:
            stack.pop()
            return cross(name, stack[-1] if stack else "", result)

        hooks.enter_context(
            module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
        )
        hooks.enter_context(module.register_forward_hook(leave))

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            watch(name, module)
        yield


def described(model: nn.Module, name: str) -> str:
    kind = type(model.get_submodule(name)).__name__
    return f'module "{name}" ({kind})' if name else f"the model's own code ({kind})"


def failure(model: nn.Module, what: str, error: BaseException) -> ExportError:
    """Says `what` failed, with the first cause and the module that it was raised in."""
    names = {id(module): name for name, module in model.named_modules()}
    place, inner = "", model
    while True:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if (name := names.get(id(frame.f_locals.get("self")))) is not None:
                place, inner = (
                    f", in {described(model, name)}",
                    model.get_submodule(name),
                )
        if error.__cause__ is None:
            break
        error = error.__cause__
    kind, text = type(error).__name__, str(error).strip().partition("\n\n")[0]
    if "DataDependent" in kind and getattr(inner, "momentum", 0) is None:
        cause = "give it a momentum"
    elif "DataDependent" in kind:
        cause = "a branch or a shape depends on a tensor's values. Use torch.where"
    else:
        cause = f"{kind}: {' '.join(text.split())[:LONGEST_CAUSE].rstrip('.')}"
        if "found a fake tensor" in text:
            cause += ". If forward uses a tensor's .data, use detach() instead"
    return ExportError(f"{what}{place}: {cause}.")
