"""The five losses, summed over a step's targets. A negative equal to the target is masked."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from hgru_gym.model.settings import ModelSettings

_TILE_SCORES = 1 << 18
_MASKED = -1e30  # finite, so that a row with no negative left gives no NaN


def sampled_loss(
    settings: ModelSettings,
    states: Tensor,
    outputs: Tensor,
    targets: Tensor,
    counts: Tensor,
    expected: Tensor,
) -> Tensor:
    """The loss of `states` [targets, H] against `outputs` [rows, H + 1]: embedding and bias.

    The first `len(counts)` rows are the negatives: drawn `counts` times, `expected` on average.
    `targets` are indices into the rows.
    """
    states = torch.nn.functional.pad(states, (0, 1), value=1.0)
    positive = (states * outputs.index_select(0, targets)).sum(1)
    negatives = outputs[: len(counts)]
    if settings.loss == "cross-entropy":
        correction = (counts / expected).log()
        return _SampledSoftmax.apply(states, negatives, positive, targets, correction)
    negative = (states @ negatives.T).to(positive.dtype)
    if settings.tanh_scores:
        positive, negative = positive.tanh(), negative.tanh()
    counts = counts * (torch.arange(len(counts), device=targets.device) != targets[:, None])
    return (_ranking_loss(settings, positive[:, None], negative, counts) * counts.any(1)).sum()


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


class _SampledSoftmax(torch.autograd.Function):
    """Cross-entropy with the log-Q correction, whose gradient is taken while a tile is in cache.

    The target is in the sum for certain, so only the negatives are corrected.
    """

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        negatives: Tensor,
        positive: Tensor,
        targets: Tensor,
        correction: Tensor,
    ) -> Tensor:
        # One more column holds each row's own target. The states' last column is all ones, so
        # the correction joins the bias.
        count = len(negatives)
        columns = torch.nn.functional.pad(negatives, (0, 0, 0, 1))
        columns[:count, -1] += correction
        if torch.is_autocast_enabled(states.device.type):
            half = torch.get_autocast_dtype(states.device.type)
            states, columns = states.to(half), columns.to(half)
        collisions = targets.clamp(max=count)[:, None]
        state_grad, column_grad = torch.empty_like(states), torch.zeros_like(columns)
        own_share, log_total = torch.empty_like(positive), torch.empty_like(positive)
        rows = max(1, _TILE_SCORES // (count + 1) if states.is_cpu else len(states))
        for start in range(0, len(states), rows):
            tile = slice(start, start + rows)
            scores = (states[tile] @ columns.T).to(positive.dtype)
            scores.scatter_(1, collisions[tile], _MASKED)
            scores[:, count] = positive[tile]
            top = scores.amax(1)
            shares = torch.softmax(scores, 1, out=scores)
            own_share[tile] = shares[:, count]
            log_total[tile] = top - shares.amax(1).log()
            shares = shares.to(columns.dtype)
            torch.mm(shares, columns, out=state_grad[tile])
            column_grad.addmm_(shares.T, states[tile])
        ctx.save_for_backward(state_grad, column_grad[:count], own_share - 1)
        return (log_total - positive).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *(saved * grad for saved in ctx.saved_tensors), None, None
