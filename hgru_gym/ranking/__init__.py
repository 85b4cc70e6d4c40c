"""The one rank rule: 1 + the number of other items that score at least as high as the target.

Ranks stop at `cutoff + 1`, which stands for "beyond the cut-off".
"""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from scipy.sparse import csr_array

    from hgru_gym.ranking.lists import Screens

CUTOFF = 20  # of the ranks that training and the envs tell
DEPTH = 100  # of those that a run's results tell
_UNKNOWN_SCORE = -100.0
_SCREENED_ROWS = 8192
WIDE_SCORES = 1 << 27
_GAINS: dict[str, Callable[[Tensor], Tensor]] = {
    "hit": torch.ones_like,
    "recall": torch.ones_like,
    "mrr": torch.reciprocal,
    "ndcg": lambda ranks: 1 / torch.log2(1 + ranks),
}
_NOT_FINITE = "A score is NaN or infinite, so it has no rank."


def require_finite(values: Tensor) -> None:
    """This waits for the device, so an accelerator's inner loop leaves it to the loop's caller."""
    # One sum finds any NaN or infinity, several times faster than isfinite.
    if (values.sum(-1) * 0).sum() != 0 and not values.isfinite().all():
        raise FloatingPointError(_NOT_FINITE)


def gains(kind: str, ranks: Tensor, cutoff: int) -> Tensor:
    """What each rank is worth as `hit` or `recall`, `mrr` or `ndcg`. Rank 0 is worth nothing."""
    return _GAINS[kind](ranks.clamp(min=1).float()) * ((ranks > 0) & (ranks <= cutoff))


def rank_scores(scores: "Tensor | csr_array", targets: Tensor, cutoff: int = CUTOFF) -> Tensor:
    """Rank `targets` [rows] by ready-made `scores` [rows, items].

    In a sparse matrix, which must hold no duplicate entries, absent items score zero.
    """
    if isinstance(scores, Tensor):
        require_finite(scores)
        return _rank_dense(scores, targets, cutoff)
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


def _rank_dense(scores: Tensor, targets: Tensor, cutoff: int) -> Tensor:
    # Counted from the other side, a NaN is never a hit.
    behind = (scores < scores.gather(1, targets[:, None])).sum(1)
    return (scores.shape[1] - behind).clamp_(max=cutoff + 1)


class Catalogue:
    """Every item's output embedding [items, H] and bias [items], ready to score states."""

    def __init__(self, embeddings: Tensor, bias: Tensor) -> None:
        # With the bias as one more column, a score is a single dot product.
        self._weights = torch.cat([embeddings.detach(), bias.detach()[:, None]], dim=1)

    def scores(self, states: Tensor, items: slice | Tensor = slice(None)) -> Tensor:
        """The raw scores [..., rows, items] of `states` [..., rows, H], for all the items, a
        slice of them, or some [..., items] for each batch of rows."""
        if isinstance(items, Tensor):
            rows = torch.embedding(self._weights, items.clamp(max=len(self._weights) - 1))
            unknown = (items >= len(self._weights)).unsqueeze(-2)
            return (_with_one(states) @ rows.mT).masked_fill_(unknown, _UNKNOWN_SCORE)
        return _with_one(states) @ self._weights[items].T

    def chances(self, states: Tensor, out: Tensor) -> Tensor:
        """The softmax of `scores`, in `out` [rows, items]. With 232k items, getting new memory for
        each block of rows would take longer than the product."""
        if len(states) == 1 and states.is_cpu:
            torch.addmm(self._columns[-1], states, self._columns[:-1], out=out)
        else:
            torch.mm(_with_one(states), self._weights.T, out=out)
        return torch.softmax(out, 1, out=out)

    def rank(self, states: Tensor, targets: Tensor, cutoff: int = CUTOFF) -> Tensor:
        """Rank `targets` [rows] from `states` [rows, H]. One beyond the catalogue is a miss."""
        # Screening needs the host to look at each tile, which would stall an accelerator.
        if states.is_cpu:
            rank, rows = self._rank_by_screens, _SCREENED_ROWS
        else:
            rank, rows = self._rank_by_product, max(1, WIDE_SCORES // len(self._weights))
        last = len(self._weights) - 1
        blocks = zip(states.detach().split(rows), targets.clamp(max=last).split(rows), strict=True)
        return torch.cat([rank(*block, cutoff) for block in blocks]).where(
            targets <= last, cutoff + 1
        )

    def best(self, states: Tensor, k: int) -> Tensor:
        """The `k` best items [rows, k] for `states` [rows, H], and -1 if there are too few."""
        states, found = states.detach(), min(k, len(self._weights))
        if states.is_cpu:
            require_finite(states)
            blocks = _with_one(states.to(self._weights.dtype)).split(_SCREENED_ROWS)
            with torch.autocast("cpu", enabled=False):
                parts = [self._screens.best(block, found) for block in blocks]
        else:
            blocks = states.split(max(1, WIDE_SCORES // len(self._weights)))
            parts = [self.scores(block).topk(found).indices for block in blocks]
        return torch.nn.functional.pad(torch.cat(parts), (0, k - found), value=-1)

    def _rank_by_product(self, states: Tensor, targets: Tensor, cutoff: int) -> Tensor:
        return _rank_dense(self.scores(states), targets, cutoff)

    def _rank_by_screens(self, states: Tensor, targets: Tensor, cutoff: int) -> Tensor:
        states = _with_one(states.to(self._weights.dtype))
        with torch.autocast("cpu", enabled=False):
            thresholds = self._screens.thresholds(states, targets)
            require_finite(thresholds)
            return self._screens.rivals(states, targets, thresholds, cutoff) + 1

    @cached_property
    def _columns(self) -> Tensor:
        """One state's product takes half the time in this layout, which saves a quarter of a
        `recommend` call at 50k items."""
        return self._weights.T.contiguous()

    @cached_property
    def _screens(self) -> "Screens":
        # numba is slow to import, and not every user of this module ranks on the CPU.
        from hgru_gym.ranking.lists import Screens

        return Screens(self._weights)


def _with_one(states: Tensor) -> Tensor:
    return torch.nn.functional.pad(states, (0, 1), value=1.0)
