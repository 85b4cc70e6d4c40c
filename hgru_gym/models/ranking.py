"""Ranking items by their scores.

There is one rank rule: a target's rank is 1 plus the number of other items that score at least as
high. Ranks are truncated at `cutoff + 1`, which stands for "beyond the cut-off".
"""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from hgru_gym._support.devices import full_precision

if TYPE_CHECKING:
    from scipy.sparse import csr_array

    from hgru_gym.models.top_k import ScreenedSearch

CUTOFF = 20  # the cut-off of ranks in training and in the envs
DEPTH = 100  # the cut-off of ranks in a run's results
MAX_DEVICE_SCORES = 1 << 27  # the most scores that an accelerator computes at once
_SCREENED_ROWS = 8192  # the most states that the CPU searches for at once
_UNKNOWN_SCORE = -100.0
_GAINS: dict[str, Callable[[Tensor], Tensor]] = {
    "hit": torch.ones_like,
    "recall": torch.ones_like,
    "mrr": torch.reciprocal,
    "ndcg": lambda ranks: 1 / torch.log2(1 + ranks),
}


def require_finite(values: Tensor) -> None:
    """Raise a `FloatingPointError` if any value is NaN or infinite.

    This synchronises with the device, so call it outside an accelerator's inner loop.
    """
    # A sum finds any NaN or infinity several times faster than `isfinite` does.
    if not values.sum().isfinite() and not values.isfinite().all():
        raise FloatingPointError("A score is NaN or infinite, so it has no rank.")


def gains(kind: str, ranks: Tensor, cutoff: int) -> Tensor:
    """Return each rank's `hit`, `recall`, `mrr` or `ndcg`. Rank 0 marks padding and gains 0."""
    return _GAINS[kind](ranks.clamp(min=1).float()) * ((ranks > 0) & (ranks <= cutoff))


def rank_scores(scores: "Tensor | csr_array", targets: Tensor, cutoff: int = CUTOFF) -> Tensor:
    """Return the ranks of `targets` [rows] under precomputed `scores` [rows, items].

    A sparse matrix must hold no duplicate entries. Its absent items score zero.
    """
    if isinstance(scores, Tensor):
        require_finite(scores)
        return _rank_dense(scores, targets, cutoff)
    require_finite(torch.from_numpy(scores.data))
    row_lengths = np.diff(scores.indptr)
    target_scores = np.zeros(len(targets), scores.dtype)
    found = np.flatnonzero(scores.indices == targets.int().numpy().repeat(row_lengths))
    target_scores[scores.indptr.searchsorted(found, "right") - 1] = scores.data[found]
    at_least = np.flatnonzero(scores.data >= target_scores.repeat(row_lengths))
    ranks = np.diff(at_least.searchsorted(scores.indptr))
    ranks += (target_scores <= 0) * (scores.shape[1] - row_lengths)
    return torch.from_numpy(ranks).clamp_(max=cutoff + 1)


def _rank_dense(scores: Tensor, targets: Tensor, cutoff: int) -> Tensor:
    # Counting the lower scores means that a NaN is never a hit.
    lower = (scores < scores.gather(1, targets[:, None])).sum(1)
    return (scores.shape[1] - lower).clamp_(max=cutoff + 1)


class Catalogue:
    """Scores and ranks all items, given their output embeddings [items, H] and biases [items].

    The CPU uses an exact search that skips most of the product. An accelerator takes the full
    product, because the search would make it wait for the host after every tile.
    """

    def __init__(self, embeddings: Tensor, bias: Tensor) -> None:
        # With the bias as one more column, a score is a single dot product.
        self.weights = torch.column_stack([embeddings, bias]).detach()
        self._n_items = len(bias)

    def scores(self, states: Tensor, items: slice | Tensor = slice(None)) -> Tensor:
        """Return the scores [..., rows, items] of `states` [..., rows, H].

        `items` is a slice of the catalogue, or a tensor [..., items] with the items of each batch
        of rows. An item beyond the catalogue scores -100.
        """
        if isinstance(items, slice):
            return _append_one(states) @ self._layout_for(states)[items].T
        weights = torch.embedding(self.weights, items.clamp(max=self._n_items - 1))
        unknown = (items >= self._n_items).unsqueeze(-2)
        return (_append_one(states) @ weights.mT).masked_fill_(unknown, _UNKNOWN_SCORE)

    def rank(self, states: Tensor, targets: Tensor, cutoff: int = CUTOFF) -> Tensor:
        """Return the ranks of `targets` [rows] for `states` [rows, H]. Unknown items are misses."""
        rank = self._rank_by_screens if states.is_cpu else self._rank_by_product
        known = targets.clamp(max=self._n_items - 1)
        blocks = zip(self._split(states), self._split(known), strict=True)
        ranks = torch.cat([rank(*block, cutoff) for block in blocks])
        return ranks.where(targets == known, cutoff + 1)

    def top_k(self, states: Tensor, k: int) -> Tensor:
        """Return the top `k` items [rows, k] for `states` [rows, H], padded with -1."""
        if states.is_cpu:
            require_finite(states)
        return self.top_scores(states, k)[0]

    @full_precision()
    def top_scores(self, states: Tensor, k: int, exact: bool = False) -> tuple[Tensor, ...]:
        """Return `top_k`, those items' scores, and the log-normaliser [rows, 1] of the softmax.

        Padding scores minus infinity. The items and their scores are always exact. For a large
        catalogue the CPU estimates the normaliser, unless that must be `exact` too.
        """
        if states.is_cpu:
            states = _append_one(states.detach().to(self.weights))
            found = self._search.top_k(states, k, exact, self._layout_for(states))
            return tuple(map(torch.from_numpy, found))
        parts = []
        for block in self._split(states):
            scores = self.scores(block)
            top, items = scores.topk(min(k, self._n_items))
            parts.append((items, top, scores.logsumexp(1, keepdim=True)))
        items, top, totals = map(torch.cat, zip(*parts, strict=True))
        padding = 0, k - items.shape[1]
        return pad(items, padding, value=-1), pad(top, padding, value=-torch.inf), totals

    def _split(self, rows: Tensor) -> tuple[Tensor, ...]:
        size = _SCREENED_ROWS if rows.is_cpu else max(1, MAX_DEVICE_SCORES // self._n_items)
        return rows.detach().split(size)

    def _rank_by_product(self, states: Tensor, targets: Tensor, cutoff: int) -> Tensor:
        return _rank_dense(self.scores(states), targets, cutoff)

    @full_precision()
    def _rank_by_screens(self, states: Tensor, targets: Tensor, cutoff: int) -> Tensor:
        states = _append_one(states.to(self.weights))
        require_finite(states.norm(dim=1) * self._search.max_norm)  # this bounds every score
        return self._search.rank(states, targets, cutoff)

    def _layout_for(self, states: Tensor) -> Tensor:
        return self._by_column if len(states) == 1 and states.is_cpu else self.weights

    @cached_property
    def _by_column(self) -> Tensor:
        """The weights in a layout that halves the time of a single state's product.

        That saves a quarter of a `recommend` call at 50k items.
        """
        return self.weights.T.contiguous().T

    @cached_property
    def _search(self) -> "ScreenedSearch":
        # numba is slow to import, and not every user of this module ranks on the CPU.
        from hgru_gym.models.top_k import ScreenedSearch

        return ScreenedSearch(self.weights)


def _append_one(states: Tensor) -> Tensor:
    return pad(states, (0, 1), value=1.0)
