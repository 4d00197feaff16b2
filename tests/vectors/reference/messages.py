"""Every kind of message with its fields, and messages that must be refused."""

import re
from random import Random

import wire
from encoding import Json
from secagg import public_key

random = Random("messages")
TICKET = random.randbytes(32)
REQUESTS = {
    "CheckIn",
    "Advertise",
    "Share",
    "Upload",
    "Unmask",
    "Poll",
    "Leave",
    "Evaluate",
    "Report",
    "Offer",
    "Submit",
}
PRIME = 2**256 - 2**224 + 2**192 + 2**96 - 1


def digest() -> bytes:
    return random.randbytes(32)


KEYS = {"channel": public_key(1), "mask": public_key(2)}
ADVERT = {"version": 4, "keys": KEYS, "commitment": digest()}
MODEL = {
    "version": 4,
    "graph": digest(),
    "weights": digest(),
    "data": digest(),
    "quantized": False,
}
ENCODING = {"bits": 32, "range": 0.125, "length": 77, "sketch": None}
SKETCH = {"seed": random.randbytes(16), "kept": 70, "statistics": 7}
PEERS = [
    {"id": 0, "keys": KEYS},
    {"id": 2, "keys": {"channel": public_key(3), "mask": public_key(4)}},
]
ROSTER = {
    "id": 1,
    "clients": 9,
    "neighbours": 2,
    "threshold": 1,
    "dropouts": 3,
    "peers": PEERS,
    "encoding": ENCODING,
}
PLAIN_TRAINING = {
    "loss": "cross-entropy",
    "loss_in_graph": False,
    "output": None,
    "ignore_label": -100,
    "optimizer": "sgd",
    "learning_rate": 0.01,
    "momentum": 0.9,
    "weight_decay": None,
    "max_grad_norm": None,
    "epochs": 1,
    "batch_size": 32,
    "shuffle": True,
    "max_steps": None,
}
FULL_TRAINING = PLAIN_TRAINING | {
    "loss": "ranking",
    "loss_in_graph": True,
    "output": "scores",
    "weight_decay": 0.0,
    "max_grad_norm": 2.5,
    "shuffle": False,
    "max_steps": 200,
}


def frame(kind: str, message: bytes) -> Json:
    return {"request": TICKET + message} if kind in REQUESTS else {"reply": message}


def vector(kind: str, fields: Json) -> Json:
    return {"type": kind, "fields": fields, **frame(kind, wire.encode(kind, fields))}


def valid() -> list[Json]:
    sealed = [
        {
            "ciphertext": random.randbytes(80),
            "seed_hash": digest(),
            "key_hash": digest(),
        }
        for _ in range(2)
    ]
    samples: list[tuple[str, Json]] = [
        ("CheckIn", {"schema": None}),
        ("CheckIn", {"schema": "vocab-7 é"}),
        ("Advertise", ADVERT),
        ("Share", {"sealed": sealed, "own_seed_hash": digest()}),
        ("Upload", {"masked": random.randbytes(37)}),
        (
            "Unmask",
            {"shares": [{"owner": owner, "value": digest()} for owner in (0, 9999)]},
        ),
        *(
            ("Poll", {"step": step})
            for step in ("Advertise", "Share", "Upload", "Unmask")
        ),
        ("Leave", {}),
        ("ModelInfo", MODEL),
        (
            "Plan",
            {
                "model": MODEL,
                "training": PLAIN_TRAINING,
                "max_weight": None,
                "heartbeat_ms": 3333,
            },
        ),
        (
            "Plan",
            {
                "model": MODEL | {"quantized": True},
                "training": FULL_TRAINING,
                "max_weight": 50,
                "heartbeat_ms": 1,
            },
        ),
        ("ComeBack", {"after_ms": 7500}),
        ("Closed", {"reason": "task-ended", "version": 100}),
        ("Joined", {"cohort": random.randbytes(16), "joined": 2, "needed": 10}),
        ("Accepted", {}),
        ("Pending", {"joined": 3, "needed": 10}),
        ("Roster", ROSTER),
        ("Roster", ROSTER | {"encoding": ENCODING | {"bits": 8, "sketch": SKETCH}}),
        (
            "Inbox",
            {
                "deliveries": [
                    {"sender": sender, "ciphertext": random.randbytes(80)}
                    for sender in (0, 2)
                ]
            },
        ),
        ("Dropouts", {"ids": []}),
        ("Dropouts", {"ids": [2, 9999]}),
        ("Committed", {"version": 5, "counted": True}),
        ("Committed", {"version": 5, "counted": False}),
        ("Aborted", {"cause": "too few clients"}),
    ]
    vectors = [vector(kind, fields) for kind, fields in samples]
    # From a later schema, whose new field a reader passes over.
    later = re.sub(
        r"(table Pending \{.*?)\}", r"\1 later: string; }", wire.SCHEMA.read_text()
    )
    pending = {"joined": 1, "needed": 3}
    return [
        *vectors,
        {
            "type": "Pending",
            "fields": pending,
            "reply": wire.encode("Pending", pending | {"later": "x"}, schema=later),
        },
    ]


def of_features() -> list[Json]:
    """The messages and fields that a plain round of training lacks."""
    draw = Random("features").randbytes
    mark = {"version": 4, "digest": draw(32)}
    promise = {"cost": 0.125, "delta": 1e-6, "max_participations": 20, "central": False}
    plan = {
        "model": MODEL,
        "training": PLAIN_TRAINING,
        "max_weight": None,
        "heartbeat_ms": 3333,
    }
    survey = {
        "window": 12,
        "form": '{"measures":[]}',
        "max_strings": 0,
        "max_string_bytes": 0,
        "heartbeat_ms": 3333,
        "privacy": None,
    }
    noised = ENCODING | {"bits": 16, "sketch": SKETCH | {"statistics": 0}}
    noise = {"steps": 503.5, "variance": 99.5, "central": False, "votes": True}
    sparse = {
        "seed": draw(16),
        "clients": 9,
        "dims": [16, 3] + [0] * 6,
        "keys": [500, 40] + [0] * 6,
    }
    samples: list[tuple[str, Json]] = [
        ("Evaluate", {"schema": None, "version": None, "mark": None}),
        ("Evaluate", {"schema": None, "version": 0, "mark": None}),
        ("Evaluate", {"schema": "vocab-7", "version": 4, "mark": mark}),
        ("Report", {"schema": None, "mark": None}),
        ("Report", {"schema": "vocab-7", "mark": mark}),
        ("ModelInfo", MODEL | {"tables": draw(32)}),
        ("Plan", plan | {"scoring": {"classes": 10, "bins": 500}}),
        ("Plan", plan | {"privacy": promise}),
        (
            "Plan",
            plan
            | {
                "training": PLAIN_TRAINING | {"proximal": 0.25, "normalize_steps": True}
            },
        ),
        ("Survey", survey | {"max_strings": 1000, "max_string_bytes": 32}),
        ("Survey", survey | {"privacy": promise | {"central": True}}),
        ("Roster", ROSTER | {"encoding": None}),
        ("Roster", ROSTER | {"encoding": noised | {"noise": noise}}),
        (
            "Roster",
            ROSTER
            | {
                "encoding": noised
                | {"noise": noise | {"central": True, "votes": False}}
            },
        ),
        ("Roster", ROSTER | {"encoding": ENCODING | {"sparse": sparse}}),
        ("Roster", ROSTER | {"encoding": ENCODING | {"steps": True}}),
        ("Roster", ROSTER | {"window": {"newest": 5, "weights": [draw(32), draw(32)]}}),
        ("Advertise", ADVERT | {"revision": 1}),
        ("Leave", {"diverged": True}),
        (
            "Roster",
            ROSTER
            | {"encoding": ENCODING | {"bounds": {"trained": 0.5, "statistics": 4.0}}},
        ),
        ("Roster", ROSTER | {"encoding": noised | {"noise": noise, "diverged": True}}),
        ("ModelInfo", MODEL | {"training": FULL_TRAINING}),
    ]
    return [vector(kind, fields) for kind, fields in samples]


def invalid() -> list[Json]:
    def case(name: str, kind: str, message: bytes, code: str = "malformed") -> Json:
        return {"name": name, "code": code, **frame(kind, message)}

    def altered(name: str, kind: str, fields: Json, schema: str | None = None) -> Json:
        return case(name, kind, wire.encode(kind, fields, schema=schema))

    def with_encoding(name: str, change: Json) -> Json:
        return altered(name, "Roster", ROSTER | {"encoding": ENCODING | change})

    point, advert = KEYS["mask"], wire.encode("Advertise", ADVERT)
    # The curve has a point with x = 0, which x = p would name a second time.
    y_at_zero = pow(
        0x5AC635D8AA3A93E7B3EBBD55769886BC651D06B0CC53B0F63BCE3C3E27D2604B,
        (PRIME + 1) // 4,
        PRIME,
    )
    points = {
        "a point off the curve": point[:64] + bytes([point[64] ^ 1]),
        "the point at infinity": bytes(65),
        "the point (0, 0)": b"\x04" + bytes(64),
        "a point in hybrid form": bytes([6 + point[64] % 2]) + point[1:],
        "a compressed point with padding": bytes([2 + point[64] % 2])
        + point[1:33]
        + bytes(32),
        "a coordinate that is not reduced": b"\x04"
        + PRIME.to_bytes(32, "big")
        + y_at_zero.to_bytes(32, "big"),
    }
    off_curve = [{"id": 0, "keys": KEYS | {"channel": points["a point off the curve"]}}]
    schema = wire.SCHEMA.read_text()
    optional = schema.replace(" (required)", "")
    later = schema.replace("union Body", "table Later {}\nunion Body").replace(
        "Aborted,\n", "Aborted, Later,\n"
    )
    # `later` has the number of `Evaluate`, so its message is refused as a request among replies.
    unknown = schema.replace("union Body", "table Later {}\nunion Body").replace(
        "Survey,\n", "Survey, Later = 200,\n"
    )
    return [
        {
            "name": "a request shorter than a ticket",
            "code": "malformed",
            "request": TICKET[:31],
        },
        case("a ticket alone", "Leave", b""),
        case("an empty reply", "Accepted", b""),
        case("another file identifier", "Advertise", advert.replace(b"COVY", b"COVZ")),
        case("a message that is cut off", "Advertise", advert[:-8]),
        case(
            "a root outside the message", "Advertise", b"\xfc\xff\xff\x7f" + advert[4:]
        ),
        case("a reply as a request", "Leave", wire.encode("Accepted", {})),
        case("a request as a reply", "Accepted", wire.encode("Leave", {})),
        case(
            "text that is not UTF-8",
            "Aborted",
            wire.encode("Aborted", {"cause": "zzz"}).replace(b"zzz", b"z\xffz"),
        ),
        case(
            "a later protocol",
            "Leave",
            wire.encode("Leave", {}, protocol=2),
            "unsupported-protocol",
        ),
        case(
            "no protocol",
            "Accepted",
            wire.encode("Accepted", {}, protocol=0),
            "unsupported-protocol",
        ),
        altered("a kind of message from a later schema", "Later", {}, later),
        altered(
            "a required field left out", "Advertise", ADVERT | {"keys": None}, optional
        ),
        altered("an unknown step", "Poll", {"step": 4}),
        *(
            altered(name, "Advertise", ADVERT | {"keys": KEYS | {"mask": key}})
            for name, key in points.items()
        ),
        altered("a neighbour off the curve", "Roster", ROSTER | {"peers": off_curve}),
        altered(
            "a cohort of two",
            "Roster",
            ROSTER | {"clients": 2, "neighbours": 1, "dropouts": 0},
        ),
        altered("a cohort past the limit", "Roster", ROSTER | {"clients": 10_001}),
        altered(
            "a ring with an odd number of neighbours",
            "Roster",
            ROSTER | {"neighbours": 3},
        ),
        altered("a threshold of zero", "Roster", ROSTER | {"threshold": 0}),
        altered(
            "a threshold above the neighbours", "Roster", ROSTER | {"threshold": 3}
        ),
        altered("as many dropouts as clients", "Roster", ROSTER | {"dropouts": 9}),
        with_encoding("lanes of 24 bits", {"bits": 24}),
        with_encoding("a narrow ring without a sketch", {"bits": 8}),
        with_encoding("a range of zero", {"range": 0.0}),
        with_encoding("a range that is not a number", {"range": "nan"}),
        with_encoding("a length past the limit", {"length": 50_000_001}),
        with_encoding("a sketch of nothing", {"sketch": SKETCH | {"kept": 0}}),
        with_encoding(
            "a sketch of more than the trained values",
            {"sketch": SKETCH | {"kept": 71}},
        ),
        altered("a kind of message that no schema has", "Later", {}, unknown),
    ]
