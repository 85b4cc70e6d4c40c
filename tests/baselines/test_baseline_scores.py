"""Each baseline against its plain version."""

import numpy as np
import pytest
import torch

from hgru_gym.baselines import base
from hgru_gym.baselines.factorisation import Factorisation, FactorisationSettings
from hgru_gym.baselines.history import LONGEST_CONTEXT, Context
from hgru_gym.baselines.markov import (
    ClusteredMarkov,
    ClusterSettings,
    MarkovMixture,
    MarkovSettings,
    SimilaritySettings,
    StateClusters,
)
from hgru_gym.baselines.neighbours import item_knn
from hgru_gym.baselines.neighbours.item_knn import CosineSettings, ItemKNN, baskets, cosine_weights
from hgru_gym.baselines.neighbours.session_knn import NeighbourSettings, SessionKNN
from hgru_gym.baselines.neighbours.slim import SlimSettings, slim_weights
from hgru_gym.baselines.reminders import Reminded, ReminderSettings
from hgru_gym.baselines.sequential_rules import (
    BoostedRules,
    BoostSettings,
    RuleSettings,
    SequentialRules,
)
from hgru_gym.baselines.simple import Popularity, RecentItems
from hgru_gym.ranking import rank_scores
from tests.baselines import slow_baselines as slow
from tests.baselines.small_logs import forward_log, make_log, random_log

ALL_RULES = RuleSettings(steps=3, falloff=1.0, successors=1000)
RULE_WEIGHTS = [1, 1 / 2, 1 / 3]


class Case:
    """A random log, fitted on `environment` and scored on every event of some later sessions.
    Seed 0's is split by time."""

    def __init__(self, seed):
        log = random_log(seed) if seed else forward_log(0, sessions=80)
        self.sessions = log.sessions("environment")
        scored = np.union1d(log.sessions("valid"), log.sessions("test"))
        self.log = log = base.as_fitted(log, self.sessions)
        self.n_items = log.n_items
        self.known = log.n_items if seed else len(set(log.items[log.events(self.sessions)]))
        self.fitted = slow.listed(log, self.sessions)
        self.targets = log.events(scored)
        self.opens = np.isin(self.targets, log.session_offsets)
        self.items = log.items[self.targets]
        self.moments = list(slow.moments(log, scored))
        self.baskets = np.array(
            [np.isin(np.arange(log.n_items), items) for items in self.fitted.values()], float
        )

    def rule_scores(self, moment):
        last = moment.so_far[-1:] or [None]
        return slow.successors(self.fitted.values(), last, RULE_WEIGHTS, self.n_items)

    def check_ranks(self, baseline, scores):
        """For a method that leaves its ties, and its openings to popularity."""
        scores = torch.nn.functional.pad(scores, (0, 40), value=float(scores.min()))
        ranks = rank_scores(scores, torch.from_numpy(self.items).long()).numpy()
        popular = [slow.rank(np.zeros(self.n_items), item, self.known) for item in self.items]
        assert baseline.rank(self.targets).tolist() == np.where(self.opens, popular, ranks).tolist()

    def check(self, baseline, reference):
        scores = baseline.scores(self.targets)
        expected = [reference(moment) for moment in self.moments]
        np.testing.assert_allclose(scores.toarray(), expected, rtol=1e-4, atol=1e-6)
        entries = scores.nnz
        scores.sum_duplicates()
        assert scores.nnz == entries


@pytest.fixture(scope="module", params=range(3))
def case(request):
    return Case(request.param)


def test_popularity(case):
    support = case.log.support(case.sessions)
    ranks = Popularity(case.log, case.sessions).rank(case.targets)
    assert ranks.tolist() == [slow.rank(support, item, case.known) for item in case.items]


def test_recent_items(case):
    expected = []
    for moment, item in zip(case.moments, case.items, strict=True):
        latest_first = (moment.earlier_items + moment.so_far)[::-1]
        order = list(dict.fromkeys([*latest_first, *range(case.known)]))
        expected.append(min(order.index(item) + 1, 21) if item in order else 21)
    assert RecentItems(case.log).rank(case.targets).tolist() == expected


def test_rules_and_their_ties(case):
    rules = SequentialRules(case.log, case.sessions, ALL_RULES)
    case.check(rules, case.rule_scores)
    case.check_ranks(rules, torch.from_numpy(rules.scores(case.targets).toarray()))


def test_boosted_rules(case):
    rules = SequentialRules(case.log, case.sessions, ALL_RULES)
    case.check(
        BoostedRules(case.log, rules, BoostSettings(2.5)),
        lambda moment: slow.boosted_rules(case.log, case.fitted, moment, RULE_WEIGHTS, 2.5),
    )


@pytest.mark.parametrize(
    "settings",
    [
        MarkovSettings(order_weight=2.0),
        MarkovSettings(order=1, skips=0, smoothing=0.0),
        MarkovSettings(order=3, lowest_order=3, skips=1, smoothing=0.0),
    ],
)
def test_markov_mixture(case, settings):
    case.check(
        MarkovMixture(case.log, case.sessions, settings),
        lambda moment: slow.markov_mixture(case.log, case.fitted, moment, settings),
    )


@pytest.mark.parametrize("clusters", [ClusterSettings(), ClusterSettings(2, 0, 0.0)])
def test_clustered_markov(case, clusters):
    similarity = SimilaritySettings(decay=0.5, own_weight=0.7)
    case.check(
        ClusteredMarkov(case.log, StateClusters(case.log, case.sessions, clusters), similarity),
        lambda moment: slow.clustered_markov(case.log, case.fitted, moment, clusters, similarity),
    )


@pytest.mark.parametrize("repeats", [0.0, 0.3, 1.0])
def test_reminders(case, repeats):
    settings = ReminderSettings(reminders=0.4, reminded_sessions=3, repeats=repeats)
    rules = SequentialRules(case.log, case.sessions, ALL_RULES)
    case.check(
        Reminded(case.log, rules, settings),
        lambda moment: slow.reminded(case.rule_scores(moment), moment, settings),
    )


@pytest.mark.parametrize(
    "settings",
    [
        NeighbourSettings(),
        NeighbourSettings(5, sample=3, window=4, days_scale=9.0),
        NeighbourSettings(8, 100, 64, 0.5, 2.0, 0.7, 20.0, idf=2.0),
        NeighbourSettings(2, 2, 64, 3.0, 1.0, 3.0, 50.0, idf=1.0, boost=3.0, extend=4),
    ],
)
def test_session_knn(case, settings):
    case.check(
        SessionKNN(case.log, case.sessions, settings),
        lambda moment: slow.session_knn(case.log, case.fitted, moment, settings),
    )


@pytest.mark.parametrize("context", [Context(), Context(window=1), Context(3, 0.5)])
def test_item_knn(case, context, monkeypatch):
    monkeypatch.setattr(item_knn, "_CHUNK_PAIRS", 100)
    together = case.baskets.T @ case.baskets
    norms = np.sqrt(together.diagonal())
    cosines = together / (np.outer(norms, norms) + 2) * (1 - np.eye(case.n_items))
    weights = cosine_weights(case.log, case.sessions, CosineSettings(100, 2.0))
    case.check(
        ItemKNN(case.log, weights, context),
        lambda moment: slow.context(moment, context.window, context.decay, case.n_items) @ cosines,
    )


def test_a_long_session_is_cut_into_baskets():
    log = make_log([[list(range(LONGEST_CONTEXT * 2 + 3)), [1, 1, 2]]], 600)
    assert baskets(log, np.arange(2)).sum(axis=1).tolist() == [256, 256, 3, 2]


def test_slim_reaches_the_optimum(case):
    settings = SlimSettings(l1=0.3, l2=2.0, sweeps=200)
    weights = slim_weights(case.log, case.sessions, settings).toarray()
    errors = case.baskets @ weights - case.baskets
    gradient = case.baskets.T @ errors + settings.l1 + settings.l2 * weights
    assert weights.any() and (weights >= 0).all() and not weights.diagonal().any()
    np.testing.assert_allclose(gradient[weights > 0], 0, atol=1e-4)
    assert (gradient[~np.eye(case.n_items, dtype=bool)] > -1e-4).all()


def test_factorisation_sums_item_features_and_learns(case):
    model = Factorisation(case.log, case.sessions, FactorisationSettings(8, 3, 0.5, epochs=30))
    contexts = np.array([slow.context(moment, 3, 0.5, case.n_items) for moment in case.moments])
    states = model.states(case.targets)
    np.testing.assert_allclose(
        states, contexts[:, : case.known] @ model._in_session.values, atol=1e-5
    )
    case.check_ranks(model, model.catalogue.scores(states))
    assert (model.rank(case.targets[~case.opens]) <= 5).mean() > 0.25  # chance is an eighth


@pytest.mark.parametrize("n_items", [6, 40])
def test_ties_go_to_the_popular_item_in_chunks_of_any_size(n_items, monkeypatch):
    monkeypatch.setattr(base, "_CHUNK_TARGETS", 7)
    log = random_log(0, n_items=n_items)
    targets = log.targets(log.sessions("test"))
    chain = MarkovMixture(log, log.sessions("train"), MarkovSettings(order=1, skips=0))
    rows = zip(chain.scores(targets).toarray(), log.items[targets], strict=True)
    assert chain.rank(targets).tolist() == [slow.rank(*row) for row in rows]
