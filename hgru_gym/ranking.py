"""The one rank rule: 1 + the number of other items that score at least as high as the target.

Ranks stop at `cutoff + 1`, which stands for "beyond the cut-off".
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from scipy.sparse import csr_array

CUTOFF = 20
_TILE_SCORES = 1 << 19  # a tile this size is still in cache when it is counted
_BLOCK_ROWS = 2048
_WIDE_SCORES = 1 << 27
_GAINS: dict[str, Callable[[Tensor], Tensor]] = {
    "hit": torch.ones_like,
    "recall": torch.ones_like,
    "mrr": torch.reciprocal,
    "ndcg": lambda ranks: 1 / torch.log2(1 + ranks),
}
_NOT_FINITE = "A score is NaN or infinite, so it has no rank."


def _require_finite(values: Tensor) -> None:
    # One sum finds any NaN or infinity, several times faster than isfinite.
    finite = (values.sum(-1) * 0).sum() == 0
    if not finite.is_cpu:
        torch._assert_async(finite, _NOT_FINITE)
    elif not finite and not values.isfinite().all():
        raise FloatingPointError(_NOT_FINITE)


def gains(kind: str, ranks: Tensor, cutoff: int) -> Tensor:
    """What each rank is worth as `hit` or `recall`, `mrr` or `ndcg`. Rank 0 is worth nothing."""
    return _GAINS[kind](ranks.clamp(min=1).float()) * ((ranks > 0) & (ranks <= cutoff))


def rank_scores(scores: "Tensor | csr_array", targets: Tensor, cutoff: int = CUTOFF) -> Tensor:
    """Rank `targets` [rows] by ready-made `scores` [rows, items].

    In a sparse matrix, which must hold no duplicate entries, absent items score zero.
    """
    if isinstance(scores, Tensor):
        _require_finite(scores)
        return (scores >= scores.gather(1, targets[:, None])).sum(1).clamp_(max=cutoff + 1)
    if not np.isfinite(scores.data).all():
        raise FloatingPointError(_NOT_FINITE)
    listed = np.diff(scores.indptr)
    own = np.zeros(len(listed), scores.dtype)
    found = np.flatnonzero(scores.indices == np.repeat(targets.numpy().astype(np.int32), listed))
    own[np.searchsorted(scores.indptr, found, "right") - 1] = scores.data[found]
    at_least = np.flatnonzero(scores.data >= np.repeat(own, listed))
    ranks = np.diff(np.searchsorted(at_least, scores.indptr))
    ranks += (own <= 0) * (scores.shape[1] - listed)
    return torch.from_numpy(ranks).clamp_(max=cutoff + 1)


class Catalogue:
    """Every item's output embedding [items, H] and bias [items], ready to score states."""

    def __init__(self, embeddings: Tensor, bias: Tensor) -> None:
        # With the bias as one more column, a score is a single dot product.
        self._weights = torch.cat([embeddings.detach(), bias.detach()[:, None]], dim=1)
        _require_finite(self._weights)
        # The most that rounding can move two float32 scores apart, per unit of state norm.
        width = self._weights.shape[1]
        self._rounding = width * 2.0**-23 * self._weights.norm(dim=1).max()

    def scores(self, states: Tensor, items: slice | Tensor = slice(None)) -> Tensor:
        """The raw scores [..., rows, items] of `states` [..., rows, H], for all the items, a
        slice of them, or some [..., items] for each batch of rows."""
        if isinstance(items, Tensor):
            return _with_one(states) @ torch.embedding(self._weights, items).mT
        return _with_one(states) @ self._weights[items].T

    def rank(self, states: Tensor, targets: Tensor, cutoff: int = CUTOFF) -> Tensor:
        """Rank `targets` [rows] from `states` [rows, H]."""
        # Stopping early needs the host to look at each tile, which would stall an accelerator.
        if states.is_cpu:
            _require_finite(states)
            rank, rows = self._rank_by_tiles, _BLOCK_ROWS
        else:
            rank, rows = self._rank_by_product, max(1, _WIDE_SCORES // len(self._weights))
        blocks = zip(states.detach().split(rows), targets.split(rows), strict=True)
        return torch.cat([rank(*block, cutoff) for block in blocks])

    def _rank_by_product(self, states: Tensor, targets: Tensor, cutoff: int) -> Tensor:
        return rank_scores(self.scores(states), targets, cutoff)

    def _rank_by_tiles(self, states: Tensor, targets: Tensor, cutoff: int) -> Tensor:
        """Walk the catalogue, popular items first, and drop a row once `cutoff` items beat it."""
        states = _with_one(states)
        own = (states * self._weights[targets]).sum(1)
        margin = states.norm(dim=1) * self._rounding
        _require_finite(own + margin)
        low, high = own - margin, own + margin
        beaten_by = torch.zeros_like(own)
        alive = torch.arange(len(states), device=states.device)
        live_states, start = states, 0
        buffer = states.new_empty(min(_TILE_SCORES, len(states) * len(self._weights)))
        while start < len(self._weights) and len(alive):
            tile = self._weights[start : start + _TILE_SCORES // len(alive)]
            scores = buffer[: len(alive) * len(tile)].view(len(alive), len(tile))
            torch.mm(live_states, tile.T, out=scores)
            # Deep in the catalogue most rows have no rival at all, and one pass shows it.
            contested = (scores.amax(1) >= low[alive]).nonzero()[:, 0]
            if len(contested):
                rows = alive[contested]
                if len(contested) < len(alive):
                    scores = scores.index_select(0, contested)
                above = torch.gt(scores, high[rows, None], out=torch.empty_like(scores)).sum(1)
                beaten_by[rows] += above
                column = targets[rows] - start
                holds_target = (column >= 0) & (column < len(tile))
                near = torch.ge(scores, low[rows, None], out=scores).sum(1) - above
                for row in rows[(near > holds_target) & (beaten_by[rows] < cutoff)].tolist():
                    beaten_by[row] += self._close_calls(states[row], targets[row], start, tile)
                    beaten_by[row] -= above[rows == row][0]
                undecided = beaten_by[alive] < cutoff
                if not undecided.all():
                    alive = alive[undecided]
                    live_states = states.index_select(0, alive)
            start += len(tile)
        return beaten_by.clamp_(max=cutoff).long() + 1

    def _close_calls(self, state: Tensor, target: Tensor, start: int, tile: Tensor) -> Tensor:
        """Count a tile's rivals in float64, so that a rank does not depend on its batch."""
        own = self._weights[target]
        rivals = (tile @ state >= own @ state - state.norm() * self._rounding).nonzero()[:, 0]
        rivals = rivals[rivals + start != target]
        return ((tile[rivals].double() - own.double()) @ state.double() >= 0).sum()


def _with_one(states: Tensor) -> Tensor:
    return torch.nn.functional.pad(states, (0, 1), value=1.0)
