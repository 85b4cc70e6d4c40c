"""A prepared log, as flat arrays."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np

from hgru_gym.errors import InputError


class Split(IntEnum):
    """What a session is used for. Within a user, the values never decrease over time."""

    ENVIRONMENT = 0
    AGENT = 1
    VALID = 2
    TEST = 3


SPLITS = {split.name.lower(): (split,) for split in Split} | {
    "train": (Split.ENVIRONMENT, Split.AGENT, Split.VALID)
}


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The concatenation of `range(start, start + length)` over all pairs."""
    return np.repeat(starts - offsets(lengths)[:-1], lengths) + np.arange(lengths.sum())


def offsets(lengths: np.ndarray) -> np.ndarray:
    """Where each of some consecutive groups starts, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def chunks(costs: np.ndarray, budget: float) -> Iterator[slice]:
    """Consecutive slices that cost at most `budget` each; a dearer element stands alone."""
    bounds = offsets(costs)
    start = 0
    while start < len(costs):
        stop = max(start + 1, int(np.searchsorted(bounds, bounds[start] + budget, "right")) - 1)
        yield slice(start, stop)
        start = stop


@dataclass(frozen=True, eq=False)
class Log:
    """Events ordered by user, then by session start, then by time.

    Items are numbered by falling popularity in the training sessions.
    """

    items: np.ndarray  # [events] int32
    session_offsets: np.ndarray  # [sessions + 1] int64, into items
    user_offsets: np.ndarray  # [users + 1] int64, into sessions
    session_splits: np.ndarray  # [sessions] int8, a Split
    session_times: np.ndarray  # [sessions] float64, the start in epoch seconds
    user_ids: list[str]
    item_ids: list[str]

    @property
    def n_items(self) -> int:
        return len(self.item_ids)

    @property
    def n_users(self) -> int:
        return len(self.user_offsets) - 1

    @cached_property
    def user_id_array(self) -> np.ndarray:
        return np.array(self.user_ids, object)

    @cached_property
    def session_lengths(self) -> np.ndarray:
        return np.diff(self.session_offsets)

    @cached_property
    def target_offsets(self) -> np.ndarray:
        """How many targets come before each session."""
        return offsets(self.session_lengths - 1)

    @cached_property
    def session_users(self) -> np.ndarray:
        return np.repeat(np.arange(self.n_users), np.diff(self.user_offsets))

    @cached_property
    def session_numbers(self) -> np.ndarray:
        """How many sessions the user had before each one."""
        return np.arange(len(self.session_users)) - self.user_offsets[self.session_users]

    def sessions(self, split: str) -> np.ndarray:
        """The sessions of `environment`, `agent`, `valid`, `test` or `train` (all but test)."""
        if split not in SPLITS:
            raise InputError(f"Unknown split {split!r}: choose one of {', '.join(SPLITS)}.")
        return np.flatnonzero(np.isin(self.session_splits, SPLITS[split]))

    def session_items(self, session: int) -> np.ndarray:
        return self.items[self.session_offsets[session] : self.session_offsets[session + 1]]

    def events(self, sessions: np.ndarray) -> np.ndarray:
        """The events of `sessions`, as indices into `items`."""
        return ranges(self.session_offsets[sessions], self.session_lengths[sessions])

    def targets(self, sessions: np.ndarray) -> np.ndarray:
        """Every event of `sessions` but the first of each. All ranks come in this order."""
        return ranges(self.session_offsets[sessions] + 1, self.session_lengths[sessions] - 1)

    def support(self, sessions: np.ndarray) -> np.ndarray:
        """How many events of `sessions` each item has."""
        return np.bincount(self.items[self.events(sessions)], minlength=self.n_items)

    def thin(self, sessions: np.ndarray, events: int) -> np.ndarray:
        """Evenly spaced `sessions` that hold about `events` events, or all if they hold fewer."""
        total = int(self.session_lengths[sessions].sum())
        if total <= events:
            return sessions
        # One huge session would crowd out all the others.
        ordinary = sessions[self.session_lengths[sessions] <= events // 10]
        if 0 < len(ordinary) < len(sessions):
            return self.thin(ordinary, events)
        count = max(1, len(sessions) * events // total)
        return sessions[np.arange(count) * len(sessions) // count]
