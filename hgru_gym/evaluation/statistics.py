"""Means over targets, and comparisons paired by user.

Ranks are [targets], or [seeds, targets]: a figure is then the mean over the seeds.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array

from hgru_gym.evaluation.inference import MIN_USERS, interval, signed_rank_p
from hgru_gym.evaluation.targets import Targets
from hgru_gym.ranking import CUTOFF, DEPTH, gains

RANK_METRICS = {
    f"{kind}@{k}": (kind, k)
    for k in (5, 10, CUTOFF, 50, DEPTH)
    for kind in ("recall", "mrr", "ndcg")
}
HEADLINE = ("recall@5", "mrr@5")
# Those that training, the slices and the tracker give too.
METRICS = {name: RANK_METRICS[name] for name in (*HEADLINE, f"recall@{CUTOFF}", f"mrr@{CUTOFF}")}
# A rank beyond `CUTOFF` that was not told further. No deeper figure can count it.
UNTOLD = DEPTH + 2
_RANKS = UNTOLD + 1
# What a target of each rank adds to each metric [ranks, metrics].
_WORTH = np.stack(
    [gains(kind, torch.arange(_RANKS), k).double().numpy() for kind, k in RANK_METRICS.values()], 1
)
_WORTH[UNTOLD, [k > CUTOFF for _, k in RANK_METRICS.values()]] = np.nan


def means(ranks: np.ndarray, metrics: Collection[str] = METRICS) -> dict[str, float | None]:
    """Each metric, or null if there is no target or the ranks are not told as deep."""
    found = dict(zip(RANK_METRICS, _means(ranks).tolist(), strict=True))
    return {name: None if math.isnan(found[name]) else found[name] for name in metrics}


def summarise(ranks: np.ndarray, targets: Targets) -> dict[str, dict[str, Any]]:
    ranks = _capped(ranks)
    return {
        name: {**means(ranks.compress(chosen, -1), RANK_METRICS), "targets": int(chosen.sum())}
        for name, chosen in targets.subsets.items()
    }


def compare(ranks: np.ndarray, base_ranks: np.ndarray, targets: Targets) -> dict[str, Any]:
    """By subset and metric, how far `ranks` are ahead of `base_ranks`. Empty subsets are absent."""
    ranks, base = _capped(ranks), _capped(base_ranks)
    return {
        name: paired(ranks.compress(chosen, -1), base.compress(chosen, -1), targets.users[chosen])
        for name, chosen in targets.subsets.items()
        if chosen.any()
    }


def paired(
    ranks: np.ndarray, base: np.ndarray, users: np.ndarray, metrics: Collection[str] = RANK_METRICS
) -> dict[str, dict[str, Any]]:
    """For each metric that both tell: the mean `gain` over targets, its 95% interval `low` to
    `high`, the `relative` gain, and Wilcoxon's `p` over the users' mean gains."""
    counts = np.bincount(users)
    owners, counts = (np.cumsum(counts > 0) - 1)[users], counts[counts > 0]
    own_sums, own_means = _totals(ranks, owners, len(counts))
    base_sums, base_means = _totals(base, owners, len(counts))
    sums = own_sums - base_sums
    # Seeds are paired if both sides have them all. Otherwise each side varies by itself.
    seeds = (
        [own_means - base_means] if len(own_means) == len(base_means) else [own_means, base_means]
    )
    lows = highs = [None] * len(RANK_METRICS)
    if len(counts) >= MIN_USERS:
        lows, highs = interval(sums, counts, seeds).tolist()
    results = {}
    for column, name in enumerate(RANK_METRICS):
        if name not in metrics or np.isnan(sums[:, column].sum()):
            continue
        gain, base_mean = sums[:, column].sum() / len(users), base_means[:, column].mean()
        results[name] = {
            "gain": float(gain),
            "low": lows[column],
            "high": highs[column],
            "relative": float(gain / base_mean) if base_mean else None,
            "p": signed_rank_p(sums[:, column] / counts),
            "users": len(counts),
        }
    return results


def side(gain: Mapping[str, Any]) -> str:
    """Whether an interval lies `above` zero, `below` it, or is `level` with it."""
    if gain["low"] is not None and gain["low"] > 0:
        return "above"
    return "below" if gain["high"] is not None and gain["high"] < 0 else "level"


def verdict(comparison: dict[str, Any]) -> str:
    """`helped` if both headline intervals are above zero, `hurt` if one is below, or `unclear`."""
    sides = {side(comparison["all"][name]) for name in HEADLINE}
    if "below" in sides:
        return "hurt"
    return "helped" if sides == {"above"} else "unclear"


def _capped(ranks: np.ndarray) -> np.ndarray:
    ranks = np.atleast_2d(ranks)
    return np.where(ranks > UNTOLD, DEPTH + 1, ranks).astype(np.uint8)


def _means(ranks: np.ndarray) -> np.ndarray:
    if not ranks.size:
        return np.full(len(RANK_METRICS), np.nan)
    shares = np.bincount(_capped(ranks).ravel(), minlength=_RANKS) / ranks.size
    return (shares[:, None] * _WORTH)[shares > 0].sum(0)


def _totals(ranks: np.ndarray, owners: np.ndarray, users: int) -> tuple[np.ndarray, np.ndarray]:
    """Each user's sums [users, metrics] in the mean seed, and the means [seeds, metrics]."""
    ranks = _capped(ranks)
    places = np.tile(owners, len(ranks)), ranks.ravel()
    tallies = csr_array((np.ones(ranks.size), places), (users, _RANKS))
    return tallies @ _WORTH / len(ranks), np.array(list(map(_means, ranks)))
