"""Updates under bounds, and failures under noise, as docs/protocol.md gives them."""

import math
import struct
from dataclasses import asdict
from random import Random

from encoding import Encoding, Json, Sketch
from noise import SEED, Noise
from samples import RESULT, floats, names
from secagg import labelled_hash


def allowances(steps: int, momentum: float) -> list[float]:
    velocity = distance = 0.0
    for _ in range(steps):
        velocity = momentum * velocity + 1
        distance += velocity
    return [max(math.sqrt(distance), distance / 8), min(math.sqrt(steps), 4)]


def histogram(size: float) -> list[int]:
    place = min(63, max(0, math.floor(math.log2(size)) + 33)) if size else 0
    return [1 << 16 * (place % 4) if lane == place // 4 else 0 for lane in range(16)]


def bounded_updates() -> list[Json]:
    def update(
        name: str, encoding: Encoding, bounds: list[float], momentum: float = 0
    ) -> Json:
        random, steps = Random(name), 30
        values, model = floats(random, encoding.length, 0.1), names(random)
        result = RESULT | {"update": values, "statistics": [4, 7]}
        lengths = [math.hypot(*values[:4], *values[7:]), math.hypot(*values[4:7])]
        sizes = [
            a / b for a, b in zip(lengths, allowances(steps, momentum), strict=True)
        ]
        share = min(1, *((a / b) ** 2 for a, b in zip(bounds, sizes, strict=True)))
        lanes = encoding.encode(result, 10, share=share)
        lanes["totals"][5:5] = histogram(sizes[0]) + histogram(sizes[1])
        stated = struct.pack("<2d", *bounds)
        return {
            "name": name,
            **model,
            "encoding": asdict(encoding)
            | {"bounds": {"trained": bounds[0], "statistics": bounds[1]}},
            "subject": labelled_hash("covey bounds", encoding.subject(**model), stated),
            "clients": 10,
            **result,
            "taken": steps,
            "momentum": momentum,
            **lanes,
        }

    return [
        update("within its bounds", Encoding(32, 64.0, 12), [1.0, 1.0]),
        update("an outlier", Encoding(32, 64.0, 12), [2.0**-6, 1.0]),
        update("by its statistics", Encoding(32, 64.0, 12), [1.0, 2.0**-7]),
        update("with momentum", Encoding(32, 64.0, 12), [2.0**-8, 1.0], 0.9),
        update("with a sketch", Encoding(8, 12.0, 67, Sketch(SEED, 64, 3)), [1.0, 1.0]),
    ]


def failures() -> list[Json]:
    def failure(diverged: bool, votes: bool) -> Json:
        encoding, noise = (
            Encoding(32, 2.0, 8, Sketch(SEED, 8, 0)),
            Noise(503.5, 2.5e5, True, votes),
        )
        return {
            "name": f"diverged: {diverged}, votes: {votes}",
            "encoding": asdict(encoding) | {"noise": asdict(noise), "diverged": True},
            "clients": 10,
            "diverged": diverged,
            "values": [0] * 8,
            "totals": [0] * votes + [math.floor(noise.steps) * diverged],
        }

    return [failure(True, True), failure(True, False), failure(False, True)]
