"""The hashes, the bound and the signature of docs/helper-protocol.md, from messages' fields."""

import math
import struct
from typing import Any

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, utils
from encoding import Json
from secagg import labelled_hash, public_key, scalar, u32
from tables import content

KINDS = ["Training", "Evaluation", "Statistics"]


def f64(*numbers: Any) -> bytes:
    """What is absent gives no bytes."""
    return b"".join(struct.pack("<d", each) for each in numbers if each is not None)


def doubles(fields: Json | None, names: str) -> bytes:
    return f64(*(fields.get(name, 0) for name in names.split())) if fields else b""


def mechanism(noise: Json, table: Json) -> int:
    return (2 if table.get("helper_noise") else 1) if noise["central"] else 0


def shared_parts(plan: Json) -> list[bytes]:
    """What a Plan and a Survey both end in."""
    promise = plan.get("privacy")
    privacy = f64(mechanism(promise, plan)) if promise else b""
    return [
        privacy + doubles(promise, "cost delta max_participations"),
        doubles(plan.get("sizes"), "least most max_dropout"),
        plan.get("helper", b""),
    ]


def plan_digest(kind: str, plan: Json) -> bytes:
    if kind == "Survey":
        return labelled_hash(
            "covey statistics plan",
            doubles(plan, "window max_strings max_string_bytes"),
            plan["form"].encode(),
            *shared_parts(plan),
        )
    model, train = plan["model"], plan["training"]
    numbers = "ignore_label learning_rate momentum epochs batch_size shuffle proximal"
    training = labelled_hash(
        "covey training",
        *((train[name] or "").encode() for name in ("loss", "output", "optimizer")),
        f64(train["loss_in_graph"], train["output"] is not None)
        + doubles(train, numbers + " normalize_steps"),
        *(f64(train[name]) for name in ("weight_decay", "max_grad_norm", "max_steps")),
    )
    return labelled_hash(
        "covey plan",
        doubles(model, "version quantized"),
        model["graph"],
        content(model["weights"], model.get("tables")),
        model["data"],
        training,
        f64(plan["max_weight"]),
        doubles(plan.get("scoring"), "classes bins")
        + doubles(plan.get("limits"), "max_examples least_loss most_loss"),
        *shared_parts(plan),
    )


def encoding_digest(encoding: Json) -> bytes:
    sketch, noise, sparse = map(encoding.get, ("sketch", "noise", "sparse"))
    digest = labelled_hash(
        "covey encoding",
        doubles(encoding, "bits range length steps diverged"),
        sketch["seed"] if sketch else b"",
        doubles(sketch, "kept statistics"),
        (f64(mechanism(noise, encoding)) if noise else b"")
        + doubles(noise, "steps variance votes"),
        doubles(encoding.get("bounds"), "trained statistics"),
    )
    if not sparse:
        return digest
    sizes = (u32(sparse["clients"]), u32(*sparse["dims"]), u32(*sparse["keys"]))
    return labelled_hash("covey tables", digest, sparse["seed"], *sizes)


def binding(offer: Json) -> bytes:
    return labelled_hash(
        "covey accepts",
        u32(KINDS.index(offer["kind"]), offer["newest"]),
        encoding_digest(offer["encoding"]) if offer["encoding"] else b"",
        b"".join(offer["plans"]),
    )


def bound_and_sigma(encoding: Json | None) -> Json:
    if not encoding or "noise" not in encoding:
        return {"bound": 0, "sigma": 0}
    noise = encoding["noise"]
    vote = math.floor(0.2 * noise["steps"]) if noise["votes"] else 0
    values = noise["steps"] + math.sqrt(encoding["sketch"]["kept"])
    return {
        "bound": math.ceil(math.sqrt(values * values + vote * vote)) + 1,
        "sigma": math.ceil(math.sqrt(noise["variance"])),
    }


def terms_digest(terms: Json) -> bytes:
    names = "protocol bits values totals bound sigma min_reports max_reports expiry"
    return labelled_hash(
        "covey terms",
        terms["batch"],
        terms["origin"].encode(),
        terms["task"].encode(),
        terms["helper"],
        b"".join(terms[name].to_bytes(8, "little") for name in names.split()),
        terms["binding"],
    )


def helper_key(private: int) -> bytes:
    point = public_key(private)
    return bytes([2 + point[64] % 2]) + point[1:33]


def signature(private: int, terms: Json, key: bytes) -> bytes:
    message = labelled_hash("covey batch key", terms_digest(terms), key)
    signed = ec.derive_private_key(private, ec.SECP256R1()).sign(
        message, ec.ECDSA(hashes.SHA256(), deterministic_signing=True)
    )
    return b"".join(map(scalar, utils.decode_dss_signature(signed)))
