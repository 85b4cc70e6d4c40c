"""Finds a query's session and its user's past, in the run's log and in the event store."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter

import numpy as np

from hgru_gym.data.log import NO_TIMES, Log, Split
from hgru_gym.data.rules import SAME_EVENT_GAP
from hgru_gym.errors import require
from hgru_gym.recommender.events import KnownEvents
from hgru_gym.recommender.queries import Query, current_time, microseconds
from hgru_gym.recommender.store import StoredEvent
from hgru_gym.recommender.visits import Visit, add_to_visits, answered_slates

# One call reads at most this much of a user's latest past, so that a bot cannot stall the others.
MAX_STORED_EVENTS, MAX_STORED_SESSIONS = 1024, 64
MAX_LOGGED_EVENTS, MAX_LOGGED_SESSIONS = 20_000, 1000


@dataclass
class Request:
    """A query, with all that is known of its user.

    Attributes:
        user: The id that the user's events are filed under, or None if they have no history.
        items: The session so far.
        time: Everyone's events before this time are read.
        is_known: The user has an event in the log or in the store, or an added session.
        visit: The stored session that `items` continues, if any.
        past: The items of the user's earlier sessions.
        past_counts: How many of those sessions had ended before each one started.
        num_logged: How many of them are the log's.
        num_trained: How many of them came before the end of training.
        last_logged: The log's index of the last one that is there, or -1.
        slates: The slates that were shown in `visit`, newest first. It is None unless there is
            such a session and the agent reads them.
        misses: How many of the newest slates had no click.
    """

    query: Query
    user: str | None
    items: np.ndarray
    time: int
    is_known: bool
    visit: Visit | None
    past: list[np.ndarray]
    past_counts: list[int]
    num_logged: int = 0
    num_trained: int = 0
    last_logged: int = -1
    slates: Sequence[list[int]] | None = None
    misses: int = 0


def build_request(
    known: KnownEvents, query: Query, reads_slates: bool, unknown: list[str]
) -> Request:
    """Return what is known of a query's user. Its unknown items are added to `unknown`."""
    user = known.visitor(query.user, query.session)
    at = None if query.at is None else microseconds(query.at)
    require(at is None or known.log.event_times is not None, NO_TIMES)
    items = None if query.items is None else known.encode(query.items, unknown)
    visits, logged_too = _stored_visits(known, user)
    is_known = bool(visits) or user in known.users or user in known.added
    open_since = None
    if current := _open_visit(known, visits, logged_too, query, at, items):
        visits.remove(current)
        if logged_too and any(event.position in logged_too for event in current.events):
            # An update took in the start of the open session, which is therefore not yet the past.
            open_since = current.start - SAME_EVENT_GAP
    if items is None:
        items = _indices(known, current.events if current else [])
    time = known.now if at is None else at
    request = Request(query, user, items, time, is_known, current, [], [])
    if user in known.users:
        _add_logged_past(request, known.log, known.users[user], at, open_since)

    past, ends, latest_end = request.past, list[float](), -math.inf
    for visit in visits:
        latest_end = max(latest_end, visit.end)
        if at is not None and latest_end >= at:
            break
        own = _indices(known, [one for one in visit.events if one.position not in logged_too])
        if len(own):
            past.append(own)
            request.past_counts.append(request.num_logged + bisect_left(ends, visit.start))
            ends.append(latest_end)
    past += known.added.get(user, []) + known.encode_all(query.history, unknown)
    request.past_counts += range(len(request.past_counts), len(past))

    if reads_slates and current and user:
        shown = known.store.slates_of(user, MAX_STORED_EVENTS, known.position)
        slates, request.misses = answered_slates(current, shown, known.rules.idle_gap)
        request.slates = [[known.items.get(item, -1) for item in one.items] for one in slates]
        request.time = current.start  # in the simulator, time stands still within a session
    return request


def _indices(known: KnownEvents, events: list[StoredEvent]) -> np.ndarray:
    return np.array([known.items[x.item] for x in events if x.item in known.items], np.int32)


def _stored_visits(known: KnownEvents, user: str | None) -> tuple[list[Visit], set[int]]:
    """Return a user's stored sessions by their starts, and the positions that the log has too."""
    if user is None or not known.position:
        return [], set()
    events = known.store.events_of(user, MAX_STORED_EVENTS, known.position)
    rules, visits = known.rules, list[Visit]()
    for event in sorted(events, key=attrgetter("time")):
        if rules.keeps_type(event.type):
            if not (add_to_visits(visits, event, rules) and known.merges_choices):
                visits[-1].events.append(event)
            del visits[:-MAX_STORED_SESSIONS]
    return sorted(visits, key=attrgetter("start")), known.in_log(events)


def _open_visit(
    known: KnownEvents,
    visits: list[Visit],
    logged_too: set[int],
    query: Query,
    at: int | None,
    items: np.ndarray | None,
) -> Visit | None:
    """Return the stored session that a query continues, if any, with its events up to `at`."""
    name = known.clean_id("session", query.session)
    until = math.inf if at is None else at
    fitting = [x for x in visits if x.start <= until and (name is None or x.name in (name, None))]
    if not fitting:
        return None
    visit = max(reversed(fitting), key=lambda one: (name is not None and one.name == name, one.end))
    visit.events = [event for event in visit.events if event.time <= until]
    if items is not None:
        own = _indices(known, visit.events)
        if not (len(items) and np.array_equal(own, items[: len(own)])):
            return None
    if name is not None and visit.name == name:
        return visit
    if at is not None:
        is_over = known.rules.starts_session(at - visit.end)
    elif known.is_live(clock := current_time()):
        is_over = items is None and known.rules.starts_session(clock - visit.end)
    else:  # the clock says nothing of an old log's sessions
        is_over = all(event.position in logged_too for event in visit.events)
    return None if is_over else visit


def _add_logged_past(
    request: Request, log: Log, user: int, at: int | None, open_since: int | None
) -> None:
    """Start a request's past with the user's latest sessions in the log.

    They must have ended by `at`, and have started by `open_since`.
    """
    first, stop = log.user_offsets[user : user + 2].tolist()
    bounds = log.session_offsets[first : stop + 1]
    trained = int(log.session_splits[first:stop].searchsorted(Split.TEST.value))
    # A run of format 1 has no times, so no `at` could hide its test sessions.
    count = trained if log.event_times is None else stop - first
    if at is not None:
        count = bisect_left(np.maximum.accumulate(log.times[bounds[1:] - 1]), at)
    if open_since is not None:
        count = bisect_right(log.times[bounds[:count]], open_since)
    if not count:
        return
    edges = np.maximum(bounds[: count + 1], bounds[count] - MAX_LOGGED_EVENTS).tolist()
    skipped = max(count - MAX_LOGGED_SESSIONS, bisect_right(edges, edges[0]) - 1)
    request.past = [log.items[start:end] for start, end in pairwise(edges[skipped:])]
    counts = log.past_counts[first + skipped : first + count]
    request.past_counts = np.maximum(counts - skipped, 0).tolist()
    request.num_logged = count - skipped
    request.num_trained = max(min(trained, count) - skipped, 0)
    request.last_logged = first + count - 1
