"""Hand-made and random logs for the baselines' tests."""

import numpy as np
import polars as pl

from hgru_gym.data.log import Log, Split, offsets
from hgru_gym.data.prepare import prepare
from hgru_gym.data.settings import DataSettings

BY_TIME = DataSettings(min_item_events=3, test_share=0.3)


def make_log(users: list[list[list[int]]], n_items: int, seed: int = 0) -> Log:
    """Each user's last session is `test`, the two before it `valid`, the rest `environment`."""
    sessions = [session for user in users for session in user]
    from_end = np.concatenate([np.arange(len(user))[::-1] for user in users])
    splits = np.select([from_end == 0, from_end <= 2], [Split.TEST, Split.VALID], Split.ENVIRONMENT)
    generator = np.random.default_rng(seed)
    days = np.concatenate([np.sort(generator.uniform(0, 30, len(user))) for user in users])
    return Log(
        items=np.concatenate(sessions).astype(np.int32),
        session_offsets=offsets(np.array([len(session) for session in sessions])),
        user_offsets=offsets(np.array([len(user) for user in users])),
        session_splits=splits.astype(np.int8),
        session_times=days * 86_400,
        user_ids=[str(user) for user in range(len(users))],
        item_ids=[str(item) for item in range(n_items)],
    )


def random_log(seed: int, n_users: int = 12, n_items: int = 40) -> Log:
    """Sessions of 1 to 12 events that mostly walk up the catalogue. User 0 has no past."""
    generator = np.random.default_rng(seed)

    def session() -> list[int]:
        steps = generator.choice([0, 1, 1, 1, 2, 3, -1, 11], generator.integers(1, 13))
        return ((generator.integers(n_items) + steps.cumsum()) % n_items).tolist()

    users = [[session() for _ in range(generator.integers(2, 9))] for _ in range(n_users - 1)]
    return make_log([[[3, 4, 5, 4]], *users], n_items, seed)


def overlapping_events(seed: int, sessions: int = 160, n_items: int = 40) -> pl.DataFrame:
    """Sessions that overlap, within a user too, on a clock so coarse that many events tie.
    Users and items keep arriving."""
    generator, rows = np.random.default_rng(seed), []
    for session, start in enumerate(np.sort(generator.integers(100, size=sessions))):
        length, user = generator.integers(2, 9), generator.integers(3 + start // 6)
        steps = generator.choice([1, 1, 1, 2, 3, -1, 11], length)
        items = (generator.integers(n_items) + steps.cumsum()) % (n_items * (start + 50) // 150)
        times = 1_700_000_000 + 60 * (start + np.arange(length))
        rows += [(f"u{user}", f"s{session}", f"i{i}", t) for i, t in zip(items, times, strict=True)]
    return pl.DataFrame(rows, ["user", "session", "item", "time"], orient="row")


def forward_log(seed: int, **shape: int) -> Log:
    return prepare(overlapping_events(seed, **shape), BY_TIME)[0]
