"""Exports the cases of Keras on TensorFlow, and trains each in Keras."""

from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import records
import tensorflow as tf
from keras_cases import CASES, WORDS, Case
from records import BATCH, ROWS, STEP, TRIALS, WATCHED, Record

# Covey's loss, and Keras's.
SCORES = {
    "mse": ("mse", keras.losses.MeanSquaredError()),
    "softmax": ("cross-entropy", keras.losses.SparseCategoricalCrossentropy()),
    "sigmoid": ("binary-cross-entropy", keras.losses.BinaryCrossentropy()),
}


def listed(values: Any) -> list[float]:
    return np.asarray(values, float).flatten().tolist()


def state(model: keras.Model) -> dict[str, list[float]]:
    return {weight.path: listed(weight.numpy()) for weight in model.weights}


def record(case: Case, route: str, path: Path) -> Record:
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(1)
    random = np.random.default_rng(2)
    shape = (ROWS, *case.shape)
    x: Any = random.normal(size=shape).astype("float32")
    if case.takes_tokens:
        x = random.integers(1, WORDS, shape, "int32")
        x[::2, -2:] = 0
    port = keras.Input(case.shape, dtype=x.dtype.name)
    model = keras.Model(port, case.call(port))
    initial = model.get_weights()
    if route == "trained":
        initial = [
            one + random.random(one.shape) / 4 * (one.min() == one.max())
            for one in initial
        ]
        model.set_weights(initial)

    output = model(x).numpy()
    loss_name, score = SCORES[case.score]
    labels = {
        "mse": random.normal(size=output.shape),
        "softmax": random.integers(output.shape[-1], size=ROWS),
        "sigmoid": random.integers(2, size=output.shape),
    }[case.score]

    def step(start: int, rate: float) -> tuple[float, float]:
        """Gives the loss, and the length of its gradient."""
        rows = slice(start, start + BATCH)
        with tf.GradientTape() as tape:
            loss = score(labels[rows], model(x[rows], training=True)) + sum(
                model.losses
            )
        gradients = tape.gradient(loss, model.trainable_weights)
        gradients = [tf.convert_to_tensor(one) for one in gradients]
        for weight, gradient in zip(model.trainable_weights, gradients, strict=True):
            weight.assign_sub(rate * gradient)
        return float(loss), float(tf.linalg.global_norm(gradients))

    rate = STEP / step(0, 0)[1]
    model.set_weights(initial)
    job = {
        "inputs": [listed(x)],
        "labels": listed(labels),
        "loss": loss_name,
        "learningRate": rate,
        "batchSize": BATCH,
        "trainable": [],
        "trials": TRIALS * case.is_random,
        "watched": WATCHED,
    }
    made: Record = {
        "job": job,
        "output": listed(output),
        "named": False,
        "before": state(model),
    }
    if case.is_random:
        made["trials"] = []
        for _ in range(TRIALS):
            made["trials"].append([step(0, rate)[0], *listed(model(x))[:WATCHED]])
            model.set_weights(initial)
    else:
        made["loss"] = (step(0, rate)[0] + step(BATCH, rate)[0]) / 2
        made |= {"after": state(model), "trained": listed(model(x))}
        model.set_weights(initial)
    try:
        model.export(str(path), format="onnx", verbose=False)
    except Exception as error:
        raise records.ExportFailed from error
    return made


def main() -> None:
    given = records.arguments()
    for name, case in CASES.items():
        # A fresh model has zeros and ones, which the converter merges or removes.
        for route in ["trained", "fresh"]:
            records.keep(f"keras.{name}.{route}", given, partial(record, case, route))


if __name__ == "__main__":
    main()
