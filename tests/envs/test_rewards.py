import copy
import pickle
from dataclasses import asdict, replace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

import hgru_gym
from hgru_gym.agents.normalizer import RewardNormalizer
from hgru_gym.agents.settings import AgentSettings
from hgru_gym.envs.observations import observe
from hgru_gym.envs.replay import Replay
from hgru_gym.envs.rewards import Outcome, compute_rewards, require_usable
from hgru_gym.envs.rollouts import rollout
from hgru_gym.envs.settings import EnvSettings, default_settings
from hgru_gym.errors import InputError
from hgru_gym.models.trace import Trace
from tests.support import log_of, random_trace

CPU = torch.device("cpu")


def priced(log, factor=1.0):
    rng = np.random.default_rng(0)
    values = (factor * rng.lognormal(size=len(log.items))).astype(np.float32)
    values[::7] = np.nan
    types = rng.integers(2, size=len(values)).astype(np.int8)
    return replace(log, event_values=values, event_outcomes=types, type_names=["view", "buy"])


def priced_replay(strategy="noise", **options):
    trace = random_trace(0, lengths=(7, 19))
    log = priced(replace(trace.log, event_times=np.arange(len(trace.log.items))))
    settings = replace(default_settings(strategy), min_sessions=1, **options)
    return Replay(Trace(trace.model, log), np.arange(len(log.session_times)), settings)


def act(cursor):
    return (cursor.row[:, None] + torch.arange(cursor.source.action_size)).sin() / 2


def in_slate(outcome):
    return (outcome.slate == outcome.target[:, None]).any(1)


def novelty(log, event):
    items = log.items[log.events(log.sessions("environment"))].tolist()
    return -np.log((items.count(log.items[event]) + 1) / (len(items) + 1)) / np.log(len(items) + 1)


@pytest.mark.parametrize("strategy", ["noise", "boost"])
@pytest.mark.parametrize(
    ("reward", "worth"),
    [
        ("value", lambda log, event: np.nan_to_num(log.event_values[event])),
        (lambda o: (o.rank <= 5) * o.value, lambda log, e: np.nan_to_num(log.event_values[e])),
        ("novelty", novelty),
        (lambda o: o.hit & o.is_type("buy"), lambda log, event: log.event_outcomes[event]),
        (lambda o: (o.hit * o.target).numpy(), lambda log, event: log.items[event]),
        (in_slate, lambda log, event: 1),
    ],
)
def test_each_target_earns_what_a_plain_loop_gives(strategy, reward, worth):
    replay = priced_replay(strategy, reward=reward)
    ranks = rollout([replay], act, rewarded=True)
    earned = ranks.rewards.T
    worths = np.array([worth(replay.log, event) for event in replay.log.targets(replay.sessions)])
    assert not ranks.policy.equal(ranks.neutral) and earned.any()
    for own, row in zip(ranks[:2], earned, strict=True):
        np.testing.assert_allclose(row, (own.numpy() <= 5) * worths, rtol=1e-5)


@pytest.mark.parametrize("carry", [False, True])
def test_padding_earns_nothing_and_is_never_rank_zero(carry):
    replay = priced_replay(reward=lambda outcome: 1 + 0 / outcome.rank, carry=carry)
    step = replay.advance(cursors := replay.decisions(), act(cursors))
    assert (step.ranks == 0).any() and step.target_rewards.equal((step.ranks > 0).float())
    assert (step.rewards == 1).all()


@pytest.mark.parametrize("strategy", ["memory", "boost"])
def test_a_group_earns_what_its_actions_do_alone(strategy):
    replay = priced_replay(strategy, reward=lambda o: o.item_values[o.slate].mean(1))
    cursors = replay.decisions()
    actions = act(cursors)[:, None] * torch.tensor([1, 0, -1])[:, None]
    alone = torch.stack([replay.advance(cursors, one).rewards for one in actions.unbind(1)], 1)
    torch.testing.assert_close(replay.try_actions(cursors, actions), alone)
    assert alone[:, 0].any() and not alone[:, 1].any()


def test_the_value_signal_lifts_dear_items_by_what_the_model_could_know():
    replay = priced_replay("boost", value_signal=True)
    log, cursors = replay.log, replay.decisions()
    action = torch.zeros(len(cursors), replay.action_size)
    action[:, 0], action[:, -1] = -1, 1
    events = log.events(log.sessions("environment"))
    known = [e for e in events if not np.isnan(log.event_values[e])]
    means = {
        i: np.mean([log.event_values[e] for e in known if log.items[e] == i])
        for i in set(log.items[known])
    }
    assert (replay.advance(cursors, action).slates(1) == max(means, key=means.get)).all()
    assert replay.action_size == priced_replay("boost", reward="value").action_size + 1
    assert AgentSettings(EnvSettings(reward="value")).env.value_signal
    assert not AgentSettings(EnvSettings(reward="hit")).env.value_signal


def test_an_outcome_needs_only_tensors_and_the_log():
    log, ranks, targets = priced_replay().log, torch.tensor([1, 6]), torch.tensor([3, 4])
    outcome = Outcome(log, ranks, targets, 5, slate=lambda: pytest.fail("not read"))
    events = [e for e in log.events(log.sessions("train")) if log.items[e] == 3]
    usual = np.nanmean(log.event_values[events])
    assert compute_rewards("value", outcome).tolist() == pytest.approx([usual, 0])
    assert outcome.type.tolist() == [np.bincount(log.event_outcomes).argmax()] * 2


def broken(outcome, fault):
    return fault(outcome)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda o: o.rank[:, None], r"broken returned shape \(5, 1\).*shape \(5,\)"),
        (lambda o: np.array(o.item_ids[:5]), "broken returned <U.* values"),
        (lambda o: None, "broken returned a NoneType"),
        (lambda o: o.rank / 0, "broken returned NaN or infinity"),
        (lambda o: o.rank * torch.nan, "broken returned NaN or infinity"),
        (lambda o: o.rank.zero_().price, "broken failed: AttributeError"),
        (lambda o: o.value, "broken failed: This log has no values"),
        (lambda o: o.type, "broken failed: This log has no event types"),
    ],
)
def test_a_faulty_reward_is_named_and_moves_nothing(fault, message):
    env = gym.make("HGRU4REC-v0", reward=partial(broken, fault=fault)).unwrapped
    before = env.reset(seed=0)[0]
    with pytest.raises(InputError, match=message):
        env.step(env.neutral_action)
    assert (observe(env._envs._env.sessions).numpy() == before).all()


@pytest.mark.parametrize(
    ("reward", "message"),
    [("valu", "Unknown reward"), ("absent.fn", "cannot be imported"), ("value", "no values")],
)
def test_a_reward_that_cannot_work_is_refused_when_the_env_is_made(reward, message):
    with pytest.raises(InputError, match=message):
        gym.make("HGRU4REC-v0", reward=reward)


def test_two_functions_of_one_name_stay_apart_and_only_the_name_is_stored():
    envs = [gym.make("HGRU4REC-v0", reward=lambda o, n=n: 0 * o.rank + n) for n in (1, 2)]
    for env in envs:
        env.reset(seed=0)
    envs.append(copy.deepcopy(envs[1]))
    assert [env.step(env.unwrapped.neutral_action)[1] for env in envs] == [1, 2, 2]
    stored = asdict(EnvSettings(reward=in_slate))["reward"]
    assert type(stored) is str and stored == f"{__name__}.in_slate"


def test_every_kind_of_env_earns_the_same_and_gives_targets_and_slates():
    make = partial(gym.make_vec, "HGRU4REC-v0", 2, top_k=5)
    native = make(reward=in_slate)
    others = [
        make(reward="hit"),
        make(reward=f"{__name__}.in_slate", vectorization_mode="sync"),
        make(reward=lambda o: in_slate(o), vectorization_mode="async"),
        pickle.loads(pickle.dumps(native)),
    ]
    for env in (native, *others):
        env.reset(seed=0)
    for action in np.random.default_rng(0).normal(0, 0.1, (12, *native.action_space.shape)):
        _, reward, _, _, info = native.step(action)
        real = info["ranks"] > 0
        assert ((info["targets"] >= 0) == real).all()
        held = (info["slates"] == info["targets"][..., None]).any(2)
        assert (held == (info["ranks"] <= 5))[real].all()
        for env in others:
            _, theirs, _, _, their_info = env.step(action)
            assert (
                theirs == pytest.approx(reward) and (their_info["slates"] == info["slates"]).all()
            )
    assert len(native.item_ids) > info["slates"].max() > 0
    for env in others:
        env.close()


def test_evaluate_policy_scores_the_reward():
    def policy(observations):
        return np.full((len(observations), 11), 0.1)

    scores = hgru_gym.evaluate_policy(policy, "HGRU4REC-Memory-v0", reward=lambda o: 2 * o.hit)
    paired = scores["paired"]["all"]["recall@5"]
    assert scores["reward"]["mean"] == pytest.approx(2 * scores["policy"]["all"]["recall@5"])
    for key in ("gain", "low", "high"):
        assert scores["reward"][key] == pytest.approx(2 * paired[key])


def test_training_sees_the_same_rewards_in_any_currency_and_no_outlier():
    log, value = random_trace(0, users=300).log, EnvSettings(reward="value")
    pounds, yen = (RewardNormalizer.of(value, priced(log, factor), CPU) for factor in (1, 200))
    rewards = torch.tensor([0.0, 1.0, -3.0, 1e9])
    torch.testing.assert_close(pounds.scaled(rewards), yen.scaled(200 * rewards))
    assert 0.1 < pounds.scaled(rewards)[1] < 1 and pounds.scaled(rewards)[3] < 100


@pytest.mark.parametrize("value", [0.0, np.nan])
def test_values_that_can_earn_nothing_are_refused(value):
    log = log_of([[[0, 1], [1, 0]]], 2)
    with pytest.raises(InputError, match="empty or zero"):
        require_usable("value", replace(log, event_values=np.full(4, value, np.float32)))
