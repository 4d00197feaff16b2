"""The invertible Bloom lookup table, as docs/protocol.md gives it."""

import math

from encoding import lanes_of
from secagg import labelled_hash


class Lookup:
    def __init__(
        self,
        seed: bytes,
        capacity: int,
        clients: int,
        bits: int,
        key_bytes: int,
        dim: int,
    ):
        self.seed = seed
        self.part = math.ceil((13 * capacity // 10 + 4 * math.isqrt(capacity) + 32) / 4)
        self.limb_bits = bits - (clients - 1).bit_length()
        self.limbs = math.ceil((8 * key_bytes + 16) / self.limb_bits)
        self.cells = [[0] * (1 + self.limbs + dim) for _ in range(4 * self.part)]

    def add(self, key: bytes, values: list[int]) -> None:
        digest = labelled_hash("covey iblt", self.seed, key)
        checked = int.from_bytes(key + digest[16:], "little")
        limbs = [
            (checked >> limb * self.limb_bits) % 2**self.limb_bits
            for limb in range(self.limbs)
        ]
        for part, word in enumerate(lanes_of(digest[:16], 32)):
            cell = self.cells[part * self.part + word * self.part // 2**32]
            for lane, term in enumerate([1, *limbs, *values]):
                cell[lane] += term

    @property
    def lanes(self) -> list[int]:
        return [lane for cell in self.cells for lane in cell]
