"""Building and pruning sparse matrices that have a column for each item."""

import numpy as np
from scipy.sparse import csr_array


def keep_top_k(matrix: csr_array, k: int) -> csr_array:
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
        (
            values,
            columns.astype(index, copy=False),
            np.append(0, row_lengths.cumsum()).astype(index),
        ),
        shape=(len(row_lengths), width),
    )
