"""NumPy over long columns, in blocks, so that temporaries stay in cache and all cores work.

On two cores this saves about a quarter of the time of preparing a large log.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl

BLOCK_ROWS = 1 << 18


def in_threads(function: Callable, values: Iterable) -> list:
    """Return `list(map(function, values))`, computed on as many threads as polars has."""
    with ThreadPoolExecutor(pl.thread_pool_size()) as threads:
        return list(threads.map(function, values))


def by_blocks(compute: Callable[[slice], np.ndarray], rows: int) -> np.ndarray:
    """Return `compute(slice(0, rows))`, for a function that gives one value for each row."""
    column = np.empty(rows, compute(slice(0, 0)).dtype)

    def fill(start: int) -> None:
        block = slice(start, min(start + BLOCK_ROWS, rows))
        column[block] = compute(block)

    in_threads(fill, range(0, rows, BLOCK_ROWS))
    return column


def take(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return `values[indices]`."""
    return by_blocks(lambda block: values.take(indices[block]), len(indices))


def tally(codes: np.ndarray, size: int) -> np.ndarray:
    """Return `np.bincount` without its 64-bit copy of `codes`. A code of -1 is not counted."""
    counts = np.zeros(size + 1, np.int64)
    np.add.at(counts, codes, 1)
    return counts[:-1]


def count_used(counts: np.ndarray) -> int:
    """Return how many of `counts` are not zero, as a plain integer that JSON can hold."""
    return int(np.count_nonzero(counts))
