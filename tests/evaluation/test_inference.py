"""Verdicts on made-up ranks whose true effect is known."""

from itertools import product

import numpy as np
import pytest
from scipy.stats import t

from hgru_gym.evaluation import statistics
from hgru_gym.evaluation.statistics import HEADLINE, paired, paired_gain, signed_rank_p, verdict

TRIALS = 300
WORLDS = {
    "plain": {},
    "unequal": {"inequality": 1.5},
    "rare": {"changed": 0.02},
    "seeds": {"seeds": 3, "seed_spread": 0.3},
    "three seeds against one": {"seeds": 3, "seed_spread": 0.3, "base_seeds": 1},
}


def simulate(
    rng, users, effect=0, changed=0.5, inequality=0.3, seeds=1, seed_spread=0, base_seeds=None
):
    """A `changed` target swaps a hit and a miss. Its user and its seed tilt which way."""
    owners = np.repeat(
        np.arange(users), np.ceil(5 * rng.lognormal(0, inequality, users)).astype(int)
    )
    tilt = effect + rng.normal(0, 0.4, users)[owners] + rng.normal(0, seed_spread, (seeds, 1))
    hit, was_hit = rng.integers(1, 6, len(owners)), rng.random(len(owners)) < 0.5
    base = np.where(was_hit, hit, 21)
    redrawn = np.where(rng.uniform(-1, 1, tilt.shape) < tilt, hit, 21)
    ranks = np.where(rng.random(tilt.shape) < changed, redrawn, base)
    return ranks, np.tile(base, (base_seeds or seeds, 1)), owners


def verdicts(users, trials=TRIALS, **world):
    rng = np.random.default_rng(users)
    worlds = (simulate(rng, users, **world) for _ in range(trials))
    return [verdict({"all": paired(*one, HEADLINE)}) for one in worlds]


def interval(sums, counts):
    """Of episodes that share each user's sum equally."""
    values = np.repeat(sums / counts, counts.astype(int))
    gain = paired_gain(values, 0 * values, np.repeat(np.arange(len(sums)), counts.astype(int)))
    return gain["low"], gain["high"]


@pytest.fixture
def without_p(monkeypatch):
    """A verdict does not use it, and it takes most of the time."""
    monkeypatch.setattr(statistics, "signed_rank_p", lambda gains: None)


@pytest.mark.usefixtures("without_p")
@pytest.mark.parametrize("users", [10, 50, 200])
@pytest.mark.parametrize("world", WORLDS)
def test_with_no_effect_at_most_one_verdict_in_twenty_claims_one(users, world):
    claims = 1 - verdicts(users, **WORLDS[world]).count("unclear") / TRIALS
    assert claims <= 0.05 + 2 * np.sqrt(0.05 * 0.95 / TRIALS)


@pytest.mark.usefixtures("without_p")
@pytest.mark.parametrize(
    ("users", "world"),
    [(20, {"effect": 0.9}), (200, {"effect": 0.25}), (200, {"effect": 0.3, "seeds": 3})],
)
def test_a_real_effect_is_found(users, world):
    assert verdicts(users, 100, **world).count("helped") >= 80
    assert verdicts(users, 100, **world | {"effect": -world["effect"]}).count("hurt") >= 80


@pytest.mark.parametrize(("improved", "expected"), [(4, "unclear"), (5, "unclear"), (6, "helped")])
def test_a_few_improved_targets_get_the_sign_tests_verdict(improved, expected):
    ranks, base = np.full((2, 10_000), 21)
    ranks[np.arange(improved) * 1370] = 1
    figures = paired(ranks, base, np.arange(10_000) // 10)
    assert verdict({"all": figures}) == expected
    assert figures["recall@5"]["p"] == 2 / 2**improved


@pytest.mark.parametrize("users", [10, 12])
def test_the_interval_holds_the_gains_that_flipping_signs_does_not_reject(users):
    rng = np.random.default_rng(0)
    counts = rng.integers(1, 50, users)
    sums, signs = rng.normal(size=users) * counts, np.array(list(product([1, -1], repeat=users)))

    def rejected(gain):
        flipped = signs @ (sums - gain * counts)
        return min((flipped >= flipped[0]).mean(), (flipped <= flipped[0]).mean()) <= 0.025

    low, high = interval(sums, counts)
    gains = (low - 1e-9, low + 1e-9, high - 1e-9, high + 1e-9)
    assert [rejected(gain) for gain in gains] == [True, False, False, True]


@pytest.mark.parametrize("users", [1000, 6000])
def test_with_many_unequal_users_it_is_as_wide_as_a_bootstrap(users):
    rng = np.random.default_rng(0)
    counts = np.ceil(rng.lognormal(2, 1.2, users))
    sums = rng.normal(0.02, 0.1, users) * counts
    draws = (rng.integers(users, size=users) for _ in range(2000))
    plain = np.quantile([sums[one].sum() / counts[one].sum() for one in draws], [0.025, 0.975])
    assert np.ptp(interval(sums, counts)) == pytest.approx(np.ptp(plain), rel=0.1)


@pytest.mark.parametrize("base_seeds", [1, 2, 3])
def test_seeds_alone_give_a_t_interval(base_seeds):
    hits, users = np.array([4, 5, 9]), np.repeat(np.arange(20), 10)
    ranks = np.where(np.arange(200) % 10 < hits[:, None], 1, 21)
    base = np.full((base_seeds, 200), 21)
    low, high = t.interval(0.95, 2, 0.6, hits.std(ddof=1) / 10 / np.sqrt(3))
    ahead, behind = paired(ranks, base, users)["mrr@5"], paired(base, ranks, users)["mrr@5"]
    assert (ahead["low"], ahead["high"]) == pytest.approx((low, high))
    assert (behind["low"], behind["high"]) == pytest.approx((-high, -low))


def test_what_a_seed_does_to_both_sides_cancels():
    users, place = np.repeat(np.arange(20), 10), np.arange(200) % 10
    ranks, base = (np.where(place < np.array([[1], [4], [8]]) + more, 1, 21) for more in (1, 0))
    assert paired(ranks, base, users)["mrr@5"]["low"] == pytest.approx(0.1)


def test_a_paired_gain_is_absolute_and_relative():
    users = np.repeat(np.arange(20) * 7, 3)
    reference = -2.0 - users % 2
    gain = paired_gain(reference + 1 + (users % 3 - 1) / 2, reference, users)
    assert (gain["mean"], gain["reference"]) == pytest.approx((-1.525, -2.5))
    assert 0 < gain["low"] < gain["gain"] == pytest.approx(0.975)
    relative = [gain[key] for key in ("relative_low", "relative", "relative_high")]
    assert relative == pytest.approx([gain[key] / 2.5 for key in ("low", "gain", "high")])
    same = paired_gain(reference, reference, users)
    assert (same["gain"], same["low"], same["high"]) == (0, 0, 0)
    assert paired_gain(reference, 0 * reference, users)["relative_low"] is None
    assert paired_gain(reference[:27], 0 * reference[:27], users[:27])["low"] is None


def test_wilcoxons_p_leaves_out_users_who_did_not_change():
    assert signed_rank_p(np.array([0, 1e-15, 1, 1, 2])) == 2 / 2**3
    assert signed_rank_p(np.zeros(5)) == 1
