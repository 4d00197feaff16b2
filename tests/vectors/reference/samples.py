"""Made-up models and results of training, which several files of vectors share."""

from random import Random

from encoding import Json, float32

TASK = "pingüinos"
# What a result has beside its update.
RESULT: Json = {
    "statistics": [0, 0],
    "examples": 60,
    "max_weight": None,
    "loss": 2.25,
    "accuracy": 0.625,
}


def names(random: Random) -> Json:
    """What every subject says of a model."""
    return {
        "task": TASK,
        "version": 7,
        "graph": random.randbytes(32),
        "weights": random.randbytes(32),
    }


def floats(random: Random, length: int, deviation: float) -> list[float]:
    return [float32(random.gauss(0, deviation)) for _ in range(length)]
