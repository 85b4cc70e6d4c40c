"""Facts about each target, by which results are grouped."""

from dataclasses import dataclass

import numpy as np

from hgru_gym.data.log import Log

LATE_POSITION = 6


@dataclass(frozen=True)
class Targets:
    """Arrays in the order of `Log.targets`."""

    users: np.ndarray
    sessions: np.ndarray
    positions: np.ndarray  # 1-based, in the session
    items: np.ndarray
    repeats: np.ndarray  # the user had the item before, in this session or an earlier one

    @classmethod
    def of(cls, log: Log, sessions: np.ndarray) -> "Targets":
        events = log.targets(sessions)
        owners = np.repeat(sessions, log.session_lengths[sessions] - 1)
        pairs = np.repeat(log.session_users * log.n_items, log.session_lengths) + log.items
        repeats = np.ones(len(pairs), bool)
        repeats[np.unique(pairs, return_index=True)[1]] = False
        positions = events - log.session_offsets[owners] + 1
        return cls(log.session_users[owners], owners, positions, log.items[events], repeats[events])

    def subsets(self) -> dict[str, np.ndarray]:
        return {
            "all": np.ones(len(self.users), bool),
            "late": self.positions >= LATE_POSITION,
            "repeat": self.repeats,
            "new": ~self.repeats,
        }
