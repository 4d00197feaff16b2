"""Embedding tables, as docs/protocol.md gives them."""

import hashlib
import math
import struct
from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from random import Random

from encoding import Encoding, Json, float32, signed
from lookup import Lookup
from samples import RESULT, floats, names
from secagg import labelled_hash, u32


def content(weights: bytes, tables: bytes | None) -> bytes:
    """What stands for the weights' hash in a subject or a window."""
    return labelled_hash("covey content", weights, tables) if tables else weights


def split_mix(state: int) -> Iterator[int]:
    while True:
        mixed = state = (state + 0x9E3779B97F4A7C15) % 2**64
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            mixed = (mixed ^ mixed >> shift) * factor % 2**64
        yield mixed ^ mixed >> 31


def initial_row(table: Json, key: int) -> list[float]:
    outputs = split_mix(table["seed"] ^ next(split_mix(key)))
    uniform = ((output >> 11) / 2**52 - 1 for output in outputs)
    normal = (
        x * math.sqrt(-2 * math.log(s) / s)
        for x, y in zip(uniform, uniform, strict=True)
        if 0 < (s := x * x + y * y) < 1
    )
    draws = islice(normal if table["normal"] else uniform, table["dim"])
    return [float32(float32(draw) * table["scale"]) for draw in draws]


def manifests() -> list[Json]:
    random = Random("manifests")

    def shard(dim: int, keys: list[int]) -> Json:
        rows = floats(random, dim * len(keys), 1)
        blob = struct.pack(f"<{len(keys)}Q{len(rows)}f", *keys, *rows)
        return {"keys": keys, "rows": rows, "blob": blob}

    def table(dim: int, normal: bool, scale: float, shards: list[list[int]]) -> Json:
        fields: Json = {
            "dim": dim,
            "normal": normal,
            "scale": float32(scale),
            "seed": random.getrandbits(64),
        }
        return fields | {
            "shards": [shard(dim, keys) for keys in shards],
            "initial": [
                {"key": key, "row": initial_row(fields, key)}
                for key in (0, 6, 2**64 - 2)
            ],
        }

    def manifest(name: str, *tables: Json) -> Json:
        blob = b""
        for each in tables:
            blob += struct.pack(
                "<I?fQI",
                each["dim"],
                each["normal"],
                each["scale"],
                each["seed"],
                len(each["shards"]),
            )
            for part in each["shards"]:
                blob += struct.pack("<QI", part["keys"][0], len(part["keys"]))
                blob += hashlib.sha256(part["blob"]).digest()
        return {"name": name, "tables": tables, "manifest": blob}

    return [
        manifest("no shards", table(7, True, 0.1, [])),
        manifest(
            "two tables",
            table(2, False, 0.05, [[1, 5, 300], [2**40, 2**64 - 1]]),
            table(3, True, 1.0, [[9]]),
        ),
    ]


def rows() -> list[Json]:
    def case(
        name: str,
        encoding: Encoding,
        clients: int,
        tables: list[tuple[int, int, list[int]]],
    ) -> Json:
        """`tables` has each one's `dim`, its capacity, and the keys of the client's rows."""
        random = Random(name)
        model, manifest, seed = (
            names(random),
            random.randbytes(32),
            random.randbytes(16),
        )

        update = floats(random, encoding.length, 0.01)
        changed: list[Json] = [
            {"keys": keys, "rows": floats(random, dim * len(keys), 0.1)}
            for dim, _, keys in tables
        ]
        # Rows are encoded as the dense values are, under one weight.
        together = update + [value for table in changed for value in table["rows"]]
        encoded = encoding.encode(RESULT | {"update": together}, clients)
        lanes = iter(encoded["values"])
        values = list(islice(lanes, len(update)))
        for dim, capacity, keys in tables:
            lookup = Lookup(seed, capacity, clients, encoding.bits, 8, dim)
            for key in keys:
                lookup.add(key.to_bytes(8, "little"), list(islice(lanes, dim)))
            values += [signed(lane, encoding.bits) for lane in lookup.lanes]

        unused = [0] * (8 - len(tables))
        dims = [dim for dim, _, _ in tables] + unused
        capacities = [capacity for _, capacity, _ in tables] + unused
        whole: Json = model | {"weights": content(model["weights"], manifest)}
        usual = encoding.subject(**whole)
        sparse = {"seed": seed, "clients": clients, "dims": dims, "keys": capacities}
        return {
            "name": name,
            **model,
            "tables": manifest,
            "encoding": asdict(encoding) | {"sparse": sparse},
            "subject": labelled_hash(
                "covey tables", usual, seed, u32(clients), u32(*dims), u32(*capacities)
            ),
            "clients": clients,
            "update": update,
            "changed": changed,
            **RESULT,
            "values": values,
            "totals": encoded["totals"],
        }

    return [
        case(
            "32 bits, two tables",
            Encoding(32, 64.0, 3),
            10,
            [(2, 10, [0, 7, 300, 2**40, 2**64 - 1]), (1, 1, [7])],
        ),
        case(
            "64 bits, and a power of two of clients",
            Encoding(64, 2.0**40, 2),
            4,
            [(3, 4, [5, 2**63])],
        ),
        case("a row lowers the weight", Encoding(32, 2.0, 2), 5000, [(2, 3, [11, 12])]),
    ]
