"""Writes the test vectors. It needs the `cryptography` package, and `flatc` on the PATH.

The vectors pin the protocol: a run may add to them, and must change none that is committed.
"""

import json
import struct
from dataclasses import asdict
from pathlib import Path
from random import Random

import batches
import hpke
import messages
from bounds import bounded_updates, failures
from cohorts import cohorts
from encoding import Encoding, Json, Sketch, float32, lanes_of, pack, weight_block
from evaluation import evaluations
from noise import costs, noised_updates
from reports import reports
from secagg import keystream
from tables import manifests, rows
from windows import windows

FOLDER = Path(__file__).parents[1] / "data"


def masks() -> list[Json]:
    random = Random("masks")

    def mask(bits: int, sign: int, offset: int) -> Json:
        key, before = random.randbytes(16), random.randbytes(48)
        stream = keystream(key, len(before), offset)
        lanes = zip(lanes_of(before, bits), lanes_of(stream, bits), strict=True)
        after = pack([lane + sign * word for lane, word in lanes], bits)
        return {
            "key": key,
            "offset": offset,
            "bits": bits,
            "sign": sign,
            "keystream": stream,
            "before": before,
            "after": after,
        }

    # Each offset is just before a carry into another byte of the counter.
    return [
        mask(bits, sign, 16 * block)
        for bits in (16, 32, 64)
        for sign in (1, -1)
        for block in (0, 2**8 - 1, 2**24 - 1)
    ]


def updates() -> list[Json]:
    def update(name: str, encoding: Encoding, max_weight: int | None = None) -> Json:
        random, clients = Random(name), 10
        result = {
            "update": [float32(random.gauss(0, 0.01)) for _ in range(encoding.length)],
            "statistics": [4, 7],
            "examples": 60,
            "max_weight": max_weight,
            "loss": 2.25,
            "accuracy": 0.625,
        }
        return {
            "name": name,
            "encoding": asdict(encoding),
            "clients": clients,
            **result,
            **encoding.encode(result, clients),
        }

    seed = bytes(range(16))
    return [
        update("64 bits", Encoding(64, 2.0**24, 12)),
        update("32 bits, with a cap on the weight", Encoding(32, 64.0, 12), 25),
        update("32 bits, saturated", Encoding(32, 0.25, 12)),
        update("a subset", Encoding(32, 64.0, 50, Sketch(seed, 13, 3))),
        update("a rotation", Encoding(8, 12.0, 67, Sketch(seed, 64, 3))),
        update("a subset and a rotation", Encoding(12, 12.0, 120, Sketch(seed, 75, 3))),
        update("a rotation, saturated", Encoding(16, 0.7, 14, Sketch(seed, 11, 3))),
    ]


def weights() -> list[Json]:
    exact = [float32(value) for value in (1.5, -0.1, 3e-20)]
    plain = struct.pack("<3f", *exact)
    small, small_weights = weight_block(8, -0.3, 0.002, [0, 1, 128, 255, 7])
    large, large_weights = weight_block(16, 4.0, 1e-5, [65535, 256, 0])
    blocks = small + struct.pack("<HHff", 3, 32, 0, 0) + plain + large
    return [
        {"name": "float32", "quantized": False, "blob": plain, "weights": exact},
        {
            "name": "blocks of 8, 32 and 16 bits",
            "quantized": True,
            "blob": blocks,
            "weights": small_weights + exact + large_weights,
        },
        {
            "name": "one block of 8 bits",
            "quantized": True,
            "blob": small,
            "weights": small_weights,
        },
        {
            "name": "a block that is cut off",
            "quantized": True,
            "blob": blocks[:-1],
            "weights": None,
        },
        {
            "name": "a header that is cut off",
            "quantized": True,
            "blob": blocks + bytes(5),
            "weights": None,
        },
        {
            "name": "a block of 24 bits",
            "quantized": True,
            "blob": struct.pack("<HHff3x", 1, 24, 0, 1),
            "weights": None,
        },
    ]


def main() -> None:
    hpke.check_against_the_rfc()
    files = {
        "masks": masks(),
        "cohorts": cohorts(),
        "messages": messages.valid()
        + messages.of_features()
        + batches.valid_messages(),
        "refused": messages.invalid() + batches.invalid_messages(),
        "updates": updates(),
        "weights": weights(),
        "windows": windows(),
        "manifests": manifests(),
        "rows": rows(),
        "noised": noised_updates(),
        "costs": costs(),
        "bounded": bounded_updates(),
        "failures": failures(),
        "evaluations": evaluations(),
        "reports": reports(),
        "plans": batches.plans(),
        "batches": batches.batches(),
        "mismatches": batches.mismatches(),
    }
    for name, vectors in files.items():
        lines = (
            json.dumps(vector, default=bytes.hex, ensure_ascii=False)
            for vector in vectors
        )
        (FOLDER / f"{name}.json").write_text(
            "[\n" + ",\n".join(lines) + "\n]\n", encoding="utf-8"
        )


if __name__ == "__main__":
    main()
