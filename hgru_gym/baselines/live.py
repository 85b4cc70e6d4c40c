"""Baselines that follow what is popular or recent."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from hgru_gym.baselines.base import Algorithm, Predictor, normalised, refitted_scores
from hgru_gym.baselines.history import LONGEST_CONTEXT, History, context_matrix
from hgru_gym.data.log import Log
from hgru_gym.models.ranking import DEPTH

_RECENT_EVENTS = 100
_RECENT_DECAY = 0.45  # under a half, so that an event outweighs all older ones together
_TREND_EVENTS = 1000
_TREND_SCALE = 200.0
_LIVE_STEPS = 6
_SMOOTHING = 3.0


class Popularity(Algorithm):
    """Scores items by their number of events, whatever the session holds."""

    def scores(self, history: History, targets: np.ndarray) -> csr_array:
        no_context = csr_array((len(targets), history.log.n_items))
        return refitted_scores(history, targets, no_context, Popularity())

    def fit(self, log: Log) -> Predictor:
        # A snapshot's items are in order of popularity. Some may be dropped as repeats.
        counts = csr_array(np.bincount(log.items)[None, : DEPTH + LONGEST_CONTEXT])
        return lambda context: counts[np.zeros(context.shape[0], int)]


class RecentItems(Algorithm):
    """Scores the items of the user's last events, in this session and before it, by recency."""

    def scores(self, history: History, targets: np.ndarray) -> csr_array:
        return context_matrix(history.log, targets, _RECENT_EVENTS, _RECENT_DECAY, _RECENT_EVENTS)


class Trending(Algorithm):
    """Scores items by their share of everyone's latest events, which fade with age."""

    needs_times = True

    def scores(self, history: History, targets: np.ndarray) -> csr_array:
        counts = history.live.successors(targets, [1], _TREND_EVENTS, n=0, scale=_TREND_SCALE)
        return normalised(counts, _SMOOTHING)


@dataclass(frozen=True)
class LiveRules(Trending):
    """Adds the shares of what has lately followed the session's last two items to the trend.

    Args:
        occurrences: How many of each item's latest events are read.
        later_weight: An item d > 1 steps after an occurrence counts this over d - 1. An item that
            directly followed it counts 1.
        previous_weight: The weight of the item before the last, where the last weighs 1.
        trend_weight: The weight of the trend.
    """

    occurrences: int = 256
    later_weight: float = 0.3
    previous_weight: float = 0.3
    trend_weight: float = 0.3

    def scores(self, history: History, targets: np.ndarray) -> csr_array:
        weights = [0, 1, *self.later_weight / np.arange(1, _LIVE_STEPS)]
        scores = super().scores(history, targets) * self.trend_weight
        for lag, weight in enumerate((1, self.previous_weight)):
            counts = history.live.successors(targets, weights, self.occurrences, lag=lag)
            scores += normalised(counts, _SMOOTHING) * weight
        return scores
