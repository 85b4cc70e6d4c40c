"""The two baselines that read everyone's latest events, and need no fit."""

import numpy as np
from scipy.sparse import csr_array

from hgru_gym.baselines.base import SparseBaseline
from hgru_gym.data.log import Log
from hgru_gym.signals.families.live import Timetable
from hgru_gym.signals.loops import AFTER, FADED, NEXT
from hgru_gym.signals.moments import Moments

# Beside a direct transition, what a later one and the trend count for. The trend only fills in.
_AFTER_WEIGHT, _TREND_WEIGHT = 0.3, 1e-3


class Trending(SparseBaseline):
    """The items of everyone's latest events, whatever the context."""

    def __init__(self, log: Log) -> None:
        super().__init__(log)
        self._timetable = Timetable(log)

    def scores(self, targets: np.ndarray) -> csr_array:
        trends = self._timetable.trends(Moments.before(self.log, targets))
        return trends.matrix(FADED, self.log.n_items)


class LiveRules(Trending):
    """What has lately followed the last item, and then what is trending."""

    def scores(self, targets: np.ndarray) -> csr_array:
        found = self._timetable.transitions(Moments.before(self.log, targets))
        direct, later = (found.matrix(column, self.log.n_items) for column in (NEXT, AFTER))
        return direct + _AFTER_WEIGHT * later + _TREND_WEIGHT * super().scores(targets)
