"""The negatives that all targets of a step share."""

import numpy as np

from hgru_gym.model.settings import ModelSettings


class NegativeSampler:
    """Draws by support to the power alpha, and may add the step's own targets."""

    def __init__(self, support: np.ndarray, settings: ModelSettings) -> None:
        # An item that these sessions lack counts as seen once, so that it is pushed down too.
        support = np.maximum(support, 1)
        weights = support**settings.negative_alpha
        self._cumulative = np.cumsum(weights) / weights.sum()
        self._expected = weights / weights.sum() * settings.negatives
        self._shares = support / support.sum()
        self._size, self._in_batch = settings.negatives, settings.in_batch_negatives

    def draw(
        self, targets: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The distinct negatives in order, how often each came up, and how often on average."""
        # Sorted draws walk the table once, which matters when it outgrows the cache.
        drawn = np.searchsorted(self._cumulative[:-1], np.sort(rng.random(self._size)))
        if self._in_batch:
            drawn = np.concatenate([drawn, targets])
        items, counts = np.unique(drawn, return_counts=True)
        expected = self._expected[items] + self._in_batch * len(targets) * self._shares[items]
        return items, counts.astype(np.float32), expected.astype(np.float32)


def distinct_rows(negatives: np.ndarray, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted, distinct `negatives` and then the other `items`; and where each item is."""
    indices = np.searchsorted(negatives, items)
    other = np.append(negatives, -1)[indices] != items
    others, inverse = np.unique(items[other], return_inverse=True)
    indices[other] = len(negatives) + inverse
    return np.concatenate([negatives, others]), indices
