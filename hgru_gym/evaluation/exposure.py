"""What a method recommends, right or wrong: coverage, novelty and popularity bias."""

import numpy as np

from hgru_gym.data.log import Log
from hgru_gym.ranking import CUTOFF

_LENGTHS = (5, 10, CUTOFF)
LIST_METRICS = tuple(
    f"{kind}@{k}" for k in _LENGTHS for kind in ("coverage", "novelty", "popularity_bias")
)


class Exposure:
    """How often each item of `log` stood in the first few places of a list. `training` are the
    sessions that say how popular it is."""

    def __init__(self, log: Log, training: np.ndarray) -> None:
        self._support = log.support(training)
        self._counts = np.zeros((len(_LENGTHS), log.n_items), np.int64)

    def add(self, lists: np.ndarray) -> None:
        """Count `lists` [rows, CUTOFF] of items, best first, in which -1 is an empty place."""
        for counts, k in zip(self._counts, _LENGTHS, strict=True):
            np.add.at(counts, lists[:, :k][lists[:, :k] >= 0], 1)

    def figures(self) -> dict[str, float | None]:
        """Each of `LIST_METRICS`. The two means are null if nothing was recommended."""
        support, values = self._support, list[float | None]()
        bits = -np.log2((support + 1) / (support + 1).sum())
        for counts in self._counts:
            values.append(np.count_nonzero(counts) / len(counts))
            for worth in (bits, support / support.max(initial=1)):
                values.append(float(np.average(worth, weights=counts)) if counts.any() else None)
        return dict(zip(LIST_METRICS, values, strict=True))
