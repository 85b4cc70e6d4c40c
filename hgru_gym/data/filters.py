"""The filters that drop rare items, short sessions and users with few sessions."""

import numpy as np

from hgru_gym.data.blocks import take
from hgru_gym.data.ledger import Ledger
from hgru_gym.data.sessions import Sessions
from hgru_gym.data.settings import DataSettings
from hgru_gym.errors import InputError


def apply_filters(sessions: Sessions, settings: DataSettings, ledger: Ledger) -> Sessions:
    """One pass of each filter, so a later one may leave an item with fewer events."""

    def passing(counts: np.ndarray, field: str) -> np.ndarray:
        _, what, unit = field.split("_")
        minimum = getattr(settings, field)
        if counts.max() < minimum:
            raise InputError(
                f"The filters leave nothing: no {what} has {minimum} {unit} (the most is "
                f"{counts.max()}). Lower --data.{field}, or use a longer log."
            )
        return counts >= minimum

    items = passing(sessions.support, "min_item_events")
    sessions = sessions.keep_events(take(items, sessions.items))
    sessions.count(f"items with {settings.min_item_events}+ events", ledger)

    sessions = sessions.keep_sessions(passing(sessions.lengths, "min_session_events"))
    sessions.count(f"sessions with {settings.min_session_events}+ events", ledger)

    users = passing(np.bincount(sessions.users), "min_user_sessions")
    sessions = sessions.keep_sessions(users[sessions.users])
    sessions.count(f"users with {settings.min_user_sessions}+ sessions", ledger)
    return sessions
