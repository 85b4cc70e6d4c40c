"""How a log is read and prepared. Importing this does not import polars."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class DataSettings:
    """How a log is read, filtered and split.

    Args:
        format: A named layout. Ordinary logs need none.
        idle_minutes: Without a session column, a longer gap starts a new session.
        min_item_events: Items with fewer events are dropped.
        min_session_events: Then sessions with fewer events are dropped.
        min_user_sessions: Then users with fewer sessions are dropped.
        split: Test on each user's last session, or on the sessions after one global time.
        test_share: Under the time split, the share of sessions that start after the cut.
    """

    format: str | None = None
    idle_minutes: float = 30.0
    min_item_events: int = 20
    min_session_events: int = 3
    min_user_sessions: int = 5
    split: Literal["last-session", "time"] = "last-session"
    test_share: float = 0.1
