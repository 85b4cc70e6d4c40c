"""The points in a log at which signals are read."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hgru_gym.data.log import Log, offsets
from hgru_gym.signals.stream import Stream

CONTEXT = 8  # the latest items of a session that signals start from


@dataclass(frozen=True)
class Moments:
    """Each row stands in a session, after `seen` of its events."""

    log: Log
    sessions: np.ndarray
    seen: np.ndarray

    @classmethod
    def before(cls, log: Log, events: np.ndarray) -> "Moments":
        sessions = log.session_of_event[events]
        return cls(log, sessions, events - log.session_offsets[sessions])

    def __getitem__(self, rows: slice) -> "Moments":
        return Moments(self.log, self.sessions[rows], self.seen[rows])

    def present(self, own: Stream) -> Stream:
        """The stream that holds the sessions under way, given that of the log."""
        return own

    @cached_property
    def stops(self) -> np.ndarray:
        """The event after the latest, as a key of the `present` stream."""
        return self.log.session_offsets[self.sessions] + self.seen

    @cached_property
    def times(self) -> np.ndarray:
        """When the latest event happened or, if there is none, when the session starts."""
        return self.log.times[self.stops - (self.seen > 0)]

    @cached_property
    def context(self) -> np.ndarray:
        """[rows, CONTEXT] The session's items, latest first, and then -1."""
        lags = np.arange(1, CONTEXT + 1)
        items = self.log.items[np.maximum(self.stops[:, None] - lags, 0)]
        return np.where(lags <= self.seen[:, None], items, -1).astype(np.int32)


@dataclass(frozen=True)
class Imagined(Moments):
    """Sessions that began as the log's did, and went on otherwise while time stood still."""

    latest: np.ndarray  # [rows, at least CONTEXT] their items, latest first, and then -1

    def __getitem__(self, rows: slice) -> "Imagined":
        return Imagined(self.log, self.sessions[rows], self.seen[rows], self.latest[rows])

    def present(self, own: Stream) -> Stream:
        items, bounds = self.latest[:, ::-1], np.append(0, self.stops)
        items, blank = items[items >= 0], np.zeros(len(self.seen))
        log = Log(items, bounds, np.arange(len(bounds)), blank, blank, [], self.log.item_ids)
        return Stream(log, np.arange(len(items)))

    @cached_property
    def stops(self) -> np.ndarray:
        return offsets(self.seen.clip(max=self.latest.shape[1]))[1:]

    @cached_property
    def times(self) -> np.ndarray:
        return self.log.times[self.log.session_offsets[self.sessions]]

    @cached_property
    def context(self) -> np.ndarray:
        return np.ascontiguousarray(self.latest[:, :CONTEXT])
