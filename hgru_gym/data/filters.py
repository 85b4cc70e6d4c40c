"""The filters that drop rare items, short sessions and users with few sessions."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from hgru_gym.data.blocks import take
from hgru_gym.data.ledger import Ledger
from hgru_gym.data.log import Split
from hgru_gym.data.sessions import Sessions, drop_busiest_users
from hgru_gym.data.settings import DataSettings
from hgru_gym.errors import InputError


def apply_filters(sessions: Sessions, settings: DataSettings, ledger: Ledger) -> Sessions:
    """One pass of each filter, so a later one may leave an item with fewer events."""

    settings = settings.resolved()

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
    return drop_busiest_users(sessions, settings, ledger)


def count_learners(sessions: Sessions, splits: np.ndarray, settings: DataSettings) -> np.ndarray:
    """For the forward split: how many of the two models learn from each event. Each applies the
    filters to its own sessions alone."""
    learners = np.zeros(len(sessions.items), np.int8)
    numbered = replace(sessions, columns={"events": np.arange(len(learners))})
    for count, last in enumerate((Split.VALID, Split.ENVIRONMENT), 1):
        numbered = numbered.keep_sessions(splits <= last)
        splits = splits[splits <= last]
        with suppress(InputError):  # a run says so when it comes to train
            learners[apply_filters(numbered, settings, Ledger()).columns["events"]] = count
    return learners
