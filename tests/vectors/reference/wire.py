"""Messages, encoded by the FlatBuffers compiler from their fields."""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from secagg import PROTOCOL

SCHEMA = Path(__file__).parents[3] / "shared/schemas/covey.fbs"
# The fields whose type is a struct around one array of bytes.
WRAPPED = {
    "commitment",
    "seed_hash",
    "key_hash",
    "own_seed_hash",
    "graph",
    "weights",
    "data",
    "cohort",
    "tables",
    "digest",
    "nonce",
    "sealed",
    "batch",
    "reported",
    "helper",
    "binding",
    "key",
    "signature",
    "plan",
    "plans",
}


def for_flatc(value: Any, name: str = "") -> Any:
    if isinstance(value, bytes):
        return {"bytes": list(value)} if name in WRAPPED else list(value)
    if isinstance(value, dict):
        return {
            key: for_flatc(each, key) for key, each in value.items() if each is not None
        }
    return (
        [for_flatc(each, name) for each in value] if isinstance(value, list) else value
    )


def encode(
    kind: str,
    fields: dict[str, Any],
    protocol: int = PROTOCOL,
    schema: str | None = None,
) -> bytes:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "covey.fbs").write_text(schema or SCHEMA.read_text())
        message = {"protocol": protocol, "body_type": kind, "body": for_flatc(fields)}
        (folder / "message.json").write_text(json.dumps(message))
        subprocess.run(
            ["flatc", "--binary", "covey.fbs", "message.json"], cwd=folder, check=True
        )
        return (folder / "message.bin").read_bytes()
