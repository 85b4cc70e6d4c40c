"""The short list of items that an action can reorder."""

from collections.abc import Sequence

import numpy as np

from hgru_gym._support.compiled import compiled
from hgru_gym.signals.evidence import Evidence

CANDIDATES = 96
FROM_MODEL = 32  # more than the cut-off, so that the model's own ranks are among them
_CONTENDERS = 48  # of the model's best, those that may get in with no evidence


def choose(
    chances: np.ndarray, votes: Sequence[tuple[Evidence, np.ndarray]], n_items: int
) -> tuple[np.ndarray, np.ndarray]:
    """The model's best items, and then the best of a mixture of the model and the evidence.

    Args:
        chances: [rows, the model's items] The model's probabilities.
        votes: Each evidence, with the weights [rows, columns] that turn it into probabilities.
        n_items: The log's.

    Returns:
        The items [rows, CANDIDATES], with -1 if there are too few, and their mixed probabilities.
    """
    parts = (tuple(evidence[part] for evidence, _ in votes) for part in range(3))
    return _choose(chances, *parts, tuple(weights for _, weights in votes), n_items)


@compiled(nogil=True, fastmath={"reassoc", "contract"})
def _choose(
    chances: np.ndarray, offsets: tuple, items: tuple, values: tuple, weights: tuple, n_items: int
) -> tuple[np.ndarray, np.ndarray]:
    rows, known = chances.shape
    chosen = np.full((rows, CANDIDATES), -1, np.int32)
    mixed = np.zeros((rows, CANDIDATES), np.float32)
    sums, listed = np.zeros(n_items, np.float32), np.empty(n_items + 1, np.int32)
    best, best_items = np.empty(CANDIDATES, np.float32), np.empty(CANDIDATES, np.int32)
    for row in range(rows):
        best[:], best_items[:], count = -1, -1, 0
        for item in range(known):
            if chances[row, item] > best[0]:
                _replace_least(best, best_items, _CONTENDERS, chances[row, item], item)
        leaders = best_items[np.argsort(-best[:_CONTENDERS])][: min(known, _CONTENDERS)]
        for item in leaders:
            sums[item], listed[count] = max(chances[row, item], 1e-30), item
            count += 1
        for source in range(len(offsets)):
            own_items, own_values, own_weights = items[source], values[source], weights[source][row]
            for entry in range(offsets[source][row], offsets[source][row + 1]):
                item, vote = own_items[entry], np.float32(1e-30)
                for column in range(len(own_weights)):
                    vote += own_values[entry, column] * own_weights[column]
                if sums[item] == 0:
                    sums[item], listed[count] = chances[row, item] if item < known else 0, item
                    count += 1
                sums[item] += vote
        top = min(known, FROM_MODEL)
        best[:], best_items[:] = -1, -1
        for item in listed[top:count]:
            if sums[item] > best[0]:
                _replace_least(best, best_items, CANDIDATES - top, sums[item], item)
        chosen[row, :top], chosen[row, top:] = listed[:top], best_items[: CANDIDATES - top]
        for place, item in enumerate(chosen[row]):
            mixed[row, place] = sums[item] if item >= 0 else 0
        for item in listed[:count]:
            sums[item] = 0
    return chosen, mixed


@compiled(nogil=True)
def _replace_least(heap: np.ndarray, items: np.ndarray, size: int, value: float, item: int) -> None:
    place, child = 0, 1
    while child < size:
        if child + 1 < size and heap[child + 1] < heap[child]:
            child += 1
        if heap[child] >= value:
            break
        heap[place], items[place] = heap[child], items[child]
        place, child = child, 2 * child + 1
    heap[place], items[place] = value, item
