"""RFC 9180's base mode, with DHKEM(P-256, HKDF-SHA256), HKDF-SHA256 and AES-128-GCM."""

import hmac

from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from secagg import ORDER, agree, public_key

KEM = b"KEM\x00\x10"
SUITE = b"HPKE\x00\x10\x00\x01\x00\x01"


def extract(suite: bytes, salt: bytes, label: str, secret: bytes) -> bytes:
    """LabeledExtract, of section 4."""
    return hmac.digest(salt, b"HPKE-v1" + suite + label.encode() + secret, "sha256")


def expand(suite: bytes, key: bytes, label: str, info: bytes, length: int) -> bytes:
    """LabeledExpand. No output here is longer than one block of HKDF."""
    labelled = length.to_bytes(2, "big") + b"HPKE-v1" + suite + label.encode() + info
    return hmac.digest(key, labelled + b"\x01", "sha256")[:length]


def derive_private_key(material: bytes) -> int:
    """DeriveKeyPair, of section 7.1.3."""
    key = extract(KEM, b"", "dkp_prk", material)
    candidates = (
        int.from_bytes(expand(KEM, key, "candidate", bytes([counter]), 32), "big")
        for counter in range(256)
    )
    return next(number for number in candidates if 0 < number < ORDER)


def seal(
    recipient: bytes, info: bytes, aad: bytes, text: bytes, material: bytes
) -> bytes:
    """The encapsulated key and the ciphertext. `material` gives the ephemeral key."""
    ephemeral = derive_private_key(material)
    encapsulated = public_key(ephemeral)
    # Encap, of section 4.1.
    agreed = extract(KEM, b"", "eae_prk", agree(ephemeral, recipient))
    shared = expand(KEM, agreed, "shared_secret", encapsulated + recipient, 32)
    # KeySchedule, of section 5.1, in mode 0.
    context = b"\x00" + extract(SUITE, b"", "psk_id_hash", b"")
    context += extract(SUITE, b"", "info_hash", info)
    secret = extract(SUITE, shared, "secret", b"")
    key = expand(SUITE, secret, "key", context, 16)
    nonce = expand(SUITE, secret, "base_nonce", context, 12)
    return encapsulated + AESGCM(key).encrypt(nonce, text, aad)


def check_against_the_rfc() -> None:
    """The first encryption of appendix A.3.1."""
    recipient, ephemeral, ciphertext = map(
        bytes.fromhex,
        (
            "668b37171f1072f3cf12ea8a236a45df23fc13b82af3609ad1e354f6ef817550",
            "4270e54ffd08d79d5928020af4686d8f6b7d35dbe470265f1f5aa22816ce860e",
            (
                "5ad590bb8baa577f8619db35a36311226a896e7342a6d836d8b7bcd2f20b6c7f"
                "9076ac232e3ab2523f39513434"
            ),
        ),
    )
    sealed = seal(
        public_key(derive_private_key(recipient)),
        b"Ode on a Grecian Urn",
        b"Count-0",
        b"Beauty is truth, truth beauty",
        ephemeral,
    )
    assert sealed[65:] == ciphertext
