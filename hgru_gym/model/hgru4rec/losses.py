"""The five losses, summed over a step's targets. A negative equal to the target is masked."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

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
    real: Tensor | None = None,
) -> Tensor:
    """The loss of `states` [targets, H] against `outputs` [rows, H + 1]: embedding and bias.

    The first `len(counts)` rows are the negatives: drawn `counts` times, `expected` on average.
    `targets` are indices into the rows, and those that are 0 in `real` count for nothing.
    """
    if settings.loss == "cross-entropy":
        correction = (counts / expected).log().clamp(min=_MASKED)
        return _SampledSoftmax.apply(states, outputs, targets, correction, real)
    states = pad(states, (0, 1), value=1.0)
    positive = (states * outputs.index_select(0, targets)).sum(1)
    negative = (states @ outputs[: len(counts)].T).to(positive.dtype)
    if settings.tanh_scores:
        positive, negative = positive.tanh(), negative.tanh()
    counts = counts * (torch.arange(len(counts), device=targets.device) != targets[:, None])
    counted = counts.any(1) if real is None else counts.any(1) * real
    return (_ranking_loss(settings, positive[:, None], negative, counts) * counted).sum()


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
        outputs: Tensor,
        targets: Tensor,
        correction: Tensor,
        real: Tensor | None,
    ) -> Tensor:
        # A column of ones takes in the bias, and the correction with it. Zeros fill the width to
        # a multiple of eight, where products are a sixth faster.
        count, size, spare = len(correction), states.shape[1], -outputs.shape[1] % 8
        states = pad(states.to(outputs.dtype), (0, 1 + spare))
        states[:, size] = 1
        ours, theirs = states[:, : size + 1], outputs.index_select(0, targets)
        positive = (ours * theirs).sum(1)
        if real is not None:
            # A target that is certain costs nothing, and has no gradient.
            positive.masked_fill_(real == 0, -_MASKED)
        # One more item stands for each row's own target.
        columns = pad(outputs[:count], (0, spare, 0, 1))
        columns[:count, size] += correction
        if torch.is_autocast_enabled(states.device.type):
            half = torch.get_autocast_dtype(states.device.type)
            states, columns = states.to(half), columns.to(half)
        collisions = targets.clamp(max=count)[:, None]
        state_grad, column_grad = torch.empty_like(states), torch.zeros_like(columns)
        own_share = torch.empty_like(positive)
        rows = max(1, _TILE_SCORES // (count + 1) // 8 * 8 if states.is_cpu else len(states))
        buffer = states.new_empty(min(rows, len(states)), count + 1)
        for start in range(0, len(states), rows):
            tile = slice(start, start + rows)
            scores = buffer[: len(states) - start]
            scores = torch.mm(states[tile], columns.T, out=scores).to(positive.dtype)
            scores.scatter_(1, collisions[tile], _MASKED)
            scores[:, count] = positive[tile]
            shares = torch.softmax(scores, 1, out=scores)
            own_share[tile] = shares[:, count]
            shares = shares.to(columns.dtype)
            torch.mm(shares, columns, out=state_grad[tile])
            column_grad.addmm_(shares.T, states[tile])
        pull = own_share[:, None] - 1
        output_grad = pad(column_grad[:count, : size + 1], (0, 0, 0, len(outputs) - count))
        ctx.save_for_backward(
            torch.addcmul(state_grad[:, :size], theirs[:, :size], pull),
            output_grad.to(outputs.dtype).index_add_(0, targets, ours * pull),
        )
        # The floor caps a target's reported loss at 87, and leaves its gradient whole.
        return -own_share.clamp_(min=torch.finfo(own_share.dtype).tiny).log_().sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *(saved * grad for saved in ctx.saved_tensors), None, None, None
