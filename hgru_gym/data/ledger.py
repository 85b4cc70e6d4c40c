"""The counts and notices that preparing a log reports."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from hgru_gym.errors import InputError


@dataclass
class Ledger:
    """What was skipped, the counts after each step, and the notices. It holds no paths."""

    steps: list[dict[str, Any]] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    skipped: dict[str, int] = field(default_factory=dict)  # files, sheets and lines, by reason
    ties_shuffled: bool = False

    def skip(self, reason: str, count: int = 1) -> None:
        """Count something that is no row of the log. One notice holds each reason's total."""
        if count:
            self.skipped[reason] = self.skipped.get(reason, 0) + count
            start = f"Skipped {reason}: "
            self.notices[:] = [notice for notice in self.notices if not notice.startswith(start)]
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
