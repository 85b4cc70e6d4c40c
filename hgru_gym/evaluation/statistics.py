"""Ranking metrics, and paired comparisons whose intervals are clustered by user.

Ranks have the shape [targets] or [seeds, targets]. With seeds, a figure is the mean over them.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from scipy.linalg import hadamard
from scipy.sparse import csr_array
from scipy.special import stdtrit
from scipy.stats import wilcoxon

from hgru_gym.evaluation.targets import Targets
from hgru_gym.models.ranking import CUTOFF, DEPTH, gains

Gain = dict[str, Any]  # one method's lead over another, as `paired` and `paired_gain` give it
RANK_METRICS = {
    f"{kind}@{k}": (kind, k)
    for k in (5, 10, CUTOFF, 50, DEPTH)
    for kind in ("recall", "mrr", "ndcg")
}
HEADLINE = ("recall@5", "mrr@5")
# The metrics that training, the slices and the tracker report too.
METRICS = {name: RANK_METRICS[name] for name in (*HEADLINE, f"recall@{CUTOFF}", f"mrr@{CUTOFF}")}
# Stands for a rank that was stored only as "beyond `CUTOFF`". Deeper metrics are then unknown.
TRUNCATED = DEPTH + 2
_N_RANKS = TRUNCATED + 1
# [ranks, metrics] What a target of each rank adds to each metric.
_METRIC_TABLE = np.stack(
    [gains(kind, torch.arange(_N_RANKS), k).numpy() for kind, k in RANK_METRICS.values()],
    axis=1,
    dtype=float,
)
_METRIC_TABLE[TRUNCATED, [k > CUTOFF for _, k in RANK_METRICS.values()]] = np.nan

_MIN_USERS = 10  # with fewer, there is no interval
_TAIL = 0.025
_SIGNS = hadamard(64, float)
_N_HALVES = _SIGNS.size
# The users' codes. Those of one bit come first, so that a few users are halved in every way.
_CODES = np.random.default_rng(0).permutation(np.arange(1, _N_HALVES))
_CODES = _CODES[np.argsort(np.bitwise_count(_CODES) > 1, kind="stable")]
_MAX_EXACT_USERS = 50  # with more changed users, Wilcoxon's statistic is close to normal


def means(ranks: np.ndarray, metrics: Collection[str] = METRICS) -> dict[str, float | None]:
    """Return each metric's mean, or None if there is no target or the ranks are truncated."""
    if not ranks.size:
        return dict.fromkeys(metrics)
    shares = np.bincount(_clipped(ranks).ravel(), minlength=_N_RANKS) / ranks.size
    values = shares[shares > 0] @ _METRIC_TABLE[shares > 0]
    found = dict(zip(RANK_METRICS, values.tolist(), strict=True))
    return {name: None if math.isnan(found[name]) else found[name] for name in metrics}


def summarise(ranks: np.ndarray, targets: Targets) -> dict[str, dict[str, Any]]:
    """Return every metric and the number of targets, for each subset of `targets`."""
    return {
        name: means(ranks[..., mask], RANK_METRICS) | {"targets": int(mask.sum())}
        for name, mask in targets.subsets.items()
    }


def compare(ranks: np.ndarray, reference: np.ndarray, targets: Targets) -> dict[str, Any]:
    """Return the result of `paired` for each subset of `targets` that is not empty."""
    return {
        name: paired(ranks[..., mask], reference[..., mask], targets.users[mask])
        for name, mask in targets.subsets.items()
        if mask.any()
    }


def paired(
    ranks: np.ndarray,
    reference: np.ndarray,
    users: np.ndarray,
    metrics: Collection[str] = RANK_METRICS,
) -> dict[str, Gain]:
    """Return each metric's gain over the `reference` ranks, with its interval and p-value.

    A metric gets the `gain`, `low`, `high` and `relative` of `paired_gain`, Wilcoxon's `p` over
    the users' mean gains, and the number of `users`. One that truncated ranks hide is left out.
    """
    _, users, counts = np.unique(users, return_inverse=True, return_counts=True)
    own = _metric_sums(ranks, users)
    other = _metric_sums(reference, users)
    results = {}
    for name, own_sums, other_sums in zip(RANK_METRICS, own, other, strict=True):
        differences = own_sums.mean(0) - other_sums.mean(0)
        if name in metrics and not np.isnan(differences).any():
            results[name] = _clustered_gain(own_sums, other_sums, counts) | {
                "p": signed_rank_p(differences / counts),
                "users": len(counts),
            }
    return results


def paired_gain(values: np.ndarray, reference: np.ndarray, users: np.ndarray) -> Gain:
    """Return the mean of `values - reference`, with a 95% interval that is clustered by user.

    Args:
        values: A total for each episode or target, as [n] or [seeds, n].
        reference: The totals of the method to compare with, on the same episodes or targets.
        users: [n] The user of each.

    Returns:
        The `mean` of `values` and the mean of the `reference`. Their difference `gain`, with its
        interval from `low` to `high`, which are None with fewer than ten users. The same three as
        shares of the reference's mean: `relative`, `relative_low` and `relative_high`, which are
        None if that mean is zero.
    """
    _, users, counts = np.unique(users, return_inverse=True, return_counts=True)
    own, other = (
        np.array([np.bincount(users, row) for row in np.atleast_2d(totals)])
        for totals in (values, reference)
    )
    result = _clustered_gain(own, other, counts)
    result["mean"] = float(np.mean(values, dtype=float))
    result["reference"] = float(np.mean(reference, dtype=float))
    for end in ("low", "high"):
        result[f"relative_{end}"] = _share(result[end], result["reference"])
    return result


def side(gain: Gain) -> str:
    """Return whether a gain's interval lies `above` zero, `below` it, or is `level` with it."""
    if gain["low"] is None or gain["low"] <= 0 <= gain["high"]:
        return "level"
    return "above" if gain["low"] > 0 else "below"


def verdict(comparison: Mapping[str, Any]) -> str:
    """Return `helped`, `hurt` or `unclear` for the headline metrics in a result of `compare`."""
    return verdict_of(*(comparison["all"][name] for name in HEADLINE))


def verdict_of(*paired_gains: Gain) -> str:
    """Return `helped` if all intervals lie above zero, `hurt` if one is below, or `unclear`."""
    sides = set(map(side, paired_gains))
    if "below" in sides:
        return "hurt"
    return "helped" if sides == {"above"} else "unclear"


def signed_rank_p(differences: np.ndarray) -> float:
    """Return the two-sided p-value of Wilcoxon's signed-rank test, or 1 if nothing differs."""
    differences = differences.round(12)  # so that equal differences tie
    differences = differences[differences != 0]
    if not len(differences):
        return 1.0
    method = "exact" if len(differences) <= _MAX_EXACT_USERS else "asymptotic"
    return float(wilcoxon(differences, method=method).pvalue)


def holm(p_values: Sequence[float]) -> np.ndarray:
    """Return the p-values, corrected for multiple comparisons (Holm, 1979)."""
    order = np.argsort(p_values)
    scaled = np.take(p_values, order) * np.arange(len(order), 0, -1)
    return np.maximum.accumulate(scaled).clip(max=1)[np.argsort(order)]


def _metric_sums(ranks: np.ndarray, users: np.ndarray) -> np.ndarray:
    """Return each user's sum of each metric, as [metrics, seeds, users]."""
    shape = users.max() + 1, _N_RANKS
    histograms = (csr_array((np.ones(len(row)), (users, row)), shape) for row in _clipped(ranks))
    return np.stack([(histogram @ _METRIC_TABLE).T for histogram in histograms], axis=1)


def _clipped(ranks: np.ndarray) -> np.ndarray:
    return np.atleast_2d(np.where(ranks > TRUNCATED, DEPTH + 1, ranks))


def _clustered_gain(own: np.ndarray, other: np.ndarray, counts: np.ndarray) -> Gain:
    """Return `gain`, `low`, `high` and `relative` from two methods' sums [seeds, users].

    The users' margin and a t margin for the seeds add as variances do.
    """
    own_means = own.sum(1) / counts.sum()
    other_means = other.sum(1) / counts.sum()
    gain = float(own_means.mean() - other_means.mean())
    low = high = None
    if len(counts) >= _MIN_USERS:
        margins = (_half_sample_interval(own.mean(0) - other.mean(0), counts) - gain) ** 2
        # Seeds are paired if both methods have as many. Otherwise each varies by itself.
        seeds = [own_means - other_means] if len(own) == len(other) else [own_means, other_means]
        for values in seeds:
            if (count := len(values)) > 1:
                margins += stdtrit(count - 1, _TAIL) ** 2 * values.var(ddof=1) / count
        # Rounding makes gains that cancel count as zero.
        low, high = ((gain + np.sqrt(margins) * [-1, 1]).round(12) + 0.0).tolist()
    return {"gain": gain, "low": low, "high": high, "relative": _share(gain, other_means.mean())}


def _share(value: float | None, whole: float) -> float | None:
    return float(value / abs(whole)) if whole and value is not None else None


def _half_sample_interval(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the middle 95% of the mean gains of many halves of the users (Hartigan, 1969).

    These are the gains that a test which flips the signs of whole users would not reject, so the
    level holds however few, unequal or seldom changed the users are. Half h holds the users whose
    code shares an odd number of bits with h, and one Hadamard transform sums all halves.
    """
    codes = np.resize(_CODES, len(counts))
    by_code = np.stack([np.bincount(codes, column, _N_HALVES) for column in (sums, counts)])
    even_less_odd = (_SIGNS @ by_code.reshape(2, *_SIGNS.shape) @ _SIGNS).reshape(2, -1)
    half_sums, half_counts = (even_less_odd[:, :1] - even_less_odd) / 2
    filled = half_counts > 0
    half_means = np.sort(half_sums[filled] / half_counts[filled])
    cut = int(_TAIL * _N_HALVES) - np.count_nonzero(~filled)  # an empty half counts in both tails
    return half_means[[cut, -1 - cut]]
