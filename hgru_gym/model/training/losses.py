"""The five losses, summed over a step's targets. A negative equal to the target is masked."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear, logsigmoid

from hgru_gym.model.settings import ModelSettings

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
    positive, bias = (states * own[:, :-1]).sum(1) + own[:, -1], drawn[:, -1]
    if settings.loss == "cross-entropy":
        # The log-Q correction. The target is in the sum for certain, so it needs none.
        bias = bias + (counts / expected).log().clamp(min=_MASKED)
    negative = linear(states, drawn[:, :-1], bias).to(positive.dtype)
    if settings.loss == "cross-entropy":
        losses = _cross_entropy(positive, negative, targets)
    else:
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


def _cross_entropy(positive: Tensor, negative: Tensor, targets: Tensor) -> Tensor:
    scores, last = torch.cat([negative, positive[:, None]], 1), negative.shape[1]
    with torch.no_grad():  # a masked score's gradient is zero already
        scores.scatter_(1, targets.clamp(max=last)[:, None], _MASKED)[:, last] = positive
    return cross_entropy(scores, torch.full_like(targets, last), reduction="none")
