"""The confidence sequence, against its paper's formula and by simulation."""

import math

import numpy as np
import pytest
from scipy import integrate, stats

from hgru_gym.recommender.server.abtest_statistics import (
    boundary,
    compare_arms,
    margin,
    sizes_match,
)

VALUES = {
    "counts": lambda rng, shape: 1.0,
    "lognormal": lambda rng, shape: rng.lognormal(0, 2, shape),
    "pareto": lambda rng, shape: 1 + rng.pareto(1.1, shape),  # of infinite variance
}


@pytest.mark.parametrize("t", [10, 1000, 10**7])
def test_the_boundary_is_the_papers(t):
    rho2, alpha = 0.01, 0.05
    of_a_mean = math.sqrt(
        2 * (t * rho2 + 1) / (t**2 * rho2) * math.log(math.sqrt(t * rho2 + 1) / alpha)
    )
    assert boundary(t, alpha) == pytest.approx(t * of_a_mean)

    # There the mixture of likelihood ratios reaches 1 / alpha, as Ville's inequality needs.
    total = boundary(t, alpha)
    mixture, _ = integrate.quad(
        lambda x: math.exp(x * total - x * x * t / 2) * stats.norm.pdf(x, scale=rho2**0.5),
        *(-2, 2),
        points=total / (t + 1 / rho2) + np.array([-6, 0, 6]) / math.sqrt(t + 1 / rho2),
    )
    assert mixture == pytest.approx(1 / alpha, rel=1e-4)


def growing_totals(rng, traffic, values, users=600, looks=30):
    """Return the users' totals [looks, users], and whether each has arrived."""
    if traffic == "regulars":  # all come on the first day, and then only their totals grow
        first_look = np.zeros(users)
        rates = np.diff(np.geomspace(0.1, 1000, looks + 1))[:, None] * np.ones(users)
    else:
        first_look = rng.integers(looks, size=users)
        rates = rng.gamma(0.5, 2, users)
    arrived = np.arange(looks)[:, None] >= first_look
    events = rng.poisson(rates * arrived)
    return (events * VALUES[values](rng, events.shape)).cumsum(0), arrived


def false_winner_rates(traffic, values, share, tests):
    """Return how often equal arms ever get a winner: from us, and from a z-test at each look."""
    rng = np.random.default_rng(0)
    wrong = np.zeros((tests, 2), bool)
    for test in range(tests):
        totals, arrived = growing_totals(rng, traffic, values)
        in_first = rng.random(totals.shape[1]) < share
        for total, present in zip(totals, arrived, strict=True):
            a, b = total[present & in_first], total[present & ~in_first]
            if min(len(a), len(b)) >= 30:
                gap = abs(a.mean() - b.mean())
                error = math.sqrt(a.var(ddof=1) / len(a) + b.var(ddof=1) / len(b))
                wrong[test] |= gap > np.array([margin(a, b, 0.05), 1.96 * error])
    return wrong.mean(0)


@pytest.mark.parametrize("values, share", [("counts", 0.5), ("pareto", 0.07)])
def test_looking_often_at_growing_totals_finds_no_winner(values, share):
    ours, z_test = false_winner_rates("regulars", values, share, tests=100)
    assert ours <= 0.05 and z_test > 0.3


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.5, 0.1])
@pytest.mark.parametrize("values", VALUES)
@pytest.mark.parametrize("traffic", ["regulars", "arrivals"])
def test_the_level_holds_for_any_traffic(traffic, values, share):
    ours, z_test = false_winner_rates(traffic, values, share, tests=500)
    print(f"{traffic}, {values}, share {share}: {ours:.1%}; a z-test {z_test:.1%}")
    assert ours <= 0.05 < z_test


def test_a_true_difference_is_covered_at_every_look_and_found():
    rng = np.random.default_rng(1)
    misses = wins = 0
    for _ in range(60):
        a, b = rng.exponential([[4], [5]], (2, 2000))
        looks = [compare_arms({"a": a[:n], "b": b[:n]}, 0.05) for n in range(100, 2001, 190)]
        misses += not all(x["arms"]["b"]["low"] < 1 < x["arms"]["b"]["high"] for x in looks)
        wins += looks[-1]["winner"] == "b"
    assert misses <= 3 and wins >= 57


def test_the_currency_does_not_matter():
    a, b = np.random.default_rng(2).lognormal(size=(2, 100))
    assert margin(150 * a, 150 * b, 0.05, 150) == pytest.approx(150 * margin(a, b, 0.05))


def test_a_winner_beats_every_other_arm_and_needs_enough_users():
    noise = np.random.default_rng(3).normal(size=500)
    tied = compare_arms({"a": noise, "b": noise + 2, "c": noise + 2.01}, 0.05)
    assert (tied["winner"], tied["losers"]) == (None, ["a"])
    assert compare_arms({"a": noise, "b": noise + 4, "c": noise + 2}, 0.05)["winner"] == "b"
    few = compare_arms({"a": noise[:29], "b": noise + 100, "c": noise[:0]}, 0.05)
    assert few["winner"] is None and "low" not in few["arms"]["b"]


def test_arms_of_the_wrong_size_are_noticed():
    shares = {"a": 0.9, "b": 0.1}
    sizes = (np.random.default_rng(4).random((20, 200, 100)) < 0.1).sum(2).cumsum(1)
    for looks in sizes:
        assert all(sizes_match({"a": 100 * n - b, "b": b}, shares) for n, b in enumerate(looks, 1))
    assert not sizes_match({"a": 90_000, "b": 9_300}, shares)
