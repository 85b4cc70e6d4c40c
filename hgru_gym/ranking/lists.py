"""The best few items of each row, in order."""

from typing import TYPE_CHECKING

import numpy as np

from hgru_gym._support.compiled import compiled

if TYPE_CHECKING:
    from scipy.sparse import csr_array


def best_listed(scores: "csr_array", k: int) -> np.ndarray:
    """The `k` best items [rows, k] of those that score above zero, and then -1."""
    return _best_listed(scores.indptr, scores.indices, scores.data.astype(float, copy=False), k)


@compiled(nogil=True)
def _best_listed(bounds: np.ndarray, listed: np.ndarray, values: np.ndarray, k: int) -> np.ndarray:
    items = np.full((len(bounds) - 1, k), -1)
    for row in range(len(items)):
        own, scores = items[row], np.zeros(k)
        for entry in range(bounds[row], bounds[row + 1]):
            if values[entry] >= scores[-1]:
                insert(own, scores, listed[entry], values[entry])
    return items


@compiled(nogil=True, inline="always")
def insert(items: np.ndarray, scores: np.ndarray, item: int, score: float) -> None:
    """Put `item` in its place in a list, if it has one. Of two that tie, the lower comes first."""
    place = len(items)
    while place and (
        score > scores[place - 1] or (score == scores[place - 1] and item < items[place - 1])
    ):
        place -= 1
        if place + 1 < len(items):
            items[place + 1], scores[place + 1] = items[place], scores[place]
    if place < len(items):
        items[place], scores[place] = item, score


@compiled(nogil=True, inline="always")
def reaches(values: np.ndarray, threshold: float) -> bool:
    # This loop has no branch, so it compiles to vector instructions.
    found = False
    for index in range(len(values)):
        found |= values[index] >= threshold
    return found
