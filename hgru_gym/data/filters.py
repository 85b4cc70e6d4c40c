"""The filters that drop rare items, short sessions and users with few sessions."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from hgru_gym.data.blocks import take
from hgru_gym.data.ledger import Ledger, count_distinct
from hgru_gym.data.log import Split
from hgru_gym.data.reading.formats import FORMATS
from hgru_gym.data.sessions import Sessions
from hgru_gym.data.settings import DataSettings
from hgru_gym.errors import InputError, require


def pass_filters(sessions: Sessions, settings: DataSettings, ledger: Ledger) -> np.ndarray:
    """Which events pass. Each filter runs once, so a later one may leave an item with fewer."""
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
    kept, support = take(items, sessions.items), sessions.support * items
    lengths = sessions.lengths_of(kept)

    def keep(passes: np.ndarray, label: str) -> None:
        """Leave only the sessions that pass, and count them. No column is copied."""
        if (fails := ~passes & (lengths > 0)).any():
            gone = kept & np.repeat(fails, sessions.lengths)
            support[:] -= sessions.support_of(gone)
            kept[:] ^= gone
            lengths[fails] = 0
        users = sessions.users[lengths > 0]
        n_users = count_distinct(users, len(sessions.user_ids))
        ledger.step(label, n_users, int(np.count_nonzero(support)), len(users), int(lengths.sum()))

    def user_sessions() -> np.ndarray:
        return np.bincount(sessions.users[lengths > 0], minlength=len(sessions.user_ids))

    keep(lengths > 0, f"items with {settings.min_item_events}+ events")
    is_long = passing(lengths, "min_session_events")
    keep(is_long, f"sessions with {settings.min_session_events}+ events")
    users = passing(user_sessions(), "min_user_sessions")
    keep(users[sessions.users], f"users with {settings.min_user_sessions}+ sessions")
    # A format's protocol may take the busiest users for robots.
    if (most := FORMATS[settings.format].max_user_sessions) is not None:
        keep((user_sessions() <= most)[sessions.users], f"users with at most {most} sessions")
        require(
            bool(lengths.any()),
            f"Every user has over {most} sessions: read the log without --format.",
        )
    return kept


def count_learners(sessions: Sessions, splits: np.ndarray, settings: DataSettings) -> np.ndarray:
    """For the forward split: how many of the two models learn from each event. Each applies the
    filters to its own sessions alone."""
    learners = np.zeros(len(sessions.items), np.int8)
    for count, last in enumerate((Split.VALID, Split.ENVIRONMENT), 1):
        events = np.repeat(splits <= last, sessions.lengths)
        own = replace(sessions, columns={}).keep_events(events)
        with suppress(InputError):  # a run says so when it comes to train
            events[events.copy()] = pass_filters(own, settings, Ledger())
            learners[events] = count
    return learners
