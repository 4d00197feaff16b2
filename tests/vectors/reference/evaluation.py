"""Evaluation, as docs/protocol.md gives it."""

import math
from fractions import Fraction
from random import Random

from encoding import Json
from samples import TASK, names
from secagg import labelled_hash, u32
from tables import content


def mark(secret: bytes, task: str, version: int) -> bytes:
    return labelled_hash("covey mark", secret, task.encode(), u32(version))


def log_odds(logits: list[float], own: int) -> float:
    others = logits[:own] + logits[own + 1 :]
    top = max(others)
    return logits[own] - top - math.log(sum(math.exp(each - top) for each in others))


def tally(classes: int, bins: int, rows: int, labels: list[Json]) -> Json:
    scored = [1] if classes == 2 else range(classes)
    matrix = [[0.0] * classes for _ in range(classes)]
    histograms = {each: [[0.0] * bins, [0.0] * bins] for each in scored}
    for each in labels if classes else ():
        logits, label, weight = each["logits"], each["label"], each["weight"]
        matrix[label][logits.index(max(logits))] += weight
        for own, histogram in histograms.items() if bins else ():
            z = log_odds(logits, own)
            place = math.floor(bins * (1 + z / (2 + abs(z))) / 2)
            histogram[label == own][min(place, bins - 1)] += weight
    lines = matrix + [half for each in histograms.values() for half in each]
    weights = (
        sum(each["weight"] for each in labels),
        sum(matrix[each][each] for each in range(classes)),
    )
    loss = sum(Fraction(each["loss"] * each["weight"]) for each in labels)
    digits = []
    for worth in (Fraction(2**48), Fraction(1), Fraction(1, 2**48)):
        digits.append(math.trunc(loss / worth))
        loss -= digits[-1] * worth
    return {
        "values": [round(cell * 2**20) for line in lines for cell in line]
        if classes <= 100
        else [],
        "totals": [rows, *(round(weight * 2**20) for weight in weights), *digits],
    }


def subject(task: str, model: Json, training: Json, classes: int, bins: int) -> bytes:
    loss, output = training["loss"], training["output"] or ""
    if training["loss_in_graph"]:
        loss, output = "", loss
    return labelled_hash(
        "covey evaluation",
        task.encode(),
        u32(model["version"]),
        model["graph"],
        content(model["weights"], model["tables"]),
        model["data"],
        loss.encode(),
        output.encode(),
        u32(training["ignore_label"] % 2**32),
        u32(classes),
        u32(bins),
    )


def evaluations() -> list[Json]:
    def case(
        name: str,
        classes: int,
        bins: int,
        labels: list[tuple[int | None, float, float, list[float]]],
        has_tables: bool = False,
        **changes: object,
    ) -> Json:
        random = Random(name)
        model: Json = names(random) | {
            "data": random.randbytes(32),
            "tables": random.randbytes(32) if has_tables else None,
        }
        training = {
            "loss": "cross-entropy",
            "loss_in_graph": False,
            "output": None,
            "ignore_label": -100,
        } | changes
        secret = random.randbytes(32)
        keys = ("label", "weight", "loss", "logits")
        scored = [dict(zip(keys, label, strict=True)) for label in labels]
        # A row may have several labels.
        rows = len(labels) - 1
        return {
            "name": name,
            **model,
            "training": training,
            "classes": classes,
            "bins": bins,
            "subject": subject(TASK, model, training, classes, bins),
            "secret": secret,
            "mark": mark(secret, TASK, model["version"]),
            "rows": rows,
            "labels": scored,
            **tally(classes, bins, rows, scored),
        }

    peak = [0.0] * 100 + [2.0]
    return [
        case(
            "three classes, and a tie",
            3,
            5,
            [
                (0, 1.0, 0.25, [2.0, 0.5, -1.0]),
                (2, 0.375, 1.625, [-3.0, 1.5, 1.5]),
                (1, 1.0, 9.5, [4.0, -5.0, 0.25]),
                (0, 2.0, 0.125, [3.0, 0.0, 0.0]),
            ],
        ),
        case(
            "two classes, with scores at the middle and the ends",
            2,
            4,
            [
                (1, 0.1, 0.0, [0.0, 1e20]),
                (0, 0.1, 0.0, [0.0, -1e20]),
                (1, 0.25, 0.75, [0.0, 0.0]),
                (0, 0.25, 1.5, [0.0, 1.25]),
            ],
            output="scores",
            ignore_label=7,
        ),
        case(
            "no bins, of a model with tables",
            2,
            0,
            [(0, 1.0, 0.5, [1.0, 0.5]), (0, 1.0, 2.5, [-1.0, 1.5])],
            has_tables=True,
        ),
        case("101 classes", 101, 5, [(100, 1.0, 2.75, peak), (3, 0.5, 4.75, peak)]),
        case(
            "no classes, and a large negative loss from the graph",
            0,
            0,
            [(None, 1.0, -3.0 * 2**48, []), (None, 0.5, -11.5, [])],
            loss="ranking",
            loss_in_graph=True,
        ),
    ]
