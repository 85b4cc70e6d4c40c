"""Baselines that count what followed the session's last items: rules and Markov chains."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from hgru_gym.baselines.base import Algorithm, normalised
from hgru_gym.baselines.history import History, past_events

OCCURRENCES = 1024  # how many of a state's latest occurrences are read
_OWN_OCCURRENCES = 64  # and how many in the user's own past


@dataclass(frozen=True)
class SequentialRules(Algorithm):
    """Scores what came soon after the last item. With one step, it is a Markov chain.

    Args:
        steps: How far after the last item's occurrences a session is read.
        falloff: An item d steps later counts `d ** -falloff`.
        boost: If positive, the counts of the user's past are added, and a rule that the user has
            followed weighs `1 + boost` times as much.
    """

    steps: int = 10
    falloff: float = 1.5
    boost: float = 0.0

    def scores(self, history: History, targets: np.ndarray) -> csr_array:
        weights = [0, *np.arange(1.0, self.steps + 1) ** -self.falloff]
        shared = history.successors(targets, weights, OCCURRENCES)
        if not self.boost:
            return shared
        starts, stops = past_events(history.log, targets)
        own = history.by_user.successors(targets, stops, weights, _OWN_OCCURRENCES, starts=starts)
        return shared + own * (1 + self.boost) + shared * own.sign() * self.boost


@dataclass(frozen=True)
class MarkovMixture(Algorithm):
    """Sums the transition probabilities of Markov chains, whose states are the last k items.

    Args:
        order: The highest k.
        lowest_order: The lowest k. If it equals `order`, there is only that one chain.
        skips: A transition may skip this many events, and halves in weight with each.
        order_weight: The chain of order k weighs this to the power k.
        smoothing: Added to a state's total count, so that a rare state weighs less.
    """

    order: int = 3
    lowest_order: int = 1
    skips: int = 4
    order_weight: float = 1.0
    smoothing: float = 2.0

    def scores(self, history: History, targets: np.ndarray) -> csr_array:
        return sum(
            self.transitions(history, targets, order) * self.order_weight**order
            for order in range(self.lowest_order, self.order + 1)
        )

    def transitions(
        self, history: History, targets: np.ndarray, order: int, lag: int = 0
    ) -> csr_array:
        """Return the transition probabilities from the `order` items that end `lag` events ago."""
        weights = [0] * (1 + lag) + [0.5**skipped for skipped in range(self.skips + 1)]
        counts = history.successors(targets, weights, OCCURRENCES, n=order, lag=lag)
        return normalised(counts, self.smoothing)


@dataclass(frozen=True)
class ClusteredMarkov(MarkovMixture):
    """One chain, in which a state borrows the transitions of similar states (Shani et al., 2005).

    A cluster is all states that hold the same item in the same place. A state adds the
    transitions of each cluster that it is in, so one that was never seen has transitions too.

    Args:
        decay: A cluster weighs this times that of the next item. The last item's weighs 1.
        own_weight: The weight of the state's own transitions.
    """

    smoothing: float = 8.0
    decay: float = 0.4
    own_weight: float = 1.0

    def scores(self, history: History, targets: np.ndarray) -> csr_array:
        scores = self.transitions(history, targets, self.order) * self.own_weight
        for lag in range(self.order):
            scores += self.transitions(history, targets, 1, lag) * self.decay**lag
        return scores
