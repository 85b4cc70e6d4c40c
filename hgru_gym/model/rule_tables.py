"""The sequential rules that are stored with a model, as tables of a fixed width."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hgru_gym.data.log import Log

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_STEP_WEIGHTS = (1, 1 / 4, 1 / 9, 1 / 16, 1 / 25)
_RULES_PER_ITEM = 20


class RuleTables(NamedTuple):
    """The items that most often came after and before each item, with their weighted counts.

    Each table is [items, 20], and is padded with counts of zero.
    """

    after_items: Tensor
    after_counts: Tensor
    before_items: Tensor
    before_counts: Tensor

    @classmethod
    def of(cls, log: Log, sessions: np.ndarray) -> "RuleTables":
        """Count the rules in a model's training `sessions`."""
        # SciPy is slow to import, and loading a model does not need it.
        from hgru_gym.model.rules import count_rules, keep_strongest

        rules = count_rules(log, sessions, _STEP_WEIGHTS)
        after = keep_strongest(rules, _RULES_PER_ITEM)
        before = keep_strongest(rules.T.tocsr(), _RULES_PER_ITEM)
        return cls(*_as_tables(after), *_as_tables(before))


def _as_tables(rules: "csr_array") -> tuple[Tensor, Tensor]:
    filled = np.arange(_RULES_PER_ITEM) < np.diff(rules.indptr)[:, None]
    items = np.zeros_like(filled, np.int32)
    counts = np.zeros_like(filled, np.float32)
    items[filled] = rules.indices
    counts[filled] = rules.data
    return torch.from_numpy(items), torch.from_numpy(counts)
