"""Sequential rules: how often one item follows another within a session."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array, vstack

from hgru_gym.data.log import Log, chunks, offsets, ranges

_CHUNK_ENTRIES = 1 << 22


def count_rules(log: Log, sessions: np.ndarray, weights: Sequence[float]) -> csr_array:
    """[items, items] float32: entry (i, j) adds `weights[d - 1]` whenever j is d steps after i."""
    lengths = log.session_lengths[sessions]
    items = log.items[log.events(sessions)]
    following = np.repeat(offsets(lengths)[1:], lengths) - np.arange(len(items)) - 1
    # Grouped by first item, each block of rows is summed once and never merged with another.
    by_item = np.argsort(items, kind="stable")
    support = np.bincount(items, minlength=log.n_items)
    item_offsets = offsets(support)
    step_weights = np.asarray(weights, np.float64)
    blocks = []
    for rows in chunks(support * len(weights), _CHUNK_ENTRIES):
        events = by_item[item_offsets[rows.start] : item_offsets[rows.stop]]
        blocks.append(
            sum_successors(
                items, events, following[events], support[rows], step_weights, log.n_items
            )
        )
    return vstack(blocks, format="csr")


def sum_successors(
    items: np.ndarray,
    events: np.ndarray,
    following: np.ndarray,
    row_lengths: np.ndarray,
    weights: np.ndarray,
    n_items: int,
) -> csr_array:
    """[rows, items] float32: what came after each row's `events`, weighted by step.

    `events` index `items`, and each has `following` more events in its session.
    """
    reach = np.minimum(following, len(weights))
    skipped = ranges(np.zeros_like(reach), reach)
    successors = items[np.repeat(events + 1, reach) + skipped]
    pairs = np.diff(offsets(reach)[offsets(row_lengths)])
    matrix = from_rows(weights[skipped], successors, pairs, n_items)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix.astype(np.float32)


def keep_strongest(matrix: csr_array, k: int) -> csr_array:
    """The `k` largest stored entries of each row. Ties go to the lower item."""
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    listed = np.diff(matrix.indptr)
    keep = np.ones(matrix.nnz, bool)
    for row in np.flatnonzero(listed > k):
        entries = slice(matrix.indptr[row], matrix.indptr[row + 1])
        values = matrix.data[entries]
        weakest = np.partition(values, -k)[-k] if k else np.inf
        stronger = values > weakest
        stronger[np.flatnonzero(values == weakest)[: k - np.count_nonzero(stronger)]] = True
        keep[entries] = stronger
    kept = np.minimum(listed, k)
    return from_rows(matrix.data[keep], matrix.indices[keep], kept, matrix.shape[1])


def from_rows(
    values: np.ndarray, columns: np.ndarray, row_lengths: np.ndarray, width: int
) -> csr_array:
    """A matrix of entries that are listed row after row. Duplicates are left as they are."""
    # SciPy keeps 32-bit indices, at half the memory, only if it is given nothing wider.
    index = np.int32 if max(len(values), width) < 2**31 else np.int64
    return csr_array(
        (values, columns.astype(index, copy=False), offsets(row_lengths).astype(index)),
        shape=(len(row_lengths), width),
    )
