"""The compiled loops behind `SessionKNN`."""

import heapq
import math
from typing import NamedTuple

import numpy as np

from hgru_gym._support.compiled import compiled


class Index(NamedTuple):
    voting_items: np.ndarray  # [events] the item, or -1 if it comes again in its session
    event_sessions: np.ndarray  # [events]
    session_offsets: np.ndarray  # [sessions + 1]
    session_norms: np.ndarray  # [sessions] the root of the number of distinct items
    session_days: np.ndarray  # [sessions]
    offered_offsets: np.ndarray  # [items + 1] into offered_events
    offered_events: np.ndarray  # where each item stands in its latest fitted sessions
    keys: np.ndarray  # `occurrence_keys` of all voting events, to find the user's own


class Weights(NamedTuple):
    position: np.ndarray  # by age in this session; older events are not read
    anchor: np.ndarray  # by the anchor's age
    distance: np.ndarray  # by distance from the anchor; further events are not read
    item: np.ndarray  # [items]
    per_day: float
    boost: float


@compiled()
def score(
    index: Index,
    weights: Weights,
    neighbours: int,
    sessions: np.ndarray,
    contexts: np.ndarray,
    context_offsets: np.ndarray,
    user_starts: np.ndarray,
    past_stops: np.ndarray,
    user_stops: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The scores, their items, and how many each target has. A target's best score is 1.

    A target's context is the items before it, latest first. Starts and stops are events.
    """
    n_items, n_sessions = len(weights.item), len(index.session_days)
    n_events = len(index.event_sessions)
    reach = len(weights.distance) - 1
    room = len(sessions) * min(n_items, neighbours * (2 * reach + 1)) + 1
    values, columns = np.empty(room, np.float32), np.empty(room, np.int32)
    lengths = np.zeros(len(sessions), np.int64)
    # Dense scratch arrays, of which a target clears only what it touched.
    overlaps, votes = np.zeros(n_sessions), np.zeros(n_items)
    candidates = np.empty(n_sessions, np.int32)
    anchors, anchor_ages = np.empty(n_sessions, np.int64), np.empty(n_sessions, np.int32)
    priors, priors_for = np.empty(n_sessions), np.zeros(n_sessions, np.int32)
    item_read_for = np.zeros(n_items, np.int32)
    filled = 0
    for row, session in enumerate(sessions):
        session_start = index.session_offsets[session]
        user_start, past_stop = user_starts[row], past_stops[row]
        # With a boost, the user's earlier sessions come from `keys`, fitted or not.
        hidden_start = user_start if weights.boost else session_start
        hidden_stop = user_stops[row]

        n_candidates = 0
        for age, item in enumerate(contexts[context_offsets[row] : context_offsets[row + 1]]):
            if item_read_for[item] == row + 1:
                continue
            item_read_for[item] = row + 1
            first, stop = index.offered_offsets[item], index.offered_offsets[item + 1]
            own_stop = own = 0
            if weights.boost:
                own_stop = _count_below(index.keys, item * n_events + past_stop)
                own = own_stop - _count_below(index.keys, item * n_events + user_start)
            for entry in range(first, stop + min(own, neighbours)):
                if entry < stop:
                    event = index.offered_events[entry]
                    if hidden_start <= event < hidden_stop:
                        continue
                else:
                    event = index.keys[own_stop - 1 - (entry - stop)] - item * n_events
                other = index.event_sessions[event]
                if overlaps[other] == 0:
                    anchors[other], anchor_ages[other] = event, age
                    candidates[n_candidates] = other
                    n_candidates += 1
                overlaps[other] += weights.position[age]

        nearest = [(0.0, np.int64(-1))] * neighbours
        weakest = 0.0
        for other in candidates[:n_candidates]:
            # All of a session's targets share this factor, and the exponential is dear.
            if priors_for[other] != session + 1:
                days = abs(index.session_days[other] - index.session_days[session])
                priors[other] = math.exp(-days * weights.per_day) / index.session_norms[other]
                if user_start <= anchors[other] < past_stop:
                    priors[other] *= 1 + weights.boost
                priors_for[other] = session + 1
            similarity = overlaps[other] * priors[other]
            overlaps[other] = 0
            if similarity >= weakest:
                heapq.heappushpop(nearest, (similarity, np.int64(other)))
                weakest = nearest[0][0]

        row_start = filled
        for similarity, other in nearest:
            if similarity == 0:
                continue
            strength, anchor = similarity * weights.anchor[anchor_ages[other]], anchors[other]
            first = max(anchor - reach, index.session_offsets[other])
            for event in range(first, min(anchor + reach + 1, index.session_offsets[other + 1])):
                item = index.voting_items[event]
                vote = strength * weights.distance[abs(event - anchor)]
                if item >= 0 and vote > 0:
                    # Writing always and advancing sometimes avoids an unpredictable branch.
                    columns[filled] = item
                    filled += votes[item] == 0
                    votes[item] += vote

        best = 0.0
        for item in columns[row_start:filled]:
            votes[item] *= weights.item[item]
            best = max(best, votes[item])
        for entry in range(row_start, filled):
            values[entry] = votes[columns[entry]] / best
            votes[columns[entry]] = 0
        lengths[row] = filled - row_start
    return values[:filled], columns[:filled], lengths


@compiled()
def _count_below(keys: np.ndarray, key: int) -> int:
    return int(np.searchsorted(keys, key))
