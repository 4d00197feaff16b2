"""Secure aggregation as docs/protocol.md gives it, on OpenSSL and Python's integers."""

import hashlib
from dataclasses import dataclass

from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

PROTOCOL = 1
ORDER = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551


def u32(*numbers: int) -> bytes:
    return b"".join(number.to_bytes(4, "little") for number in numbers)


def scalar(number: int) -> bytes:
    return number.to_bytes(32, "big")


def labelled_hash(label: str, *parts: bytes) -> bytes:
    framed = (
        len(part).to_bytes(8, "little") + part for part in (label.encode(), *parts)
    )
    return hashlib.sha256(b"".join(framed)).digest()


def public_key(private: int) -> bytes:
    key = ec.derive_private_key(private, ec.SECP256R1()).public_key()
    return key.public_bytes(
        serialization.Encoding.X962, serialization.PublicFormat.UncompressedPoint
    )


def agree(private: int, public: bytes) -> bytes:
    other = ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), public)
    return ec.derive_private_key(private, ec.SECP256R1()).exchange(ec.ECDH(), other)


def keystream(key: bytes, length: int, offset: int = 0) -> bytes:
    counter = (offset // 16).to_bytes(16, "big")
    return (
        Cipher(algorithms.AES(key), modes.CTR(counter))
        .encryptor()
        .update(bytes(length))
    )


def share(coefficients: list[int], holder: int) -> int:
    """The secret is the first coefficient."""
    return (
        sum(term * (holder + 1) ** power for power, term in enumerate(coefficients))
        % ORDER
    )


def seal(key: bytes, seed_share: int, key_share: int) -> bytes:
    return AESGCM(key).encrypt(bytes(12), scalar(seed_share) + scalar(key_share), None)


@dataclass(frozen=True)
class Sizing:
    clients: int
    neighbours: int
    threshold: int
    dropouts: int

    @property
    def complete(self) -> bool:
        return self.neighbours == self.clients - 1

    def neighbours_of(self, client: int) -> list[int]:
        def near(other: int) -> bool:
            apart = abs(other - client)
            return (
                self.complete
                or min(apart, self.clients - apart) <= self.neighbours // 2
            )

        return [
            other for other in range(self.clients) if other != client and near(other)
        ]


@dataclass(frozen=True)
class Client:
    id: int
    channel_key: int
    mask_key: int
    seed_polynomial: list[int]
    key_polynomial: list[int]

    @property
    def seed(self) -> int:
        return self.seed_polynomial[0]

    @property
    def keys(self) -> dict[str, bytes]:
        return {
            "channel": public_key(self.channel_key),
            "mask": public_key(self.mask_key),
        }

    @property
    def commitment(self) -> bytes:
        return labelled_hash("covey seed", scalar(self.seed))


@dataclass(frozen=True)
class Context:
    digest: bytes

    def derive(self, secret: bytes, purpose: str, *parties: Client) -> bytes:
        names = (
            u32(party.id) + party.keys["channel"] + party.keys["mask"]
            for party in parties
        )
        return HKDF(
            hashes.SHA256(), 16, self.digest, purpose.encode() + b"".join(names)
        ).derive(secret)

    def self_mask(self, owner: Client) -> bytes:
        return self.derive(scalar(owner.seed), "self mask", owner)

    def pair_mask(self, one: Client, other: Client) -> bytes:
        low, high = sorted((one, other), key=lambda client: client.id)
        return self.derive(
            agree(one.mask_key, other.keys["mask"]), "pair mask", low, high
        )

    def channel(self, sender: Client, recipient: Client) -> bytes:
        return self.derive(
            agree(sender.channel_key, recipient.keys["channel"]),
            "channel",
            sender,
            recipient,
        )

    def share_hash(self, kind: int, owner: int, holder: int, value: int) -> bytes:
        return labelled_hash(
            "covey share", self.digest, u32(kind, owner, holder), scalar(value)
        )
