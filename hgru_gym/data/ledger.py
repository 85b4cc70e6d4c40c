"""The counts and notices that preparing a log reports."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from hgru_gym.errors import InputError


@dataclass
class Ledger:
    """The counts after each step of preparing a log, the notices, and what was found out about it.

    A run's `data.json` holds these fields, so they hold no paths. A day's log is too short to show
    what the first log did, so an update's ledger starts with the run's findings.

    Attributes:
        skipped: How many files, sheets and lines were skipped, by reason.
        ties_shuffled: Whether the events that share a time were sorted by item, and are shuffled.
        fillers: For `user` and `item`, the ids such as 0 and -1 that stand for no id.
        date_order: The order of day and month, if the dates could have had another.
        catalogue_roles: What each of the catalogue's columns was read as, but for attributes.
    """

    steps: list[dict[str, Any]] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    skipped: dict[str, int] = field(default_factory=dict)
    ties_shuffled: bool = False
    fillers: dict[str, list[str]] = field(default_factory=dict)
    date_order: str | None = None
    catalogue_roles: dict[str, str] = field(default_factory=dict)
    dates_lack_year: bool = False
    is_update: bool = False

    def skip(self, reason: str, count: int = 1) -> None:
        """Count something that is no row of the log. One notice holds each reason's total."""
        if count:
            self.skipped[reason] = self.skipped.get(reason, 0) + count
            start = f"Skipped {reason}: "
            self.notices = [notice for notice in self.notices if not notice.startswith(start)]
            self.notice(f"{start}{self.skipped[reason]:,}.")

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Add the notices so far to a refusal, as they often hold its real cause."""
        try:
            yield
        except InputError as error:
            if self.notices:
                error.args = (f"{error} Noticed before that: {' '.join(self.notices)}",)
            raise

    def notice(self, sentence: str) -> None:
        """Add a sentence for the user, unless it is there already."""
        if sentence not in self.notices:  # every part of a folder may give the same one
            self.notices.append(sentence)

    def step(self, label: str, users: int, items: int, sessions: int | None, events: int) -> None:
        """Record the size of the log after a step of preparing it."""
        before = self.steps[-1]["events"] if self.steps else events
        self.steps.append(
            {
                "step": label,
                "users": users,
                "items": items,
                "sessions": sessions,
                "events": events,
                "dropped_events": before - events,
            }
        )
