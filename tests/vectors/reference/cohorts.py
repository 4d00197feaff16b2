"""Whole cohorts: each client's secrets, what it derives from them, and every message."""

import hashlib
from dataclasses import asdict
from random import Random

import wire
from encoding import Encoding, Json, Sketch, signed
from secagg import ORDER, Client, Context, Sizing, scalar, seal, share

TASK, VERSION = "pingüinos", 7
# Inputs repeat with this period, which no lane, block or chunk has.
PERIOD = 11


def deal(context: Context, owner: Client, holder: Client) -> Json:
    seed_share, key_share = (
        share(terms, holder.id)
        for terms in (owner.seed_polynomial, owner.key_polynomial)
    )
    channel = context.channel(owner, holder)
    return {
        "id": holder.id,
        "keys": holder.keys,
        "channel_key": channel,
        "pair_mask_key": context.pair_mask(owner, holder),
        "seed_share": scalar(seed_share),
        "key_share": scalar(key_share),
        "sealed": {
            "ciphertext": seal(channel, seed_share, key_share),
            "seed_hash": context.share_hash(0, owner.id, holder.id, seed_share),
            "key_hash": context.share_hash(1, owner.id, holder.id, key_share),
        },
    }


class Cohort:
    """`silent` clients never share, and `dropped` ones never upload."""

    def __init__(
        self,
        name: str,
        sizing: Sizing,
        encoding: Encoding,
        silent: set[int],
        dropped: set[int],
    ):
        self.name, self.sizing, self.encoding, self.silent, self.dropped = (
            name,
            sizing,
            encoding,
            silent,
            dropped,
        )
        self.random = Random(name)
        self.id, self.graph, self.weights = (
            self.random.randbytes(length) for length in (16, 32, 32)
        )
        self.subject = encoding.subject(TASK, VERSION, self.graph, self.weights)
        self.context = encoding.context(self.id, self.subject, sizing)
        self.clients = [self.new_client(place) for place in range(sizing.clients)]

    def new_client(self, place: int) -> Client:
        def polynomial() -> list[int]:
            return [
                self.random.randrange(1, ORDER) for _ in range(self.sizing.threshold)
            ]

        channel_key, seeds, keys = (
            self.random.randrange(1, ORDER),
            polynomial(),
            polynomial(),
        )
        return Client(place, channel_key, keys[0], seeds, keys)

    def transcript(self, client: Client) -> Json:
        ticket, sizing = self.random.randbytes(32), self.sizing
        neighbours = [self.clients[other] for other in sizing.neighbours_of(client.id)]
        dealt = [deal(self.context, client, other) for other in neighbours]
        peers = [{"id": other.id, "keys": other.keys} for other in neighbours]
        advert = {
            "version": VERSION,
            "keys": client.keys,
            "commitment": client.commitment,
        }
        roster = {
            "id": client.id,
            **asdict(sizing),
            "peers": peers,
            "encoding": asdict(self.encoding),
        }
        record: Json = {
            "ticket": ticket,
            "channel_key": scalar(client.channel_key),
            "seed_polynomial": [scalar(term) for term in client.seed_polynomial],
            "key_polynomial": [scalar(term) for term in client.key_polynomial],
            "keys": client.keys,
            "self_mask_key": self.context.self_mask(client),
            "neighbours": dealt,
            "advertise": ticket + wire.encode("Advertise", advert),
            "roster": wire.encode("Roster", roster),
        }
        if client.id in self.silent:
            return record
        own_share = share(client.seed_polynomial, client.id)
        own_hash = self.context.share_hash(0, client.id, client.id, own_share)
        shares = {
            "sealed": [each["sealed"] for each in dealt],
            "own_seed_hash": own_hash,
        }
        held = {
            other.id: deal(self.context, other, client)
            for other in neighbours
            if other.id not in self.silent
        }
        inbox = [
            {"sender": sender, "ciphertext": each["sealed"]["ciphertext"]}
            for sender, each in held.items()
        ]
        record |= {
            "share": ticket + wire.encode("Share", shares),
            "inbox": wire.encode("Inbox", {"deliveries": inbox}),
        }
        if client.id in self.dropped:
            return record

        reveal = {
            owner: each["key_share" if owner in self.dropped else "seed_share"]
            for owner, each in held.items()
        }
        if sizing.complete:
            reveal[client.id] = scalar(own_share)
        revealed = [
            {"owner": owner, "value": value} for owner, value in sorted(reveal.items())
        ]
        masks = [
            (each["pair_mask_key"], 1 if client.id < each["id"] else -1)
            for each in dealt
            if each["id"] in held
        ]
        return (
            record
            | self.upload(ticket, [(record["self_mask_key"], 1), *masks])
            | {
                "dropouts": wire.encode(
                    "Dropouts",
                    {"ids": [owner for owner in held if owner in self.dropped]},
                ),
                "unmask": ticket + wire.encode("Unmask", {"shares": revealed}),
            }
        )

    def upload(self, ticket: bytes, masks: list[tuple[bytes, int]]) -> Json:
        encoding = self.encoding
        # Within 48 bits, so that sums stay exact as JSON numbers.
        values = [
            signed(self.random.getrandbits(48), min(encoding.bits, 48))
            for _ in range(PERIOD)
        ]
        totals = [
            signed(self.random.getrandbits(48), 48) for _ in range(encoding.totals)
        ]
        masked = encoding.upload(
            [values[lane % PERIOD] for lane in range(encoding.values)], totals, masks
        )
        record: Json = {
            "values": values,
            "totals": totals,
            "masked_sha256": hashlib.sha256(masked).digest(),
        }
        return record | (
            {"upload": ticket + wire.encode("Upload", {"masked": masked})}
            if len(masked) < 1000
            else {}
        )

    def vector(self) -> Json:
        clients = [self.transcript(client) for client in self.clients]
        inputs = [client for client in clients if "values" in client]
        values, totals = (
            [sum(lanes) for lanes in zip(*(each[key] for each in inputs), strict=True)]
            for key in ("values", "totals")
        )
        return {
            "name": self.name,
            "task": TASK,
            "version": VERSION,
            "graph": self.graph,
            "weights": self.weights,
            "cohort": self.id,
            "subject": self.subject,
            "context": self.context.digest,
            "clients": clients,
            "sum": {
                "values": [signed(value, self.encoding.bits) for value in values],
                "totals": totals,
            },
        }


def false_dealer() -> Json:
    """Client 1 deals sound shares of a mask key that it never advertised, and drops out."""
    cohort = Cohort(
        "shares of a false mask key",
        Sizing(4, 3, 3, 1),
        Encoding(32, 1.0, 3),
        set(),
        {1},
    )
    cohort.clients[1].key_polynomial[0] += 1
    return cohort.vector() | {"sum": None}


def cohorts() -> list[Json]:
    three, seed = Sizing(3, 2, 3, 0), bytes(range(16))
    honest = [
        Cohort(
            "complete graph, 64 bits, one dropout",
            Sizing(4, 3, 3, 1),
            Encoding(64, 2.0**24, 5),
            set(),
            {2},
        ),
        Cohort(
            "ring, 32 bits, one silent, one dropout",
            Sizing(7, 4, 2, 2),
            Encoding(32, 0.5, 13),
            {6},
            {1},
        ),
        Cohort(
            "11 bits, packed",
            three,
            Encoding(11, 0.3, 40, Sketch(seed, 21, 2)),
            set(),
            set(),
        ),
        Cohort(
            "16 bits, long",
            three,
            Encoding(16, 3.0, 300_001, Sketch(seed, 300_001, 0)),
            set(),
            set(),
        ),
        Cohort("32 bits, long", three, Encoding(32, 3.0, 150_001), set(), set()),
    ]
    return [cohort.vector() for cohort in honest] + [false_dealer()]
