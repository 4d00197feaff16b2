"""The cases that differ because the file does not show what the framework does, by what it lacks.

Any other difference fails the sweep.
"""

UNRECORDED = {
    "The file does not say which parameters are frozen.": [
        "torch-idiom.frozen_layer.*",
        "torch-layer.embedding_pretrained.*",
        "keras.frozen_layer.*",
    ],
    "The file has only the forward pass of an autograd.Function.": [
        "torch-idiom.custom_backward.*",
    ],
    "The export is of eval mode, which has nothing random and changes no buffer.": [
        "*dropout*.legacy",
        "timm.*drop_*.legacy",
        "torch-layer.rrelu.legacy",
        "torch-idiom.gaussian_noise.legacy",
        "torch-idiom.gumbel_softmax.legacy",
        "torch-idiom.moving_average.legacy",
        "keras.dropout.*",
    ],
    "dynamo=False leaves no trace of detach() or no_grad().": [
        "torch-idiom.clamp_at_bound.legacy",
        "torch-idiom.max_of_ties.legacy",
        "torch-idiom.no_grad.legacy",
        "torch-idiom.prod_with_zeros.legacy",
        "torch-idiom.straight_through.legacy",
        "torch-idiom.vector_quantizer.legacy",
    ],
    "dynamo=False leaves no trace of the argument.": [
        "torch-layer.avg_pool2d_divisor.legacy",
        "torch-layer.embedding_by_frequency.legacy",
        "torch-layer.embedding_max_norm.legacy",
        "torch-layer.softplus.legacy",
    ],
    "dynamo=False writes // as the division that rounds towards 0.": [
        "torch-idiom.floor_division.legacy",
    ],
    "The export leaves out regularizers.": ["keras.regularizer.*"],
}
