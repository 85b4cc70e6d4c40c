"""The targets of some sessions, with the subsets by which results are grouped."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from hgru_gym.data.log import Log, Split

LATE_POSITION = 6
OPENING = "opening"
TYPE_PREFIX = "type:"
MAX_TYPES = 20  # a column with more values may hold ids, which results must not quote


@dataclass(frozen=True)
class Targets:
    """Arrays with an entry for each target, in the order of the targets' ranks."""

    users: np.ndarray
    sessions: np.ndarray
    positions: np.ndarray  # in the session, from 1
    items: np.ndarray
    subsets: Mapping[str, np.ndarray]  # masks

    @classmethod
    def of(cls, log: Log, sessions: np.ndarray) -> "Targets":
        """Return the next-item targets of `sessions`, in the order of `Log.targets`."""
        events = log.targets(sessions)
        owners = log.session_of_event[events]
        users = log.session_users[owners]
        items = log.items[events]
        positions = events - log.session_offsets[owners] + 1
        repeats = is_repeat(log, events, items)
        training = training_of(log, sessions)
        subsets = {
            "all": np.ones(len(events), bool),
            "late": positions >= LATE_POSITION,
            "repeat": repeats,
            "new": ~repeats,
            "cold_items": log.support(training)[items] == 0,
            "cold_users": ~np.isin(users, log.session_users[training]),
        }
        names = log.type_names or ()
        if log.event_outcomes is not None and 1 < len(names) <= MAX_TYPES:
            for code, name in enumerate(names):
                subsets[TYPE_PREFIX + name] = log.event_outcomes[events] == code
        return cls(users, owners, positions, items, subsets)

    @classmethod
    def openings(cls, log: Log, sessions: np.ndarray) -> "Targets":
        """Return the first item of each of `sessions` as a target."""
        items = log.items[log.session_offsets[sessions]]
        subsets = {OPENING: np.ones(len(sessions), bool)}
        return cls(log.session_users[sessions], sessions, np.ones_like(sessions), items, subsets)


def training_of(log: Log, sessions: np.ndarray) -> np.ndarray:
    """Return the sessions of the splits that come before the split of `sessions`."""
    first_split = log.session_splits[sessions].min(initial=Split.TEST)
    return np.flatnonzero(log.session_splits < max(first_split, Split.AGENT))


def is_repeat(log: Log, events: np.ndarray, items: np.ndarray) -> np.ndarray:
    """Return whether the user had each item before its event, in that session or a finished one."""
    sessions = log.session_of_event[events]
    read = log.events(np.flatnonzero(np.isin(log.session_users, log.session_users[sessions])))
    past_starts, past_stops, starts = log.session_offsets[np.array([*log.past(sessions), sessions])]
    in_past, in_session = occurs(
        log.items[read], read, items, [[past_starts, starts], [past_stops, events]]
    )
    return in_past | in_session


def occurs(taken: np.ndarray, keys: np.ndarray, items: np.ndarray, bounds: list) -> np.ndarray:
    """Return whether each of `items` was `taken` at a key within its `bounds` [2, ..., items]."""
    words = np.sort(taken.astype(np.int64) << 40 | keys)
    first, last = words.searchsorted(items.astype(np.int64) << 40 | np.array(bounds))
    return last > first
