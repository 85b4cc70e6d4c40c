"""The ranking metrics as a torchmetrics `Metric`, whose state adds up across devices."""

import torch
from torch import Tensor
from torchmetrics import Metric

from hgru_gym.evaluation.statistics import METRICS
from hgru_gym.models.ranking import CUTOFF, gains

# The validation metrics that can choose the best epoch of a stage.
CHOICE_METRIC = "valid/mrr@20"
REWARD_METRIC = "valid/reward"


class RankMetrics(Metric):
    """Computes the mean of each of `METRICS` over the targets, and the number of `targets`."""

    full_state_update = False
    counts: Tensor

    def __init__(self) -> None:
        super().__init__()
        # Whole counts of each rank sum exactly, in any order.
        self.add_state("counts", torch.zeros(CUTOFF + 2, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, ranks: Tensor) -> None:
        self.counts.index_add_(0, ranks.clamp(max=CUTOFF + 1), torch.ones_like(ranks))

    def compute(self) -> dict[str, Tensor]:
        ranks = torch.arange(CUTOFF + 2, device=self.counts.device)
        total = self.counts.sum()
        sums = {name: gains(kind, ranks, k) * self.counts for name, (kind, k) in METRICS.items()}
        return {name: values.sum() / total for name, values in sums.items()} | {"targets": total}
