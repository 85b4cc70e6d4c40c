"""What a recommender knows: the run's log, and what it has read from the event store."""

import math
import re
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress
from numbers import Number
from typing import Any

import numpy as np

from hgru_gym.data.log import Log
from hgru_gym.data.rules import SAME_EVENT_GAP, SECOND, EventRules, event_key, user_digest
from hgru_gym.errors import InputError, require
from hgru_gym.recommender.crowd import CrowdFeed
from hgru_gym.recommender.queries import (
    Event,
    Id,
    current_time,
    is_list,
    is_missing,
    microseconds,
    normalize_id,
)
from hgru_gym.recommender.store import EventStore, StoredEvent
from hgru_gym.recommender.visits import Visit, add_to_visits
from hgru_gym.signals.stream import grown

# Everyone's signals start from this many of the latest stored events. The starting position is
# rounded down, so that workers which start at about the same time read the same events.
STARTUP_EVENTS, _STARTUP_ROUNDING = 200_000, 50_000
_MAX_LAG = 256  # a writer catches up this often, so that no later request has much to read
_OPEN_VISITORS, _OPEN_VISITS = 100_000, 4  # how many are remembered for everyone's signals
_MAX_ID_BYTES = 1000  # PostgreSQL limits the size of an index's entries
_UNSTORABLE = re.compile(r"[\0\ud800-\udfff]")
_HOUR, _WEEK = 3600 * SECOND, 7 * 86_400 * SECOND
_ALWAYS, _NEVER = np.iinfo(np.int64).min, np.iinfo(np.int64).max


class KnownEvents:
    """The run's log, kept up to date with a store that other processes may write to.

    Args:
        bounds_log: Bound each visitor's weight in the log too, as in observed events.

    Attributes:
        log: A copy of the run's log, which gains the items that are observed or added.
        added: Each user's sessions that were given with no times. They are not stored.
        forgotten: The `user_digest` of each user whom the store or the run has forgotten.
        position: The store has been read up to here.
        now: A time just after the latest event.
        recounts: Read the store again when a recent visitor is forgotten, which can take seconds.
        needs_recount: Such a visitor's events are still in everyone's signals.
        first_times: When each item became known, by an event or `update_items`. Padding follows.
    """

    def __init__(self, log: Log, rules: EventRules, store: EventStore, bounds_log: bool) -> None:
        self.log = replace(log, item_ids=list(log.item_ids))
        self.rules = rules
        self.store = store
        self.users = {user: index for index, user in enumerate(log.user_ids)}
        self.items = {item: index for index, item in enumerate(log.item_ids)}
        self.added: dict[Any, list[np.ndarray]] = {}
        self.merges_choices = log.is_forward and bool(log.type_names)
        self._bounds_log = bounds_log
        self._num_listed = log.n_items
        self._log_end = 0 if log.event_times is None else int(log.times.max())
        store.refused |= rules.forgotten
        self.forgotten = set(rules.forgotten)
        self.recounts = True
        self.needs_recount = False
        self._rewind()

    def _rewind(self) -> None:
        """Drop what stored events have added, so that the store is read again."""
        self.position = 0
        self.now = self._log_end + 1
        self.crowd = CrowdFeed(self.log, self._bounds_log)
        self._latest_past_time = self._log_end
        self._visits = OrderedDict[str, list[Visit]]()
        self._sole_visitors: dict[int, str] = {}  # of the items that are known from one alone
        self.first_times = np.full(self.log.n_items, _NEVER)
        if self.log.event_times is not None:
            np.minimum.at(self.first_times, self.log.items, self.log.times)

    def is_live(self, clock: int) -> bool:
        """Return whether events are current, rather than those of an old log that is replayed."""
        return clock - self._latest_past_time < _WEEK

    def clean_id(self, role: str, value: Any) -> str | None:
        """Return an id as the run spells it, or None if it stands for no id."""
        known = {"user": self.users, "item": self.items}.get(role, ())
        if value is None or (type(value) is str and value in known):  # most ids, at no cost
            return value
        if is_missing(value):
            return None
        return self.rules.clean_id(role, _storable_text(value), known)

    def visitor(self, user: Id | None, session: Id | None = None) -> str | None:
        """Return the id that a user's events are filed under, or None if they have no history."""
        name = self.rules.visitor(self.clean_id("user", user), self.clean_id("session", session))
        return None if name is None or self.is_forgotten(name) else name

    def is_forgotten(self, user: str) -> bool:
        """Return whether the store or the run has forgotten a user."""
        return bool(self.forgotten) and user_digest(user) in self.forgotten

    def encode(self, items: Iterable[Id], unknown: list[str]) -> np.ndarray:
        """Return the indices of the known items, and add the others' ids to `unknown`."""
        require(
            is_list(items),
            "Items come as a list of ids, such as ['A', 'B']; a history is a list of those.",
        )
        ids = [normalize_id(item, self.items) for item in items]
        unknown += [item for item in ids if item not in self.items]
        return np.array([self.items[item] for item in ids if item in self.items], np.int32)

    def encode_all(self, sessions: Iterable[Sequence[Id]], unknown: list[str]) -> list[np.ndarray]:
        """Encode each of `sessions`, and leave out those that have no known item."""
        return [one for one in (self.encode(items, unknown) for items in sessions) if len(one)]

    def as_row(self, event: Event, repeats: Counter) -> StoredEvent:
        """Return an event as a row of the store, or raise an error that names its fault.

        `repeats` counts the events that came with it. Among those, equal ones are true repeats.
        """
        require(isinstance(event, Event), "Give each event as an `Event`.")
        user, item = self.clean_id("user", event.user), self.clean_id("item", event.item)
        session, kind = self.clean_id("session", event.session), self.clean_id("type", event.type)
        user = self.rules.visitor(user, session) or user
        require(
            user is not None and item is not None,
            f"An event needs an item, and a user or a guest's session; it has the item "
            f"{event.item!r:.60} and the user {event.user!r:.60}.",
        )
        time = current_time() if event.time is None else microseconds(event.time)
        event_id = None if is_missing(event.id) else _storable_text(event.id) or None
        value = _checked_value(event.value)
        fields = user, item, time, session, kind, value, event_id
        key = event_key(user, str(item), time, session, kind, event_id, repeats[fields], value)
        repeats[fields] += event_id is None
        return StoredEvent._make((0, *fields, key))

    def write(self, events: Sequence[StoredEvent]) -> list[bool]:
        """Store some rows of `as_row`, and return which of them were new."""
        positions = self.store.add_events(events)
        if max(filter(None, positions), default=0) > self.position + _MAX_LAG:
            self.catch_up()
        return list(map(bool, positions))

    def in_log(self, events: Sequence[StoredEvent]) -> set[int]:
        """Return the positions of the events that the log has too, at about the same time."""
        early = [event for event in events if event.time < self._log_end + SAME_EVENT_GAP]
        if not early or self.log.event_times is None:
            return set()
        codes = [(self.users.get(x.user, -1), self.items.get(x.item, -1), x.time) for x in early]
        keys, gap, logged = _sort_keys(*np.array(codes).T), 1j * SAME_EVENT_GAP, self._logged_keys
        is_logged = logged.searchsorted(keys - gap, "right") < logged.searchsorted(keys + gap)
        return {event.position for event in compress(early, is_logged)}

    @cached_property
    def _logged_keys(self) -> np.ndarray:
        log = self.log
        return np.sort(_sort_keys(log.session_users[log.session_of_event], log.items, log.times))

    def catch_up(self) -> None:
        """Read what was written to the store since the last call."""
        head, last_change = self.store.head()
        if last_change > self.position:
            self._read_changes(head)
        if head - self.position > STARTUP_EVENTS:
            start = self.store.position_before(STARTUP_EVENTS)
            self.position = max(self.position, start - start % _STARTUP_ROUNDING)
        while self.position < head:
            stop = min(head, self.position + _STARTUP_ROUNDING)
            self._count(self.store.events(self.position, stop))
            self.position = stop

    def _read_changes(self, head: int) -> None:
        digests = self.store.forgotten(self.position, head)
        self.forgotten |= digests
        self.added = {user: own for user, own in self.added.items() if not self.is_forgotten(user)}
        if digests and not digests.isdisjoint(map(user_digest, self._visits)):
            self.needs_recount = not self.recounts
            if self.recounts:
                self._rewind()
        if changes := self.store.item_changes(self.position, head):
            self.log.update_items(changes)
            for index in range(len(self.items), self.log.n_items):
                self.items[self.log.item_ids[index]] = index
            self.first_times = grown(self.first_times, self.log.n_items, _NEVER)
            self.first_times[[self.items[change["item"]] for change in changes]] = _ALWAYS

    def _count(self, events: list[StoredEvent]) -> None:
        """Count stored events in everyone's signals, as far as each visitor's bounds allow."""
        in_log, clock = self.in_log(events), current_time()
        for event in events:
            is_nobodys = self.rules.is_guest(event.user) or self.is_forgotten(event.user)
            if is_nobodys or not self.rules.keeps_type(event.type):
                continue
            visits = self._visits[event.user] = self._visits.pop(event.user, [])
            is_merged = add_to_visits(visits, event, self.rules) and self.merges_choices
            del visits[:-_OPEN_VISITS]
            if len(self._visits) > _OPEN_VISITORS:
                self._visits.popitem(last=False)
            time = max(event.time, self.now - 1)
            if event.time < clock + _HOUR:
                self._latest_past_time = max(self._latest_past_time, event.time)
            elif self.is_live(clock):
                time = self.now - 1  # one visitor's fast clock must not move everyone's
            item = self.items.get(event.item, len(self.items))
            is_repeat = is_merged or event.position in in_log
            if is_repeat or not self.crowd.limit.admit(event.user, item, time):
                continue
            if item == self.log.n_items:
                self.items[event.item] = item
                self.log.item_ids.append(event.item)
                self.first_times = grown(self.first_times, item + 1, _NEVER)
            if self.first_times[item] == _NEVER and item >= self._num_listed:
                self._sole_visitors[item] = event.user
            self.first_times[item] = min(self.first_times[item], event.time)
            self.now = time + 1
            if self._sole_visitors.get(item) == event.user:
                continue  # it may be a typing error, so it needs a second visitor
            self._sole_visitors.pop(item, None)
            visits[-1].events = [self.crowd.add(time, item, *visits[-1].events)]


def _sort_keys(users: np.ndarray, items: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return keys that sort by user, item and time. NumPy sorts complex numbers part by part."""
    return (users * 2.0**26 + items) + 1j * times


def _storable_text(value: Any) -> str:
    text = normalize_id(value)
    if _UNSTORABLE.search(text) or len(text.encode()) > _MAX_ID_BYTES:
        raise InputError(f"The id {text!a:.60} is not valid text of at most {_MAX_ID_BYTES} bytes.")
    return text


def _checked_value(value: Any) -> float | None:
    if is_missing(value):
        return None
    require(
        isinstance(value, Number) and math.isfinite(value),  # type: ignore[arg-type]
        f"An event's value must be a finite number; it is {value!r:.60}.",
    )
    return float(value)
