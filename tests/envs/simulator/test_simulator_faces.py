"""`HGRU4REC-Sim-v0`, as Gymnasium's users meet it."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode

from hgru_gym import InputError, evaluate_policy
from hgru_gym.agent.stored import StoredAgent
from hgru_gym.runs import DEMO_RUN, Run

ID = "hgru_gym:HGRU4REC-Sim-v0"
CASES = [{"strategy": name} for name in ("slate", "item", "boost")] + [{"signals": True}]


@pytest.fixture(scope="module", autouse=True)
def fitted_once():
    """Envs share their user while one is open."""
    with gym.make(ID), gym.make(ID, signals=True):
        yield


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", CASES)
def test_gymnasiums_checker_passes(options):
    check_env(gym.make(ID, **options).unwrapped)


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize("options", CASES[:3])
def test_native_equals_sync(options, mode):
    native = gym.make_vec(ID, 5, autoreset_mode=mode, **options)
    sync = gym.make_vec(ID, 5, "sync", {"autoreset_mode": mode}, **options)
    native.action_space.seed(0)
    results, ends = [envs.reset(seed=3) for envs in (native, sync)], 0
    for _ in range(40):
        assert_same(*results)
        assert results[0][0] in native.observation_space
        if len(results[0]) > 2 and (ended := results[0][2]).any():
            ends += ended.sum()
            if mode is AutoresetMode.DISABLED:
                assert_same(*(envs.reset(options={"reset_mask": ended}) for envs in (native, sync)))
        actions = native.action_space.sample()
        results = [envs.step(actions) for envs in (native, sync)]
    assert ends > 5


def assert_same(ours, theirs):
    if isinstance(ours, dict):
        assert ours.keys() == theirs.keys()
        ours, theirs = ([one[key] for key in ours] for one in (ours, theirs))
    if isinstance(ours, list | tuple) or getattr(ours, "dtype", None) == np.dtype(object):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(ours, np.ndarray):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    else:
        assert ours == theirs


def played(policy=None, steps=25, **options):
    envs = gym.make_vec(ID, 64, autoreset_mode=AutoresetMode.NEXT_STEP, **options)
    seen, parts = envs.reset(seed=0)[0], []
    for _ in range(steps):
        seen, reward, ended, _, info = envs.step(policy(seen) if policy else envs.neutral_action)
        parts.append({"reward": reward, "ended": ended, **info})
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def test_zero_shows_the_models_best_in_every_strategy():
    first, *others = (played(steps=8, **options) for options in CASES)
    for other in others:
        assert_same([first["slate"], first["target"]], [other["slate"], other["target"]])


def test_the_slate_matters_as_much_as_the_pull_says():
    def noise(seen):
        return np.random.default_rng(0).uniform(-1, 1, (len(seen), 32))

    assert (played(pull=1)["target"] == played(noise, pull=1)["target"]).all()
    assert (played()["target"] != played(noise)["target"]).mean() > 0.3
    clicks = [played(pull=pull)["clicked"].mean() for pull in (1, 3, 20)]
    assert clicks[0] + 0.1 < clicks[1] < clicks[2] - 0.1


def test_rewards():
    events, clicks = played(), played(reward="clicks", slate_size=2)
    assert (events["reward"] == (events["target"] >= 0)).all()
    on_slate = (clicks["slate"] == clicks["target"][:, None]).any(1) & (clicks["target"] >= 0)
    assert (clicks["reward"] == on_slate).all() and (clicks["clicked"] == on_slate).all()
    own = played(reward=lambda outcome: (outcome.rank <= 5) * outcome.target, slate_size=2)
    assert (own["reward"] == on_slate * clicks["target"]).all()
    with pytest.raises(InputError, match="has no values"):
        gym.make(ID, reward="value")


def test_the_runs_own_agent_acts_in_the_simulator():
    agent = StoredAgent.load(Run(DEMO_RUN), "agent", "cpu")
    options = {"strategy": "boost", "observation": "features", "steps": 5}
    acted = played(lambda seen: agent(torch.from_numpy(seen)).numpy(), **options)
    assert acted["clicked"].mean() > 0.2
    assert (acted["slate"] != played(**options)["slate"]).any()


def test_a_failed_reward_or_a_bad_action_changes_nothing():
    def flaky(outcome):
        return outcome.rank * (np.nan if broken else 1.0)

    ours, theirs = (gym.make(ID, strategy="item", reward=flaky).unwrapped for _ in "ab")
    broken = True
    for env in (ours, theirs):
        env.reset(seed=1)
    for action, cause in (
        (0, "flaky returned NaN"),
        (32, "0 to 31"),
        (0.5, "whole"),
        ([0], "shape"),
    ):
        with pytest.raises(InputError, match=cause):
            ours.step(action)
    broken = False
    assert_same(ours.step(7), theirs.step(7))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"pull": 0}, "pull must be"),
        ({"pull": float("nan")}, "pull must be"),
        ({"slate_size": 33}, "slate_size must be"),
        ({"strategy": "noise"}, "Unknown strategy"),
        ({"strategy": "boost", "signals": False}, "weighs the signals"),
        ({"reward": "click"}, "Unknown reward"),
        ({"user": "second-user"}, "hgru simulate"),
        ({"carry": True}, "Unknown option"),
    ],
)
def test_bad_options_are_named(options, cause):
    with pytest.raises(InputError, match=cause):
        gym.make(ID, **options)


def test_it_pickles_replays_a_start_and_renders():
    env = gym.make(ID, render_mode="ansi").unwrapped
    info = env.reset(seed=5)[1]
    assert "neutral: item-" in env.render()
    copy = pickle.loads(pickle.dumps(env))
    assert_same(step := env.step(env.neutral_action), copy.step(env.neutral_action))
    assert f"took:    {env.item_ids[step[4]['target']]} " in env.render()
    assert env.reset(seed=9, options={"session": info["session"]})[1]["user"] == info["user"]


def test_a_policy_is_scored_against_neutral_on_the_same_draws():
    def gains(place, env=ID, **options):
        scores = evaluate_policy(lambda seen: np.full(len(seen), place), env, **options)
        assert scores["simulated"]
        return scores["policies"]["policy"]["clicks"]

    options = {"strategy": "item", "slate_size": 1}
    assert gains(0, **options)["gain"] == 0
    assert gains(31, gym.make(ID, **options))["high"] < -0.5
    with pytest.raises(InputError, match="no result on test"):
        gains(0, name="mine", **options)


@pytest.mark.parametrize("env_id", [ID, "HGRU4REC-v0"])
def test_infos_can_be_numbers_alone(env_id):
    named, numbered = (gym.make(env_id, user_ids=ids).reset(seed=0)[1] for ids in (True, False))
    assert Run(DEMO_RUN).log.user_ids[numbered["user"]] == named["user"]
