"""Small random logs with all that makes signals hard, and models that know only some items."""

from dataclasses import replace

import numpy as np

from hgru_gym.data.log import Log, Split, offsets
from hgru_gym.models.trace import Trace
from tests.support import log_of, random_model, random_users

_CUTS = [50, 70, 80]


def random_sessions(seed, n_items, forward, overlap=True):
    """Each as (user, split, times, items), by user and start. Many times tie."""
    rng, sessions = np.random.default_rng(seed), []
    for user in range(9):
        starts = np.sort(rng.choice(np.arange(0, 100, 2), rng.integers(1, 8), replace=False))
        liked = rng.integers(n_items, size=4)
        for number, start in enumerate(starts):
            length = rng.choice([1, 2, 4, 9, 18])
            times = start + np.cumsum([0, *rng.integers(3, size=length - 1)])
            split = max(number + 4 - len(starts), 0)
            if forward:
                split = np.searchsorted(_CUTS, start, "right")
                times = times[times < [*_CUTS, np.inf][split]]
            if not overlap:
                times = times[times < [*starts, np.inf][number + 1]]
            habits = rng.choice([*liked, 0, 1], len(times))
            others = rng.integers(n_items, size=len(times))
            items = np.where(rng.random(len(times)) < 0.5, habits, others)
            sessions.append((user, Split(split), times, items))
    return sessions


def timed_log(sessions, n_items, forward):
    users, splits, times, items = zip(*sessions, strict=True)
    log = Log(
        np.concatenate(items).astype(np.int32),
        offsets(np.array(list(map(len, items)))),
        offsets(np.bincount(users)),
        np.array(splits, np.int8),
        np.array([own[0] for own in times], np.float64),
        [f"u{user}" for user in range(users[-1] + 1)],
        [f"i{item}" for item in range(n_items)],
        np.concatenate(times).astype(np.int64) * 10**6,
    )
    return replace(log, event_learners=np.ones(len(log.items), np.int8)) if forward else log


def model_of(known, seed=0, split="environment"):
    model = random_model(log_of(random_users(seed, n_items=known), known), seed)
    model.split = split
    return model


def small_trace(seed=0, n_items=60, known=40, forward=True, split="environment", overlap=True):
    log = timed_log(random_sessions(seed, n_items, forward, overlap), n_items, forward)
    return Trace(model_of(known, seed, split), log)
