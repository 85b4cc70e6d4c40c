"""Item-item collaborative filtering, with a session in the place of a user."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array, vstack

from hgru_gym.baselines.base import SparseBaseline
from hgru_gym.baselines.history import LONGEST_CONTEXT, Context
from hgru_gym.data.log import Log, chunks, ranges
from hgru_gym.model.rules import from_rows, keep_strongest

_CHUNK_PAIRS = 1 << 23


@dataclass(frozen=True)
class CosineSettings:
    neighbours: int = 100  # kept per item
    shrinkage: float = 20.0  # added to the denominator, against rare items' chance meetings


class ItemKNN(SparseBaseline):
    """Item j scores the sum of `weights[i, j]` over the items i of the context."""

    def __init__(self, log: Log, weights: csr_array, context: Context) -> None:
        super().__init__(log)
        self._weights, self._context = weights, context

    def scores(self, targets: np.ndarray) -> csr_array:
        return self._context.rows(self.log, targets) @ self._weights


def baskets(log: Log, sessions: np.ndarray) -> csr_array:
    """[baskets, items], 0 or 1. A long session is cut into several, as pairs cost its square."""
    lengths = log.session_lengths[sessions]
    pieces = -(-lengths // LONGEST_CONTEXT)
    left = np.repeat(lengths, pieces) - LONGEST_CONTEXT * ranges(np.zeros_like(pieces), pieces)
    items = log.items[log.events(sessions)]
    sizes = np.minimum(left, LONGEST_CONTEXT)
    matrix = from_rows(np.ones(len(items), np.float32), items, sizes, log.n_items)
    matrix.sum_duplicates()
    return matrix.sign()


def cosine_weights(log: Log, sessions: np.ndarray, settings: CosineSettings) -> csr_array:
    """[items, items]: the cosine between each item's baskets and its nearest other items'."""
    by_basket = baskets(log, sessions)
    by_item = by_basket.T.tocsr()
    norms = np.sqrt(np.diff(by_item.indptr), dtype=np.float32)
    pairs = np.minimum(by_item @ np.diff(by_basket.indptr), log.n_items).astype(np.int64)
    blocks = []
    for rows in chunks(pairs, _CHUNK_PAIRS):
        block = by_item[rows] @ by_basket
        items = np.repeat(np.arange(rows.start, rows.stop), np.diff(block.indptr))
        block.data /= norms[items] * norms[block.indices] + settings.shrinkage
        block.data[items == block.indices] = 0
        block.eliminate_zeros()
        blocks.append(keep_strongest(block, settings.neighbours))
    return vstack(blocks, format="csr")
