"""Means over targets, and comparisons paired by user.

Ranks are [targets], or [seeds, targets]: each target is then averaged over the seeds first.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch

from hgru_gym.evaluation.targets import Targets
from hgru_gym.ranking import CUTOFF, gains

METRICS = {f"{kind}@{k}": (kind, k) for k in (5, CUTOFF) for kind in ("recall", "mrr")}
HEADLINE = ("recall@5", "mrr@5")
_RESAMPLES = 2000
_MIN_USERS = 10  # with fewer, a bootstrap interval is far too narrow


def target_values(ranks: np.ndarray) -> np.ndarray:
    """What each target adds to each metric [targets, metrics]."""
    possible = torch.from_numpy(np.arange(CUTOFF + 2))
    worth = np.stack([gains(kind, possible, k).numpy() for kind, k in METRICS.values()], 1)
    return worth.astype(np.float64)[np.minimum(np.atleast_2d(ranks), CUTOFF + 1)].mean(0)


def means(values: np.ndarray) -> dict[str, Any]:
    """Each metric, null if there is no target, and the number of targets."""
    figures = values.mean(0).tolist() if len(values) else [None] * len(METRICS)
    return {**dict(zip(METRICS, figures, strict=True)), "targets": len(values)}


def summarise(ranks: np.ndarray, targets: Targets) -> dict[str, dict[str, Any]]:
    values = target_values(ranks)
    return {name: means(values[chosen]) for name, chosen in targets.subsets().items()}


def compare(ranks: np.ndarray, base_ranks: np.ndarray, targets: Targets) -> dict[str, Any]:
    """By subset and metric, how far `ranks` are ahead of `base_ranks`. Empty subsets are absent."""
    values, base = target_values(ranks), target_values(base_ranks)
    return {
        name: paired(values[chosen], base[chosen], targets.users[chosen])
        for name, chosen in targets.subsets().items()
        if chosen.any()
    }


def paired(values: np.ndarray, base: np.ndarray, users: np.ndarray) -> dict[str, dict[str, Any]]:
    """For each metric: the mean `gain` over targets, its 95% interval `low` to `high` from a
    bootstrap of users, the `relative` gain, and Wilcoxon's `p` over the users' mean gains."""
    from scipy.stats import wilcoxon  # slow to import, and an env never needs it

    _, owners, counts = np.unique(users, return_inverse=True, return_counts=True)
    sums = np.stack([np.bincount(owners, column) for column in (values - base).T], 1)
    intervals = [[None, None]] * len(METRICS)
    if len(counts) >= _MIN_USERS:
        intervals = np.quantile(_bootstrap(sums, counts), [0.025, 0.975], axis=0).T.tolist()
    results = {}
    for column, name in enumerate(METRICS):
        gain, base_mean = sums[:, column].sum() / len(values), base[:, column].mean()
        # Rounding makes gains that cancel count as zero, and equal gains as ties.
        user_gains = (sums[:, column] / counts).round(12)
        results[name] = {
            "gain": float(gain),
            "low": intervals[column][0],
            "high": intervals[column][1],
            "relative": float(gain / base_mean) if base_mean else None,
            "p": float(wilcoxon(user_gains, method="approx").pvalue) if user_gains.any() else 1.0,
            "users": len(counts),
        }
    return results


def verdict(comparison: dict[str, Any]) -> str:
    """`helped` if both headline intervals are above zero, `hurt` if one is below, or `unclear`."""
    headline = [comparison["all"][name] for name in HEADLINE]
    if headline[0]["low"] is None:
        return "unclear"
    if any(figure["high"] < 0 for figure in headline):
        return "hurt"
    return "helped" if all(figure["low"] > 0 for figure in headline) else "unclear"


def _bootstrap(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The mean gain per target [resamples, metrics] when users are drawn with replacement."""
    columns = np.column_stack([sums, counts])
    totals = np.concatenate([part @ columns for part in np.split(_resamples(len(counts)), 50)])
    return totals[:, :-1] / totals[:, -1:]


@lru_cache(maxsize=4)
def _resamples(users: int) -> np.ndarray:
    """How often each user is drawn [resamples, users]. Comparisons of one subset share this."""
    rng = np.random.default_rng(0)
    draws = (rng.integers(users, size=users) for _ in range(_RESAMPLES))
    return np.stack([np.bincount(drawn, minlength=users).astype(np.uint8) for drawn in draws])
