"""The layers of torch.nn."""

from functools import partial as p

import torch
from case import (
    TOKENS,
    WORDS,
    Case,
    Net,
    around,
    layer,
    lengths,
    reals,
    right_mask,
    tokens,
)
from torch import Tensor, nn
from torch.nn.utils import parametrizations, prune, rnn

SIGNAL, IMAGE, VOLUME, STEPS = (4, 7), (4, 5, 6), (2, 3, 4, 4), (TOKENS, 8)
SMALL = {"dim_feedforward": 12, "dropout": 0.0, "batch_first": True}


def first(module: nn.Module, x: Tensor) -> Tensor:
    return module(x)[0]


def packed(module: nn.Module, x: Tensor, lens: Tensor) -> Tensor:
    return module(rnn.pack_padded_sequence(x, lens, True, enforce_sorted=False))[1][-1]


def unrolled(cell: nn.Module, x: Tensor) -> Tensor:
    state = None
    for step in x.unbind(1):
        state = cell(step, state)
    return state[0] if isinstance(state, tuple) else state


def causal() -> Tensor:
    return nn.Transformer.generate_square_subsequent_mask(TOKENS)


def tied() -> nn.Module:
    model = nn.Sequential(nn.Embedding(WORDS, 4), nn.Linear(4, WORDS, bias=False))
    model[1].weight = model[0].weight
    return model


def block(norm: nn.Module) -> nn.Module:
    return nn.Sequential(nn.Conv2d(4, 3, 3, bias=False), norm, nn.ReLU(inplace=True))


def head(last: nn.Module) -> nn.Module:
    return nn.Sequential(nn.Linear(6, 4), last)


ACTIVATIONS = {
    "relu6": nn.ReLU6,
    "leaky_relu": p(nn.LeakyReLU, 0.2, inplace=True),
    "prelu": p(nn.PReLU, 4),
    "elu": p(nn.ELU, 0.7),
    "celu": p(nn.CELU, 0.7),
    "selu": nn.SELU,
    "gelu": nn.GELU,
    "gelu_tanh": p(nn.GELU, "tanh"),
    "silu": nn.SiLU,
    "mish": nn.Mish,
    "softplus": p(nn.Softplus, 2, 3),
    "softsign": nn.Softsign,
    "hardtanh": p(nn.Hardtanh, -0.5, 0.8),
    "hardsigmoid": nn.Hardsigmoid,
    "hardswish": nn.Hardswish,
    "hardshrink": nn.Hardshrink,
    "softshrink": nn.Softshrink,
    "tanhshrink": nn.Tanhshrink,
    "threshold": p(nn.Threshold, 0.1, -2.0),
    "log_sigmoid": nn.LogSigmoid,
    "softmin": p(nn.Softmin, 1),
    "glu": p(nn.GLU, 1),
}

CASES: dict[str, Case] = {
    **{name: layer(make, *SIGNAL) for name, make in ACTIVATIONS.items()},
    # Products and convolutions.
    "linear": layer(p(nn.Linear, 7, 3), *SIGNAL),
    "bilinear": around(p(nn.Bilinear, 4, 3, 2), lambda m, x, y: m(x, y), [4], reals(3)),
    "conv1d_dilated": layer(p(nn.Conv1d, 4, 3, 3, padding=2, dilation=2), *SIGNAL),
    "conv1d_circular": layer(
        p(nn.Conv1d, 4, 3, 3, padding=1, padding_mode="circular"), *SIGNAL
    ),
    "conv2d_same": layer(p(nn.Conv2d, 4, 3, (2, 4), padding="same"), *IMAGE),
    "conv2d_depthwise": layer(p(nn.Conv2d, 4, 8, 3, 2, 1, groups=4), *IMAGE),
    "conv2d_reflect": layer(
        p(nn.Conv2d, 4, 3, 3, padding=1, padding_mode="reflect"), *IMAGE
    ),
    "conv3d": layer(p(nn.Conv3d, 2, 3, 2), *VOLUME),
    "conv_transpose2d": layer(p(nn.ConvTranspose2d, 4, 2, 2, 2), *IMAGE),
    "unfold": layer(p(nn.Unfold, 2, padding=1, stride=2), *IMAGE),
    "fold": layer(p(nn.Fold, (3, 4), 2), 4, 6),
    # Pooling.
    "max_pool1d": layer(p(nn.MaxPool1d, 3, 2, 1), *SIGNAL),
    "max_pool2d_ceil": layer(p(nn.MaxPool2d, 2, ceil_mode=True), *IMAGE),
    "max_pool2d_dilated": layer(p(nn.MaxPool2d, 2, 1, dilation=2), *IMAGE),
    "avg_pool1d": layer(p(nn.AvgPool1d, 3, 2, 1), *SIGNAL),
    "avg_pool2d_ceil": layer(p(nn.AvgPool2d, 3, 2, 1, ceil_mode=True), *IMAGE),
    "avg_pool2d_unpadded": layer(
        p(nn.AvgPool2d, 3, 1, 1, count_include_pad=False), *IMAGE
    ),
    "avg_pool2d_divisor": layer(p(nn.AvgPool2d, 2, divisor_override=1), *IMAGE),
    "adaptive_avg_pool1d": layer(p(nn.AdaptiveAvgPool1d, 1), *SIGNAL),
    "adaptive_avg_pool2d_uneven": layer(p(nn.AdaptiveAvgPool2d, (3, 4)), *IMAGE),
    "adaptive_max_pool1d": layer(p(nn.AdaptiveMaxPool1d, 1), *SIGNAL),
    "adaptive_max_pool2d": layer(p(nn.AdaptiveMaxPool2d, (1, 3)), *IMAGE),
    "lp_pool2d": layer(p(nn.LPPool2d, 2, 2), *IMAGE),
    # Padding and layout.
    "zero_pad2d": layer(p(nn.ZeroPad2d, (1, 0, -1, 2)), *IMAGE),
    "constant_pad1d": layer(p(nn.ConstantPad1d, (2, 1), 0.5), *SIGNAL),
    "reflection_pad1d": layer(p(nn.ReflectionPad1d, (2, 3)), *SIGNAL),
    "replication_pad2d": layer(p(nn.ReplicationPad2d, (2, 1, 0, 1)), *IMAGE),
    "unflatten": layer(
        lambda: nn.Sequential(nn.Flatten(), nn.Unflatten(1, (2, -1))), *SIGNAL
    ),
    "channel_shuffle": layer(p(nn.ChannelShuffle, 2), *IMAGE),
    "pixel_shuffle": layer(p(nn.PixelShuffle, 2), *IMAGE),
    "pixel_unshuffle": layer(p(nn.PixelUnshuffle, 2), 2, 4, 4),
    "upsample": layer(p(nn.Upsample, scale_factor=2), *IMAGE),
    # Normalization.
    "batch_norm1d": layer(p(nn.BatchNorm1d, 6), 6),
    "batch_norm2d": layer(lambda: block(nn.BatchNorm2d(3)), *IMAGE),
    "batch_norm3d": layer(p(nn.BatchNorm3d, 2), *VOLUME),
    "batch_norm_momentum": layer(p(nn.BatchNorm1d, 4, 1e-2, 0.3), *SIGNAL),
    "batch_norm_cumulative": layer(p(nn.BatchNorm1d, 4, momentum=None), *SIGNAL),
    "batch_norm_plain": layer(p(nn.BatchNorm1d, 4, affine=False), *SIGNAL),
    "batch_norm_untracked": layer(
        p(nn.BatchNorm1d, 4, track_running_stats=False), *SIGNAL
    ),
    "batch_norm_in_eval": layer(
        lambda: nn.Sequential(block(nn.BatchNorm2d(3).eval()), nn.BatchNorm2d(3)),
        *IMAGE,
    ),
    "batch_norm_twice": around(
        p(nn.BatchNorm1d, 6), lambda m, x: m(x) * m(x.tanh()), [6]
    ),
    "layer_norm": layer(p(nn.LayerNorm, SIGNAL), *SIGNAL),
    "layer_norm_plain": layer(p(nn.LayerNorm, 7, elementwise_affine=False), *SIGNAL),
    "layer_norm_unbiased": layer(p(nn.LayerNorm, 7, bias=False), *SIGNAL),
    "group_norm": layer(p(nn.GroupNorm, 2, 4), *IMAGE),
    "instance_norm1d": layer(p(nn.InstanceNorm1d, 4), *SIGNAL),
    "instance_norm2d": layer(p(nn.InstanceNorm2d, 4, affine=True), *IMAGE),
    "instance_norm_tracked": layer(
        p(nn.InstanceNorm2d, 4, track_running_stats=True), *IMAGE
    ),
    "rms_norm": layer(p(nn.RMSNorm, 7), *SIGNAL),
    "local_response_norm": layer(p(nn.LocalResponseNorm, 3, 0.5), *IMAGE),
    # Random layers.
    "dropout": layer(p(nn.Dropout, 0.3), 3, 4, is_random=True),
    "dropout_inplace": layer(p(nn.Dropout, 0.3, inplace=True), 3, 4, is_random=True),
    "dropout1d": layer(p(nn.Dropout1d, 0.3), 3, 4, is_random=True),
    "dropout2d": layer(p(nn.Dropout2d, 0.3), 3, 2, 2, is_random=True),
    "dropout3d": layer(p(nn.Dropout3d, 0.3), 3, 2, 2, 2, is_random=True),
    "alpha_dropout": layer(p(nn.AlphaDropout, 0.3), 3, 4, is_random=True),
    "rrelu": layer(nn.RReLU, 3, 4, is_random=True),
    # Recurrent layers.
    "rnn_relu": around(
        p(nn.RNN, 8, 3, nonlinearity="relu", batch_first=True), first, STEPS
    ),
    "lstm_stacked": around(
        p(nn.LSTM, 8, 3, 2, batch_first=True, bidirectional=True), first, STEPS
    ),
    "lstm_last_state": around(
        p(nn.LSTM, 8, 3), lambda m, x: m(x.transpose(0, 1))[1][0][-1], STEPS
    ),
    "lstm_projected": around(
        p(nn.LSTM, 8, 4, proj_size=2, batch_first=True), first, STEPS
    ),
    "lstm_dropout": around(
        p(nn.LSTM, 8, 3, 2, dropout=0.5, batch_first=True), first, STEPS, is_random=True
    ),
    "gru_unbiased": around(p(nn.GRU, 8, 3, bias=False, batch_first=True), first, STEPS),
    "gru_initial_state": around(
        p(nn.GRU, 8, 8, batch_first=True), lambda m, x: m(x, x.mean(1)[None])[0], STEPS
    ),
    "gru_packed": around(p(nn.GRU, 8, 3, batch_first=True), packed, STEPS, lengths),
    "lstm_cell": around(p(nn.LSTMCell, 4, 3), unrolled, (3, 4)),
    "gru_cell": around(p(nn.GRUCell, 4, 3), unrolled, (3, 4)),
    # Attention.
    "attention_padded": around(
        p(nn.MultiheadAttention, 8, 2, batch_first=True),
        lambda m, x, mask: m(x, x, x, key_padding_mask=mask == 0)[0],
        STEPS,
        right_mask,
    ),
    "attention_cross": around(
        p(
            nn.MultiheadAttention,
            8,
            2,
            kdim=3,
            vdim=3,
            add_bias_kv=True,
            batch_first=True,
        ),
        lambda m, x, y: m(x, y, y, need_weights=False)[0],
        STEPS,
        reals(4, 3),
    ),
    "attention_dropout": around(
        p(nn.MultiheadAttention, 8, 2, 0.5, batch_first=True),
        lambda m, x: m(x, x, x, need_weights=False)[0],
        STEPS,
        is_random=True,
    ),
    "encoder_layer_dropout": layer(
        p(nn.TransformerEncoderLayer, 8, 2, 12, batch_first=True),
        *STEPS,
        is_random=True,
    ),
    "encoder_causal": around(
        lambda: nn.TransformerEncoder(
            nn.TransformerEncoderLayer(
                8, 2, activation="gelu", norm_first=True, **SMALL
            ),
            2,
        ),
        lambda m, x: m(x, causal(), is_causal=True),
        STEPS,
    ),
    "encoder_left_padded": around(
        p(nn.TransformerEncoderLayer, 8, 2, **SMALL),
        lambda m, x, mask: m(x, causal().isinf(), mask.flip(1) == 0),
        STEPS,
        right_mask,
    ),
    "decoder_layer": around(
        p(nn.TransformerDecoderLayer, 8, 2, **SMALL),
        lambda m, x, y: m(x, y, causal()),
        STEPS,
        reals(4, 8),
    ),
    # Embeddings.
    "embedding_padded": Case(p(nn.Embedding, WORDS, 4, padding_idx=0), [tokens()]),
    "embedding_max_norm": Case(p(nn.Embedding, WORDS, 4, max_norm=1.0), [tokens()]),
    "embedding_by_frequency": Case(
        p(nn.Embedding, WORDS, 4, scale_grad_by_freq=True), [tokens()]
    ),
    "embedding_pretrained": Case(
        lambda: nn.Sequential(
            nn.Embedding.from_pretrained(torch.randn(WORDS, 4)), nn.Linear(4, 3)
        ),
        [tokens()],
    ),
    "embedding_tied": Case(tied, [tokens()], "logits"),
    "embedding_bag": Case(
        lambda: Net(lambda m, x: m.bag(x), bag=nn.EmbeddingBag(WORDS, 4)), [tokens()]
    ),
    # Parametrizations.
    "weight_norm": layer(
        lambda: parametrizations.weight_norm(nn.Conv1d(4, 3, 2)), *SIGNAL
    ),
    "weight_norm_hook": layer(lambda: nn.utils.weight_norm(nn.Linear(6, 3)), 6),
    "spectral_norm": layer(lambda: parametrizations.spectral_norm(nn.Linear(6, 5)), 6),
    "orthogonal": layer(lambda: parametrizations.orthogonal(nn.Linear(6, 3)), 6),
    "pruned": layer(lambda: prune.l1_unstructured(nn.Linear(6, 3), "weight", 0.5), 6),
    # Last layers, under Covey's losses.
    "last_sigmoid": layer(lambda: head(nn.Sigmoid()), 6, score="sigmoid"),
    "last_softmax": layer(lambda: head(nn.Softmax(1)), 6, score="softmax"),
    "last_log_softmax": layer(lambda: head(nn.LogSoftmax(1)), 6, score="log-softmax"),
}
