"""Confidence sequences for an A/B test, which stay valid however often the test is read.

They use the normal mixture boundary of Waudby-Smith, Arbour, Sinha, Kennedy and Ramdas,
"Time-uniform central limit theory and asymptotic confidence sequences" (arXiv:2103.06476).
"""

import math
from collections.abc import Mapping
from itertools import permutations
from typing import Any

import numpy as np

MIN_USERS = 30  # in each arm, since the boundary rests on the central limit theorem
_RHO_SQUARED = 0.01  # makes the boundary tightest for a sum whose variance is about 1,000
_MISMATCH_ALPHA = 0.001


def boundary(variance: float, alpha: float) -> float:
    """Return the bound that a centred sum ever passes with a probability of at most `alpha`.

    The sum's `variance` is the clock. The number of users would be a wrong one: it stands still
    while their totals keep growing, and each such look is another chance of a false winner.
    """
    spread = variance * _RHO_SQUARED + 1
    return math.sqrt(spread / _RHO_SQUARED * math.log(spread / alpha**2))


def margin(first: np.ndarray, second: np.ndarray, alpha: float, unit: float = 1) -> float:
    """Return the half-width of the confidence sequence for the difference of two arms' means.

    Args:
        first: The total of each user of one arm.
        second: Those of the other arm.
        alpha: The probability that any look ever misses the true difference.
        unit: What one event typically adds to a total, so that the currency does not matter.
    """
    weight = 1 / (1 / len(first) + 1 / len(second))
    # With heavy tails and unequal arms, each estimate alone is sometimes far too low: Welch's if
    # the small arm has no large total yet, and the pooled one if it has.
    welch = first.var(ddof=1) / len(first) + second.var(ddof=1) / len(second)
    pooled = np.concatenate([first, second]).var(ddof=1) / weight
    return boundary(max(welch, pooled) * (weight / unit) ** 2, alpha) * unit / weight


def compare_arms(totals: Mapping[str, np.ndarray], alpha: float, unit: float = 1) -> dict[str, Any]:
    """Return each arm's mean and lead over the first arm, and the arm that beats all others.

    Args:
        totals: For each arm, one measure's total for each of its users.
        alpha: The probability that any interval is ever wrong. Pairs of arms share it.
        unit: See `margin`.

    Returns:
        `arms[NAME]` holds the `mean` and, for all but the first arm, the `difference` from the
        first with its interval from `low` to `high`. `winner` is an arm or None, and `losers` lists
        the arms that some other arm beats. With too few users there are only means.
    """
    arms = {name: {"mean": float(x.sum() / max(len(x), 1))} for name, x in totals.items()}
    beaten = set()
    if min(map(len, totals.values())) >= MIN_USERS:
        control = next(iter(arms))
        for arm, other in permutations(arms, 2):
            difference = arms[arm]["mean"] - arms[other]["mean"]
            width = margin(totals[arm], totals[other], alpha / math.comb(len(arms), 2), unit)
            if other == control:
                arms[arm].update(
                    difference=difference, low=difference - width, high=difference + width
                )
            if difference > width:
                beaten.add((arm, other))
    winners = (arm for arm in arms if all((arm, x) in beaten for x in arms if x != arm))
    return {"arms": arms, "winner": next(winners, None), "losers": sorted({x for _, x in beaten})}


def sizes_match(users: Mapping[str, int], shares: Mapping[str, float]) -> bool:
    """Return whether chance can explain how the arms' numbers of `users` differ from `shares`."""
    total = sum(users.values())
    return all(
        abs(users[arm] - total * share)
        <= boundary(total * share * (1 - share), _MISMATCH_ALPHA / len(shares))
        for arm, share in shares.items()
    )
