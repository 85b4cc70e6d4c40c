"""Which sessions train the environment, train the agent, validate and test."""

import numpy as np

from hgru_gym.data.ledger import Ledger
from hgru_gym.data.log import Split, offsets
from hgru_gym.data.sessions import Sessions
from hgru_gym.data.settings import DataSettings
from hgru_gym.errors import InputError

VALID_USER_STRIDE = 5


def split_sessions(
    sessions: Sessions, settings: DataSettings, ledger: Ledger
) -> tuple[Sessions, np.ndarray]:
    """The sessions, truncated if the split is by time, and the `Split` of each."""
    if settings.split == "time":
        assert sessions.times is not None
        cut = _cut_time(sessions.starts, settings.test_share)
        is_test_event = np.repeat(sessions.starts > cut, sessions.lengths)
        sessions = sessions.keep_events(is_test_event | (sessions.times <= cut))
        sessions.count("training sessions end at the cut", ledger)
        is_test = sessions.starts > cut
    else:
        is_test = np.diff(sessions.users, append=-1) != 0
    return sessions, _divide_training(sessions.users, is_test)


def _cut_time(starts: np.ndarray, test_share: float) -> int:
    """The start of the last training session."""
    last = max(len(starts) - max(round(test_share * len(starts)), 1) - 1, 0)
    cut = np.partition(starts, last)[last]
    if cut == starts.max():
        raise InputError(
            "No session starts after the cut of the time split, as the last ones start together: "
            "raise --data.test_share, or pass --data.split last-session."
        )
    return int(cut)


def _divide_training(user_codes: np.ndarray, is_test: np.ndarray) -> np.ndarray:
    users = np.cumsum(np.diff(user_codes, prepend=user_codes[0]) != 0)
    numbers = np.arange(len(users)) - offsets(np.bincount(users))[users]
    training_sessions = np.bincount(users[~is_test], minlength=users[-1] + 1)
    splits = np.full(len(users), Split.AGENT, np.int8)
    splits[users % VALID_USER_STRIDE == 0] = Split.VALID
    splits[numbers < (training_sessions * 4 // 5)[users]] = Split.ENVIRONMENT
    splits[is_test] = Split.TEST
    return splits
