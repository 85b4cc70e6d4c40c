"""Which sessions train the environment, train the agent, validate and test."""

import numpy as np

from hgru_gym.data.ledger import Ledger
from hgru_gym.data.log import Split, offsets
from hgru_gym.data.sessions import Sessions
from hgru_gym.errors import require

VALID_USER_STRIDE = 5
# Of the forward split's training sessions, the shares that start before `agent` and `valid`.
BEFORE_AGENT, BEFORE_VALID = 0.8, 0.96


def split_by_user(sessions: Sessions) -> np.ndarray:
    """The thesis's protocol: the `Split` of each session, with each user's last as `test`."""
    users = np.cumsum(np.diff(sessions.users, prepend=sessions.users[0]) != 0)
    counts = np.bincount(users)
    numbers = np.arange(len(users)) - offsets(counts)[users]
    splits = np.full(len(users), Split.AGENT, np.int8)
    splits[users % VALID_USER_STRIDE == 0] = Split.VALID
    splits[numbers < ((counts - 1) * 4 // 5)[users]] = Split.ENVIRONMENT
    splits[numbers == counts[users] - 1] = Split.TEST
    return splits


def split_by_time(
    sessions: Sessions, test_share: float, ledger: Ledger
) -> tuple[Sessions, np.ndarray]:
    """The sessions, each cut off where the next split begins, and the `Split` of each."""
    with_targets = sessions.lengths >= min(2, sessions.lengths.max())
    cuts = _cuts(sessions.starts[with_targets], test_share)
    splits = np.searchsorted(cuts, sessions.starts, "right").astype(np.int8)
    limits = np.append(cuts, np.iinfo(np.int64).max)[splits]
    in_time = sessions.columns["event_times"] < np.repeat(limits, sessions.lengths)
    if not in_time.all():
        sessions = sessions.keep_events(in_time)
        sessions.count("sessions end where the next split begins", ledger)
    return sessions, splits


def _cuts(starts: np.ndarray, test_share: float) -> np.ndarray:
    """When `agent`, `valid` and `test` begin. Each split gets a start time, if there are four."""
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
