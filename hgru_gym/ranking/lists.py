"""Exact ranks and best items on the CPU, without most of the full product.

A cheap product bounds each score from above. Only an item whose bound reaches the target's score
is compared with it, in float64, so a rank depends on neither the bound nor the batch.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from hgru_gym._support.compiled import compiled

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_TILE_SCORES = 1 << 18  # a tile this size is still in cache when it is scanned
_BLOCK_ROWS = 512
_HEAD = 512  # the most popular items, which settle most misses, are scored in full
_BAND_GROWTH = 6
_KEPT_SHARES = (1 / 8, 1 / 4, 2 / 5, 3 / 5)  # of the principal axes, in each narrow screen
_PROBED = 256  # items on which the screens are tried for each row
_COMPARISON_COST = 8  # in full scores
_AXES_SAMPLE = 8192
_RUN = 64


class Screens:
    """Ranks against `weights` [items, H + 1], whose last column is the bias.

    In the embeddings' principal axes, a score is at most the bias, plus the product over the
    first few axes, plus the product of the two norms over the others.
    """

    def __init__(self, weights: Tensor) -> None:
        self._weights = weights
        self._size = size = weights.shape[1] - 1
        self._kept = [int(share * size) for share in _KEPT_SHARES]
        # More than rotating and rounding can move a score, per unit of state norm.
        self._rounding = (size + 2) ** 1.5 * 2.0**-21 * weights.norm(dim=1).max()

    def thresholds(self, states: Tensor, targets: Tensor) -> Tensor:
        """What a rival's bound must reach. `states` [rows, H + 1] end in a one."""
        own = (states * self._weights.index_select(0, targets)).sum(1)
        return own - states.norm(dim=1) * self._rounding

    def rivals(self, states: Tensor, targets: Tensor, thresholds: Tensor, most: int) -> Tensor:
        """How many other items score at least as high as each target, up to `most`."""
        counts = np.zeros(len(states), np.int64)
        arrays = [x.contiguous().numpy() for x in (self._weights, states, targets, thresholds)]
        self._scan(states, thresholds, partial(_count, *arrays, counts, most))
        return torch.from_numpy(counts)

    def best(self, states: Tensor, k: int) -> Tensor:
        """Each row's `k` best items. Of two that tie, the lower comes first.

        Against a product and `topk`, it takes 0.6 of the time at 11k items and 0.12 at 232k, where
        lists would otherwise be most of the scoring of an agent that changes the state.
        """
        items, scores = np.zeros((len(states), k), np.int64), np.full((len(states), k), -np.inf)
        thresholds = states.new_full((len(states),), -torch.inf)
        margins = states.norm(dim=1) * self._rounding
        arrays = [x.contiguous().numpy() for x in (self._weights, states, margins, thresholds)]
        self._scan(states, thresholds, partial(_keep, *arrays, items, scores))
        return torch.from_numpy(items)

    def _scan(self, states: Tensor, thresholds: Tensor, visit: Callable[..., np.ndarray]) -> None:
        """Call `visit(bounds, first item, rows)` on tile after tile. It may raise `thresholds`, and
        says which of the rows need more tiles."""
        items, undecided = len(self._weights), np.ones(len(states), bool)

        def walk(rows: np.ndarray, ours: Tensor, screen: Tensor, start: int, stop: int) -> None:
            for first in range(0, len(rows), _BLOCK_ROWS):
                alive, at = rows[first : first + _BLOCK_ROWS].copy(), start
                live = ours[first : first + _BLOCK_ROWS]
                while at < stop and len(alive):
                    tile = screen[at : min(stop, at + _TILE_SCORES // len(alive) // _RUN * _RUN)]
                    undecided[alive] = goes_on = visit((live @ tile.T).numpy(), at, alive)
                    if not goes_on.all():
                        alive, live = alive[goes_on], live[torch.from_numpy(goes_on)]
                    at += len(tile)

        # Choosing screens for a small job would cost more than it saves.
        stop = items if len(states) * items < _TILE_SCORES else _band_end(0, items)
        walk(np.arange(len(states)), states, self._weights, 0, stop)
        while stop < items and len(rows := np.flatnonzero(undecided)):
            start, stop, left = stop, _band_end(stop, items), torch.from_numpy(rows)
            sides = self._sides(states.index_select(0, left))
            probed = slice(start, stop, (stop - start) // _PROBED)
            chosen = self._cheapest(sides, probed, thresholds[left])
            for number, (ours, screen) in enumerate(zip(sides, self._screens, strict=True)):
                group = chosen == number
                walk(rows[group.numpy()], ours[group], screen, start, stop)

    @cached_property
    def _axes(self) -> Tensor:
        sample = self._weights[:: len(self._weights) // _AXES_SAMPLE + 1, :-1].double()
        return torch.linalg.eigh(sample.T @ sample).eigenvectors.flip(1).to(self._weights.dtype)

    @cached_property
    def _screens(self) -> list[Tensor]:
        return self._sides(self._weights)

    def _sides(self, vectors: Tensor) -> list[Tensor]:
        """States or items in each screen's terms. The last screen is the score itself."""
        rotated, last = vectors[:, :-1] @ self._axes, vectors[:, -1:]
        narrow = [
            torch.cat([rotated[:, :kept], rotated[:, kept:].norm(dim=1, keepdim=True), last], 1)
            for kept in self._kept
        ]
        return [*narrow, vectors]

    def _cheapest(self, sides: list[Tensor], probed: slice, thresholds: Tensor) -> Tensor:
        """For each row, the screen whose product and comparisons cost least together."""
        costs = [
            (ours @ screen[probed].T).ge_(thresholds[:, None]).mean(1) * _COMPARISON_COST
            + ours.shape[1] / self._size
            for ours, screen in zip(sides[:-1], self._screens, strict=False)
        ]
        return torch.stack([*costs, torch.ones_like(thresholds)]).min(0).indices


def _band_end(start: int, items: int) -> int:
    """Rarer items have shorter embeddings, so each band of them gets its own choice of screens."""
    end = max(_HEAD, _BAND_GROWTH * start)
    return end if 3 * end <= items else items


@compiled(nogil=True, fastmath={"reassoc", "contract"})
def _count(
    weights: np.ndarray,
    states: np.ndarray,
    targets: np.ndarray,
    thresholds: np.ndarray,
    counts: np.ndarray,
    most: int,
    bounds: np.ndarray,
    first_item: int,
    rows: np.ndarray,
) -> np.ndarray:
    """Add a tile's rivals to `counts`, and say which of `rows` still have fewer than `most`."""
    undecided = np.empty(len(rows), np.bool_)
    for place, row in enumerate(rows):
        threshold, target, count = thresholds[row], targets[row], counts[row]
        for start in range(0, bounds.shape[1], _RUN):
            run = bounds[place, start : start + _RUN]
            if not reaches(run, threshold):
                continue
            for index in range(len(run)):
                item = first_item + start + index
                if run[index] >= threshold and item != target and count < most:
                    lead = 0.0
                    for axis in range(weights.shape[1]):
                        gap = np.float64(weights[item, axis]) - np.float64(weights[target, axis])
                        lead += gap * states[row, axis]
                    count += lead >= 0
            if count == most:
                break
        counts[row], undecided[place] = count, count < most
    return undecided


@compiled(nogil=True, fastmath={"reassoc", "contract"})
def _keep(
    weights: np.ndarray,
    states: np.ndarray,
    margins: np.ndarray,
    thresholds: np.ndarray,
    items: np.ndarray,
    scores: np.ndarray,
    bounds: np.ndarray,
    first_item: int,
    rows: np.ndarray,
) -> np.ndarray:
    """Put a tile's best into `items` and `scores`, and raise `thresholds` to the last of them."""
    for place, row in enumerate(rows):
        for start in range(0, bounds.shape[1], _RUN):
            run = bounds[place, start : start + _RUN]
            if not reaches(run, thresholds[row]):
                continue
            for index in range(len(run)):
                if run[index] >= thresholds[row]:
                    item, score = first_item + start + index, 0.0
                    for axis in range(weights.shape[1]):
                        score += np.float64(weights[item, axis]) * states[row, axis]
                    insert(items[row], scores[row], item, score)
                    thresholds[row] = scores[row, -1] - margins[row]
    return np.ones(len(rows), np.bool_)


def best_listed(scores: "csr_array", k: int) -> np.ndarray:
    """The `k` best items [rows, k] of those that score above zero, and then -1."""
    return _best_listed(scores.indptr, scores.indices, scores.data.astype(float, copy=False), k)


@compiled(nogil=True)
def _best_listed(bounds: np.ndarray, listed: np.ndarray, values: np.ndarray, k: int) -> np.ndarray:
    items = np.full((len(bounds) - 1, k), -1)
    for row in range(len(items)):
        own, scores = items[row], np.zeros(k)
        for entry in range(bounds[row], bounds[row + 1]):
            if values[entry] >= scores[-1]:
                insert(own, scores, listed[entry], values[entry])
    return items


@compiled(nogil=True, inline="always")
def insert(items: np.ndarray, scores: np.ndarray, item: int, score: float) -> None:
    """Put `item` in its place in a list, if it has one. Of two that tie, the lower comes first."""
    place = len(items)
    while place and (
        score > scores[place - 1] or (score == scores[place - 1] and item < items[place - 1])
    ):
        place -= 1
        if place + 1 < len(items):
            items[place + 1], scores[place + 1] = items[place], scores[place]
    if place < len(items):
        items[place], scores[place] = item, score


@compiled(nogil=True, inline="always")
def reaches(values: np.ndarray, threshold: float) -> bool:
    # This loop has no branch, so it compiles to vector instructions.
    found = False
    for index in range(len(values)):
        found |= values[index] >= threshold
    return found
