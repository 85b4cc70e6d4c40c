"""How far a mean gain can be trusted: the project's one interval, and its one test."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from scipy.linalg import hadamard
from scipy.special import ndtr, stdtrit

MIN_USERS = 10  # for an interval
_TAIL = 0.025
_BITS = 12
_HALVES = 2**_BITS
_MOST_EXACT = 50  # changed users. With more, Wilcoxon's statistic is close to normal


def interval(sums: np.ndarray, counts: np.ndarray, seeds: Sequence[np.ndarray]) -> np.ndarray:
    """The low and the high end [2, metrics] of a 95% interval for the mean gain per target.

    `sums` [users, metrics] and `counts` [users] are each user's gains and targets. Each of `seeds`
    holds means [seeds, metrics] whose spread moves the gain. The margins add as variances do.
    """
    gain = sums.sum(0) / counts.sum()
    margins = (_user_interval(sums, counts) - gain) ** 2
    for means in seeds:
        if (count := len(means)) > 1:
            margins += stdtrit(count - 1, _TAIL) ** 2 * means.var(0, ddof=1) / count
    # Rounding makes gains that cancel count as zero.
    return (gain + np.sqrt(margins) * [[-1], [1]]).round(12) + 0.0


def signed_rank_p(gains: np.ndarray) -> float:
    """Wilcoxon's two-sided p. It is exact, ties included, when few `gains` are not zero."""
    gains = gains.round(12)  # so that equal gains tie
    gains = gains[gains != 0]
    _, sizes, tied = np.unique(np.abs(gains), return_inverse=True, return_counts=True)
    ranks = (2 * tied.cumsum() - tied + 1)[sizes]  # doubled, as tied ranks end in a half
    if len(gains) > _MOST_EXACT:
        return float(2 * ndtr(-abs(ranks @ np.sign(gains)) / np.linalg.norm(ranks)))
    chances = np.zeros(ranks.sum() + 1)  # of each sum of the ranks with a plus sign
    chances[0] = 1
    for rank in ranks:
        chances[rank:] += chances[:-rank]
        chances /= 2
    smaller = min(ranks[gains > 0].sum(), ranks[gains < 0].sum())
    return min(1.0, 2 * float(chances[: smaller + 1].sum()))


def holm(p_values: Sequence[float]) -> np.ndarray:
    """Each p, corrected for how many there are (Holm, 1979)."""
    order, corrected = np.argsort(p_values), np.empty(len(p_values))
    scaled = np.take(p_values, order) * np.arange(len(order), 0, -1)
    corrected[order] = np.maximum.accumulate(scaled).clip(max=1)
    return corrected


def _user_interval(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The middle 95% of the mean gains of many halves of the users (Hartigan, 1969).

    These are the gains that a test which flips the signs of whole users would not reject, so the
    level holds however few, unequal or seldom changed the users are. Half h holds the users whose
    code shares an odd number of bits with h, and one Hadamard transform sums all halves.
    """
    codes, signs = np.resize(_codes(), len(counts)), _signs()
    by_code = np.stack([np.bincount(codes, column, _HALVES) for column in (*sums.T, counts)])
    even_less_odd = (signs @ by_code.reshape(-1, *signs.shape) @ signs).reshape(by_code.shape)
    halves = (even_less_odd[:, :1] - even_less_odd) / 2
    filled = halves[-1] > 0
    means = np.sort(halves[:-1, filled] / halves[-1, filled])
    cut = int(_TAIL * _HALVES) - np.count_nonzero(~filled)  # an empty half counts in both tails
    return means[:, [cut, -1 - cut]].T


@cache
def _codes() -> np.ndarray:
    """Every code but 0. Single bits come first, so that few users are halved in every way."""
    codes = np.random.default_rng(0).permutation(np.arange(1, _HALVES))
    return codes[np.argsort(np.bitwise_count(codes) > 1, kind="stable")]


@cache
def _signs() -> np.ndarray:
    return hadamard(2 ** (_BITS // 2), float)
