"""torchmetrics `Metric`s over ranks. Their states are sums, so they add up across devices."""

import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from hgru_gym.errors import require
from hgru_gym.evaluation.statistics import METRICS
from hgru_gym.ranking import CUTOFF, gains


class RankMetric(Metric):
    """The mean over targets of what a rank is worth, up to rank `k`."""

    higher_is_better = True
    full_state_update = False
    kind: str
    counts: Tensor

    def __init__(self, k: int) -> None:
        super().__init__()
        require(1 <= k <= CUTOFF, f"Ranks stop at {CUTOFF}: choose k from 1 to {CUTOFF}.")
        self.k = k
        # Whole counts of each rank sum exactly, in any order.
        self.add_state("counts", torch.zeros(k + 2, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, ranks: Tensor) -> None:
        self.counts.index_add_(0, ranks.clamp(max=self.k + 1), torch.ones_like(ranks))

    def compute(self) -> Tensor:
        ranks = torch.arange(self.k + 2, device=self.counts.device)
        return (gains(self.kind, ranks, self.k) * self.counts).sum() / self.counts.sum()


class Recall(RankMetric):
    kind = "recall"


class MeanReciprocalRank(RankMetric):
    kind = "mrr"


class TargetCount(RankMetric):
    def compute(self) -> Tensor:
        return self.counts.sum()


def rank_metrics() -> MetricCollection:
    kinds = {"recall": Recall, "mrr": MeanReciprocalRank}
    metrics = {name: kinds[kind](k) for name, (kind, k) in METRICS.items()}
    return MetricCollection({**metrics, "targets": TargetCount(1)}, compute_groups=False)
