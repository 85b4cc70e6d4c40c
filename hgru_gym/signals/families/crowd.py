"""Everyone's sessions: those that the model was fitted on, and any others that came earlier."""

from collections.abc import Sequence

import numpy as np

from hgru_gym.data.log import Log
from hgru_gym.signals.families.base import Columns, Family
from hgru_gym.signals.families.live import Timetable
from hgru_gym.signals.moments import Moments
from hgru_gym.signals.stream import Stream, grown

OCCURRENCES = 192
_POPULARITY_UNIT = 5


class Archive:
    """The events of the `fitted` sessions and then the others, each in order of time.

    Under the forward split that is simply the `timetable`.
    """

    def __init__(self, log: Log, fitted: np.ndarray) -> None:
        self.timetable = Timetable(log)
        is_fitted = np.isin(log.session_of_event, fitted, kind="table")[self.timetable.order]
        self._fitted, self._later = is_fitted.sum(), self.timetable.times[~is_fitted]
        self.stream = self.timetable.stream
        if not is_fitted[: self._fitted].all():
            self.stream = Stream(log, self.timetable.order[np.argsort(~is_fitted, kind="stable")])
        support = np.append(log.support(fitted), 0)  # the last stands for padding
        self.popularity = np.log1p(support, dtype=np.float32) / _POPULARITY_UNIT

    def known_at(self, times: np.ndarray) -> np.ndarray:
        return self._fitted + np.searchsorted(
            self._later[: self.stream.length - self._fitted], times
        )

    def append(self, item: int, time: int, earlier: Sequence[int]) -> int:
        """As `Timetable.append`. The key is the same in both streams."""
        key = self.timetable.append(item, time, earlier)
        if self.stream is not self.timetable.stream:
            self.stream.append(item, earlier)
        self._later = grown(self._later, key - self._fitted + 1)
        self._later[key - self._fitted] = time
        self.popularity = grown(self.popularity, item + 2)
        return key


class Crowd(Family):
    name, weights = "crowd", (0.4, 0.0)
    signals = {
        "next": "people took it after the last item",
        "pair": "people took it after the last two items",
        "after": "people took it soon after the last item",
        "before": "people took it just before the last item",
        "earlier": "people took it near this session's earlier items",
        "alike": "it was close by in stretches like this one",
        "part": "how much of the mixture's belief in it comes from these",
        "popular": "its events in the model's training sessions",
    }

    def __init__(self, archive: Archive, moments: Moments) -> None:
        self._archive, highs = archive, archive.known_at(moments.times)
        self.neighbours = archive.stream.neighbours(
            moments.context, 0 * highs, highs, OCCURRENCES, np.inf
        )

    def measure(
        self, items: np.ndarray, mixed: np.ndarray, n_items: int
    ) -> tuple[Columns, Columns]:
        signals, features = super().measure(items, mixed, n_items)
        return signals | {"popular": self._archive.popularity[items]}, features
