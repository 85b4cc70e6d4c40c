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
    reach = np.minimum(following, len(weights)).astype(np.int32)
    # Grouped by first item, each block of rows is summed once and never merged with another.
    by_item = np.argsort(items, kind="stable")
    item_offsets = offsets(np.bincount(items, minlength=log.n_items))
    pairs = np.bincount(items, reach, log.n_items).astype(np.int64)
    step_weights = np.asarray(weights, np.float64)
    blocks = []
    for rows in chunks(pairs, _CHUNK_ENTRIES):
        events = by_item[item_offsets[rows.start] : item_offsets[rows.stop]]
        skipped = ranges(np.zeros_like(events), reach[events])
        successors = items[np.repeat(events + 1, reach[events]) + skipped]
        block = csr_array(
            (step_weights[skipped], successors, _narrow(offsets(pairs[rows]))),
            shape=(rows.stop - rows.start, log.n_items),
        )
        block.sum_duplicates()
        block.eliminate_zeros()
        blocks.append(block.astype(np.float32))
    return vstack(blocks, format="csr")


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
    return csr_array(
        (matrix.data[keep], matrix.indices[keep], _narrow(offsets(np.minimum(listed, k)))),
        shape=matrix.shape,
    )


def _narrow(row_offsets: np.ndarray) -> np.ndarray:
    # SciPy widens every column index to 64 bits unless the offsets have 32 too.
    return row_offsets.astype(np.int32) if row_offsets[-1] < 2**31 else row_offsets
