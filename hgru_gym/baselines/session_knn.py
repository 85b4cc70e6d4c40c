"""Session kNN, VSTAN, and VSTAN with a boost for the user's own sessions."""

import heapq
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from hgru_gym._support.compiled import compiled
from hgru_gym._support.sparse import from_rows
from hgru_gym.baselines.base import Algorithm
from hgru_gym.baselines.history import KEY_MASK, History, latest_events, past_events
from hgru_gym.data.log import offsets

_REACH = 128  # how many events of a neighbour are read on each side of the anchor
_SCALES_READ = 7  # after this many scales a weight is under 0.1%, and counts as zero
_DAY = 86_400.0


class _Sessions(NamedTuple):
    """The arrays that `_vote` reads."""

    items: np.ndarray  # [events]
    keys: np.ndarray  # [events] each one's key in the history
    of_event: np.ndarray  # [events]
    next_repeat: np.ndarray  # [events] the session's next event of the same item, if any
    distinct: np.ndarray  # [events + 1] a running count of the items that are new to their session
    occurrences: np.ndarray  # [2 * events] events by item: in the history's order, then by user
    offsets: np.ndarray  # [sessions + 1]
    days: np.ndarray  # [sessions]


@dataclass(frozen=True)
class SessionKNN(Algorithm):
    """Lets the sessions that are most similar to this one, by cosine, vote for their items.

    A scale s weighs a distance d by exp(-d / s). With scales this is VSTAN. The anchor is the
    latest item of this session that a neighbour holds too.

    Args:
        neighbours: How many sessions vote.
        sample: The sessions of each item's latest events, this many, are candidates.
        window: How many events of this session are compared.
        position_scale: For an item's age in this session, in the similarity.
        anchor_scale: For the anchor's age in this session, in the vote.
        distance_scale: For an item's distance from the anchor, in the neighbour.
        days_scale: For the time between the two sessions.
        idf: Scores are multiplied by 1 + idf * log(sessions / the item's events), in training.
        boost: The user's earlier sessions are 1 + boost times as similar.
        extend: A session shorter than this is extended with the user's earlier events.
    """

    neighbours: int = 200
    sample: int = 1000
    window: int = 64
    position_scale: float | None = None
    anchor_scale: float | None = None
    distance_scale: float | None = None
    days_scale: float | None = None
    idf: float = 0.0
    boost: float = 0.0
    extend: int = 0

    def scores(self, history: History, targets: np.ndarray) -> csr_array:
        log = history.log
        sessions, rarity = history.cached(_index_sessions)
        position_weights = _fading(self.position_scale, self.window)
        context, lengths = latest_events(log, targets, len(position_weights), self.extend)
        horizons = history.horizons(targets)
        past = past_events(log, targets)
        shared = history.index.occurrences(context, 0, horizons.repeat(lengths), self.sample)
        starts, stops = past.repeat(lengths, axis=1)
        limit = self.neighbours if self.boost else 0
        own = history.by_user.occurrences(context, starts, stops, limit)
        values, columns, row_lengths = _vote(
            sessions,
            log.session_of_event[targets],
            horizons,
            past.T,
            log.items[context],
            offsets(lengths),
            # The user's own occurrences lie in the second half of `sessions.occurrences`.
            np.array([np.add(own, len(log.items)), shared]).transpose(2, 0, 1),
            position_weights,
            _fading(self.distance_scale, _REACH + 1),
            self.anchor_scale or math.inf,
            self.days_scale or math.inf,
            float(self.boost),
            self.neighbours,
            log.n_items,
        )
        scores = from_rows(values, columns, row_lengths, log.n_items)
        scores.data *= 1 + self.idf * rarity[scores.indices]
        return scores


def _index_sessions(history: History) -> tuple[_Sessions, np.ndarray]:
    """Return the arrays for `_vote`, and each item's inverse document frequency."""
    log = history.log
    by_item = history.by_user.ngrams(1)[1] & KEY_MASK
    repeats = np.diff(log.items[by_item]) == 0
    repeats &= np.diff(log.session_of_event[by_item]) == 0
    next_repeat = np.full(len(by_item), KEY_MASK)
    next_repeat[by_item[:-1][repeats]] = repeated = by_item[1:][repeats]
    is_new = np.ones(len(by_item), bool)
    is_new[repeated] = False
    sessions = _Sessions(
        log.items,
        history.index.keys,
        log.session_of_event,
        next_repeat,
        offsets(is_new),
        np.append(history.index.order[history.index.ngrams(1)[1] & KEY_MASK], by_item),
        log.session_offsets,
        log.session_times / _DAY,
    )
    frequency = len(history.sessions) / history.support.clip(1)
    return sessions, np.log(frequency.clip(1))


def _fading(scale: float | None, limit: int) -> np.ndarray:
    if scale is None:
        return np.ones(limit)
    return np.exp(-np.arange(min(limit, int(_SCALES_READ * scale) + 1)) / scale)


@compiled()
def _vote(
    sessions: _Sessions,
    own_sessions: np.ndarray,  # [targets]
    horizons: np.ndarray,  # [targets]
    pasts: np.ndarray,  # [targets, 2]
    contexts: np.ndarray,  # [entries] each target's items, latest first
    context_offsets: np.ndarray,  # [targets + 1]
    spans: np.ndarray,  # [entries, 2, 2] two ranges of `sessions.occurrences`
    position_weights: np.ndarray,
    distance_weights: np.ndarray,
    anchor_scale: float,
    days_scale: float,
    boost: float,
    neighbours: int,
    n_items: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the values, the columns and the row lengths of the neighbours' votes.

    Sessions are compared as sets, in which an item stands where it came last. Of a session that
    is still under way, only the known events count.
    """
    reach = len(distance_weights) - 1
    columns = np.empty(len(horizons) * min(n_items, neighbours * (2 * reach + 1)) + 1, np.int32)
    values = np.empty(len(columns))
    lengths = np.zeros_like(horizons)
    votes = np.zeros(n_items)
    overlaps = np.zeros(len(sessions.days))
    counted_for = np.full(len(overlaps), -1, np.int32)
    filled = 0
    for row, session in enumerate(own_sessions):
        first = context_offsets[row]
        context = contexts[first : context_offsets[row + 1]]
        candidates = []
        for age, item in enumerate(context):
            if item in context[:age]:
                continue
            for start, stop in spans[first + age]:
                for event in sessions.occurrences[start:stop][::-1]:
                    other = sessions.of_event[event]
                    if other != session and counted_for[other] != first + age:
                        counted_for[other] = first + age
                        if overlaps[other] == 0:
                            candidates.append((other, event, age))
                        overlaps[other] += position_weights[age]

        nearest = [(0.0, 0, 0, 0, 0)] * neighbours
        for other, anchor, age in candidates:
            start, stop = sessions.offsets[other], sessions.offsets[other + 1]
            days = abs(sessions.days[other] - sessions.days[session])
            similarity = overlaps[other] * math.exp(-days / days_scale)
            overlaps[other] = 0
            if pasts[row, 0] <= anchor < pasts[row, 1]:
                similarity *= 1 + boost
            elif sessions.keys[stop - 1] >= horizons[row]:
                stop = start + np.searchsorted(sessions.keys[start:stop], horizons[row])
            similarity /= math.sqrt(sessions.distinct[stop] - sessions.distinct[start])
            if similarity >= nearest[0][0]:
                heapq.heappushpop(nearest, (similarity, start, stop, anchor, age))

        row_start = filled
        for similarity, start, stop, anchor, age in nearest:
            strength = similarity * math.exp(-age / anchor_scale)
            for event in range(max(anchor - reach, start), min(anchor + reach + 1, stop)):
                vote = strength * distance_weights[abs(event - anchor)]
                if vote > 0 and sessions.next_repeat[event] >= stop:
                    # Writing always and advancing sometimes avoids an unpredictable branch.
                    columns[filled] = item = sessions.items[event]
                    filled += votes[item] == 0
                    votes[item] += vote
        for entry in range(row_start, filled):
            values[entry] = votes[columns[entry]]
            votes[columns[entry]] = 0
        lengths[row] = filled - row_start
    return values[:filled], columns[:filled], lengths
