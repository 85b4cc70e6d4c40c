"""The two baselines that need no model: popular items and recent items."""

import numpy as np
from scipy.sparse import csr_array

from hgru_gym.baselines.base import SparseBaseline
from hgru_gym.baselines.history import latest_events
from hgru_gym.data.log import Log, ranges
from hgru_gym.model.rules import from_rows, keep_strongest
from hgru_gym.ranking import DEPTH

# Under a half, so that an event outweighs all older ones together.
_RECENCY_WEIGHTS = (0.45 ** np.arange(100)).astype(np.float32)


class Popularity(SparseBaseline):
    """The items with most events in `sessions`, whatever the context."""

    def __init__(self, log: Log, sessions: np.ndarray) -> None:
        super().__init__(log)
        self._best = keep_strongest(csr_array(log.support(sessions)[None]), DEPTH)

    def scores(self, targets: np.ndarray) -> csr_array:
        return self._best[np.zeros_like(targets)]


class RecentItems(SparseBaseline):
    """The items of the user's last 100 events, in this session and their past, latest first."""

    def scores(self, targets: np.ndarray) -> csr_array:
        log, most = self.log, len(_RECENCY_WEIGHTS)
        events, lengths = latest_events(log, targets, most, lead_in=most)
        weights = _RECENCY_WEIGHTS[ranges(np.zeros_like(lengths), lengths)]
        scores = from_rows(weights, log.items[events], lengths, log.n_items)
        scores.sum_duplicates()
        return scores
