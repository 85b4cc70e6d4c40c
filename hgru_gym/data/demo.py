"""A seeded synthetic log: lasting tastes, repeats, item-to-item habits and changes of interest."""

import numpy as np
import polars as pl

_DAY = 86_400
_FIRST_DAY = 1_700_000_000


def demo_log(users: int = 400, items: int = 600, topics: int = 20, seed: int = 0) -> pl.DataFrame:
    """Columns `user`, `item` and `time`. Sessions lie a day or more apart."""
    rng = np.random.default_rng(seed)
    by_topic = np.arange(items - items % topics).reshape(topics, -1)
    popularity = 1 / np.arange(3, by_topic.shape[1] + 3)
    popularity = np.cumsum(popularity / popularity.sum())[:-1]
    # What everyone tends to take after an item.
    successors = rng.permuted(by_topic, axis=1).ravel()

    def from_topic(topic: int) -> int:
        return int(by_topic[topic, np.searchsorted(popularity, rng.random())])

    rows = []
    for user in range(users):
        tastes = rng.choice(topics, 3, replace=False)
        habits: dict[int, int] = {}
        history: list[int] = []
        days = np.sort(rng.choice(180, rng.integers(6, 16), replace=False))
        for day in days:
            topic = rng.choice(tastes)
            item = from_topic(topic)
            for step in range(2 + rng.geometric(1 / 9)):
                rows.append((f"user-{user}", f"item-{item}", _FIRST_DAY + day * _DAY + 45 * step))
                history.append(item)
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
                item = following
    return pl.DataFrame(rows, schema=["user", "item", "time"], orient="row")
