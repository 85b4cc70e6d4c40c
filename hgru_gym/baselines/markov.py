"""Markov chains of any order, with skipping, their mixture, and clusters of their states."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from hgru_gym.baselines.base import SparseBaseline, scale_rows
from hgru_gym.baselines.history import LAST_ITEM, events_before, what_followed
from hgru_gym.data.log import Log, ranges
from hgru_gym.model.rules import count_rules, keep_strongest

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


@dataclass(frozen=True)
class ClusterSettings:
    """A state is the last `order` items. The other two are as in `MarkovSettings`."""

    order: int = 3
    skips: int = 4
    smoothing: float = 8.0


@dataclass(frozen=True)
class SimilaritySettings:
    """What the clusters and the state itself weigh, where the last item's cluster weighs 1."""

    decay: float = 0.4  # a cluster weighs this times that of the next item
    own_weight: float = 1.0


class MarkovMixture(SparseBaseline):
    """A weighted sum of each order's transition probabilities."""

    def __init__(self, log: Log, sessions: np.ndarray, settings: MarkovSettings) -> None:
        super().__init__(log)
        self._settings = settings
        self._skip_weights = _skip_weights(settings.skips)
        if 1 in settings.orders:
            counts = count_rules(log, sessions, self._skip_weights.tolist())
            self._first_order = keep_strongest(_shares(counts, settings.smoothing), _SUCCESSORS)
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
        return _shares(counts, self._settings.smoothing)

    def _states(self, ends: np.ndarray, order: int) -> np.ndarray:
        """A 64-bit hash of the `order` items up to each of `ends`."""
        states = np.zeros(len(ends), np.uint64)
        for back in range(order):
            items = self.log.items.take(ends - back, mode="clip")
            states = states * _HASH_FACTOR + items.astype(np.uint64)
        return states


class StateClusters:
    """A chain of one order, and the pooled transitions of each cluster of its states: those that
    hold the same item in the same place."""

    def __init__(self, log: Log, sessions: np.ndarray, settings: ClusterSettings) -> None:
        order, skips, smoothing = settings.order, settings.skips, settings.smoothing
        self.chain = MarkovMixture(log, sessions, MarkovSettings(order, order, skips, 1, smoothing))
        self.by_age = []  # [items, items] for each place, from the last one back
        for age in range(order):
            counts = count_rules(log, sessions, [0.0] * age + _skip_weights(skips).tolist())
            self.by_age.append(keep_strongest(_shares(counts, smoothing), _SUCCESSORS))


class ClusteredMarkov(SparseBaseline):
    """A state borrows the transitions of the states like it (Shani et al., 2005): it adds those of
    each cluster that it is in. So a state that was never seen has transitions too."""

    def __init__(self, log: Log, clusters: StateClusters, settings: SimilaritySettings) -> None:
        super().__init__(log)
        self._clusters, self._settings = clusters, settings

    def scores(self, targets: np.ndarray) -> csr_array:
        scores = self._clusters.chain.scores(targets) * self._settings.own_weight
        known = events_before(self.log, targets)
        for age, transitions in enumerate(self._clusters.by_age):
            rows = transitions[self.log.items.take(targets - 1 - age, mode="clip")]
            scores += scale_rows(rows, (age < known) * self._settings.decay**age)
        return scores


def _skip_weights(skips: int) -> np.ndarray:
    return 0.5 ** np.arange(skips + 1)


def _shares(counts: csr_array, smoothing: float) -> csr_array:
    totals = counts.sum(axis=1) + smoothing
    return scale_rows(counts, 1 / np.where(totals > 0, totals, 1))
