"""Negative sampling, and the five sampled losses. All targets of a step share their negatives."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, logsigmoid, pad

from hgru_gym.models.ops import as_operand, uses_bfloat16
from hgru_gym.models.settings import ModelSettings

_MASKED = -1e30  # finite, so that a row with no negative left gives no NaN
_LEAST_PROB = 1e-37  # it bounds the loss that is reported, and not its gradient


class NegativeSampler:
    """Draws items by their support to the power alpha, and may add the step's own targets."""

    def __init__(self, support: np.ndarray, settings: ModelSettings) -> None:
        # An item that the sessions lack counts as seen once, so that it is pushed down too.
        support = support.clip(min=1)
        weights = support**settings.negative_alpha
        self._cumulative = weights.cumsum() / weights.sum()
        self._expected = weights / weights.sum() * settings.negatives
        self._shares = support / support.sum()
        self._settings = settings

    def draw(
        self, targets: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the distinct negatives in order, their counts, and their expected counts."""
        in_batch = self._settings.in_batch_negatives
        # Sorted draws walk the table once, which matters when it outgrows the cache.
        drawn = self._cumulative[:-1].searchsorted(np.sort(rng.random(self._settings.negatives)))
        if in_batch:
            drawn = np.append(drawn, targets)
        items, counts = np.unique(drawn, return_counts=True)
        expected = self._expected[items] + in_batch * len(targets) * self._shares[items]
        return items, counts.astype(np.float32), expected.astype(np.float32)


def distinct_rows(negatives: np.ndarray, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct items of a step, `negatives` first, and the index of each of `items`."""
    rows, indices = np.unique(np.append(negatives, items), return_inverse=True)
    is_other = np.ones(len(rows), bool)
    is_other[indices[: len(negatives)]] = False
    order = is_other.argsort(kind="stable")
    return rows[order], order.argsort()[indices[len(negatives) :]]


def sampled_loss(
    settings: ModelSettings,
    states: Tensor,
    outputs: Tensor,
    targets: Tensor,
    counts: Tensor,
    expected: Tensor,
    mask: Tensor | None = None,
) -> Tensor:
    """Return the loss, summed over a step's targets. A negative that is the target is ignored.

    Args:
        settings: Names the loss.
        states: [targets, H] The states to score.
        outputs: [rows, H + 1] The embeddings and biases of the step's items, negatives first.
        targets: [targets] Indices into `outputs`.
        counts: [negatives] How often each negative was drawn.
        expected: [negatives] How often it is drawn on average.
        mask: [targets] 0 for the targets that are padding.
    """
    states = pad(states, (0, 1), value=1)  # so that one product adds the biases too
    positive = (states * outputs.index_select(0, targets)).sum(1)
    negatives = outputs[: len(counts)]
    if settings.loss == "cross-entropy":
        # This is the log-Q correction. The target is in the sum for certain, so it needs none.
        correction = (counts / expected).log().clamp(min=_MASKED)
        losses = _CrossEntropy.apply(states, negatives, positive, correction, targets)
    else:
        bfloat16 = uses_bfloat16(states)
        negative = linear(as_operand(states, bfloat16), as_operand(negatives, bfloat16))
        negative = negative[: len(states), : len(counts)].to(positive)
        if settings.tanh_scores:
            positive = positive.tanh()
            negative = negative.tanh()
        counts = counts * (torch.arange(len(counts), device=targets.device) != targets[:, None])
        losses = _pairwise_loss(settings, positive[:, None], negative, counts) * counts.any(1)
    return (losses if mask is None else losses * mask).sum()


def _pairwise_loss(
    settings: ModelSettings, positive: Tensor, negative: Tensor, counts: Tensor
) -> Tensor:
    """Return each target's TOP1 or BPR loss. The `-max` forms weight negatives by their softmax."""
    log_counts = counts.log().clamp(min=_MASKED)
    is_max = settings.loss.endswith("-max")
    log_weights = (log_counts + negative if is_max else log_counts).log_softmax(1)
    weights = log_weights.exp()
    if settings.loss.startswith("top1"):
        return (weights * ((negative - positive).sigmoid() + negative.square().sigmoid())).sum(1)
    log_wins = logsigmoid(positive - negative)
    if not is_max:
        return -(weights * log_wins).sum(1)
    penalty = settings.bpr_penalty * (weights * negative.square()).sum(1)
    return penalty - (log_weights + log_wins).logsumexp(1)


class _CrossEntropy(torch.autograd.Function):
    """Each target's sampled softmax loss, whose gradient by the scores is the softmax itself.

    The targets' scores are written into a spare column, as concatenating would copy all the others.
    """

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, positive: Tensor, bias: Tensor, targets: Tensor
    ) -> Tensor:
        bfloat16 = uses_bfloat16(states)
        ctx.spare = spare = len(weight)
        states = as_operand(states, bfloat16)
        weight = as_operand(weight, bfloat16, spare=1)
        scores = linear(states, weight, pad(bias, (0, len(weight) - spare), value=_MASKED))
        rows = torch.arange(len(targets), device=targets.device)
        scores.index_put_((rows, targets.clamp(max=spare)), scores.new_full((), _MASKED))
        scores[: len(targets), spare] = positive
        probs = scores.softmax(1)
        target_probs = probs[: len(targets), spare].to(positive)
        ctx.save_for_backward(states, weight, probs, target_probs)
        return -target_probs.clamp(min=_LEAST_PROB).log()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, probs, target_probs = ctx.saved_tensors
        scales = pad(grad, (0, len(states) - len(grad))).to(states)[:, None]
        states_grad = (probs @ weight).mul_(scales)[: len(grad)]
        weight_grad = (probs.T @ (states * scales))[: ctx.spare]
        return states_grad, weight_grad, grad * (target_probs - 1), None, None
