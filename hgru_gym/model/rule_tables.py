"""What followed, and what preceded, each item in a model's own training sessions."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hgru_gym.data.log import Log

if TYPE_CHECKING:
    from scipy.sparse import csr_array

STEP_WEIGHTS = [1 / steps**2 for steps in range(1, 6)]
_KEPT = 20


class RuleTables(NamedTuple):
    """Each item's strongest rules [items, 20], padded with counts of zero."""

    after_items: Tensor
    after_counts: Tensor
    before_items: Tensor
    before_counts: Tensor

    @classmethod
    def of(cls, log: Log, sessions: np.ndarray) -> "RuleTables":
        # scipy is slow to import, and loading a model does not need it.
        from hgru_gym.model.rules import count_rules, keep_strongest

        rules = count_rules(log, sessions, STEP_WEIGHTS)
        after, before = (_padded(keep_strongest(way, _KEPT)) for way in (rules, rules.T.tocsr()))
        return cls(*after, *before)


def _padded(rules: "csr_array") -> tuple[Tensor, Tensor]:
    listed = np.arange(_KEPT) < np.diff(rules.indptr)[:, None]
    items, counts = np.zeros(listed.shape, np.int32), np.zeros(listed.shape, np.float32)
    items[listed], counts[listed] = rules.indices, rules.data
    return torch.from_numpy(items), torch.from_numpy(counts)
