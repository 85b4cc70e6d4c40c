"""Facts about each target, by which results are grouped."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from hgru_gym.baselines.history import occurrence_keys, past_events
from hgru_gym.data.log import Log, Split

LATE_POSITION = 6
OPENING = "opening"
TYPE_PREFIX = "type:"
MOST_TYPES = 20  # a column with more values may hold ids, which results must not quote


@dataclass(frozen=True)
class Targets:
    """Arrays in the order of the targets' ranks."""

    users: np.ndarray
    sessions: np.ndarray
    positions: np.ndarray  # 1-based, in the session
    items: np.ndarray
    subsets: Mapping[str, np.ndarray]  # masks

    @classmethod
    def of(cls, log: Log, sessions: np.ndarray) -> "Targets":
        """The next-item targets of `sessions`, in the order of `Log.targets`."""
        events = log.targets(sessions)
        owners = np.repeat(sessions, log.session_lengths[sessions] - 1)
        users, items = log.session_users[owners], log.items[events]
        positions = events - log.session_offsets[owners] + 1
        repeats = _repeats(log, events, owners)
        training = training_of(log, sessions)
        subsets = {
            "all": np.ones(len(events), bool),
            "late": positions >= LATE_POSITION,
            "repeat": repeats,
            "new": ~repeats,
            "cold_items": log.support(training)[items] == 0,
            "cold_users": ~np.isin(users, log.session_users[training]),
        }
        return cls(users, owners, positions, items, subsets | _types(log, events))

    @classmethod
    def openings(cls, log: Log, sessions: np.ndarray) -> "Targets":
        """The first item of each of `sessions`."""
        users, items = log.session_users[sessions], log.items[log.session_offsets[sessions]]
        subsets = {OPENING: np.ones(len(sessions), bool)}
        return cls(users, sessions, np.ones_like(sessions), items, subsets)


def training_of(log: Log, sessions: np.ndarray) -> np.ndarray:
    """The sessions of the splits before that of `sessions`."""
    first_split = log.session_splits[sessions].min(initial=Split.TEST)
    return np.flatnonzero(log.session_splits < max(first_split, Split.AGENT))


def _repeats(log: Log, events: np.ndarray, sessions: np.ndarray) -> np.ndarray:
    """Whether each event's item came earlier in its session, or in that session's past."""
    read = log.events(np.flatnonzero(np.isin(log.session_users, log.session_users[sessions])))
    keys = occurrence_keys(log, read)
    item_keys = log.items[events].astype(np.int64) * len(log.items)

    def between(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        return keys[np.searchsorted(keys, item_keys + starts)] < item_keys + stops

    firsts, stops = past_events(log, sessions)
    return between(firsts, stops) | between(log.session_offsets[sessions], events)


def _types(log: Log, events: np.ndarray) -> dict[str, np.ndarray]:
    names = log.type_names or ()
    if log.event_outcomes is None or not 1 < len(names) <= MOST_TYPES:
        return {}
    outcomes = log.event_outcomes[events]
    return {TYPE_PREFIX + name: outcomes == code for code, name in enumerate(names)}
