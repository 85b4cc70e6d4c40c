"""The five losses, summed over a step's targets. A negative equal to the target is masked."""

import torch
from torch import Tensor
from torch.nn.functional import linear, logsigmoid, pad

from hgru_gym.model.settings import ModelSettings
from hgru_gym.model.training.products import is_rounding, operand

_MASKED = -1e30  # finite, so that a row with no negative left gives no NaN


def sampled_loss(
    settings: ModelSettings,
    states: Tensor,
    outputs: Tensor,
    targets: Tensor,
    counts: Tensor,
    expected: Tensor,
    real: Tensor | None = None,
) -> Tensor:
    """The loss of `states` [targets, H] against `outputs` [rows, H + 1]: embedding and bias.

    The first `len(counts)` rows are the negatives: drawn `counts` times, `expected` on average.
    `targets` are indices into the rows, and those that are 0 in `real` count for nothing.
    """
    own, drawn = outputs.index_select(0, targets), outputs[: len(counts)]
    positive, weight, bias = (states * own[:, :-1]).sum(1) + own[:, -1], drawn[:, :-1], drawn[:, -1]
    if settings.loss == "cross-entropy":
        # The log-Q correction. The target is in the sum for certain, so it needs none.
        bias = bias + (counts / expected).log().clamp(min=_MASKED)
        losses = _cross_entropy(states, weight, bias, positive, targets)
    else:
        rounds = is_rounding(states)
        negative = linear(operand(states, rounds), operand(weight, rounds))
        negative = negative[: len(states), : len(weight)] + bias
        if settings.tanh_scores:
            positive, negative = positive.tanh(), negative.tanh()
        counts = counts * (torch.arange(len(counts), device=targets.device) != targets[:, None])
        losses = _ranking_loss(settings, positive[:, None], negative, counts) * counts.any(1)
    return (losses if real is None else losses * real).sum()


def _ranking_loss(
    settings: ModelSettings, positive: Tensor, negative: Tensor, counts: Tensor
) -> Tensor:
    log_counts = counts.log().clamp(min=_MASKED)
    softened = settings.loss.endswith("-max")
    log_weights = (log_counts + negative if softened else log_counts).log_softmax(1)
    weights = log_weights.exp()
    if settings.loss.startswith("top1"):
        return (weights * ((negative - positive).sigmoid() + negative.square().sigmoid())).sum(1)
    log_wins = logsigmoid(positive - negative)
    if not softened:
        return -(weights * log_wins).sum(1)
    penalty = settings.bpr_penalty * (weights * negative.square()).sum(1)
    return penalty - (log_weights + log_wins).logsumexp(1)


def _cross_entropy(
    states: Tensor, weight: Tensor, bias: Tensor, positive: Tensor, targets: Tensor
) -> Tensor:
    """The targets' scores go into a spare column, as joining them on would copy all the others."""
    rounds, spare = is_rounding(states), len(weight)
    weight = operand(weight, rounds, spare=1)
    bias = pad(bias, (0, len(weight) - spare), value=_MASKED)
    scores = linear(operand(states, rounds), weight, bias)
    with torch.no_grad():  # a masked score's gradient is zero already
        real = scores[: len(states)]
        real.scatter_(1, targets.clamp(max=spare)[:, None], _MASKED)[:, spare] = positive
    losses = -scores.log_softmax(1)[:, spare][: len(states)].to(positive.dtype)
    # This adds nothing but the slope in `positive`, which the spare column cannot pass on.
    return losses + (positive - positive.detach()) * losses.detach().neg().expm1()
