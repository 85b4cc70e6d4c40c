"""Markov chains of any order, with skipping, and their mixture."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from hgru_gym.baselines.base import SparseBaseline, scale_rows
from hgru_gym.baselines.history import LAST_ITEM, events_before, what_followed
from hgru_gym.data.log import Log, ranges
from hgru_gym.data.rules import count_rules, keep_strongest

_SUCCESSORS = 500  # kept per item by the first order
_OCCURRENCES = 256  # read per state by the higher orders
_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class MarkovSettings:
    """A state is the last k items, for each k from `lowest_order` to `order`."""

    order: int = 3
    lowest_order: int = 1  # at `order`, the mixture is that one chain
    skips: int = 4  # a transition may jump this many events, and halves with each
    order_weight: float = 1.0  # order k weighs this to the power k
    smoothing: float = 2.0  # added to a state's total, so that a rare state says less

    @property
    def orders(self) -> range:
        return range(self.lowest_order, self.order + 1)


class MarkovMixture(SparseBaseline):
    """A weighted sum of each order's transition probabilities."""

    def __init__(self, log: Log, sessions: np.ndarray, settings: MarkovSettings) -> None:
        super().__init__(log)
        self._settings = settings
        self._skip_weights = 0.5 ** np.arange(settings.skips + 1)
        if 1 in settings.orders:
            counts = count_rules(log, sessions, self._skip_weights.tolist())
            self._first_order = keep_strongest(self._probabilities(counts), _SUCCESSORS)
        # Longer states are nearly all unique, so they are indexed, and counted only when met.
        self._indexes = {}
        for order in set(settings.orders) - {1}:
            lengths = np.maximum(log.session_lengths[sessions] - order, 0)
            ends = ranges(log.session_offsets[sessions] + order - 1, lengths)
            states = self._states(ends, order)
            by_state = np.argsort(states, kind="stable")
            self._indexes[order] = states[by_state], ends[by_state]

    def scores(self, targets: np.ndarray) -> csr_array:
        scores = csr_array((len(targets), self.log.n_items), dtype=np.float32)
        for order in self._settings.orders:
            scores += self._transitions(targets, order) * self._settings.order_weight**order
        return scores

    def _transitions(self, targets: np.ndarray, order: int) -> csr_array:
        log = self.log
        if order == 1:
            return LAST_ITEM.rows(log, targets) @ self._first_order
        states, ends = self._indexes[order]
        wanted = self._states(targets - 1, order)
        first = np.searchsorted(states, wanted)
        found = np.minimum(np.searchsorted(states, wanted, "right") - first, _OCCURRENCES)
        found[events_before(log, targets) < order] = 0
        counts = what_followed(log, ends[ranges(first, found)], found, self._skip_weights)
        return self._probabilities(counts)

    def _states(self, ends: np.ndarray, order: int) -> np.ndarray:
        """A 64-bit hash of the `order` items up to each of `ends`."""
        states = np.zeros(len(ends), np.uint64)
        for back in range(order):
            items = self.log.items.take(ends - back, mode="clip")
            states = states * _HASH_FACTOR + items.astype(np.uint64)
        return states

    def _probabilities(self, counts: csr_array) -> csr_array:
        totals = counts.sum(axis=1) + self._settings.smoothing
        return scale_rows(counts, 1 / np.where(totals > 0, totals, 1))
