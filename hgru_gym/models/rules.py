"""The sequential rules that are stored with a model, as tables of a fixed width."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hgru_gym.data.log import Log, ranges

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_MAX_DISTANCE = 5
_RULES_PER_ITEM = 20


class RuleTables(NamedTuple):
    """The items that most often came after and before each item, with their weighted counts.

    An item that comes d steps away in a session counts 1 / d^2, up to five steps. Each table is
    [items, 20], and is padded with counts of zero.
    """

    after_items: Tensor
    after_counts: Tensor
    before_items: Tensor
    before_counts: Tensor

    @classmethod
    def of(cls, log: Log, sessions: np.ndarray) -> "RuleTables":
        """Count the rules in a model's training `sessions`."""
        # SciPy is slow to import, and loading a model does not need it.
        from scipy.sparse import csr_array

        from hgru_gym._support.sparse import keep_top_k

        shape = (log.n_items, log.n_items)
        rules = csr_array(shape)
        lengths = log.session_lengths[sessions]
        for distance in range(1, _MAX_DISTANCE + 1):
            events = ranges(log.session_offsets[sessions], (lengths - distance).clip(min=0))
            pairs = (log.items[events], log.items[events + distance])
            rules += csr_array((np.full(len(events), 1 / distance**2), pairs), shape)
        rules = rules.astype(np.float32)
        after = keep_top_k(rules, _RULES_PER_ITEM)
        before = keep_top_k(rules.T.tocsr(), _RULES_PER_ITEM)
        return cls(*_as_tables(after), *_as_tables(before))


def _as_tables(rules: "csr_array") -> tuple[Tensor, Tensor]:
    filled = np.arange(_RULES_PER_ITEM) < np.diff(rules.indptr)[:, None]
    items = np.zeros_like(filled, np.int32)
    counts = np.zeros_like(filled, np.float32)
    items[filled] = rules.indices
    counts[filled] = rules.data
    return torch.from_numpy(items), torch.from_numpy(counts)
