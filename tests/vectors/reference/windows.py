"""An asynchronous cohort's window, as docs/protocol.md gives it."""

import math
from dataclasses import asdict
from random import Random

from encoding import Encoding, Json
from samples import RESULT, floats, names
from secagg import labelled_hash
from tables import content


def staleness_weight(behind: int) -> float:
    return 1 / math.sqrt(1 + behind)


def windows() -> list[Json]:
    def window(
        name: str,
        versions: int,
        behind: int,
        limit: float = 4096.0,
        has_tables: bool = False,
    ) -> Json:
        random, encoding, clients = Random(name), Encoding(32, limit, 6), 10
        model, tables = names(random), random.randbytes(32) if has_tables else None
        hashes = [random.randbytes(32) for _ in range(versions)]
        hashes[behind] = content(model["weights"], tables)
        newest, digest = (
            model["version"] + behind,
            labelled_hash("covey window", *hashes),
        )
        result = {"update": floats(random, encoding.length, 0.01), **RESULT}
        return {
            "name": name,
            **model,
            "tables": tables,
            "window": {"newest": newest, "weights": hashes},
            "digest": digest,
            "staleness_weight": staleness_weight(behind),
            "encoding": asdict(encoding),
            "subject": encoding.subject(model["task"], newest, model["graph"], digest),
            "clients": clients,
            **result,
            **encoding.encode(result, clients, staleness_weight(behind)),
        }

    return [
        window("one version", 1, 0),
        window("one behind, of a model with tables", 3, 1, has_tables=True),
        window("the oldest, saturated", 5, 4, limit=0.25),
    ]
