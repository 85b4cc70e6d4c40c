"""Groups one user's stored events into sessions, and matches them with the slates shown."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field

from hgru_gym.data.rules import EventRules, same_choice
from hgru_gym.recommender.store import StoredEvent, StoredSlate


@dataclass(slots=True, eq=False)
class Visit:
    """A session of stored events.

    Attributes:
        name: The session's id, if its first event had one.
        first_type: The type of the first event in the latest run of events of one item.
        last: The event that was added last.
        events: The events that the caller chose to keep.
    """

    name: str | None
    start: int
    end: int = 0
    first_type: str | None = None
    last: StoredEvent | None = None
    events: list = field(default_factory=list)


def add_to_visits(visits: list[Visit], event: StoredEvent, rules: EventRules) -> bool:
    """Add an event to a user's sessions, and move its session to the end of the list.

    An event with no session id joins the latest session, unless an idle gap lies between them.

    Returns:
        Whether the event continues the choice before it, as a cart continues a view.
    """
    visit, name = None, None if rules.settings.ignore_sessions else event.session
    if name is not None:
        visit = next((one for one in reversed(visits) if one.name == name), None)
    elif visits and not rules.starts_session(abs(event.time - visits[-1].end)):
        visit = visits[-1]
    if visit is None:
        visit = Visit(name, event.time)
        visits.append(visit)
    elif visit is not visits[-1]:
        visits.remove(visit)
        visits.append(visit)
    previous = visit.last
    visit.last = event
    visit.end = event.time
    if previous is not None and previous.item == event.item:
        return same_choice(event.type, previous.type, visit.first_type)
    visit.first_type = event.type
    return False


def answered_slates(
    visit: Visit, slates: Sequence[StoredSlate], idle_gap: int
) -> tuple[list[StoredSlate], int]:
    """Return a session's slates, newest first, and how many of the newest had no click.

    As in the simulator, a slate counts if it was the last one shown between two of the session's
    events. Repeating a request therefore changes nothing.
    """
    events = sorted(visit.events)  # by position
    positions = [event.position for event in events]
    own = (slate for slate in slates if slate.session in (None, visit.name) or visit.name is None)
    by_next_event = {bisect_left(positions, slate.position): slate for slate in own}
    answered, misses = [], 0
    for number, event in enumerate(events[1:], 1):
        if slate := by_next_event.get(number):
            answered.append(slate)
            misses += 1
        if answered and answered[-1].is_clicked_by(event.item, event.time, event.session, idle_gap):
            misses = 0
    return answered[::-1], misses
