"""The types of the Rust module, whose source is in ../src."""

from collections.abc import Callable
from threading import Event

__version__: str

# The command

def main(interpreter: str, launch: list[str], args: list[str]) -> int: ...

# The check of an export

# The export of a model with no graph

SAFETENSORS_BYTES: int

def check_tensors(file: bytes, loss: str | None) -> list[str]: ...

# The client

class Client:
    def __init__(
        self,
        url: str,
        token: Callable[[], str] | None,
        helpers: list[str],
        policy: object,
        state_dir: str | None,
        ca_cert: str | None,
    ) -> None: ...
    def status(self, task: str) -> str: ...
    def load(
        self, task: str, binding: object, version: int | None, schema: str | None
    ) -> int: ...
    def will_lose_ledger(self, task: str) -> bool: ...

class Session:
    def __init__(
        self,
        client: Client,
        task: str,
        rounds: int | None,
        max_wait: float | None,
        schema: str | None,
        on_progress: Callable[..., None],
        stop: Event | None,
    ) -> None: ...

def train(
    session: Session, binding: object, fit: Callable[[int, str], object]
) -> tuple[int, str, int]: ...
def unwrapped(name: str) -> str: ...

# Evaluation and statistics

# The admin API
