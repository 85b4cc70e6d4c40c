"""Sequential rules: how often one item follows another within a session."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array, vstack

from hgru_gym.data.log import Log, chunks, offsets, ranges

_CHUNK_ENTRIES = 1 << 22


def count_rules(log: Log, sessions: np.ndarray, weights: Sequence[float]) -> csr_array:
    """Return the weighted successor counts [items, items] of `sessions`, in float32.

    Entry (i, j) gains `weights[d - 1]` whenever item j comes d steps after item i.
    """
    lengths = log.session_lengths[sessions]
    items = log.items[log.events(sessions)]
    following = -ranges(1 - lengths, lengths)
    # Grouped by first item, each block of rows is summed once and never merged with another.
    by_item = items.argsort(kind="stable")
    support = np.bincount(items, minlength=log.n_items)
    item_offsets = offsets(support)
    blocks = []
    for rows in chunks(support * len(weights), _CHUNK_ENTRIES):
        events = by_item[item_offsets[rows.start] : item_offsets[rows.stop]]
        blocks.append(
            sum_successors(items, events, following[events], support[rows], weights, log.n_items)
        )
    return vstack(blocks, format="csr")


def sum_successors(
    items: np.ndarray,
    events: np.ndarray,
    following: np.ndarray,
    row_lengths: np.ndarray,
    weights: Sequence[float] | np.ndarray,
    n_items: int,
) -> csr_array:
    """Return [rows, items] in float32: what came after each row's events, weighted by distance.

    `events` index `items`, and list `row_lengths` events for one row after another. Each event has
    `following` more events in its session.
    """
    reach = following.clip(max=len(weights))
    skipped = ranges(np.zeros_like(reach), reach)
    successors = items[events.repeat(reach) + 1 + skipped]
    pairs = np.diff(offsets(reach)[offsets(row_lengths)])
    matrix = from_rows(np.asarray(weights, np.float64)[skipped], successors, pairs, n_items)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix.astype(np.float32)


def keep_strongest(matrix: csr_array, k: int) -> csr_array:
    """Return `matrix` with the `k` largest entries of each row. Ties go to the lower item."""
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    row_lengths = np.diff(matrix.indptr)
    keep = np.ones(matrix.nnz, bool)
    for row in np.flatnonzero(row_lengths > k):
        entries = slice(*matrix.indptr[row : row + 2])
        values = matrix.data[entries]
        weakest = np.partition(values, -k)[-k] if k else np.inf
        stronger = values > weakest
        stronger[np.flatnonzero(values == weakest)[: k - np.count_nonzero(stronger)]] = True
        keep[entries] = stronger
    kept = row_lengths.clip(max=k)
    return from_rows(matrix.data[keep], matrix.indices[keep], kept, matrix.shape[1])


def from_rows(
    values: np.ndarray, columns: np.ndarray, row_lengths: np.ndarray, width: int
) -> csr_array:
    """Return a sparse matrix of entries that are listed row after row. Duplicates are kept."""
    # SciPy keeps 32-bit indices, at half the memory, only if it is given nothing wider.
    index = np.int32 if max(len(values), width) < 2**31 else np.int64
    return csr_array(
        (values, columns.astype(index, copy=False), offsets(row_lengths).astype(index)),
        shape=(len(row_lengths), width),
    )
