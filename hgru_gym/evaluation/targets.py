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


def _repeats(log: Log, events: np.ndarray, sessions: np.ndarray) -> np.ndarray:
    """Return whether each event's item came earlier in its session, or in the user's past."""
    read = log.events(np.flatnonzero(np.isin(log.session_users, log.session_users[sessions])))

    def first_occurrences(groups: np.ndarray) -> np.ndarray:
        pairs = groups.astype(np.int64) * log.n_items + log.items[read]
        _, firsts, inverse = np.unique(pairs, return_index=True, return_inverse=True)
        return read[firsts[inverse[read.searchsorted(events)]]]

    owners = log.session_of_event[read]
    past_stops = log.session_offsets[log.past(sessions)[1]]
    in_past = first_occurrences(log.session_users[owners]) < past_stops
    return in_past | (first_occurrences(owners) < events)
