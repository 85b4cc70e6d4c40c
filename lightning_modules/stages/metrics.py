"""The metrics as a torchmetrics `Metric`. Its state is a sum, so it adds up across devices."""

import torch
from torch import Tensor
from torchmetrics import Metric

from hgru_gym.evaluation.statistics import METRICS
from hgru_gym.ranking import CUTOFF, gains


class RankMetrics(Metric):
    """Each of `METRICS` as a mean over the targets, and the number of `targets`."""

    full_state_update = False
    counts: Tensor

    def __init__(self) -> None:
        super().__init__()
        # Whole counts of each rank sum exactly, in any order.
        self.add_state("counts", torch.zeros(CUTOFF + 2, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, ranks: Tensor) -> None:
        self.counts.index_add_(0, ranks.clamp(max=CUTOFF + 1), torch.ones_like(ranks))

    def compute(self) -> dict[str, Tensor]:
        ranks, total = torch.arange(CUTOFF + 2, device=self.counts.device), self.counts.sum()
        sums = {name: gains(kind, ranks, k) * self.counts for name, (kind, k) in METRICS.items()}
        return {name: worth.sum() / total for name, worth in sums.items()} | {"targets": total}
