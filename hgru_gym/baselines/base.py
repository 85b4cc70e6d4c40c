"""What every baseline offers, and how sparse scores become ranks."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array

from hgru_gym.baselines.history import events_before
from hgru_gym.data.log import Log, Split, ranges
from hgru_gym.model.rules import from_rows
from hgru_gym.ranking import CUTOFF, rank_scores
from hgru_gym.ranking.lists import best_listed

Watcher = Callable[[np.ndarray], None]
_CHUNK_TARGETS = 512
_TIE_STEP = 2.0**-50  # per item: visible in float64, yet never as much as one float32 step
_FILLER = 1e-100  # below every positive float32


def as_fitted(log: Log, sessions: np.ndarray) -> Log:
    """`log` for a fit on `sessions`. Under the forward split they become its only training
    sessions, and its items are numbered by their popularity in them, so that no later event
    breaks a tie or sizes a table."""
    if not log.is_forward:
        return log
    fitted = log.items[log.events(sessions)]
    arrivals = np.full(log.n_items, len(fitted))
    np.minimum.at(arrivals, fitted, np.arange(len(fitted)))
    order = np.lexsort((arrivals, -log.support(sessions)))
    splits = np.full_like(log.session_splits, Split.TEST)
    splits[sessions] = Split.ENVIRONMENT
    by_item = (field.name for field in fields(log) if field.name.startswith("item_"))
    return replace(
        log,
        items=np.argsort(order).astype(np.int32)[log.items],
        **{name: _reordered(getattr(log, name), order) for name in by_item},
        session_splits=splits,
    )


def _reordered(column: Any, order: np.ndarray) -> Any:
    if isinstance(column, list):
        return [column[item] for item in order]
    return None if column is None else column[order]


class Baseline(ABC):
    """A fitted method. Targets are indices into `log.items`, and may open their session."""

    ranks_openings = True  # if not, popularity ranks them

    def __init__(self, log: Log) -> None:
        self.log = log

    @cached_property
    def n_known(self) -> int:
        """How many of the first items the fit may know of."""
        log = self.log
        if not log.is_forward:
            return log.n_items
        highest = np.maximum.reduceat(log.items, log.session_offsets[:-1])
        return int(highest[log.session_splits != Split.TEST].max(initial=-1)) + 1

    def rank(
        self, targets: np.ndarray, cutoff: int = CUTOFF, watch: Watcher | None = None
    ) -> np.ndarray:
        """The rank of each target, from what came before it. `watch` is shown the best `CUTOFF`
        items, in `log`'s numbers, for each target that the method ranks itself."""
        ranks = np.full(len(targets), cutoff + 1)
        own = np.flatnonzero(self.ranks_openings | (events_before(self.log, targets) > 0))
        items = self.log.items[targets]
        np.copyto(ranks, items + 1, where=items < min(self.n_known, cutoff))
        for start in range(0, len(own), _CHUNK_TARGETS):
            chunk = own[start : start + _CHUNK_TARGETS]
            ranks[chunk] = self._rank_chunk(targets[chunk], cutoff, watch).numpy()
        return ranks

    @abstractmethod
    def _rank_chunk(
        self, targets: np.ndarray, cutoff: int, watch: Watcher | None
    ) -> torch.Tensor: ...


class SparseBaseline(Baseline):
    """A method that scores only some items; the others score zero."""

    breaks_ties = True  # of equal scores, zero too, the more popular item's then ranks first

    @abstractmethod
    def scores(self, targets: np.ndarray) -> csr_array:
        """[targets, items], none negative, with no duplicate entries."""

    def _rank_chunk(self, targets: np.ndarray, cutoff: int, watch: Watcher | None) -> torch.Tensor:
        scores = self.scores(targets)
        if self.breaks_ties:
            scores = _break_ties(scores, self.n_known, cutoff)
        if watch:
            watch(best_listed(scores, CUTOFF))
        return rank_listed(scores, self.log.items[targets], cutoff)


def rank_listed(scores: csr_array, items: np.ndarray, cutoff: int) -> torch.Tensor:
    """The ranks of `items`. A score of zero is a miss, however small the catalogue is."""
    shape = len(items), max(scores.shape[1], cutoff + 1)
    scores = csr_array((scores.data, scores.indices, scores.indptr), shape=shape)
    return rank_scores(scores, torch.from_numpy(items), cutoff)


def scale_rows(scores: csr_array, factors: np.ndarray) -> csr_array:
    listed = np.diff(scores.indptr)
    values = scores.data * np.repeat(factors.astype(scores.dtype), listed)
    return csr_array((values, scores.indices, scores.indptr), shape=scores.shape)


def _break_ties(scores: csr_array, n_known: int, cutoff: int) -> csr_array:
    values = scores.data.astype(np.float32, copy=False).astype(np.float64)
    scores = csr_array((values, scores.indices, scores.indptr), shape=scores.shape)
    if not values.all():
        scores = scores.copy()
        scores.eliminate_zeros()
    n_items = scores.shape[1]
    padding = (np.diff(scores.indptr) < cutoff) * min(cutoff, n_known)
    if padding.any():
        popular = ranges(np.zeros_like(padding), padding)
        scores = scores + from_rows(np.full(len(popular), _FILLER), popular, padding, n_items)
    scores.data *= 1 - _TIE_STEP * np.minimum(scores.indices, n_known)
    return scores
