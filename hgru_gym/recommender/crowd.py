"""Feeds observed events to the signals that read everyone, with a bound on each visitor."""

from array import array
from collections import Counter, deque
from collections.abc import Hashable, Iterable

import numpy as np

from hgru_gym.data.log import Log
from hgru_gym.data.rules import SECOND
from hgru_gym.models.frozen import FrozenModel
from hgru_gym.signals.families import LIVE, CrowdEvents
from hgru_gym.signals.kernels import REACH
from hgru_gym.signals.table import CandidateGenerator

WINDOW = LIVE.tally_window
MAX_VISITOR_EVENTS = 600  # a wholesaler's order may have 500 lines
FREE_REPEATS = 2
_DAY = 86_400 * SECOND


class VisitorLimit:
    """Decides which events count in everyone's signals.

    Of the latest `WINDOW` that count, one visitor has at most `MAX_VISITOR_EVENTS` a day. Of one
    item they have at most `FREE_REPEATS` a day, plus half as many as its other events there.

    Args:
        items: The items of the events so far, oldest first.
    """

    def __init__(self, items: Iterable[int] = ()) -> None:
        self._window: deque[tuple] = deque([(("item", item),) for item in items])
        self._counts = Counter(keys[0] for keys in self._window)

    def admit(self, user: Hashable, item: int, time: int) -> bool:
        """Return whether an event is within its visitor's bounds, and count it if so."""
        day, counts = time // _DAY, self._counts
        keys = ("user", user, day), ("item", item), ("both", user, day, item)
        of_user, of_item, of_both = [counts.get(key, 0) for key in keys]
        if of_user >= MAX_VISITOR_EVENTS or of_both >= FREE_REPEATS + (of_item - of_both) // 2:
            return False
        self._window.append(keys)
        for key in keys:
            counts[key] += 1
        for key in self._window.popleft() if len(self._window) > WINDOW else ():
            counts[key] -= 1
            if not counts[key]:
                del counts[key]
        return True


def within_limit(log: Log) -> Log:
    """Return the log without those of its latest events that are beyond a visitor's bounds."""
    limit, kept, admitted = VisitorLimit(), np.ones(len(log.items), bool), 0
    users = log.session_users[log.session_of_event]
    for event in np.argsort(log.times, kind="stable")[::-1]:
        kept[event] = limit.admit(users.item(event), log.items.item(event), log.times.item(event))
        admitted += kept.item(event)
        if admitted == LIVE.window:
            break
    return log.keep_events(kept)


class CrowdFeed:
    """The observed events that count for everyone, which each model's signals take in turn.

    Args:
        log: The served log.
        bounds_log: Bound the visitors of the log too. An update's log holds observed events.
    """

    def __init__(self, log: Log, bounds_log: bool) -> None:
        self._log = log
        self._start = start = within_limit(log) if bounds_log else log
        latest = start.items[:0] if log.event_times is None else start.times.argsort(kind="stable")
        self.limit = VisitorLimit(start.items[latest[-WINDOW:]].tolist())
        self._times = array("q")
        self._items = array("i")
        self._previous = array("q")  # the number of the event before each in its session, or -1
        self._fed: set[FrozenModel] = set()

    def add(self, time: int, item: int, previous: int = -1) -> int:
        """Add an event after the `previous` one of its session, and return its number."""
        self._times.append(time)
        self._items.append(item)
        self._previous.append(previous)
        return len(self._items) - 1

    def update(self, model: FrozenModel) -> None:
        """Give a model's signals the events that they lack."""
        generator, first_key = model.derived(CandidateGenerator, self._log), len(self._start.items)
        # They may hold events beyond the bounds, or those of a user who has since been forgotten.
        if model not in self._fed and generator.events.live.length != first_key:
            generator.events = CrowdEvents(self._start, self._start.sessions(model.split))
        self._fed.add(model)
        for number in range(generator.events.live.length - first_key, len(self._items)):
            earlier, other = list[int](), self._previous[number]
            while other >= 0 and len(earlier) < REACH:
                earlier.append(first_key + other)
                other = self._previous[other]
            generator.events.append(self._times[number], self._items[number], earlier[::-1])
