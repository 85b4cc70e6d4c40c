"""Metrics of what a method recommends, right or wrong: coverage, novelty and popularity bias."""

import numpy as np

from hgru_gym.data.log import Log
from hgru_gym.models.ranking import CUTOFF

_LENGTHS = (5, 10, CUTOFF)
LIST_METRICS = tuple(
    f"{kind}@{k}" for k in _LENGTHS for kind in ("coverage", "novelty", "popularity_bias")
)


class Exposure:
    """Counts how often each item is recommended. The `training` sessions give its popularity."""

    def __init__(self, log: Log, training: np.ndarray) -> None:
        self._support = log.support(training)
        self._counts = np.zeros((len(_LENGTHS), log.n_items), np.int64)

    def add(self, lists: np.ndarray) -> None:
        """Count the items of `lists` [rows, CUTOFF], best first, in which -1 is an empty place."""
        for counts, k in zip(self._counts, _LENGTHS, strict=True):
            top = lists[:, :k]
            np.add.at(counts, top[top >= 0], 1)

    def figures(self) -> dict[str, float | None]:
        """Return each of `LIST_METRICS`. The two means are None if nothing was recommended."""
        novelty = -np.log2((self._support + 1) / (self._support + 1).sum())
        popularity = self._support / self._support.max(initial=1)
        values: list[float | None] = []
        for counts in self._counts:
            values.append(np.count_nonzero(counts) / len(counts))
            for by_item in (novelty, popularity):
                values.append(float(np.average(by_item, weights=counts)) if counts.any() else None)
        return dict(zip(LIST_METRICS, values, strict=True))
