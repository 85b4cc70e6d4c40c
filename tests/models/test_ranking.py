import numpy as np
import pytest
import torch
from scipy.sparse import csr_array

from hgru_gym.models import ranking, top_k
from hgru_gym.models.ranking import Catalogue, gains, rank_scores
from tests import references


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    """So that a few hundred items go through the screen and every tile and block."""
    sizes = {"_TILE_SCORES": 1024, "_BLOCK_ROWS": 16, "_HEAD_ITEMS": 16, "_PROBED_ITEMS": 16}
    sizes |= {"_ROW_MULTIPLE": 8, "_MAX_DENSE_ITEMS": 1000, "_DENSE_HEAD_ITEMS": 512}
    for name, size in sizes.items():
        monkeypatch.setattr(top_k, name, size)
    monkeypatch.setattr(ranking, "_SCREENED_ROWS", 37)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("cutoff", [1, 5, 20, 500])
def test_every_entry_point_follows_the_reference_through_ties(seed, cutoff):
    rng = np.random.default_rng(seed)
    # Small whole numbers make many exact ties, and many zeros.
    weights, states = (
        torch.tensor(rng.integers(-2, 3, shape)).float() for shape in [(150, 4), (40, 3)]
    )
    catalogue = Catalogue(weights[:, :3], weights[:, 3])
    scores = states @ weights[:, :3].T + weights[:, 3]
    targets = scores.argsort(1, descending=True)[range(40), rng.geometric(0.05, 40) % 150]
    expected = [references.rank(*row, cutoff) for row in zip(scores.tolist(), targets, strict=True)]
    assert catalogue.rank(states, targets, cutoff).tolist() == expected
    assert catalogue._rank_by_product(states, targets, cutoff).tolist() == expected
    assert rank_scores(scores, targets, cutoff).tolist() == expected
    assert rank_scores(csr_array(scores.numpy()), targets, cutoff).tolist() == expected


@pytest.mark.parametrize("seed", range(4))
def test_twins_and_last_bit_rivals_rank_the_same_at_any_batch_size(seed):
    generator = torch.Generator().manual_seed(seed)
    base = torch.randn(60, 50, generator=generator)
    nudged = base * (1 + 1e-7 * torch.randn(60, 50, generator=generator))
    weights, states = torch.cat([base, base, nudged]), torch.randn(64, 50, generator=generator)
    exact = (states.double()[:, None] * weights.double()).sum(2)
    targets = exact.argsort(1, descending=True)[range(64), torch.arange(64) % 24]
    expected = [references.rank(*row) for row in zip(exact.tolist(), targets, strict=True)]
    catalogue = Catalogue(weights, torch.zeros(180))
    for size in (1, 7, 64):
        parts = zip(states.split(size), targets.split(size), strict=True)
        assert torch.cat([catalogue.rank(*part) for part in parts]).tolist() == expected


@pytest.mark.parametrize("screen", [False, True])
@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
@pytest.mark.parametrize("axes", [3, 40])
def test_the_screen_and_the_full_product_keep_every_rival(screen, scale, axes, monkeypatch):
    # With few axes a bound is the score itself, so only the allowance for rounding keeps twins.
    monkeypatch.setattr(top_k, "_MAX_PASSING", 2 * screen)
    torch.manual_seed(screen)
    basis = torch.randn(axes, 40) * 0.8 ** torch.arange(axes)[:, None]
    weights, bias = (
        (torch.randn(200, axes) @ basis).repeat(2, 1) * scale,
        torch.randn(200).repeat(2),
    )
    states = torch.randn(74, 40)
    exact = (states.double()[:, None] * weights.double()).sum(2) + bias
    targets = exact.argsort(1, descending=True)[range(74), torch.arange(74) % 30]
    expected = [references.rank(*row) for row in zip(exact.tolist(), targets, strict=True)]
    assert Catalogue(weights, bias).rank(states, targets).tolist() == expected


def test_autocast_and_float64_change_no_rank():
    torch.manual_seed(0)
    weights, states = torch.randn(300, 9), torch.randn(50, 8)
    targets = (states @ weights[:, :8].T).argmax(1)
    expected = Catalogue(weights[:, :8], weights[:, 8]).rank(states, targets)
    with torch.autocast("cpu"):
        assert Catalogue(weights[:, :8], weights[:, 8]).rank(states, targets).equal(expected)
    wide = Catalogue(weights[:, :8].double(), weights[:, 8].double())
    assert wide.rank(states.double(), targets).equal(expected)


def test_a_model_that_scores_all_items_alike_earns_nothing():
    catalogue = Catalogue(torch.zeros(50, 4), torch.zeros(50))
    assert catalogue.rank(torch.ones(3, 4), torch.tensor([0, 7, 49])).tolist() == [21] * 3


def test_no_rows_give_no_ranks():
    catalogue = Catalogue(torch.ones(5, 4), torch.zeros(5))
    assert catalogue.rank(torch.ones(0, 4), torch.zeros(0, dtype=torch.long)).tolist() == []


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_non_finite_score_raises(bad):
    values, target = torch.tensor([[1.0, bad]]), torch.tensor([0])
    for rank in (
        lambda: rank_scores(values, target),
        lambda: rank_scores(csr_array(values.numpy()), target),
        lambda: Catalogue(torch.eye(2), torch.zeros(2)).rank(values, target),
        lambda: Catalogue(values, torch.zeros(1)).rank(torch.ones(1, 2), target),
        lambda: Catalogue(values.T, torch.zeros(2)).rank(torch.ones(1, 1), target),
    ):
        with pytest.raises(FloatingPointError):
            rank()


def test_gains_by_hand():
    ranks = torch.tensor([0, 1, 3, 4])
    assert gains("hit", ranks, 3).tolist() == [0, 1, 1, 0]
    assert gains("mrr", ranks, 3).tolist() == pytest.approx([0, 1, 1 / 3, 0])
    assert gains("ndcg", ranks, 3).tolist() == pytest.approx([0, 1, 0.5, 0])


@pytest.mark.parametrize(("items", "rows"), [(7, 3), (300, 5), (6000, 200)])
def test_the_best_items_are_those_of_a_stable_sort(items, rows):
    generator = torch.Generator().manual_seed(items)
    weights = torch.randn(items, 17, generator=generator) * 0.7 ** torch.arange(17)
    weights[items // 2 :: 3] = weights[1]  # ties
    states = torch.randn(rows, 16, generator=generator)
    exact = (states.double()[:, None] * weights[:, :16]).sum(2) + weights[:, 16]
    expected = exact.argsort(dim=1, descending=True, stable=True)[:, :20].tolist()
    found = Catalogue(weights[:, :16], weights[:, 16]).top_k(states, 20).tolist()
    assert found == [row + [-1] * (20 - len(row)) for row in expected]


@pytest.mark.parametrize(
    ("items", "exact", "error"),
    [(7, False, 1e-5), (900, False, 1e-5), (9000, True, 1e-5), (9000, False, 0.03)],
)
def test_top_scores_give_the_softmax_whatever_the_batch(items, exact, error, monkeypatch):
    monkeypatch.setattr(top_k, "_TILE_SCORES", 1 << 14)
    generator = torch.Generator().manual_seed(items)
    weights = torch.randn(items, 16, generator=generator) * 0.7 ** torch.arange(16)
    bias, states = -torch.arange(1.0, items + 1).log(), torch.randn(35, 16, generator=generator)
    bias[-10:] += 6  # rare items that are among the best, whether or not they are sampled
    scores = states.double() @ weights.double().T + bias
    catalogue, k = Catalogue(weights, bias), min(items, 48)
    found, top, totals = catalogue.top_scores(states, 48, exact)
    torch.testing.assert_close((top[:, :k], found[:, :k]), tuple(scores.topk(k)))
    assert (found[:, k:] == -1).all() and top[:, k:].isneginf().all()
    assert (totals[:, 0] - scores.logsumexp(1)).abs().max() < error
    alone = catalogue.top_scores(states[:1], 48, exact)
    torch.testing.assert_close(alone, (found[:1], top[:1], totals[:1]), rtol=0, atol=1e-5)


def test_top_scores_read_no_value_on_an_accelerator():
    catalogue = Catalogue(torch.empty(9, 4, device="meta"), torch.empty(9, device="meta"))
    found = catalogue.top_scores(torch.empty(5, 4, device="meta"), 32)
    assert [part.shape for part in found] == [(5, 32), (5, 32), (5, 1)]
