"""Which split each session belongs to, and which events pass the filters."""

from dataclasses import replace

import numpy as np

from hgru_gym.data.blocks import count_used, take, tally
from hgru_gym.data.ledger import Ledger
from hgru_gym.data.log import Split, offsets
from hgru_gym.data.reading.formats import FORMATS
from hgru_gym.data.sessions import Sessions
from hgru_gym.data.settings import DataSettings
from hgru_gym.errors import InputError, require

VALID_USER_STRIDE = 5
# Of the forward split's training sessions, the shares that start before `agent` and `valid`.
BEFORE_AGENT, BEFORE_VALID = 0.8, 0.96


def split_by_user(sessions: Sessions) -> np.ndarray:
    """Return each session's `Split` under the thesis's protocol: a user's last is `test`."""
    _, firsts, users, counts = np.unique_all(sessions.users)
    numbers, last = np.arange(len(users)) - firsts[users], counts[users] - 1
    splits = np.full(len(users), Split.AGENT, np.int8)
    splits[users % VALID_USER_STRIDE == 0] = Split.VALID
    splits[numbers < last * 4 // 5] = Split.ENVIRONMENT
    splits[numbers == last] = Split.TEST
    return splits


def split_by_time(
    sessions: Sessions, test_share: float, ledger: Ledger
) -> tuple[Sessions, np.ndarray]:
    """Return the sessions, each cut off where the next split begins, and the `Split` of each."""
    with_targets = sessions.lengths >= min(2, sessions.lengths.max())
    cuts = _cuts(sessions.starts[with_targets], test_share)
    splits = np.searchsorted(cuts, sessions.starts, "right").astype(np.int8)
    limits = np.append(cuts, np.iinfo(np.int64).max)[splits]
    in_time = sessions["time"] < np.repeat(limits, sessions.lengths)
    if not in_time.all():
        sessions = sessions.keep_events(in_time)
        sessions.count("sessions end where the next split begins", ledger)
    return sessions, splits


def _cuts(starts: np.ndarray, test_share: float) -> np.ndarray:
    """Return when `agent`, `valid` and `test` begin. No split is empty if four times differ."""
    times, counts = np.unique(starts, return_counts=True)
    require(
        len(times) > 1,
        "All sessions start at one time, so none is later than the others: bring a longer log, "
        "or pass --data.split last-session.",
    )
    earlier = offsets(counts)[:-1]
    places = [len(times)]
    for room, share in ((3, 1.0), (2, BEFORE_VALID), (1, BEFORE_AGENT)):
        nearest = np.abs(earlier - share * (1 - test_share) * len(starts)).argmin()
        places.append(max(1, min(max(int(nearest), room), places[-1] - 1)))
    return times[places[:0:-1]]


def pass_filters(sessions: Sessions, settings: DataSettings, ledger: Ledger) -> np.ndarray:
    """Return which events pass the filters on items, sessions and users.

    Each filter runs once, so a later one may leave an item with fewer events than the minimum.
    """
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
    kept, support = take(items, sessions["item"]), sessions.support * items
    lengths = sessions.lengths_of(kept)

    def keep(passes: np.ndarray, label: str) -> None:
        """Leave only the sessions that pass, and count them. No column is copied."""
        if (fails := ~passes & (lengths > 0)).any():
            gone = kept & np.repeat(fails, sessions.lengths)
            support[:] -= sessions.support_of(gone)
            kept[:] ^= gone
            lengths[fails] = 0
        users, items, left = map(count_used, (user_sessions(), support, lengths))
        ledger.step(label, users, items, left, int(lengths.sum()))

    def user_sessions() -> np.ndarray:
        return tally(sessions.users[lengths > 0], len(sessions.names["user"]))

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


def learnable(sessions: Sessions, settings: DataSettings) -> np.ndarray:
    """Return which events pass the filters, even if none does. Training reports that."""
    try:
        return pass_filters(sessions, settings, Ledger())
    except InputError:
        return np.zeros(len(sessions["item"]), bool)


def count_learners(sessions: Sessions, splits: np.ndarray, settings: DataSettings) -> np.ndarray:
    """Return how many of the forward split's two models learn from each event.

    Each model applies the filters to its own sessions alone.
    """
    sessions = replace(sessions, columns={"item": sessions["item"]})
    learners = np.zeros(len(sessions["item"]), np.int8)
    for count, last in enumerate((Split.VALID, Split.ENVIRONMENT), 1):
        events = np.repeat(splits <= last, sessions.lengths)
        events[events.copy()] = learnable(sessions.keep_events(events), settings)
        learners[events] = count
    return learners
