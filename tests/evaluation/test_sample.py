from dataclasses import replace

import numpy as np
import pytest
import torch

from hgru_gym.envs.observations import actor_inputs
from hgru_gym.envs.rollouts import rollout
from hgru_gym.envs.strategies import STRATEGIES
from hgru_gym.evaluation import sample as sampling
from hgru_gym.evaluation.sample import candidate_coverage, samples_of, signal_importance
from hgru_gym.signals.selection import FROM_MODEL


def sample_of(run):
    return samples_of(run, ["agent"])["agent"]


def mrr(ranks):
    return np.mean([1 / rank if rank <= 5 else 0 for rank in ranks.tolist()])


@pytest.mark.parametrize(
    ("fixture", "subsets"), [("boost_run", ["all", "opening"]), ("tiny_run", ["all"])]
)
def test_worth_is_the_fall_of_a_whole_pass_without_the_weights(request, fixture, subsets):
    run = request.getfixturevalue(fixture)
    results, sample = run.read_json("results.json"), sample_of(run)
    strategy, worth = sample.replay.strategy, results["worth"]

    def without(names):
        def policy(cursor):
            actions = sample.agent(actor_inputs(cursor))
            actions[:, [list(strategy.actions).index(name) for name in names]] = 0
            return actions

        ranks = rollout([sample.replay], policy)
        return {"all": ranks.policy, "opening": ranks.opening}

    assert list(worth) == subsets
    assert max(worth["all"]["signals"].values()) > 0.002
    for subset, figures in worth.items():
        for key, method in (("served", "hgru4rec+agent"), ("neutral", "hgru4rec")):
            assert figures[key] == pytest.approx(results["test"][method][subset]["mrr@5"])
    cases = [("signals", name, [name]) for name in strategy.actions]
    cases += [("families", name, one.actions) for name, one in strategy.families.items()]
    for kind, name, zeroed in cases:
        ranks = without(zeroed)
        for subset, figures in worth.items():
            fall = figures["served"] - mrr(ranks[subset])
            assert figures[kind][name] == pytest.approx(fall, abs=1e-6), name


def test_every_weight_of_boost_but_the_mixture_has_one_family():
    boost = STRATEGIES["boost"]()
    grouped = [name for family in boost.families.values() for name in family.actions]
    assert sorted([*grouped, "mixture"]) == sorted(boost.actions)
    assert boost.lone_actions == ["mixture"]


def test_no_signal_is_worth_anything_to_the_neutral_policy(boost_run):
    sample = sample_of(boost_run)
    worth = signal_importance(replace(sample, agent=replace(sample.agent, best=None)))["all"]
    assert worth["served"] == worth["neutral"] > 0
    assert {*worth["signals"].values(), *worth["families"].values()} == {0}


def test_the_models_own_candidates_hold_what_it_ranks_that_high(boost_run, tiny_run):
    coverage, replay = (
        boost_run.read_json("results.json")["candidates"],
        sample_of(boost_run).replay,
    )
    cursor = replay.decisions()
    best = replay.model.catalogue.scores(cursor.state).topk(FROM_MODEL).indices
    rows = zip(best, cursor["candidates"], cursor["targets"], strict=True)
    hits = torch.tensor([[item in own, item in everything] for own, everything, item in rows])
    for subset, chosen in (("all", cursor.length > 0), ("opening", cursor.length == 0)):
        figures = coverage[subset]
        assert figures["decisions"] == chosen.sum()
        shares = hits[chosen].double().mean(0).tolist()
        assert [figures["model_held"], figures["held"]] == pytest.approx(shares)
        assert figures["model_held"] < figures["held"]
    assert candidate_coverage(sample_of(tiny_run)) == {}


def test_a_large_test_split_is_sampled(boost_run, monkeypatch):
    monkeypatch.setattr(sampling, "_EVENTS", 300)
    whole = boost_run.read_json("results.json")["worth"]["all"]["decisions"]
    assert 150 < signal_importance(sample_of(boost_run))["all"]["decisions"] < 400 < whole
