"""NumPy over long columns, in blocks: temporaries stay in cache, and every core has some."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl

BLOCK_ROWS = 1 << 18


def by_blocks(compute: Callable[[slice], np.ndarray], rows: int) -> np.ndarray:
    """`compute(slice(0, rows))`, for a function that gives one value for each row."""
    column = np.empty(rows, compute(slice(0, 0)).dtype)

    def fill(start: int) -> None:
        block = slice(start, min(start + BLOCK_ROWS, rows))
        column[block] = compute(block)

    with ThreadPoolExecutor(pl.thread_pool_size()) as threads:
        list(threads.map(fill, range(0, rows, BLOCK_ROWS)))
    return column


def take(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    return by_blocks(lambda block: values.take(indices[block]), len(indices))


def tally(codes: np.ndarray, size: int) -> np.ndarray:
    """`np.bincount`, without its 64-bit copy of `codes`."""
    counts = np.zeros(size, np.int64)
    np.add.at(counts, codes, 1)
    return counts
