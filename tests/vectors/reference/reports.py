"""Statistics, as docs/protocol.md gives them."""

import json
import math
from collections import Counter
from dataclasses import asdict
from random import Random

from encoding import Encoding, Json, Sketch, signed
from evaluation import mark
from lookup import Lookup
from noise import Noise
from samples import TASK
from secagg import labelled_hash, u32

WINDOW = 12


def nearest(real: float) -> int:
    return math.floor(real + 0.5)


def term(measure: Json, part: Json, value: float) -> tuple[int, int]:
    """To which of the part's totals a value adds, and what."""
    if part["term"] == "bins":
        slack = 1e-9 if measure["kind"] == "float" else 0
        place = math.floor((value - measure["range"][0]) / measure["bin_width"] + slack)
        return min(place, part["totals"] - 1), 1
    q = nearest((value - measure["origin"]) / measure["step"])
    logarithm = (
        nearest((math.log(abs(value)) - measure["log_origin"]) * 2**40) if value else 0
    )
    terms = {
        "count": 1,
        "sum": q,
        "squares": q * q,
        "logarithm": logarithm,
        "negative": int(value < 0),
        "zero": int(value == 0),
    }
    return 0, terms[part["term"]]


def fill(
    form: Json, records: list[Json]
) -> tuple[list[tuple[Json, int]], Counter[tuple[int, str]]]:
    """Each total with its part, and how often each string occurs at each count's place."""
    totals: list[tuple[Json, int]] = []
    strings: Counter[tuple[int, str]] = Counter()
    for measure in form["measures"]:
        by, keys = (
            ("", [None]) if measure["by"] is None else form["keys"][measure["by"]]
        )
        for key in keys:
            cells = [each[measure["column"]] for each in records if each.get(by) == key]
            for element in range(measure["length"] or 1):
                values = [
                    cell[element] if measure["length"] else cell for cell in cells
                ]
                if measure["frequent"]:
                    strings.update((len(totals), text) for text in values)
                for part in measure["parts"]:
                    sums = [0] * part["totals"]
                    for value in values:
                        place, added = term(
                            measure, part, value if measure["range"] else 0
                        )
                        sums[place] += added
                    totals += [(part, total) for total in sums]
    return totals, strings


def report(
    name: str,
    form: Json,
    records: list[Json],
    room: tuple[int, int] = (0, 0),
    noised: tuple[Encoding, Noise] | None = None,
) -> Json:
    """`room` has the survey's `max_strings` and `max_string_bytes`."""
    random, text = (
        Random(name),
        json.dumps(form, ensure_ascii=False, separators=(",", ":")),
    )
    cohort, secret = random.randbytes(16), random.randbytes(32)
    subject = labelled_hash(
        "covey report", TASK.encode(), text.encode(), u32(WINDOW, *room)
    )
    totals, strings = fill(form, records)
    keys = {
        u32(place) + string.encode().ljust(room[1], b"\xff"): count
        for (place, string), count in strings.items()
    }
    vector: Json = {
        "name": name,
        "task": TASK,
        "window": WINDOW,
        "form": text,
        "max_strings": room[0],
        "max_string_bytes": room[1],
        "cohort": cohort,
        "secret": secret,
        "mark": mark(secret, TASK, WINDOW),
        "records": records,
        "strings": [{"key": key, "count": count} for key, count in keys.items()],
    }
    if noised:
        encoding, noise = noised
        update = [total * part["scale"] for part, total in totals]
        return vector | {
            "numbers": update,
            "encoding": asdict(encoding) | {"noise": asdict(noise)},
            "subject": noise.subject(encoding.subject(TASK, WINDOW, subject, subject)),
            **noise.encode(encoding, update, 0),
        }
    numbers = [
        lane
        for part, total in totals
        for lane in ([total % 2**48, total >> 48] if part["wide"] else [total])
    ]
    lookup = Lookup(cohort, room[0], 10_000, 64, 4 + room[1], 1)
    for key, count in keys.items():
        lookup.add(key, [count])
    table = [signed(lane, 64) for lane in lookup.lanes] if room[0] else []
    return vector | {
        "numbers": numbers,
        "encoding": None,
        "subject": subject,
        "values": numbers + table,
        "totals": [],
    }


def reports() -> list[Json]:
    def measure(
        column: str,
        kind: str,
        terms: dict[str, float],
        bins: int = 0,
        **changes: object,
    ) -> Json:
        """`terms` has each part's scale."""
        parts = [
            {
                "term": name,
                "totals": bins if name == "bins" else 1,
                "wide": name in ("sum", "squares", "logarithm"),
                "scale": scale,
            }
            for name, scale in terms.items()
        ]
        usual = {
            "length": None,
            "by": None,
            "range": None,
            "origin": 0.0,
            "step": 1.0,
            "log_origin": 0.0,
            "bin_width": 1.0,
            "frequent": False,
        }
        return {"column": column, "kind": kind, **usual, **changes, "parts": parts}

    def form(*measures: Json, noised: bool = False) -> Json:
        allowed = {"clamp": False, "skip_missing": False, "skip_unlisted": False}
        return {
            "noised": noised,
            **allowed,
            "keys": [["island", ["Dream", "Biscoe"]]],
            "measures": measures,
        }

    every = dict.fromkeys(
        ("count", "sum", "squares", "logarithm", "negative", "zero", "bins"), 1.0
    )
    drift = measure(
        "drift",
        "float",
        every,
        8,
        range=[-0.2, 0.6],
        origin=0.25,
        step=2.0**-36,
        bin_width=0.1,
    )
    eggs = measure(
        "eggs",
        "integer",
        {"count": 0.25, "sum": 0.0625},
        length=2,
        by=0,
        range=[0, 8],
        origin=4.0,
    )
    call = measure("call", "string", {"count": 1.0}, by=0, frequent=True)
    rows = [
        ("Dream", -0.125, [1, 0], "año"),
        ("Biscoe", 0.0, [8, 5], "año"),
        ("Dream", 0.6, [2, 7], "año"),
        ("Dream", 0.5, [0, 3], "squawk"),
        # Halfway between two steps.
        ("Biscoe", 0.25 - 1.5 * 2**-36, [4, 2], "k"),
    ]
    records = [
        dict(zip(("island", "drift", "eggs", "call"), row, strict=True)) for row in rows
    ]
    noised = (
        Encoding(32, 1.0, 8, Sketch(bytes(range(16)), 8, 0)),
        Noise(1000.0, 1e6, True, False),
    )
    return [
        report("every term", form(drift, eggs), records),
        report("strings, after wide totals", form(eggs, call), records, room=(5, 6)),
        report("with noise", form(eggs, noised=True), records, noised=noised),
    ]
