"""Plans' digests, whole batches, and offers and parts that must be refused."""

import base64
from random import Random

import hpke
import terms as rules
import wire
from encoding import Encoding, Json, signed
from messages import FULL_TRAINING, MODEL, PLAIN_TRAINING, TICKET, frame, vector
from secagg import ORDER, public_key, scalar

draw = Random("batches").randbytes
SIGNING, OTHER_SIGNING, BATCH_KEY = (
    hpke.derive_private_key(draw(32)) for _ in range(3)
)
HELPER, BATCH, ORIGIN = rules.helper_key(SIGNING), draw(16), "https://example.org"

PROMISE = {"cost": 0.875, "delta": 1e-6, "max_participations": 1, "central": True}
NOISED = {"privacy": PROMISE, "helper_noise": True}
PLAN = {
    "model": MODEL,
    "training": PLAIN_TRAINING,
    "max_weight": None,
    "heartbeat_ms": 3333,
    "helper": HELPER,
}
SURVEY = {
    "window": 4,
    "form": '{"measures":[]}',
    "max_strings": 0,
    "max_string_bytes": 0,
    "heartbeat_ms": 3333,
    "privacy": None,
    "helper": HELPER,
}
LIMITED = {
    "scoring": {"classes": 10, "bins": 0},
    "limits": {"max_examples": 10, "least_loss": 0.5, "most_loss": 5.0},
}
EXACT: Json = {"bits": 32, "range": 0.125, "length": 6, "sketch": None}
NOISE = {"steps": 503.5, "variance": 150_000.25, "central": True, "votes": True}
CLIPPED: Json = EXACT | {
    "sketch": {"seed": BATCH, "kept": 6, "statistics": 0},
    "noise": NOISE,
    "helper_noise": True,
}


def plans() -> list[Json]:
    sizes = {"sizes": {"least": 100, "most": 120, "max_dropout": 0.25}}
    full = {
        "model": MODEL | {"quantized": True, "tables": bytes(range(32))},
        "training": FULL_TRAINING | {"proximal": 0.25, "normalize_steps": True},
        "max_weight": 50,
        "scoring": {"classes": 10, "bins": 500},
    }
    samples: list[tuple[str, Json]] = [
        ("Plan", PLAN),
        ("Plan", PLAN | {"heartbeat_ms": 1}),
        ("Plan", PLAN | NOISED | sizes | full),
        ("Plan", PLAN | NOISED | LIMITED),
        ("Survey", SURVEY | {"max_strings": 1000, "max_string_bytes": 32}),
        ("Survey", SURVEY | NOISED | sizes),
    ]
    return [
        {"reply": wire.encode(kind, plan), "digest": rules.plan_digest(kind, plan)}
        for kind, plan in samples
    ]


def sign(offer: Json, change: Json | None = None, private: int = SIGNING) -> Json:
    """The offer as a helper would sign it, with its binding made to fit."""
    terms = offer["terms"] | {"binding": rules.binding(offer)} | (change or {})
    signature = rules.signature(private, terms, offer["key"])
    return offer | {"terms": terms, "signature": signature}


def offered(
    kind: str, encoding: Json | None, layout: tuple[int, int, int], digests: list[bytes]
) -> Json:
    """The last of the `digests` is that of version 4."""
    terms = {
        "protocol": 1,
        "batch": BATCH,
        "origin": ORIGIN,
        "task": "notes é",
        "helper": HELPER,
        **dict(zip(("bits", "values", "totals"), layout, strict=True)),
        **rules.bound_and_sigma(encoding),
        "min_reports": 3,
        "max_reports": 6,
        "expiry": 2**32 + 5,
    }
    accepts = {"kind": kind, "encoding": encoding, "newest": 3 + len(digests)}
    return sign(
        {"terms": terms, "key": public_key(BATCH_KEY), **accepts, "plans": digests}
    )


NOISED_PLAN = rules.plan_digest("Plan", PLAN | NOISED)
OFFER = offered("Training", CLIPPED, (32, 6, 1), [draw(32), NOISED_PLAN])
EXACT_OFFER = offered("Training", EXACT, (32, 6, 5), [rules.plan_digest("Plan", PLAN)])


def expected(offer: Json) -> Json:
    """What the client of an honest offer knows beforehand."""
    return {
        "helper": base64.urlsafe_b64encode(HELPER).decode(),
        "origin": ORIGIN,
        "task": offer["terms"]["task"],
        "kind": offer["kind"],
        "version": 4,
        "plan": offer["plans"][-1],
    }


def report(terms: Json, random: Random, key: bytes = public_key(BATCH_KEY)) -> Json:
    nonce, seed, material = map(random.randbytes, (16, 16, 32))
    info = b"covey report seed" + rules.terms_digest(terms)
    sealed = hpke.seal(key, info, nonce, seed, material)
    values, totals = (
        [random.randrange(-100, 100) for _ in range(terms[name])]
        for name in ("values", "totals")
    )
    masked = Encoding(terms["bits"], 1, 1).upload(values, totals, [(seed, 1)])
    closing = masked[-16:] if terms["totals"] % 2 == 0 else bytes(8) + masked[-8:]
    fields = {"nonce": nonce, "sealed": sealed, "masked": masked}
    return {
        "random": nonce + seed + material,
        "values": values,
        "totals": totals,
        "request": TICKET + wire.encode("Submit", fields),
        "part": nonce + sealed + closing,
    }


def unopened(terms: Json, random: Random) -> list[Json]:
    part = report(terms, random)["part"]

    def flipped(place: int) -> bytes:
        return part[:place] + bytes([part[place] ^ 1]) + part[place + 1 :]

    parts = {
        "another nonce": flipped(0),
        "an encapsulated key off the curve": flipped(80),
        "another encapsulated key": part[:16] + public_key(7) + part[81:],
        "an altered ciphertext": flipped(81),
        "an altered tag": flipped(112),
        "a vector that does not end in its mask": flipped(128),
        "other terms": report(terms | {"min_reports": 4}, random)["part"],
        "another batch's key": report(terms, random, public_key(7))["part"],
    }
    return [{"name": name, "part": part} for name, part in parts.items()]


def batches() -> list[Json]:
    def batch(name: str, offer: Json) -> Json:
        random, terms = Random(name), offer["terms"]
        reports = [report(terms, random) for _ in range(3)]
        sums = {
            part: [
                signed(sum(lanes), bits)
                for lanes in zip(*(each[part] for each in reports), strict=True)
            ]
            for part, bits in (("values", terms["bits"]), ("totals", 64))
        }
        noised = terms["sigma"] > 0
        return {
            "name": name,
            "signing_key": scalar(SIGNING),
            "batch_key": scalar(BATCH_KEY),
            "expected": expected(offer),
            "reply": wire.encode("Offered", offer),
            "terms": rules.terms_digest(terms),
            "cost": terms["bound"] ** 2 / (2 * terms["sigma"] ** 2) if noised else None,
            "staleness": len(offer["plans"]) - 1,
            "reports": reports,
            "sum": sums,
            "unopened": unopened(terms, random),
        }

    # Its 8 values fill whole bytes, since spare bits may hold anything.
    sketch = CLIPPED["sketch"] | {"kept": 8}
    narrow = CLIPPED | {"bits": 7, "length": 9, "sketch": sketch, "diverged": True}
    tables = EXACT | {
        "steps": True,
        "bounds": {"trained": 0.5, "statistics": 4.0},
        "sparse": {
            "seed": BATCH,
            "clients": 6,
            "dims": [1] + [0] * 7,
            "keys": [1] + [0] * 7,
        },
    }
    survey = rules.plan_digest("Survey", SURVEY)
    return [
        batch("noised, and one version behind", OFFER),
        batch("exact", EXACT_OFFER),
        batch("a ring that wraps", offered("Evaluation", narrow, (7, 8, 2), [survey])),
        batch("exact statistics", offered("Statistics", None, (64, 3, 0), [survey])),
        # The table has 40 cells of 5 lanes, and the histograms take 32 totals.
        batch("tables", offered("Training", tables, (32, 206, 38), [NOISED_PLAN])),
    ]


def mismatches() -> list[Json]:
    def case(name: str, mismatch: str, offer: Json, honest: Json = OFFER) -> Json:
        reply = wire.encode("Offered", offer)
        fields = {"expected": expected(honest), "reply": reply}
        return {"name": name, "mismatch": mismatch, **fields}

    def with_encoding(change: Json) -> Json:
        return OFFER | {"encoding": CLIPPED | change}

    terms, signature = OFFER["terms"], OFFER["signature"]
    other = {"helper": rules.helper_key(OTHER_SIGNING)}
    numbers = [
        "values",
        "totals",
        "bound",
        "sigma",
        "min_reports",
        "max_reports",
        "expiry",
    ]
    unsigned = {
        **{name: terms[name] + 1 for name in numbers},
        "batch": bytes(16),
        "origin": "local",
        "task": "other",
        "bits": 64,
        "binding": bytes(32),
    }
    unbound = {
        "kind": OFFER | {"kind": "Evaluation"},
        "newest": OFFER | {"newest": 4},
        "plans": OFFER | {"plans": [bytes(32), NOISED_PLAN]},
        "range": with_encoding({"range": 0.25}),
    }
    lying = {
        "origin": ("Origin", "https://example.com"),
        "task": ("Work", "other"),
        "bound": ("Noise", terms["bound"] - 1),
        "sigma": ("Noise", terms["sigma"] - 1),
        "totals": ("Layout", 0),
        "bits": ("Layout", 64),
    }
    several = EXACT_OFFER | {"newest": 5, "plans": [bytes(32), *EXACT_OFFER["plans"]]}
    tally = offered("Evaluation", None, (64, 0, 6), [NOISED_PLAN])
    return [
        *(
            case(f"{name}, after signing", "Signature", OFFER | {"terms": terms | edit})
            for name, value in unsigned.items()
            for edit in [{name: value}]
        ),
        case("another key", "Signature", OFFER | {"key": public_key(7)}),
        case("a signature of zeros", "Signature", OFFER | {"signature": bytes(64)}),
        case(
            "an s that is not reduced",
            "Signature",
            OFFER | {"signature": signature[:32] + scalar(ORDER)},
        ),
        case("another signer", "Signature", sign(OFFER, None, OTHER_SIGNING)),
        case("another helper", "Helper", sign(OFFER, other, OTHER_SIGNING)),
        *(case(f"{name}, unbound", "Binding", each) for name, each in unbound.items()),
        *(
            case(f"{name}, signed", mismatch, sign(OFFER, {name: value}))
            for name, (mismatch, value) in lying.items()
        ),
        case("other work", "Work", sign(unbound["kind"])),
        case("the plan as another version's", "Plan", sign(unbound["newest"])),
        case("a later version only", "Plan", sign(OFFER | {"newest": 6})),
        case("an earlier version only", "Plan", sign(OFFER | {"newest": 3})),
        case("no plans", "Plan", sign(OFFER | {"plans": []})),
        case("an exact sum of two plans", "SeveralPlans", sign(several), EXACT_OFFER),
        case("central noise", "Noise", sign(with_encoding({"helper_noise": False}))),
        case(
            "noise on what nothing clips",
            "Noise",
            sign(EXACT_OFFER, {"bound": 1, "sigma": 1000}),
            EXACT_OFFER,
        ),
        case(
            "too many tallies", "Invalid", sign(tally, {"max_reports": 10_001}), tally
        ),
        case(
            "a key off the curve", "Invalid", sign(OFFER | {"key": b"\4" + bytes(64)})
        ),
    ]


def valid_messages() -> list[Json]:
    mark = {"version": 4, "digest": bytes(range(32))}
    ask = {"origin": ORIGIN, "kind": "Training", "version": 4, "plan": NOISED_PLAN}
    submit = {"nonce": BATCH, "sealed": bytes(range(97)), "masked": bytes(range(37))}
    samples: list[tuple[str, Json]] = [
        ("CheckIn", {"schema": None, "origin": "local", "reported": BATCH}),
        ("Plan", PLAN),
        ("Plan", PLAN | NOISED),
        ("Survey", SURVEY | NOISED),
        ("Offer", ask),
        ("Offer", ask | {"kind": "Statistics", "reported": BATCH, "mark": mark}),
        ("Offered", OFFER),
        ("Submit", submit | {"mark": None}),
        ("Submit", submit | {"mark": mark}),
    ]
    return [vector(kind, fields) for kind, fields in samples]


def invalid_messages() -> list[Json]:
    def case(name: str, kind: str, fields: Json) -> Json:
        message = frame(kind, wire.encode(kind, fields))
        return {"name": name, "code": "malformed", **message}

    impossible: dict[str, Json] = {
        "terms of a later protocol": {"protocol": 2},
        "terms without an origin": {"origin": ""},
        "terms with a line break in the task": {"task": "a\nb"},
        "terms with lanes of 24 bits": {"bits": 24},
        "terms with too many lanes": {"values": 2**32 - 1},
        "terms with too much noise": {"sigma": 2**40 + 1},
        "terms with noise and no bound": {"bound": 0},
        "terms for no reports": {"min_reports": 0},
        "terms for fewer reports than they need": {"max_reports": 2},
        "terms for too many reports": {"max_reports": 1_000_001},
    }
    roster = {"id": 0, "clients": 3, "neighbours": 2, "threshold": 2, "peers": []}
    return [
        *(
            case(name, "Offered", sign(OFFER, change))
            for name, change in impossible.items()
        ),
        case(
            "bins that the limits rule out",
            "Plan",
            PLAN | NOISED | LIMITED | {"scoring": {"classes": 10, "bins": 500}},
        ),
        case("an unknown kind of work", "Offered", OFFER | {"kind": 3}),
        case(
            "a helper's noise and no helper", "Plan", PLAN | NOISED | {"helper": None}
        ),
        case("a helper and central noise", "Survey", SURVEY | {"privacy": PROMISE}),
        case("a helper's noise in a cohort", "Roster", roster | {"encoding": CLIPPED}),
    ]
