"""The losses of torch.nn, and some that people write, computed in the graph."""

from collections.abc import Callable
from functools import partial as p

import torch
from case import Case, Input, around, bits, fractions, function, integers, reals, signs
from records import ROWS
from torch import Tensor, nn
from torch.nn import functional as F

WEIGHTS = torch.tensor([0.5, 2.0, 1.0, 3.0])
CLASS = integers(4)


def own(
    call: Callable[..., Tensor], *labels: Input, shape: tuple[int, ...] = (4,)
) -> Case:
    return function(call, shape, *labels, score="own")


def module(make: Callable[[], nn.Module], *labels: Input) -> Case:
    return around(make, lambda loss, *inputs: loss(*inputs), [4], *labels, score="own")


def distribution() -> Tensor:
    return torch.randn(ROWS, 4).softmax(1)


def with_zeros() -> Tensor:
    return F.normalize(distribution() * torch.tensor([1, 0, 1, 1]), 1)


def padded_labels() -> Tensor:
    return integers(4, 3)().index_fill(1, torch.tensor([2]), -100)


def focal(x: Tensor, y: Tensor) -> Tensor:
    losses = F.cross_entropy(x, y, reduction="none")
    return ((1 - torch.exp(-losses)) ** 2 * losses).mean()


def dice(x: Tensor, y: Tensor) -> Tensor:
    chance = x.sigmoid()
    return 1 - (2 * (chance * y).sum() + 1) / (chance.sum() + y.sum() + 1)


def info_nce(x: Tensor, y: Tensor) -> Tensor:
    scores = F.normalize(x) @ F.normalize(y).T / 0.2
    return F.cross_entropy(scores, torch.arange(x.size(0)))


def ctc(x: Tensor, y: Tensor) -> Tensor:
    steps = torch.full_like(y[:, 0], x.size(1))
    return F.ctc_loss(x.log_softmax(2).transpose(0, 1), y + 1, steps, steps // 3)


def arc_face(x: Tensor, y: Tensor) -> Tensor:
    angles = F.normalize(x).clamp(-0.999, 0.999).acos()
    return F.cross_entropy(8 * (angles + 0.3 * F.one_hot(y, 4)).cos(), y)


CASES: dict[str, Case] = {
    "cross_entropy": own(F.cross_entropy, CLASS),
    "cross_entropy_weighted": module(p(nn.CrossEntropyLoss, WEIGHTS), CLASS),
    "cross_entropy_ignored": own(p(F.cross_entropy, ignore_index=0), CLASS),
    "cross_entropy_smoothed": own(p(F.cross_entropy, label_smoothing=0.2), CLASS),
    "cross_entropy_all_arguments": module(
        p(nn.CrossEntropyLoss, WEIGHTS, ignore_index=1, label_smoothing=0.1), CLASS
    ),
    "cross_entropy_sum": own(p(F.cross_entropy, reduction="sum"), CLASS),
    "cross_entropy_soft": own(F.cross_entropy, distribution),
    "cross_entropy_tokens": own(
        lambda x, y: F.cross_entropy(x.view(-1, 4), y.view(-1)),
        padded_labels,
        shape=(3, 4),
    ),
    "cross_entropy_pixels": own(F.cross_entropy, integers(4, 2, 3), shape=(4, 2, 3)),
    "nll": own(lambda x, y: F.nll_loss(x.log_softmax(1), y, WEIGHTS), CLASS),
    "bce": own(lambda x, y: F.binary_cross_entropy(x.sigmoid(), y), bits(4)),
    "bce_weighted": own(
        lambda x, y: F.binary_cross_entropy(x.sigmoid(), y, WEIGHTS), bits(4)
    ),
    "bce_saturated": own(
        lambda x, y: F.binary_cross_entropy((x * 20).sigmoid(), y), bits(4)
    ),
    "bce_logits": own(F.binary_cross_entropy_with_logits, fractions(4)),
    "bce_logits_positive": module(p(nn.BCEWithLogitsLoss, pos_weight=WEIGHTS), bits(4)),
    "bce_logits_large": own(
        lambda x, y: F.binary_cross_entropy_with_logits(x * 60, y), bits(4)
    ),
    "mse": own(F.mse_loss, reals(4)),
    "mse_sum": own(p(F.mse_loss, reduction="sum"), reals(4)),
    "l1": own(F.l1_loss, reals(4)),
    "smooth_l1": own(p(F.smooth_l1_loss, beta=0.5), reals(4)),
    "huber": own(p(F.huber_loss, delta=0.7), reals(4)),
    "kl_div": own(
        lambda x, y: F.kl_div(x.log_softmax(1), y, reduction="batchmean"), with_zeros
    ),
    "kl_div_log_target": own(
        lambda x, y: F.kl_div(
            x.log_softmax(1), y.log(), reduction="sum", log_target=True
        ),
        distribution,
    ),
    "poisson_nll": own(
        lambda x, y: F.poisson_nll_loss(x, y.float(), full=True), integers(5, 4)
    ),
    "gaussian_nll": own(
        lambda x, y: F.gaussian_nll_loss(x[:, :2], y, x[:, 2:].exp()), reals(2)
    ),
    "hinge_embedding": own(p(F.hinge_embedding_loss, margin=0.5), signs(4)),
    "margin_ranking": own(
        lambda x, y: F.margin_ranking_loss(x[:, 0], x[:, 1], y, 0.5), signs()
    ),
    "multi_margin": own(p(F.multi_margin_loss, p=2, margin=0.5), CLASS),
    "multilabel_margin": module(nn.MultiLabelMarginLoss, lambda: integers(5, 4)() - 1),
    "multilabel_soft_margin": own(F.multilabel_soft_margin_loss, bits(4)),
    "soft_margin": own(F.soft_margin_loss, signs(4)),
    "cosine_embedding": own(p(F.cosine_embedding_loss, margin=0.1), reals(4), signs()),
    "triplet_margin": own(p(F.triplet_margin_loss, swap=True), reals(4), reals(4)),
    "ctc": own(ctc, integers(3, 2), shape=(6, 4)),
    "focal": own(focal, CLASS),
    "dice": own(dice, bits(4)),
    "info_nce": own(info_nce, reals(4)),
    "arc_face": own(arc_face, CLASS),
    "ranking": own(lambda x: -F.logsigmoid(x[:, 0] - x[:, 1]).mean()),
    "pinball": own(
        lambda x, y: torch.maximum(0.9 * (y - x), -0.1 * (y - x)).mean(), reals(4)
    ),
    "log_cosh": own(lambda x, y: (x - y).cosh().log().mean(), reals(4)),
    "masked_mean": own(
        lambda x, mask: (x.square() * mask).sum() / mask.sum().clamp(min=1), bits(4)
    ),
    "selected_mean": own(lambda x, mask: x[mask > 0].square().mean(), bits(4)),
    "normal_log_prob": own(
        lambda x, y: (
            -torch.distributions.Normal(x[:, :2], F.softplus(x[:, 2:]), False)
            .log_prob(y)
            .mean()
        ),
        reals(2),
    ),
}
