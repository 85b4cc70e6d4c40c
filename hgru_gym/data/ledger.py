"""What preparing a log tells its user."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass
class Ledger:
    """The counts after each step, and the notices. It holds no paths."""

    steps: list[dict[str, Any]] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    def notice(self, sentence: str) -> None:
        if sentence not in self.notices:  # every part of a folder may give the same one
            self.notices.append(sentence)

    def step(self, label: str, users: int, items: int, sessions: int | None, events: int) -> None:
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


def count_distinct(codes: np.ndarray, bound: int) -> int:
    """How many of `range(bound)` occur in `codes`. A code of -1 is not counted."""
    seen = np.zeros(bound + 1, bool)
    seen[codes] = True
    return int(np.count_nonzero(seen[:-1]))
