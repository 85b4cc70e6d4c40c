"""Which sessions make up an episode."""

from collections.abc import Iterator

import numpy as np

from hgru_gym.data.log import Log, chunks, offsets, ranges
from hgru_gym.envs.settings import EnvSettings


class Spans:
    """`sessions` in order, as episodes: each alone or, under `user`, a user's consecutive ones."""

    def __init__(self, log: Log, sessions: np.ndarray, settings: EnvSettings) -> None:
        self.log, self.sessions = log, sessions
        begins = np.ones(len(sessions), bool)
        if settings.spans_sessions:
            begins[1:] = (np.diff(sessions) != 1) | (np.diff(log.session_users[sessions]) != 0)
        self.firsts = np.flatnonzero(begins)  # of each episode, as an index into `sessions`
        self.counts = np.diff(self.firsts, append=len(sessions))

    @classmethod
    def playable(cls, log: Log, split: str, settings: EnvSettings) -> "Spans":
        """The episodes of `split` that hold a decision, each from its first session that does."""
        sessions = settings.playable(log, split)
        if settings.spans_sessions:
            firsts = np.full(log.n_users, len(log.session_users))
            np.minimum.at(firsts, log.session_users[sessions], sessions)
            sessions = log.sessions(split)
            sessions = sessions[sessions >= firsts[log.session_users[sessions]]]
        return cls(log, sessions, settings)

    def __len__(self) -> int:
        return len(self.firsts)

    @property
    def events(self) -> np.ndarray:
        return self.total(self.log.session_lengths[self.sessions])

    def total(self, values: np.ndarray) -> np.ndarray:
        """Each episode's sum of its sessions' `values`."""
        sums = offsets(values)
        return sums[self.firsts + self.counts] - sums[self.firsts]

    def take(self, episodes: np.ndarray | slice) -> np.ndarray:
        """The sessions of some episodes."""
        return self.sessions[ranges(self.firsts[episodes], self.counts[episodes])]

    def chunks(self, events: int) -> Iterator[np.ndarray]:
        """The sessions of whole episodes, about `events` events at a time."""
        return map(self.take, chunks(self.events, events))

    def thin(self, events: int) -> np.ndarray:
        """The sessions of evenly spaced episodes that hold about `events` events."""
        return self.take(self.log.thin(np.arange(len(self)), events, self.events))

    def led_by(self, sessions: np.ndarray) -> np.ndarray:
        """The sessions of the episodes whose first target is in one of `sessions`. So shares of
        a split's sessions become shares of its episodes."""
        scorable = np.flatnonzero(self.log.session_lengths[self.sessions] > 1)
        owners = np.searchsorted(self.firsts, scorable, "right") - 1
        episodes, first = np.unique(owners, return_index=True)
        return self.take(episodes[np.isin(self.sessions[scorable[first]], sessions)])
