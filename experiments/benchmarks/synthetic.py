"""Large synthetic logs for benchmarks, with 30Music's session lengths."""

import numpy as np
import polars as pl

from hgru_gym.data.log import offsets


def large_log(users: int, items: int, events: int, skew: float, seed: int = 0) -> pl.DataFrame:
    """Users play runs of consecutive items, which begin at a favourite or at any item.

    An item's popularity falls with its number to the power `skew`. Every item occurs.
    """
    rng = np.random.default_rng(seed)
    lengths = 2 + rng.geometric(1 / 10.6, int(events / 12.6))
    sessions = np.repeat(np.arange(len(lengths)), lengths)
    activity = rng.gamma(1.2, size=users)
    extra = rng.choice(users, len(lengths) - 5 * users, p=activity / activity.sum())
    owners = np.concatenate([np.repeat(np.arange(users), 5), extra])[sessions]
    begins = rng.random(len(sessions)) < 0.45
    begins[offsets(lengths)[:-1]] = True
    starts = np.flatnonzero(begins)
    popularity = np.cumsum(np.arange(20.0, items + 20) ** -skew)
    draws = np.where(
        rng.random(len(starts)) < 0.4,
        rng.random((users, 30))[owners[starts], rng.integers(30, size=len(starts))],
        rng.random(len(starts)),
    )
    runs = np.cumsum(begins) - 1
    firsts = np.searchsorted(popularity, draws * popularity[-1])
    played = (firsts[runs] + np.arange(len(runs)) - starts[runs]) % items
    # Items that never came up get sessions of their own, at the start of the first users' pasts.
    absent = np.setdiff1d(np.arange(items), played)
    groups = np.minimum(np.arange(len(absent)) // 12, max(len(absent) // 12 - 1, 0))
    sessions = np.concatenate([-1 - groups, sessions])
    return pl.DataFrame(
        {
            "user": np.concatenate([groups % users, owners]),
            "item": np.concatenate([absent, played]),
            "session": sessions,
            "time": 1_400_000_000 + 60 * sessions,
        }
    )
