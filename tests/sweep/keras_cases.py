"""Keras's layers, and the models of its guides."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
from keras import layers as L

WORDS = 20
FLAT, STEPS, IMAGE = (6,), (5, 4), (6, 6, 2)


@dataclass
class Case:
    # Gives the model's output for its input.
    call: Callable[[Any], Any]
    shape: tuple[int, ...]
    # A key of `SCORES` in export_keras.py.
    score: str = "mse"
    takes_tokens: bool = False
    is_random: bool = False


def stack(
    shape: tuple[int, ...], make: Callable[[], list[Any]], **options: Any
) -> Case:
    def call(x: Any) -> Any:
        for layer in make():
            x = layer(x)
        return x

    return Case(call, shape, **options)


def between(shape: tuple[int, ...], make: Callable[[], Any], **options: Any) -> Case:
    return stack(shape, lambda: [L.Dense(4), make(), L.Dense(3)], **options)


def words(make: Callable[[], list[Any]], **embedding: Any) -> Case:
    return stack(
        (5,),
        lambda: [L.Embedding(WORDS, 4, **embedding), *make(), L.Dense(3)],
        takes_tokens=True,
    )


def residual(x: Any) -> Any:
    x = L.Conv2D(4, 3, padding="same", activation="relu")(x)
    gate = L.Dense(4, "sigmoid")(L.GlobalAveragePooling2D(keepdims=True)(x))
    return L.Dense(3)(L.GlobalMaxPooling2D()(L.Add()([x, L.Multiply()([x, gate])])))


def transformer(x: Any) -> Any:
    x = L.LayerNormalization()(
        x + L.MultiHeadAttention(2, 2)(x, x, use_causal_mask=True)
    )
    return L.Dense(3)(L.GlobalAveragePooling1D()(x))


def two_towers(x: Any) -> Any:
    return L.Dot(1, normalize=True)([L.Dense(4)(x), L.Dense(4, "tanh")(x)])


CASES: dict[str, Case] = {
    "dense": stack(FLAT, lambda: [L.Dense(4, "relu"), L.Dense(4, "tanh"), L.Dense(1)]),
    "dense_softmax": stack(
        FLAT, lambda: [L.Dense(4, "relu"), L.Dense(3, "softmax")], score="softmax"
    ),
    "dense_sigmoid": stack(
        FLAT, lambda: [L.Dense(4, "elu"), L.Dense(1, "sigmoid")], score="sigmoid"
    ),
    "dense_on_steps": stack(
        STEPS, lambda: [L.Dense(4, "selu"), L.Dense(2, "softplus")]
    ),
    "gelu": between(FLAT, lambda: L.Activation("gelu")),
    "swish": between(FLAT, lambda: L.Activation("swish")),
    "hard_sigmoid": between(FLAT, lambda: L.Activation("hard_sigmoid")),
    "relu6": between(FLAT, lambda: L.ReLU(6)),
    "leaky_relu": between(FLAT, L.LeakyReLU),
    "prelu": between(FLAT, L.PReLU),
    "convnet": stack(
        IMAGE,
        lambda: [
            L.Conv2D(3, 3, activation="relu"),
            L.MaxPooling2D(),
            L.Flatten(),
            L.Dense(3, "softmax"),
        ],
        score="softmax",
    ),
    "conv1d_causal": stack(
        STEPS,
        lambda: [
            L.Conv1D(3, 2, padding="causal", dilation_rate=2),
            L.GlobalMaxPooling1D(),
        ],
    ),
    "separable_conv": stack(
        IMAGE,
        lambda: [
            L.SeparableConv2D(3, 3, 2, "same"),
            L.AveragePooling2D(2, padding="same"),
        ],
    ),
    "depthwise_conv": stack(
        IMAGE,
        lambda: [
            L.ZeroPadding2D(),
            L.DepthwiseConv2D(3, depth_multiplier=2),
            L.Cropping2D(1),
        ],
    ),
    "conv_transpose": stack(IMAGE, lambda: [L.Conv2DTranspose(2, 2, 2)]),
    "up_sampling": between(IMAGE, L.UpSampling2D),
    "residual": Case(residual, IMAGE),
    "rescaling": stack(FLAT, lambda: [L.Rescaling(1 / 255), L.Dense(3)]),
    "rescaled_conv": stack(IMAGE, lambda: [L.Rescaling(0.5, -1), L.Conv2D(3, 3)]),
    "normalization": stack(
        FLAT, lambda: [L.Normalization(mean=range(6), variance=range(1, 7)), L.Dense(3)]
    ),
    "batch_norm": between(FLAT, L.BatchNormalization),
    "conv_batch_norm": stack(
        IMAGE,
        lambda: [L.Conv2D(3, 3, use_bias=False), L.BatchNormalization(), L.ReLU()],
    ),
    "layer_norm": between(STEPS, L.LayerNormalization),
    "group_norm": between(IMAGE, lambda: L.GroupNormalization(2)),
    "dropout": between(FLAT, lambda: L.Dropout(0.5), is_random=True),
    "regularizer": between(
        FLAT, lambda: L.Dense(4, kernel_regularizer=keras.regularizers.L2(0.1))
    ),
    "frozen_layer": between(FLAT, lambda: L.Dense(4, trainable=False)),
    "embedding": words(lambda: [L.GlobalAveragePooling1D()]),
    "embedding_masked": words(lambda: [L.GlobalAveragePooling1D()], mask_zero=True),
    "lstm": words(lambda: [L.LSTM(3)]),
    "gru_bidirectional": words(lambda: [L.Bidirectional(L.GRU(3))]),
    "rnn_unrolled": words(lambda: [L.SimpleRNN(3, unroll=True)]),
    "transformer": Case(transformer, STEPS),
    "two_towers": Case(two_towers, FLAT),
}
