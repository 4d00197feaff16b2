"""Noised updates and their cost, as docs/protocol.md gives them."""

import math
import struct
from dataclasses import asdict, dataclass
from random import Random

from encoding import Encoding, Json, Sketch, signed
from samples import floats, names
from secagg import Sizing, labelled_hash
from windows import staleness_weight

SEED = bytes(range(16))


@dataclass(frozen=True)
class Noise:
    steps: float
    variance: float
    central: bool
    votes: bool

    @property
    def vote(self) -> int:
        return math.floor(self.steps / 5) if self.votes else 0

    def subject(self, usual: bytes) -> bytes:
        reals = (struct.pack("<d", real) for real in (self.steps, self.variance))
        return labelled_hash(
            "covey noise", usual, *reals, bytes([self.central, self.votes])
        )

    def encode(self, encoding: Encoding, update: list[float], behind: int) -> Json:
        """A client's input before any noise, if every random rounding goes up."""
        sketch = encoding.sketch
        assert sketch
        starts = [run * len(update) // sketch.kept for run in range(sketch.kept + 1)]
        kept = [
            value * math.sqrt(starts[run + 1] - starts[run])
            for run, value in enumerate(sketch.subset(update))
        ]
        norm = math.hypot(*kept)
        factor = self.steps / max(norm, encoding.range) * staleness_weight(behind)
        rotated = sketch.rotate([value * factor for value in kept])
        # So that a client that rotates in float32 gets the same lanes.
        assert all(abs(value - round(value)) > 1e-3 for value in rotated)
        vote = self.vote if norm <= encoding.range else -self.vote
        return {
            "values": [signed(math.ceil(value), encoding.bits) for value in rotated],
            "totals": [vote] if self.votes else [],
        }

    def cost(self, lanes: int, honest: int) -> float:
        squared = (self.steps + math.sqrt(lanes)) ** 2 + self.vote**2
        if self.central:
            return squared / (2 * self.variance)
        l1, mu = min(math.sqrt((lanes + 1) * squared), squared), honest * self.variance
        return squared / (2 * mu) + (2 * squared + 3 * l1) / (4 * mu**2)


def epsilon(cost: float, delta: float) -> float:
    least, order = min(
        (
            order * cost
            + math.log(1 - 1 / order)
            - math.log(order * delta) / (order - 1),
            order,
        )
        for order in range(2, 10_000)
    )
    # Above this a client may skip orders, and get a little more.
    assert order <= 64
    return least


def noised_updates() -> list[Json]:
    def update(name: str, encoding: Encoding, noise: Noise, behind: int = 0) -> Json:
        random = Random(name)
        values = floats(random, encoding.length, 0.1)
        model = names(random)
        return {
            "name": name,
            **model,
            "encoding": asdict(encoding) | {"noise": asdict(noise)},
            "subject": noise.subject(encoding.subject(**model)),
            "clients": 10,
            "update": values,
            "behind": behind,
            **(noise.encode(encoding, values, behind) if noise.central else {}),
        }

    return [
        update(
            "within the norm",
            Encoding(32, 2.0, 8, Sketch(SEED, 8, 0)),
            Noise(1000.0, 1e6, True, False),
        ),
        update(
            "a subset, with a vote for",
            Encoding(16, 1.5, 30, Sketch(SEED, 13, 0)),
            Noise(503.5, 2.5e5, True, True),
        ),
        update(
            "clipped, with a vote against",
            Encoding(12, 0.125, 11, Sketch(SEED, 11, 0)),
            Noise(128.0, 4096.0, True, True),
        ),
        update(
            "clipped, and two versions behind",
            Encoding(64, 0.125, 12, Sketch(SEED, 5, 0)),
            Noise(900.0, 8e5, True, True),
            2,
        ),
        update(
            "distributed",
            Encoding(16, 1.0, 4, Sketch(SEED, 4, 0)),
            Noise(256.0, 99.5, False, True),
        ),
    ]


def costs() -> list[Json]:
    def cost(name: str, noise: Noise, kept: int, sizing: Sizing, percent: int) -> Json:
        staying = sizing.clients - sizing.dropouts
        if sizing.complete:
            staying = min(staying, sizing.threshold)
        corrupt = math.ceil(percent * sizing.clients / 100)
        rho = noise.cost(kept, max(staying - corrupt, 1))
        encoding = Encoding(32, 1.0, kept, Sketch(SEED, kept, 0))
        return {
            "name": name,
            "encoding": asdict(encoding) | {"noise": asdict(noise)},
            "sizing": asdict(sizing),
            "collusion_percent": percent,
            "cost": rho,
            "delta": 1e-6,
            "epsilons": [
                {"participations": times, "epsilon": epsilon(times * rho, 1e-6)}
                for times in (1, 20, 1000)
            ],
        }

    complete, ring = Sizing(10, 9, 8, 2), Sizing(500, 60, 30, 100)
    return [
        cost("central", Noise(4096.0, 4e8, True, False), 1000, complete, 5),
        cost("central, with votes", Noise(4096.0, 2e7, True, True), 1000, complete, 5),
        cost("distributed, on a ring", Noise(2048.0, 3e4, False, True), 1000, ring, 5),
        cost(
            "a threshold below those who stay",
            Noise(64.0, 900.0, False, False),
            3,
            Sizing(10, 9, 7, 1),
            20,
        ),
        cost(
            "no honest client but itself",
            Noise(64.0, 9000.0, False, False),
            3,
            complete,
            90,
        ),
    ]
