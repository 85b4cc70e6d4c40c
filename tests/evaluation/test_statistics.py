import numpy as np
import pytest
import torch
from scipy.stats import wilcoxon

import hgru_gym
from hgru_gym.evaluation.metrics import rank_metrics
from hgru_gym.evaluation.statistics import compare, paired, summarise, verdict
from hgru_gym.evaluation.targets import Targets
from tests.support import log_of


def targets_of(users):
    return Targets(users, users, np.full(len(users), 2), users, np.zeros(len(users), bool))


def test_metrics_by_hand():
    ranks = np.array([1, 5, 6, 20, 21])
    expected = {
        "recall@5": 2 / 5,
        "mrr@5": (1 + 1 / 5) / 5,
        "recall@20": 4 / 5,
        "mrr@20": (1 + 1 / 5 + 1 / 6 + 1 / 20) / 5,
        "targets": 5,
    }
    metrics = rank_metrics()
    for part in torch.from_numpy(ranks).split(2):
        metrics.update(part)
    assert {key: value.item() for key, value in metrics.compute().items()} == pytest.approx(
        expected
    )
    summary = summarise(ranks, targets_of(np.arange(5)))
    assert summary["all"] == pytest.approx(expected)
    assert summary["late"] == dict.fromkeys(expected) | {"targets": 0}


def test_targets_know_their_position_and_whether_they_repeat():
    log = log_of([[[1, 2], [3, 1, 4, 3, 5, 6, 4]], [[2, 1]]], 7)
    targets = Targets.of(log, log.sessions("test"))
    assert targets.users.tolist() == [0] * 6 + [1]
    assert targets.positions.tolist() == [2, 3, 4, 5, 6, 7, 2]
    assert targets.items[targets.subsets()["repeat"]].tolist() == [1, 3, 4]
    assert targets.items[targets.subsets()["late"]].tolist() == [6, 4]


def test_intervals_cover_the_truth_when_a_users_targets_move_together():
    rng, users = np.random.default_rng(0), np.repeat(np.arange(150), 12)
    covered = 0
    for _ in range(200):
        gains = (rng.normal(size=150)[users] + rng.normal(size=len(users)))[:, None].repeat(4, 1)
        figures = paired(gains, 0 * gains, users)["mrr@5"]
        covered += figures["low"] < 0 < figures["high"]
    assert 180 <= covered <= 198
    assert figures["p"] == pytest.approx(wilcoxon(gains[:, 0].reshape(150, 12).mean(1)).pvalue)


def test_seeds_are_averaged_for_each_target_before_pairing():
    targets, hit, miss = targets_of(np.arange(20)), np.full(20, 1), np.full(20, 21)
    gain = compare(np.stack([hit, miss]), np.stack([miss, miss]), targets)["all"]["recall@5"]
    assert (gain["gain"], gain["low"], gain["high"]) == (0.5, 0.5, 0.5)
    pairs = [(hit, miss), (miss, hit), (hit, hit)]
    assert [verdict(compare(*pair, targets)) for pair in pairs] == ["helped", "hurt", "unclear"]


def test_a_handful_of_users_gives_no_verdict():
    assert verdict(compare(np.full(3, 1), np.full(3, 21), targets_of(np.arange(3)))) == "unclear"


def test_any_policy_is_scored_as_our_own_agent_is(tiny_run):
    from hgru_gym.agent.stored import StoredAgent

    agent, results = StoredAgent.load(tiny_run, "agent", "cpu"), tiny_run.read_json("results.json")
    assert agent.best is not None
    scored = hgru_gym.evaluate_policy(
        lambda observations: agent(torch.from_numpy(observations[:, 3 * 16 + 1 :])),
        "HGRU4REC-Memory-v0",
        run=tiny_run.path,
    )
    assert scored["policy"] == results["test"]["environment+agent"]
    assert scored["neutral"] == results["test"]["environment"]
    assert scored["paired"] == results["paired"]["environment+agent"]["environment"]
    with pytest.raises(hgru_gym.InputError, match="give shape"):
        hgru_gym.evaluate_policy(lambda _: np.zeros(3), "HGRU4REC-v0", run=tiny_run.path)
