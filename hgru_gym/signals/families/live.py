"""What everyone did last. Events that tie with the moment are not yet known."""

from collections.abc import Sequence

import numpy as np

from hgru_gym.data.log import Log
from hgru_gym.signals.evidence import Evidence
from hgru_gym.signals.families.base import Columns, Family, scaled_count, scaled_share
from hgru_gym.signals.loops import COUNT, FADED
from hgru_gym.signals.moments import Moments
from hgru_gym.signals.stream import Stream, grown

# Windows and scales count everyone's events, so they suit a busy log and a quiet one alike.
WINDOW, OCCURRENCES, OCCURRENCE_SCALE = 20_000, 512, 2000.0
TALLY_WINDOW, TALLY_SCALE = 2000, 200.0
_COUNT_UNIT, _AGE_UNIT = 4, 8


class Timetable:
    """A log's events in order of time."""

    def __init__(self, log: Log) -> None:
        self.order = np.argsort(log.times, kind="stable")
        self.times, self.stream = log.times[self.order], Stream(log, self.order)

    def append(self, item: int, time: int, earlier: Sequence[int]) -> int:
        """As `Stream.append`, for an event that is no earlier than any other."""
        key = self.stream.append(item, earlier)
        self.times = grown(self.times, key + 1)
        self.times[key] = time
        return key

    def window(self, moments: Moments, events: int) -> tuple[np.ndarray, np.ndarray]:
        """The keys of the latest `events` before each moment."""
        highs = np.searchsorted(self.times[: self.stream.length], moments.times)
        return np.maximum(highs - events, 0), highs

    def trends(self, moments: Moments) -> Evidence:
        return self.stream.tally(*self.window(moments, TALLY_WINDOW), TALLY_SCALE)

    def transitions(self, moments: Moments) -> Evidence:
        window = self.window(moments, WINDOW)
        return self.stream.neighbours(moments.context, *window, OCCURRENCES, OCCURRENCE_SCALE)


class Live(Family):
    name, weights = "live", (0.4, 0.1)
    signals = {
        "faded": "its share of the last few hundred events",
        "count": "its count in the last 2,000",
        "steady": "its count in the last 20,000",
        "age": "the events since its first",
        "idle": "the events since its latest",
        "next": "it has lately followed the last item",
        "pair": "it has lately followed the last two items",
        "before": "it has lately come just before the last item",
        "earlier": "it has lately been near this session's earlier items",
        "alike": "it has lately been close by in stretches like this one",
        "part": "how much of the mixture's belief in it comes from these",
    }

    def __init__(self, timetable: Timetable, moments: Moments) -> None:
        self._stream, self._window = timetable.stream, timetable.window(moments, WINDOW)
        self.neighbours = timetable.transitions(moments)
        self.tally: Evidence = timetable.trends(moments)

    def measure(
        self, items: np.ndarray, mixed: np.ndarray, n_items: int
    ) -> tuple[Columns, Columns]:
        signals, features = super().measure(items, mixed, n_items)
        found = self.tally.at(items, n_items)
        steady, age, idle = np.log1p(self._stream.census(items, *self._window))
        return signals | {
            "faded": scaled_share(found[FADED], self.tally.totals[:, FADED]),
            "count": scaled_count(found[COUNT]),
            "steady": steady / _COUNT_UNIT,
            "age": age / _AGE_UNIT,
            "idle": idle / _AGE_UNIT,
        }, features
