"""Session neighbours: plain session kNN, VSTAN, and VSTAN with the user's own sessions boosted."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from hgru_gym.baselines.base import SparseBaseline
from hgru_gym.baselines.history import latest_events, occurrence_keys, past_events, session_of
from hgru_gym.data.log import Log, offsets
from hgru_gym.model.rules import from_rows, keep_strongest

REACH = 128  # how far from the shared item a neighbour is read, in events
SCALES_READ = 7  # after this many scales a weight is under 0.1%, and counts as zero
_DAY = 86_400.0


@dataclass(frozen=True)
class NeighbourSettings:
    """A scale s weighs a distance d by exp(-d / s). With no scale at all this is session kNN.

    The *anchor* is the latest item of this session that a neighbour holds too.
    """

    neighbours: int = 200
    sample: int = 1000  # each item offers its latest sessions, this many, as candidates
    window: int = 64  # the events of this session that are compared
    position_scale: float | None = None  # an item's age in this session, for the similarity
    anchor_scale: float | None = None  # the anchor's age in this session, for the vote
    distance_scale: float | None = None  # an item's distance from the anchor, in the neighbour
    days_scale: float | None = None  # the time between the two sessions
    idf: float = 0.0  # scores are multiplied by 1 + idf * log(sessions / the item's events)
    boost: float = 0.0  # the user's earlier sessions are 1 + boost times as similar
    extend: int = 0  # a shorter session is led in by the user's earlier events


class SessionKNN(SparseBaseline):
    """The sessions most like this one, by cosine, vote for their items."""

    def __init__(self, log: Log, sessions: np.ndarray, settings: NeighbourSettings) -> None:
        from hgru_gym.baselines.neighbours import session_kernel  # numba is slow to import

        super().__init__(log)
        self._settings = settings
        n_events = len(log.items)
        event_sessions = np.repeat(
            np.arange(len(log.session_lengths), dtype=np.int32), log.session_lengths
        )
        keys = _last_in_each_session(occurrence_keys(log, np.arange(n_events)), event_sessions)
        items, events = np.divmod(keys, n_events)
        held_by = event_sessions[events]
        voting_items = np.full(n_events, -1, np.int32)
        voting_items[events] = items
        fitted = np.isin(held_by, sessions, kind="table")
        times = from_rows(
            log.session_times[held_by[fitted]],
            events[fitted],
            np.bincount(items[fitted], minlength=log.n_items),
            n_events,
        )
        offered = keep_strongest(times, settings.sample)
        self._index = session_kernel.Index(
            voting_items=voting_items,
            event_sessions=event_sessions,
            session_offsets=log.session_offsets,
            session_norms=np.sqrt(np.bincount(held_by)),
            session_days=log.session_times / _DAY,
            offered_offsets=offered.indptr,
            offered_events=offered.indices,
            keys=keys,
        )
        rarity = np.log(max(len(sessions), 1) / np.maximum(log.support(sessions), 1))
        position = _fading(settings.position_scale, settings.window)
        self._weights = session_kernel.Weights(
            position=position,
            anchor=np.exp(-np.arange(len(position)) / (settings.anchor_scale or math.inf)),
            distance=_fading(settings.distance_scale, REACH + 1),
            item=1 + settings.idf * rarity.clip(min=0),
            per_day=1 / (settings.days_scale or math.inf),
            boost=float(settings.boost),
        )
        self._score = session_kernel.score

    def scores(self, targets: np.ndarray) -> csr_array:
        log, settings = self.log, self._settings
        sessions = session_of(log, targets)
        context, sizes = latest_events(log, targets, len(self._weights.position), settings.extend)
        values, items, lengths = self._score(
            self._index,
            self._weights,
            settings.neighbours,
            sessions,
            log.items[context],
            offsets(sizes),
            *past_events(log, sessions),
            log.session_offsets[log.user_offsets[log.session_users[sessions] + 1]],
        )
        return from_rows(values, items, lengths, log.n_items)


def _last_in_each_session(keys: np.ndarray, event_sessions: np.ndarray) -> np.ndarray:
    """Sessions are compared as sets, in which an item stands where it came last."""
    items, events = np.divmod(keys, len(event_sessions))
    superseded = (np.diff(items) == 0) & (np.diff(event_sessions[events]) == 0)
    return keys[~np.append(superseded, False)]


def _fading(scale: float | None, most: int) -> np.ndarray:
    if scale is None:
        return np.ones(most)
    return np.exp(-np.arange(min(most, int(SCALES_READ * scale) + 1)) / scale)
