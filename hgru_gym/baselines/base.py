"""What all baselines share: the way from a method's sparse scores to ranks."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array, vstack

from hgru_gym._support.compiled import compiled
from hgru_gym._support.sparse import from_rows
from hgru_gym.baselines.history import LONGEST_CONTEXT, History, latest_events, past_events
from hgru_gym.data.log import Log, offsets, ranges
from hgru_gym.models.ranking import CUTOFF, DEPTH, rank_scores
from hgru_gym.models.top_k import top_k_sparse

Watcher = Callable[[np.ndarray, np.ndarray], None]
Predictor = Callable[[csr_array], csr_array]  # from contexts to scores, both [targets, items]
_CHUNK_TARGETS = 512
_REMINDED_EVENTS = 1024
_ROUNDING = 1 << 29  # in units of a float64's last bit, so that float32's precision is left
_TIE_STEP = 2.0**-50  # per item: visible in float64, yet never as much as one rounding step
_FILLER = 1e-200  # below every score that matters


@dataclass(frozen=True, kw_only=True)
class Algorithm(ABC):
    """A baseline's settings, and its way to score items. `Baseline` applies the shared settings.

    Args:
        repeats: A factor on the scores of the items that are already in this session.
        repeats_in_past: That factor also applies to the items of the user's earlier sessions.
        reminders: The top score of an item from the user's earlier sessions, which is added to
            scores whose best is 1. An event n sessions ago counts 1 / n.
        reminded_sessions: How many earlier sessions the reminders read.
    """

    repeats: float = 1.0
    repeats_in_past: bool = False
    reminders: float = 0.0
    reminded_sessions: int = 8

    needs_times = False  # a run of format 1 has no event times

    @abstractmethod
    def scores(self, history: History, targets: np.ndarray) -> csr_array:
        """Return scores [targets, items] that are not negative, with no duplicate entries."""


class SparseBaseline(ABC):
    """Ranks targets by sparse scores. Targets are events of `log`, and may open their session."""

    def __init__(self, log: Log) -> None:
        self.log = log

    @abstractmethod
    def scores(self, targets: np.ndarray) -> csr_array:
        """Return scores [targets, items]. An item that scores zero is a miss."""

    def rank(
        self, targets: np.ndarray, cutoff: int = CUTOFF, watch: Watcher | None = None
    ) -> np.ndarray:
        """Return each target's rank. `watch` gets lists of the top `CUTOFF` and their targets."""
        ranks = np.empty(len(targets), np.int64)
        for start in range(0, len(targets), _CHUNK_TARGETS):
            chunk = slice(start, start + _CHUNK_TARGETS)
            ranks[chunk] = self._rank_chunk(targets[chunk], cutoff, watch).numpy()
        return ranks

    def _rank_chunk(self, targets: np.ndarray, cutoff: int, watch: Watcher | None) -> torch.Tensor:
        scores = self.scores(targets)
        if watch:
            watch(top_k_sparse(scores, CUTOFF), targets)
        # With more items than the cutoff, a score of zero is a miss in any catalogue.
        scores.resize(len(targets), self.log.n_items + cutoff)
        return rank_scores(scores, torch.from_numpy(self.log.items[targets]), cutoff)


class Baseline(SparseBaseline):
    """An algorithm on a history. Popularity in training breaks its ties and fills its lists."""

    def __init__(self, algorithm: Algorithm, history: History) -> None:
        super().__init__(history.log)
        self.algorithm = algorithm
        self.history = history
        places = np.full(self.log.n_items, len(history.popular))
        places[history.popular] = np.arange(len(history.popular))
        self._tie_factors = 1 - _TIE_STEP * places

    def rank(
        self, targets: np.ndarray, cutoff: int = CUTOFF, watch: Watcher | None = None
    ) -> np.ndarray:
        # In order of time, each snapshot is fitted once and lookups stay in the CPU's cache.
        order = np.argsort(self.history.horizons(targets), kind="stable")
        return super().rank(targets[order], cutoff, watch)[np.argsort(order)]

    def top(self, targets: np.ndarray, k: int) -> np.ndarray:
        """Return the best `k` items [targets, k]. Item 0 stands in where there are too few."""
        chunks = np.array_split(targets, len(targets) // _CHUNK_TARGETS + 1)
        return np.concatenate([top_k_sparse(self.scores(chunk), k) for chunk in chunks]).clip(0)

    def scores(self, targets: np.ndarray) -> csr_array:
        algorithm = self.algorithm
        scores = algorithm.scores(self.history, targets).astype(float, copy=False)
        if algorithm.reminders:
            reminders = _max_normalised(self._reminders(targets)) * algorithm.reminders
            scores = _max_normalised(scores) + reminders
        min_length = LONGEST_CONTEXT * algorithm.repeats_in_past
        seen, n_seen = latest_events(self.log, targets, LONGEST_CONTEXT, min_length)
        popular = self.history.popular
        lengths = np.minimum(DEPTH + n_seen, len(popular))
        lengths *= np.diff(scores.indptr) < DEPTH + n_seen
        if lengths.any():
            filler = popular[ranges(np.zeros_like(lengths), lengths)]
            scores += from_rows(np.full(len(filler), _FILLER), filler, lengths, self.log.n_items)
        _weigh_repeats(
            scores.data,
            scores.indices,
            scores.indptr,
            self.log.items[seen],
            offsets(n_seen),
            float(algorithm.repeats),
            self.log.n_items,
        )
        # Rounding makes sums tie that differ only in the order of their terms.
        bits = (scores.data.view(np.int64) + _ROUNDING // 2) & -_ROUNDING
        scores.data = bits.view(float) * self._tie_factors[scores.indices]
        return scores

    def _reminders(self, targets: np.ndarray) -> csr_array:
        log = self.log
        _, firsts, rows = np.unique(log.session_of_event[targets], True, True)
        starts, stops = past_events(log, targets[firsts])
        lengths = np.minimum(stops - starts, _REMINDED_EVENTS)
        events = ranges(stops - lengths, lengths)
        ages = log.session_of_event[stops].repeat(lengths) - log.session_of_event[events]
        weights = (ages <= self.algorithm.reminded_sessions) / ages
        scores = from_rows(weights, log.items[events], lengths, log.n_items)
        scores.sum_duplicates()
        return scores[rows]


@compiled()
def _weigh_repeats(
    values: np.ndarray,
    columns: np.ndarray,
    row_offsets: np.ndarray,
    seen: np.ndarray,
    seen_offsets: np.ndarray,
    factor: float,
    n_items: int,
) -> None:
    """Multiply the `values` of each row's `seen` items by `factor`, in place."""
    factors = np.ones(n_items)
    for row in range(len(row_offsets) - 1):
        items = seen[seen_offsets[row] : seen_offsets[row + 1]]
        factors[items] = factor
        for entry in range(row_offsets[row], row_offsets[row + 1]):
            values[entry] *= factors[columns[entry]]
        factors[items] = 1


def refitted_scores(
    history: History, targets: np.ndarray, context: csr_array, model: Any
) -> csr_array:
    """Score each target's `context` by `model.fit` on the latest snapshot that it may use."""
    sizes = history.snapshot_sizes(targets)
    blocks = []
    for size in np.unique(sizes):
        rows = context[sizes == size]
        block, items = csr_array(rows.shape), np.zeros(0, int)
        if size:
            predict, items = history.cached(_fit_snapshot, model, size)
            block = predict(rows[:, items])
        lengths = np.diff(block.indptr)
        blocks.append(from_rows(block.data, items[block.indices], lengths, history.log.n_items))
    return vstack(blocks, format="csr")[np.argsort(np.argsort(sizes, kind="stable"))]


def _fit_snapshot(history: History, model: Any, size: int) -> tuple[Predictor, np.ndarray]:
    snapshot, items = history.snapshot(size)
    return model.fit(snapshot), items


def normalised(counts: csr_array, smoothing: float) -> csr_array:
    """Divide each row of `counts`, in place, by its sum plus `smoothing`."""
    return _divide_rows(counts, counts.sum(axis=1) + smoothing)


def _max_normalised(scores: csr_array) -> csr_array:
    # SciPy's own row maximum would first sort every row.
    return _divide_rows(scores, np.maximum.reduceat(np.append(scores.data, 0), scores.indptr[:-1]))


def _divide_rows(scores: csr_array, divisors: np.ndarray) -> csr_array:
    scores.data = scores.data / np.where(divisors > 0, divisors, 1).repeat(np.diff(scores.indptr))
    return scores
