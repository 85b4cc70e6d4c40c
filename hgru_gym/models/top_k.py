"""Exact ranks and top-k lists on the CPU, from compiled kernels.

The kernels and their constants share this file because numba's disk cache watches no other.
"""

from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from hgru_gym._support.compiled import compiled

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_TILE_SCORES = 1 << 18  # a tile of this size is still in the CPU's cache when it is scanned
_BLOCK_ROWS = 512
_HEAD_ITEMS = 512  # the most popular items settle most misses, so they are scored in full
_BAND_GROWTH = 6
_KEPT_SHARES = (1 / 8, 1 / 4, 2 / 5, 3 / 5)  # each narrow screen's share of the principal axes
_PROBED_ITEMS = 256  # the screens are tried on this many items, to choose one for each row
_COMPARISON_COST = 8  # an exact comparison costs as much as this many scores of a full product
_AXES_SAMPLE = 8192  # the principal axes are estimated from about this many items
_RUN = 64  # a kernel skips this many bounds at once if none reaches the threshold


class ScreenedSearch:
    """Searches `weights` [items, H + 1], whose last column is the bias, for high scores.

    A screen is a narrow product that bounds each score from above. In the embeddings' principal
    axes, a score is at most the bias, plus the product over the first few axes, plus the product
    of the two norms over the others. Only an item whose bound reaches a row's threshold is scored,
    in float64, so the results depend on neither the screen nor the batch.

    All `states` are [rows, H + 1], and end in a one.
    """

    def __init__(self, weights: Tensor) -> None:
        self._weights = weights
        self._hidden_size = weights.shape[1] - 1
        # Rotating and rounding move a score by less than this, per unit of the state's norm.
        self._rounding = (self._hidden_size + 2) ** 1.5 * 2.0**-21 * weights.norm(dim=1).max()

    def margins(self, states: Tensor) -> Tensor:
        """Return how far below its exact score each row's bound may fall by rounding."""
        return states.norm(dim=1) * self._rounding

    def rank(
        self, states: Tensor, target_weights: Tensor, target_scores: Tensor, cutoff: int
    ) -> Tensor:
        """Return how many items score at least as high as each target, up to `cutoff + 1`."""
        return self._search(states, target_weights, target_scores, 0, cutoff)[0]

    def top_k(self, states: Tensor, k: int) -> Tensor:
        """Return each row's top `k` items. Ties go to the lower item."""
        lowest = states.new_full((len(states),), -torch.inf)
        return self._search(states, torch.zeros_like(states), lowest, k, 0)[1]

    def _search(
        self, states: Tensor, baselines: Tensor, lowest: Tensor, k: int, cutoff: int
    ) -> tuple[Tensor, Tensor]:
        """Scan all items that may score `lowest` or more, and return `_scan_tile`'s results."""
        margins = self.margins(states)
        thresholds = (lowest - margins).numpy()
        counts = np.zeros(len(states), np.int64)
        items = np.zeros((len(states), k), np.int64)
        scores = np.full(items.shape, -np.inf)
        inputs = (x.contiguous().numpy() for x in (self._weights, states, baselines, margins))
        scan_tile = partial(_scan_tile, *inputs, thresholds, counts, cutoff, items, scores)

        def scan_band(rows: np.ndarray, queries: Tensor, screen: Tensor, band: slice) -> None:
            for first in range(0, len(rows), _BLOCK_ROWS):
                active = rows[first : first + _BLOCK_ROWS]
                block = queries[first : first + _BLOCK_ROWS]
                start = band.start
                while start < band.stop and len(active):
                    tile = screen[start : band.stop][: _TILE_SCORES // len(active) // _RUN * _RUN]
                    scan_tile((block @ tile.T).numpy(), start, active)
                    start += len(tile)
                    unfinished = thresholds[active] < np.inf
                    if not unfinished.all():
                        active = active[unfinished]
                        block = block[unfinished]

        n_items = len(self._weights)
        # Choosing screens for a small job would cost more than it saves.
        stop = n_items if len(states) * n_items < _TILE_SCORES else _band_end(0, n_items)
        scan_band(np.arange(len(states)), states, self._weights, slice(0, stop))
        while stop < n_items and len(rows := np.flatnonzero(thresholds < np.inf)):
            band = slice(stop, stop := _band_end(stop, n_items))
            projected = self._project(states[rows])
            chosen = self._cheapest_screens(projected, band, torch.from_numpy(thresholds[rows]))
            for number, screen in enumerate(self._screens):
                group = chosen.numpy() == number
                scan_band(rows[group], projected[number][group], screen, band)
        return torch.from_numpy(counts), torch.from_numpy(items)

    @cached_property
    def _axes(self) -> Tensor:
        """The embeddings' principal axes as columns, the strongest first."""
        sample = self._weights[:: len(self._weights) // _AXES_SAMPLE + 1, :-1].double()
        return torch.linalg.eigh(sample.T @ sample).eigenvectors.flip(1).to(self._weights)

    @cached_property
    def _screens(self) -> list[Tensor]:
        return self._project(self._weights)

    def _project(self, vectors: Tensor) -> list[Tensor]:
        """Return states or items as each screen sees them. The last screen is the exact score."""
        rotated = vectors[:, :-1] @ self._axes
        narrow = [
            torch.column_stack([rotated[:, :kept], rotated[:, kept:].norm(dim=1), vectors[:, -1]])
            for kept in (int(share * self._hidden_size) for share in _KEPT_SHARES)
        ]
        return [*narrow, vectors]

    def _cheapest_screens(self, projected: list[Tensor], band: slice, thresholds: Tensor) -> Tensor:
        """Return, for each row, the screen whose product and comparisons cost least in `band`."""
        stride = (band.stop - band.start) // _PROBED_ITEMS
        costs = [
            (queries @ screen[band][::stride].T).ge_(thresholds[:, None]).mean(1) * _COMPARISON_COST
            + queries.shape[1] / self._hidden_size
            for queries, screen in zip(projected[:-1], self._screens, strict=False)
        ]
        return torch.stack([*costs, torch.ones_like(thresholds)]).min(0).indices


def _band_end(start: int, n_items: int) -> int:
    """Return where the band of items that begins at `start` ends.

    Rarer items have shorter embeddings, so each band gets its own choice of screens.
    """
    end = max(_HEAD_ITEMS, _BAND_GROWTH * start)
    return end if 3 * end <= n_items else n_items


@compiled(nogil=True, fastmath={"reassoc", "contract"})
def _scan_tile(
    weights: np.ndarray,
    states: np.ndarray,
    baselines: np.ndarray,
    margins: np.ndarray,
    thresholds: np.ndarray,
    counts: np.ndarray,
    cutoff: int,
    items: np.ndarray,
    scores: np.ndarray,
    bounds: np.ndarray,
    first_item: int,
    rows: np.ndarray,
) -> None:
    """Score the items whose `bounds` [rows, tile] reach `thresholds`, relative to `baselines`.

    If the top-k lists `items` and `scores` have room, the best go there, and the threshold follows
    the last of them. Otherwise `counts` tallies the items that match or beat the baseline, and a
    row that passes `cutoff` is finished: its threshold becomes infinite.
    """
    for place, row in enumerate(rows):
        for start in range(0, bounds.shape[1], _RUN):
            if counts[row] > cutoff:
                break
            run = bounds[place, start : start + _RUN]
            if not reaches(run, thresholds[row]):
                continue
            for index in range(len(run)):
                if run[index] >= thresholds[row]:
                    item = first_item + start + index
                    # Subtracting first makes an item with the baseline's weights tie exactly.
                    score = 0.0
                    for axis in range(weights.shape[1]):
                        gap = np.float64(weights[item, axis]) - baselines[row, axis]
                        score += gap * states[row, axis]
                    if items.size:
                        _insert(items[row], scores[row], item, score)
                        thresholds[row] = scores[row, -1] - margins[row]
                    elif score >= 0:
                        counts[row] += 1
                        if counts[row] > cutoff:
                            thresholds[row] = np.inf


def top_k_sparse(scores: "csr_array", k: int) -> np.ndarray:
    """Return the top `k` items [rows, k] among those that score above zero, padded with -1."""
    return _top_k_sparse(scores.indptr, scores.indices, scores.data.astype(float, copy=False), k)


@compiled(nogil=True)
def _top_k_sparse(indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, k: int) -> np.ndarray:
    items = np.full((len(indptr) - 1, k), -1)
    for row, top_items in enumerate(items):
        top_scores = np.zeros(k)
        for entry in range(indptr[row], indptr[row + 1]):
            if data[entry] >= top_scores[-1]:
                _insert(top_items, top_scores, indices[entry], data[entry])
    return items


@compiled(nogil=True, inline="always")
def _insert(items: np.ndarray, scores: np.ndarray, item: int, score: float) -> None:
    """Insert `item` into a sorted top-k list if it belongs there. Ties go to the lower item."""
    for place in range(len(items) - 1, -1, -1):
        if score < scores[place] or (score == scores[place] and item >= items[place]):
            break
        if place + 1 < len(items):
            items[place + 1] = items[place]
            scores[place + 1] = scores[place]
        items[place] = item
        scores[place] = score


@compiled(nogil=True, inline="always")
def reaches(values: np.ndarray, threshold: float) -> bool:
    """Return whether any of `values` is at least `threshold`."""
    # This loop has no branch, so it compiles to vector instructions.
    found = False
    for index in range(len(values)):
        found |= values[index] >= threshold
    return found
