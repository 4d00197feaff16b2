"""What people write with tensors in `forward`."""

from collections.abc import Callable
from typing import Any

import torch
from case import (
    TOKENS,
    WORDS,
    Case,
    Input,
    Net,
    around,
    bits,
    function,
    integers,
    layer,
    lengths,
    reals,
    right_mask,
    tokens,
)
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

STEPS = (TOKENS, 4)


def on_steps(call: Callable[..., Tensor], *others: Input, **options: Any) -> Case:
    return function(call, STEPS, *others, **options)


def assigned(x: Tensor) -> Tensor:
    out = torch.zeros_like(x)
    out[:, 1:] = x[:, :-1]
    out[:, :, 0] += x[:, :, 1]
    return out


def assigned_by_mask(x: Tensor) -> Tensor:
    out = x.clone()
    out[out < 0] = 0.1
    return out


def sinusoids(x: Tensor) -> Tensor:
    angles = torch.arange(x.size(1))[:, None] * torch.exp(torch.arange(0, 4, 2) * -2.3)
    table = torch.zeros(x.size(1), 4)
    table[:, 0::2], table[:, 1::2] = angles.sin(), angles.cos()
    return x + table


def rotated(x: Tensor) -> Tensor:
    turns = torch.polar(torch.ones(TOKENS, 2), torch.arange(TOKENS * 2.0).view(-1, 2))
    return torch.view_as_real(
        torch.view_as_complex(x.unflatten(2, (2, 2))) * turns
    ).flatten(2)


def attention(x: Tensor) -> Tensor:
    scores = x @ x.transpose(1, 2) / x.size(-1) ** 0.5
    hidden = torch.ones(TOKENS, TOKENS).tril() == 0
    return scores.masked_fill(hidden, float("-inf")).softmax(-1) @ x


def grouped_attention(x: Tensor) -> Tensor:
    shared = x[:, :2].tanh()
    return F.scaled_dot_product_attention(
        x, shared, shared, is_causal=True, scale=0.3, enable_gqa=True
    )


def with_teacher(teacher: nn.Module, x: Tensor) -> Tensor:
    with torch.no_grad():
        target = teacher(x)
    return x * target


def with_average(net: Net, x: Tensor) -> Tensor:
    x = net.layer(x)
    if net.training:
        net.center.mul_(0.9).add_(x.detach().mean(0), alpha=0.1)
    return x - net.center


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return -gradient


def quantized(book: nn.Embedding, x: Tensor) -> Tensor:
    nearest = book((x[:, :, None] - book.weight).square().sum(-1).argmin(-1))
    return x + (nearest - x).detach() + nearest / 4


def random(call: Callable[[nn.Module, Tensor], Tensor]) -> Case:
    return around(
        nn.Identity,
        lambda m, x: call(m, x) if m.training else x,
        (3, 4),
        is_random=True,
    )


CASES: dict[str, Case] = {
    # Layout.
    "view_by_size": on_steps(
        lambda x: x.permute(0, 2, 1).contiguous().view(x.size(0), -1)
    ),
    "chunk_and_stack": on_steps(lambda x: torch.stack(x.chunk(3, 1)[::-1], -1)),
    "split_and_cat": on_steps(lambda x: torch.cat(x.split([1, 3], 2)[::-1], 2)),
    "roll_and_flip": on_steps(lambda x: x.roll((1, -2), (1, 2)).flip(1)),
    "repeat": on_steps(lambda x: x.repeat(1, 2, 1) + x.repeat_interleave(2, 1)),
    "strided_slice": on_steps(lambda x: x[:, 1::2, -3:] * x.narrow(1, 0, 3)[..., :1]),
    "sliding_windows": on_steps(lambda x: x.unfold(1, 3, 2)),
    "diagonal": on_steps(lambda x: (x @ x.transpose(1, 2)).diagonal(dim1=1, dim2=2)),
    "diag_embed": function(torch.diag_embed, [4]),
    "upper_triangle": on_steps(
        lambda x: (x @ x.transpose(1, 2))[:, *torch.triu_indices(TOKENS, TOKENS, 1)]
    ),
    "class_token": Case(
        lambda: Net(
            lambda m, x: torch.cat([m.token.expand(x.size(0), -1, -1), x], 1).cumsum(1),
            token=nn.Parameter(torch.zeros(1, 1, 4)),
        ),
        [reals(*STEPS)],
    ),
    # Indexes.
    "last_token": on_steps(
        lambda x, lens: x[torch.arange(x.size(0)), lens - 1], lengths
    ),
    "gather": on_steps(lambda x, at: x.gather(2, at[..., None]), integers(4, TOKENS)),
    "index_by_list": on_steps(lambda x: x[:, [0, 2, 2, -1]]),
    "one_hot": on_steps(lambda x, at: x * F.one_hot(at, 4), integers(4, TOKENS)),
    "assigned_slices": on_steps(assigned),
    "assigned_by_mask": on_steps(assigned_by_mask),
    "scatter_add": on_steps(
        lambda x, at: torch.zeros_like(x).scatter_add(1, at, x), integers(3, *STEPS)
    ),
    "top_k": on_steps(lambda x: x.topk(2, 1).values),
    "sort": on_steps(lambda x: x.sort(1).values),
    "hashed_index": Case(
        lambda: Net(
            lambda m, a, b: m.table((a * 100003 + b) % 10), table=nn.Embedding(10, 3)
        ),
        [integers(1000), integers(1000)],
    ),
    "bucketize": Case(
        lambda: Net(
            lambda m, x: m.table(torch.bucketize(x, m.edges)),
            table=nn.Embedding(4, 3),
            edges=torch.tensor([-1.0, 0.0, 1.0]),
        ),
        [reals(3)],
    ),
    "positions_from_mask": Case(
        lambda: Net(
            lambda m, x: m.table((x != 0).cumsum(1) * (x != 0)),
            table=nn.Embedding(WORDS, 3),
        ),
        [tokens()],
    ),
    "floor_division": on_steps(
        lambda x, n: x * ((n - 9) // 4 + (n - 9) % 4 + torch.fmod(n - 9, 4)),
        integers(20, *STEPS),
    ),
    # Reductions.
    "masked_mean": on_steps(
        lambda x, m: (x * m[..., None]).sum(1) / m.sum(1, keepdim=True), right_mask
    ),
    "masked_max": on_steps(
        lambda x, m: x.masked_fill(m[..., None] == 0, -1e9).max(1).values, right_mask
    ),
    "max_of_ties": on_steps(lambda x: (x + (x.round() - x).detach()).max(1).values),
    "amax_and_amin": on_steps(lambda x: x.amax(1) - x.amin(1)),
    "std_and_var": on_steps(lambda x: x.std(1) + x.var(1, unbiased=False)),
    "std_of_constant": on_steps(lambda x, m: (x * m[..., None]).std(2), right_mask),
    "standardized_batch": on_steps(lambda x: x + (x - x.mean(0)) / (x.std(0) + 1e-5)),
    "norms": on_steps(
        lambda x: x.norm(dim=1) + x.norm(1, 1) + x.norm(3, 1) + x.norm(torch.inf, 1)
    ),
    "norm_of_zeros": on_steps(lambda x, m: (x * m[..., None]).norm(dim=2), right_mask),
    "normalize_padded": on_steps(
        lambda x, m: F.normalize(x * m[..., None], dim=2), right_mask
    ),
    "logsumexp": on_steps(lambda x: (x * 40).logsumexp(1)),
    "prod_with_zeros": on_steps(
        lambda x, m: (x + (x * m - x).detach()).prod(2), bits(*STEPS)
    ),
    "cumprod": on_steps(lambda x: x.sigmoid().cumprod(1)),
    "median": on_steps(lambda x: x.median(1).values),
    "any_and_all": on_steps(
        lambda x: x * (x > 1).any(2, True) + x * (x > -1).all(2, True)
    ),
    # Products and distances.
    "einsum": on_steps(lambda x: torch.einsum("bid,bjd->bij", x, x.tanh())),
    "baddbmm": on_steps(
        lambda x: torch.baddbmm(x[..., :1], x, x.transpose(1, 2), beta=0.5, alpha=2)
    ),
    "cosine_similarity": on_steps(
        lambda x, y: F.cosine_similarity(x, y, 2), reals(*STEPS)
    ),
    "pairwise_distance": function(F.pairwise_distance, [4], reals(4)),
    "cdist": on_steps(lambda x: torch.cdist(x, x)),
    "cross_product": function(torch.linalg.cross, [3], reals(3)),
    "attention_by_hand": on_steps(attention),
    "grouped_attention": function(grouped_attention, (4, 3, 2)),
    "sinusoids": on_steps(sinusoids),
    "complex_rotation": on_steps(rotated),
    "fourier": on_steps(lambda x: torch.fft.rfft(x, dim=1).abs()),
    "interpolate": on_steps(lambda x: F.interpolate(x, 7, mode="linear")),
    # Functions of one value.
    "log1p_and_expm1": on_steps(lambda x: x.abs().log1p() * x.sign() + x.expm1()),
    "powers": on_steps(
        lambda x: x**3 + 2**x + (x.square() + 1).rsqrt() + x.sigmoid() ** x
    ),
    "log2_and_log10": on_steps(lambda x: (x.abs() + 1).log2() + (x.abs() + 1).log10()),
    "atan2": on_steps(lambda x: torch.atan2(x[..., :2], x[..., 2:])),
    "hyperbolic": on_steps(lambda x: x.sinh() + x.asinh() + (x.tanh() / 2).atanh()),
    "tan_and_asin": on_steps(lambda x: x.tanh().tan() + (x.tanh() / 2).asin()),
    "logit": on_steps(lambda x: (x.sigmoid() / 2).logit(1e-3)),
    "logaddexp": on_steps(lambda x: torch.logaddexp(x[..., :2] * 60, x[..., 2:])),
    "softplus_large": on_steps(lambda x: F.softplus(x * 60)),
    "lerp_and_addcmul": on_steps(
        lambda x: torch.lerp(x, x.tanh(), 0.3).addcmul(x, x, value=0.5)
    ),
    "nan_to_num": on_steps(lambda x, y: x * y.log().nan_to_num(0.5), reals(*STEPS)),
    "clamp_at_bound": on_steps(lambda x: (x - x.detach() * (x < 0)).clamp(0, 1)),
    "clamp_by_tensor": on_steps(lambda x: x[..., :2].clamp(min=x[..., 2:])),
    "remainder": on_steps(lambda x: x % 0.7 + x.frac() + x.trunc()),
    "half_and_back": on_steps(lambda x: x.half().float()),
    "double_and_back": on_steps(lambda x: x.double().softmax(1).float()),
    # Gradients and state.
    "straight_through": on_steps(lambda x: x + (x.round() - x).detach()),
    "data_attribute": on_steps(lambda x: x * x.data),
    "no_grad": around(lambda: nn.Linear(4, 4), with_teacher, STEPS),
    "frozen_layer": layer(lambda: nn.Linear(4, 4).requires_grad_(False), *STEPS),
    "custom_backward": on_steps(Reversal.apply),
    "checkpoint": around(
        lambda: nn.Linear(4, 4),
        lambda m, x: checkpoint(m, x, use_reentrant=False),
        STEPS,
    ),
    "shared_layer": around(lambda: nn.Linear(4, 4), lambda m, x: m(m(x).relu()), STEPS),
    "unused_layer": around(lambda: nn.Linear(4, 4), lambda _, x: x.tanh(), STEPS),
    "moving_average": Case(
        lambda: Net(with_average, layer=nn.Linear(4, 3), center=torch.zeros(3)),
        [reals(4)],
    ),
    "input_statistics": Case(
        lambda: Net(
            lambda m, x: m.layer((x - m.shift) / m.scale) * m.temperature.exp(),
            layer=nn.Linear(4, 3),
            shift=torch.randn(4),
            scale=torch.rand(4) + 1,
            temperature=nn.Parameter(torch.tensor(0.3)),
        ),
        [reals(4)],
    ),
    "vector_quantizer": around(lambda: nn.Embedding(5, 4), quantized, STEPS),
    "branch_on_data": on_steps(lambda x: x.tanh() if x.abs().max() > 0.1 else x),
    # Randomness, in training only.
    "functional_dropout": random(lambda m, x: F.dropout(x, 0.4, m.training)),
    "gaussian_noise": random(lambda _, x: x + torch.randn_like(x) / 2),
    "word_dropout": random(lambda _, x: x * (torch.rand(x.size(0), 3, 1) > 0.3)),
    "locked_dropout": random(
        lambda _, x: x * x.new_empty(x.size(0), 1, 4).bernoulli_(0.6) / 0.6
    ),
    "gumbel_softmax": random(lambda _, x: F.gumbel_softmax(x)),
}
