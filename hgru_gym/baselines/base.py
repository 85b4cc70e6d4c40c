"""What every baseline offers, and how sparse scores become ranks."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from scipy.sparse import csr_array

from hgru_gym.data.log import Log, ranges
from hgru_gym.data.rules import from_rows
from hgru_gym.ranking import CUTOFF, rank_scores

_CHUNK_TARGETS = 512
_TIE_STEP = 2.0**-50  # per item: visible in float64, yet never as much as one float32 step
_FILLER = 1e-100  # below every positive float32


class Baseline(ABC):
    """A fitted method. Targets are indices into `log.items`, and none opens its session."""

    def rank(self, targets: np.ndarray) -> np.ndarray:
        """The rank of each target, from what came before it."""
        ranks = np.empty(len(targets), np.int64)
        for start in range(0, len(targets), _CHUNK_TARGETS):
            chunk = slice(start, start + _CHUNK_TARGETS)
            ranks[chunk] = self._rank_chunk(targets[chunk]).numpy()
        return ranks

    @abstractmethod
    def _rank_chunk(self, targets: np.ndarray) -> torch.Tensor: ...


class SparseBaseline(Baseline):
    """A method that scores only some items; the others score zero."""

    breaks_ties = True  # of equal scores, zero too, the more popular item's then ranks first

    def __init__(self, log: Log) -> None:
        self.log = log

    @abstractmethod
    def scores(self, targets: np.ndarray) -> csr_array:
        """[targets, items], none negative, with no duplicate entries."""

    def _rank_chunk(self, targets: np.ndarray) -> torch.Tensor:
        scores = self.scores(targets)
        if self.breaks_ties:
            scores = _break_ties(scores)
        return rank_scores(scores, torch.from_numpy(self.log.items[targets]))


def scale_rows(scores: csr_array, factors: np.ndarray) -> csr_array:
    listed = np.diff(scores.indptr)
    values = scores.data * np.repeat(factors.astype(scores.dtype), listed)
    return csr_array((values, scores.indices, scores.indptr), shape=scores.shape)


def _break_ties(scores: csr_array) -> csr_array:
    values = scores.data.astype(np.float32, copy=False).astype(np.float64)
    scores = csr_array((values, scores.indices, scores.indptr), shape=scores.shape)
    if not values.all():
        scores = scores.copy()
        scores.eliminate_zeros()
    n_items = scores.shape[1]
    padding = (np.diff(scores.indptr) < CUTOFF) * min(CUTOFF, n_items)
    if padding.any():
        popular = ranges(np.zeros_like(padding), padding)
        scores = scores + from_rows(np.full(len(popular), _FILLER), popular, padding, n_items)
    scores.data *= 1 - _TIE_STEP * scores.indices
    return scores
