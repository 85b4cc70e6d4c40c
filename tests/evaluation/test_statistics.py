import numpy as np
import pytest
import torch

import hgru_gym
from hgru_gym.evaluation.results import agent_results, results_of, results_table, verdict_text
from hgru_gym.evaluation.statistics import compare, summarise, verdict
from hgru_gym.evaluation.targets import Targets
from lightning_modules.modules.metrics import RankMetrics
from tests.support import log_of


def targets_of(users):
    subsets = {"all": users >= 0, "late": users < 0}
    return Targets(users, users, np.full(len(users), 2), users, subsets)


def test_metrics_by_hand():
    ranks = np.array([1, 5, 6, 20, 21])
    expected = {
        "recall@5": 2 / 5,
        "mrr@5": (1 + 1 / 5) / 5,
        "recall@20": 4 / 5,
        "mrr@20": (1 + 1 / 5 + 1 / 6 + 1 / 20) / 5,
        "targets": 5,
    }
    metrics = RankMetrics()
    for part in torch.from_numpy(ranks).split(2):
        metrics.update(part)
    assert {key: value.item() for key, value in metrics.compute().items()} == pytest.approx(
        expected
    )
    summary = summarise(ranks, targets_of(np.arange(5)))
    assert {name: summary["all"][name] for name in expected} == pytest.approx(expected)
    assert summary["late"] == dict.fromkeys(summary["all"]) | {"targets": 0}


def test_deep_metrics_by_hand():
    found = summarise(np.array([1, 3, 10, 15, 50, 63, 100, 101]), targets_of(np.arange(8)))["all"]
    to_10, to_50 = 1 + 1 / 2 + 1 / np.log2(11), 1 / 4 + 1 / np.log2(51)
    expected = {
        **{"recall@10": 3, "recall@50": 5, "recall@100": 7},
        **{"ndcg@5": 1.5, "ndcg@10": to_10, "ndcg@20": to_10 + 1 / 4, "ndcg@50": to_10 + to_50},
        "ndcg@100": to_10 + to_50 + 1 / 6 + 1 / np.log2(101),
        "mrr@10": 1 + 1 / 3 + 1 / 10,
        "mrr@50": 1 + 1 / 3 + 1 / 10 + 1 / 15 + 1 / 50,
        "mrr@100": 1 + 1 / 3 + 1 / 10 + 1 / 15 + 1 / 50 + 1 / 63 + 1 / 100,
    }
    assert {name: 8 * found[name] for name in expected} == pytest.approx(expected)


def test_targets_know_their_position_and_whether_they_repeat():
    log = log_of([[[1, 2], [3, 1, 4, 3, 5, 6, 4]], [[2, 1]]], 7)
    targets = Targets.of(log, log.sessions("test"))
    assert targets.users.tolist() == [0] * 6 + [1]
    assert targets.positions.tolist() == [2, 3, 4, 5, 6, 7, 2]
    assert targets.items[targets.subsets["repeat"]].tolist() == [1, 3, 4]
    assert targets.items[targets.subsets["late"]].tolist() == [6, 4]


def test_gains_are_means_over_seeds():
    targets, hit, miss = targets_of(np.arange(20)), np.full(20, 1), np.full(20, 21)
    gain = compare(np.stack([hit, miss]), np.stack([miss, miss]), targets)["all"]["recall@5"]
    assert gain["gain"] == 0.5 and gain["low"] < 0
    pairs = [(hit, miss), (miss, hit), (hit, hit)]
    assert [verdict(compare(*pair, targets)) for pair in pairs] == ["helped", "hurt", "unclear"]


@pytest.mark.parametrize("agent", ["helped", "hurt", "unclear", "neutral", "absent"])
def test_the_sentence_names_a_baseline_that_is_ahead_whatever_the_verdict(agent):
    targets, hits = targets_of(np.arange(100)), {"helped": 60, "hurt": 20}.get(agent, 40)

    def sentence(**baselines):
        counts = {"hgru4rec": 40, "environment": 99, **baselines}
        metadata = {"neutral": agent == "neutral", "best_epoch": 1}
        agents = {} if agent == "absent" else {"agent": agent_results(metadata)}
        served = "hgru4rec" + "+agent" * bool(agents)
        ranks = {m: np.where(targets.users < n, 1, 21) for m, n in {**counts, served: hits}.items()}
        return verdict_text(results_of(ranks, targets, served) | {"agents": agents})

    clear = sentence(markov=80, rules=90)
    assert f"rules on Recall@5 (0.9000 against {hits / 100:.4f})" in clear
    assert "may be noise" in sentence(markov=hits + 1)
    assert "ahead" not in sentence(markov=hits, rules=5)


@pytest.mark.parametrize(
    ("metadata", "serves", "words"),
    [
        ({"neutral": True, "constant": False}, "neutral", "the neutral policy, which is hgru4rec"),
        ({"neutral": False, "constant": True}, "constant", "the best constant action"),
        ({"neutral": False, "constant": False}, "actor", "the actor, as it was after epoch 7"),
        ({"neutral": False}, "actor", "the actor"),  # as format 1 stored it
    ],
)
def test_the_results_and_the_terminal_say_what_is_served(metadata, serves, words):
    ranks = dict.fromkeys(("hgru4rec", "hgru4rec+agent"), np.ones(20, int))
    results = results_of(ranks, targets_of(np.arange(20)), "hgru4rec+agent") | {"split": "time"}
    results["agents"] = {"agent": agent_results(metadata | {"best_epoch": 7})}
    assert results["agents"]["agent"]["serves"] == serves
    assert f"The run serves {words}" in results_table(results)


def test_a_handful_of_users_gives_no_verdict():
    assert verdict(compare(np.full(3, 1), np.full(3, 21), targets_of(np.arange(3)))) == "unclear"


def test_any_policy_is_scored_as_our_own_agent_is(tiny_run):
    from hgru_gym.agents.stored import StoredAgent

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
