"""A seeded synthetic log for the demo and the tests.

Its users have lasting tastes, repeats, item-to-item habits and changes of interest. Some items tend
to end a session, and new items, trends and users appear as time goes on.
"""

import numpy as np
import polars as pl

_HOUR, _DAY, _DAYS = 3600, 86_400, 180
_FIRST_DAY = 1_700_000_000
_HOURS = (12, 21, 23)  # after a day's start: its first, its busiest and its last
_NEWCOMERS = 1 / 3  # of the users, who join on some later day
_TREND_SHARE, _TREND_FADE = 0.2, 0.35  # of the events; of a trend's events, in each day
_EXIT_STRIDE, _EXIT_PROBABILITY = 8, 0.5  # every eighth item may end a session


def demo_log(
    users: int = 400, items: int = 600, topics: int = 20, seed: int = 0, timeless: bool = False
) -> pl.DataFrame:
    """Return a log of `user`, `item` and `time`, with at most one session a day for each user.

    Each day starts a trend, on two days in three for a new item beyond the first `items`. A
    `timeless` log has no trend, new item, newcomer or exit item, and a day's sessions all
    start together.
    """
    rng, clock = np.random.default_rng(seed), np.random.default_rng([seed, 1])
    by_topic = np.arange(items - items % topics).reshape(topics, -1)
    popularity = 1 / np.arange(3, by_topic.shape[1] + 3)
    popularity = np.cumsum(popularity / popularity.sum())[:-1]
    # What everyone tends to take after an item.
    successors = rng.permuted(by_topic, axis=1).ravel()
    successors = np.append(successors, clock.choice(successors, _DAYS))
    trends = clock.integers(by_topic.size, size=_DAYS)
    new = np.arange(_DAYS) % 3 > 0
    trends[new] = by_topic.size + np.arange(new.sum())

    def from_topic(topic: int) -> int:
        return int(by_topic[topic, np.searchsorted(popularity, rng.random())])

    def or_trend(item: int, day: int) -> int:
        if timeless or clock.random() >= _TREND_SHARE:
            return item
        return int(trends[max(0, day + 1 - clock.geometric(_TREND_FADE))])

    rows = []
    for user in range(users):
        tastes = rng.choice(topics, 3, replace=False)
        habits: dict[int, int] = {}
        history: list[int] = []
        days = np.sort(rng.choice(_DAYS, rng.integers(6, 16), replace=False))
        if not timeless and user >= (1 - _NEWCOMERS) * users:
            days = days[: len(days) // 2] // 2
            days = np.unique(days - days[0] + clock.integers(_DAYS))
        for day in days[days < _DAYS]:
            start = _FIRST_DAY + day * _DAY
            start += 0 if timeless else int(_HOUR * clock.triangular(*_HOURS))
            topic = rng.choice(tastes)
            item = or_trend(from_topic(topic), day)
            for step in range(2 + rng.geometric(1 / 9 if timeless else 1 / 25)):
                rows.append((f"user-{user}", f"item-{item}", start + 45 * step))
                history.append(item)
                if (
                    step
                    and not (timeless or item % _EXIT_STRIDE)
                    and clock.random() < _EXIT_PROBABILITY
                ):
                    break
                if step >= 4 and rng.random() < 0.1:
                    topic = rng.choice(tastes)
                draw = rng.random()
                if draw < 0.3 and item in habits:
                    following = habits[item]
                elif 0.3 <= draw < 0.5:
                    following = int(successors[item])
                elif 0.5 <= draw < 0.65:
                    following = history[rng.integers(len(history))]
                else:
                    following = from_topic(topic)
                habits.setdefault(item, following)
                item = or_trend(following, day)
    return pl.DataFrame(rows, schema=["user", "item", "time"], orient="row")
