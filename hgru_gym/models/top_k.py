"""Exact ranks and top-k lists on the CPU, from tiled products and compiled kernels."""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from hgru_gym._support.compiled import compiled
from hgru_gym._support.products import linear

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_TILE_SCORES = 1 << 19  # a tile of this size is still in the CPU's cache when it is scanned
_BLOCK_ROWS = 128
_ROW_MULTIPLE = 32  # rows are padded to this, because each new shape of a product is compiled
_HEAD_ITEMS = 512  # the most popular items settle most misses, so ranking scores them in full
_BAND_GROWTH = 4
_AXES_PER_KEPT = 7  # the screen keeps one in this many principal axes
_AXES_SAMPLE = 8192  # the principal axes are estimated from about this many items
_PROBED_ITEMS = 256  # the screen is tried on this many items of each band
_MAX_PASSING = 0.05  # if a greater share of them pass it, the full product is cheaper
_MAX_DENSE_ITEMS = 1 << 15  # up to this catalogue size, a top-k search scores every item
_DENSE_HEAD_ITEMS = 4096  # in a larger catalogue, it scores these in full
_TAIL_SAMPLE = 4096  # and this many of the others, to estimate the softmax's normaliser
_LANES_PER_ITEM = 4


class ScreenedSearch:
    """Searches `weights` [items, H + 1], whose last column is the bias, for high scores.

    The screen is a narrow product that bounds each score from above. In the embeddings' principal
    axes, a score is at most the bias, plus the product over the first few axes, plus the product
    of the two norms over the others. Only an item whose bound reaches a row's threshold is scored,
    in float64, so the results depend on neither the screen nor the batch.

    All `states` are [rows, H + 1], and end in a one.
    """

    def __init__(self, weights: Tensor) -> None:
        self._weights = weights
        self.max_norm = weights.norm(dim=1).max().item()
        # Rotating and rounding move a score by less than this, per unit of the state's norm.
        self._rounding = (weights.shape[1] + 1) ** 1.5 * 2.0**-21 * self.max_norm

    def rank(self, states: Tensor, targets: Tensor, cutoff: int) -> Tensor:
        """Return how many items score at least as high as each target, up to `cutoff + 1`."""
        baselines = self._weights.index_select(0, targets)
        scan = _Scan(self._weights, states, baselines, self._rounding, 0, cutoff)
        scan.thresholds += (states * baselines).sum(1).numpy()
        # Screening a small job would cost more than it saves.
        head = max(_HEAD_ITEMS, _TILE_SCORES // (len(states) + 1))
        for tile in _tiles(scan.rows, states, self._weights[:head]):
            scan.add(*tile)
        self._screen(scan, states, head)
        return torch.from_numpy(scan.counts)

    def top_k(self, states: Tensor, k: int, exact: bool, weights: Tensor) -> tuple[np.ndarray, ...]:
        """Return the fields of `Catalogue.top_scores`. `weights` may have another memory layout."""
        scan = _Scan(self._weights, states, torch.zeros_like(states), self._rounding, k, 0)
        head = len(weights) if exact or len(weights) <= _MAX_DENSE_ITEMS else _DENSE_HEAD_ITEMS
        totals = np.full(len(states), -np.inf)
        for scores, start, rows in _tiles(scan.rows, states, weights[:head]):
            if not start:
                scan.thresholds[rows] += _reached_by(scores, k)
            scan.add(scores, start, rows)
            totals[rows] = np.logaddexp(totals[rows], _log_total(scores))
        if head < len(weights):
            self._screen(scan, states, head)
            sample, corrections = self._tail_sample
            for scores, _, rows in _tiles(scan.rows, states, sample):
                totals[rows] = np.logaddexp(totals[rows], _log_total(scores))
            # Relative to the top score, nothing overflows.
            best = scan.scores[:, 0]
            corrected = corrections[scan.items] * np.exp(scan.scores - best[:, None])
            totals = best + np.log(np.exp(totals - best) + corrected.sum(1))
        return scan.items, scan.scores, totals[:, None]

    @cached_property
    def _tail_sample(self) -> tuple[Tensor, np.ndarray]:
        """A stratified sample of the weights after the head, and a correction for each item.

        Strata grow as items get rarer, and a sampled item's bias makes it count for its stratum.
        Adding an item as many times as its correction says makes it count exactly once.
        """
        spaced = np.geomspace(_DENSE_HEAD_ITEMS, len(self._weights), _TAIL_SAMPLE)
        edges = np.unique(spaced.round().astype(int))
        sizes = np.diff(edges)
        items = edges[:-1] + sizes // 2
        sample = self._weights[items]
        sample[:, -1] += torch.from_numpy(np.log(sizes))
        corrections = 1.0 * (np.arange(len(self._weights)) >= _DENSE_HEAD_ITEMS)
        corrections[items] -= sizes
        return sample, corrections

    def _screen(self, scan: "_Scan", states: Tensor, start: int) -> None:
        """Scan the items from `start` on, through the screen for the rows where that is cheaper.

        Rarer items have shorter embeddings, so that choice is made anew for each band of items.
        """
        while start < len(self._weights) and len(rows := np.flatnonzero(scan.thresholds < np.inf)):
            band = slice(start, _BAND_GROWTH * start)
            queries, screen = self._project(states[rows]), self._projected[band]
            probed = (queries @ screen[:: len(screen) // _PROBED_ITEMS + 1].T).numpy()
            narrow = (probed >= scan.thresholds[rows, None]).mean(1) < _MAX_PASSING
            for tile in _tiles(rows[narrow], queries[narrow], screen, start):
                scan.add(*tile)
            for tile in _tiles(rows[~narrow], states[rows[~narrow]], self._weights[band], start):
                scan.add(*tile)
            start = band.stop

    @cached_property
    def _axes(self) -> Tensor:
        """The embeddings' principal axes as columns, the strongest first."""
        sample = self._weights[:: len(self._weights) // _AXES_SAMPLE + 1, :-1].double()
        return torch.linalg.eigh(sample.T @ sample).eigenvectors.flip(1).to(self._weights)

    @cached_property
    def _projected(self) -> Tensor:
        return self._project(self._weights)

    def _project(self, vectors: Tensor) -> Tensor:
        """Return states or items as the screen sees them."""
        kept, rest = (vectors[:, :-1] @ self._axes).tensor_split(
            [len(self._axes) // _AXES_PER_KEPT], 1
        )
        return torch.column_stack([kept, rest.norm(dim=1), vectors[:, -1]])


class _Scan:
    """A search in progress, which holds the arrays that `_scan_tile` updates.

    Each of `thresholds` starts at minus the row's allowance for rounding.
    """

    def __init__(
        self,
        weights: Tensor,
        states: Tensor,
        baselines: Tensor,
        rounding: float,
        k: int,
        cutoff: int,
    ) -> None:
        vectors = states.contiguous().numpy()
        margins = np.sqrt(np.vecdot(vectors, vectors)) * rounding
        self.rows = np.arange(len(vectors))
        self.thresholds = -margins
        self.counts = np.zeros_like(self.rows)
        self.items = np.full((len(vectors), k), -1)
        self.scores = np.full(self.items.shape, -np.inf)
        inputs = weights.numpy(), vectors, baselines.numpy(), margins
        outputs = self.thresholds, self.counts, cutoff, self.items, self.scores
        self.add = partial(_scan_tile, *inputs, *outputs)


def _tiles(
    rows: np.ndarray, queries: Tensor, weights: Tensor, offset: int = 0
) -> Iterator[tuple[np.ndarray, int, np.ndarray]]:
    """Yield each tile of `queries @ weights.T`, with `offset` plus its first item, and its rows."""
    for first in range(0, len(rows), _BLOCK_ROWS):
        own, block = rows[first : first + _BLOCK_ROWS], queries[first : first + _BLOCK_ROWS]
        if 2 * len(own) >= _ROW_MULTIPLE and len(own) % _ROW_MULTIPLE:
            block = pad(block, (0, 0, 0, -len(own) % _ROW_MULTIPLE))
        width = _TILE_SCORES // len(block)
        for start in range(0, len(weights), width):
            tile = linear(block, weights[start : start + width])
            yield tile.numpy()[: len(own)], offset + start, own


def _log_total(scores: np.ndarray) -> np.ndarray:
    """Return each row's logsumexp, in a third of the time of torch's. It overwrites `scores`."""
    first, shared = scores[:, 0].astype(float), torch.from_numpy(scores)
    torch.log_softmax(shared, 1, out=shared)
    return first - scores[:, 0]


def _reached_by(scores: np.ndarray, k: int) -> np.ndarray | float:
    """Return a value that `k` scores of each row reach, and few others do."""
    lanes = _LANES_PER_ITEM * k
    if lanes > scores.shape[1]:
        return -np.inf
    peaks = torch.from_numpy(scores).unfold(1, lanes, lanes).amax(1).numpy()
    peaks.partition(-k)
    return peaks[:, -k]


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
    # Listing the items that reach a threshold takes few branches: one for each word of flags.
    words = np.zeros(bounds.shape[1] // 8 + 1, np.uint64)
    flags, listed = words.view(np.uint8), np.empty(8 * len(words), np.uint32)
    for place, row in enumerate(rows):
        least, count = thresholds[row], np.uint64(0)
        for index in range(bounds.shape[1]):
            flags[index] = bounds[place, index] >= least
        for word in range(len(words)):
            if words[word]:
                for bit in range(8):
                    listed[count] = at = np.uint32(8 * word + bit)
                    count += flags[at]
        state, baseline = states[row], baselines[row]
        top_items, top_scores = items[row], scores[row]
        for at in listed[:count]:
            if bounds[place, at] < thresholds[row]:
                continue
            # Subtracting first makes an item with the baseline's weights tie exactly.
            item, score = np.uint32(first_item + at), 0.0
            for axis in range(len(state)):
                score += (np.float64(weights[item, axis]) - baseline[axis]) * state[axis]
            if len(top_items):
                _insert(top_items, top_scores, item, score)
                thresholds[row] = max(least, top_scores[-1] - margins[row])
            elif score >= 0:
                counts[row] += 1
                if counts[row] > cutoff:
                    thresholds[row] = np.inf
                    break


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
    place = 0
    for other in range(len(items)):
        place += (scores[other] > score) | ((scores[other] == score) & (items[other] < item))
    for lower in range(len(items) - 1, place, -1):
        items[np.uint64(lower)] = items[np.uint64(lower - 1)]
        scores[np.uint64(lower)] = scores[np.uint64(lower - 1)]
    if place < len(items):
        items[place] = item
        scores[place] = score
