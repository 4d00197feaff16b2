"""Vectors, updates and weight blobs as docs/protocol.md gives them, in plain arithmetic."""

import math
import struct
from dataclasses import dataclass
from typing import Any

from secagg import PROTOCOL, Context, Sizing, keystream, labelled_hash, u32

Json = dict[str, Any]


def signed(number: int, bits: int) -> int:
    half = 1 << (bits - 1)
    return (number + half) % (2 * half) - half


def pack(lanes: list[int], bits: int) -> bytes:
    """The lowest bit of the first lane comes first."""
    stream = "".join(f"{lane % (1 << bits):0{bits}b}"[::-1] for lane in lanes)
    return bytes(
        int(stream[start : start + 8][::-1], 2) for start in range(0, len(stream), 8)
    )


def lanes_of(data: bytes, bits: int) -> list[int]:
    size = bits // 8
    return [
        int.from_bytes(data[start : start + size], "little")
        for start in range(0, len(data), size)
    ]


def in_blocks(count: int, bits: int) -> int:
    """The number of lanes after padding to 16 bytes."""
    return math.ceil(count * bits / 128) * 128 // bits


@dataclass(frozen=True)
class Sketch:
    seed: bytes
    kept: int
    statistics: int

    def words(self, purpose: str, count: int) -> list[int]:
        return lanes_of(
            keystream(labelled_hash(purpose, self.seed)[:16], 4 * count), 32
        )

    def subset(self, trained: list[float]) -> list[float]:
        starts = [run * len(trained) // self.kept for run in range(self.kept + 1)]
        runs = zip(
            starts, starts[1:], self.words("covey subset", self.kept), strict=False
        )
        return [
            trained[start + word * (end - start) // 2**32] for start, end, word in runs
        ]

    def rotate(self, values: list[float]) -> list[float]:
        size, values = span(len(values)), list(values)
        for purpose, start in (
            ("covey first signs", 0),
            ("covey last signs", len(values) - size),
        ):
            words = self.words(purpose, math.ceil(size / 32))
            part = [
                values[start + j] * (-1) ** (words[j // 32] >> j % 32 & 1)
                for j in range(size)
            ]
            for i in range(size):
                terms = (
                    value * (-1) ** (i & j).bit_count() for j, value in enumerate(part)
                )
                values[start + i] = math.fsum(terms) / math.sqrt(size)
        return values


def span(length: int) -> int:
    return 1 << (length.bit_length() - 1)


@dataclass(frozen=True)
class Encoding:
    bits: int
    range: float
    length: int
    sketch: Sketch | None = None

    @property
    def narrow(self) -> bool:
        return self.bits <= 16

    @property
    def values(self) -> int:
        return self.sketch.kept if self.sketch else self.length

    @property
    def totals(self) -> int:
        return 6 + self.sketch.statistics if self.sketch else 5

    def subject(self, task: str, version: int, graph: bytes, weights: bytes) -> bytes:
        seed = self.sketch.seed if self.sketch else b""
        return labelled_hash(
            "covey update",
            task.encode(),
            u32(version),
            graph,
            weights,
            struct.pack("<d", self.range),
            seed,
        )

    def context(self, cohort: bytes, subject: bytes, sizing: Sizing) -> Context:
        sizes = (sizing.clients, sizing.neighbours, sizing.threshold, sizing.dropouts)
        numbers = u32(PROTOCOL, *sizes, self.bits, self.values, self.totals)
        return Context(labelled_hash("covey cohort", cohort, subject, numbers))

    def upload(
        self, values: list[int], totals: list[int], masks: list[tuple[bytes, int]]
    ) -> bytes:
        """`masks` has each mask's key and sign."""
        width = max(self.bits, 16)
        head = values + [0] * (in_blocks(len(values), width) - len(values))
        tail = totals + [0] * (in_blocks(len(totals) + 1, 64) - len(totals))
        split = len(head) * width // 8
        for key, sign in masks:
            stream = keystream(key, split + 8 * len(tail))
            head = [
                lane + sign * mask
                for lane, mask in zip(
                    head, lanes_of(stream[:split], width), strict=True
                )
            ]
            tail = [
                lane + sign * mask
                for lane, mask in zip(tail, lanes_of(stream[split:], 64), strict=True)
            ]
        return pack(head[: len(values)] if self.narrow else head, self.bits) + pack(
            tail, 64
        )

    def encode(
        self, result: Json, clients: int, staleness_weight: float = 1, share: float = 1
    ) -> Json:
        """A client's input, if every random rounding goes up."""
        update, statistics, examples = (
            result["update"],
            range(*result["statistics"]),
            result["examples"],
        )
        values, exact = update, []
        if self.sketch:
            exact = [update[place] for place in statistics]
            values = self.sketch.subset(
                [value for place, value in enumerate(update) if place not in statistics]
            )
        size = (
            8 * math.hypot(*values) / math.sqrt(span(len(values)))
            if self.narrow
            else max(map(abs, values))
        )
        wanted = share * min(examples, result["max_weight"] or examples)
        examples = math.floor(share * examples + 0.5)
        fitting = min([self.range / size] + [2**36 / abs(value) for value in exact])
        units = math.floor(min(wanted, fitting) * 2**24)

        def fixed(reals: list[float], limit: float, bound: int) -> list[int]:
            return [
                min(
                    bound,
                    math.ceil(real * staleness_weight * units / 2**24 / limit * bound),
                )
                for real in reals
            ]

        if self.sketch and self.narrow:
            lanes = fixed(
                self.sketch.rotate(values), self.range, 2 ** (self.bits - 1) - 1
            )
        else:
            lanes = fixed(values, self.range, (2 ** (self.bits - 1) - 1) // clients)
        metrics = [
            round(result[name] * examples * 2**20) for name in ("loss", "accuracy")
        ]
        totals = [units, examples, *metrics, int(fitting < wanted)]
        if self.sketch:
            totals += [checksum(lanes), *fixed(exact, 2**36, (2**63 - 1) // clients)]
        return {"values": lanes, "totals": totals}


def checksum(lanes: list[int]) -> int:
    return signed(
        sum(
            lane * 0x5851F42D4C957F2D**power
            for power, lane in enumerate(reversed(lanes))
        ),
        64,
    )


def float32(value: float) -> float:
    return float(struct.unpack("<f", struct.pack("<f", value))[0])


def weight_block(
    bits: int, offset: float, step: float, levels: list[int]
) -> tuple[bytes, list[float]]:
    """A block of 8 or 16 bits, and the weights that it stands for."""
    weights = [float32(float32(offset) + level * float32(step)) for level in levels]
    return struct.pack("<HHff", len(levels), bits, offset, step) + pack(
        levels, bits
    ), weights
