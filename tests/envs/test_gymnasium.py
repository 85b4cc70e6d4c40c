import pickle
import subprocess
import sys
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.error import ResetNeeded
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import vector as wrappers
from stable_baselines3.common.env_checker import check_env as check_sb3
from stable_baselines3.common.env_util import make_vec_env as make_dummy_vec_env

import hgru_gym
from hgru_gym import InputError
from hgru_gym.envs.settings import EnvSettings
from hgru_gym.envs.strategies import STRATEGIES
from hgru_gym.runs import DEMO_RUN, Run
from tests.envs.sameness import assert_same

IDS = THESIS, MEMORY, BOOST, SIM = (
    "HGRU4REC-v0",
    "HGRU4REC-Memory-v0",
    "HGRU4REC-Boost-v0",
    "HGRU4REC-Sim-v1",
)


@pytest.fixture(params=IDS)
def env_id(request, boost_run, monkeypatch):
    """Each id, on a run under the forward split."""
    monkeypatch.setenv("HGRU_GYM_RUN", str(boost_run.path))
    return request.param


def test_both_checkers_pass_without_a_warning(env_id):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_env(gym.make(env_id).unwrapped)
        check_sb3(gym.make(env_id))


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("episode", ["session", "user"])
@pytest.mark.parametrize("name", [THESIS, SIM])
def test_the_checker_passes_on_every_strategy_with_both_users(name, episode, strategy, boost_run):
    env = gym.make(name, run=boost_run.path, strategy=strategy, episode=episode).unwrapped
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_env(env, skip_close_check=True)
    env.action_space.seed(0)
    env.reset(seed=0)
    for _ in range(15):
        observation, _, ended, _, _ = env.step(env.action_space.sample())
        assert observation in env.observation_space
        if ended:
            env.reset()


def test_making_an_env_imports_no_training_library():
    code = (
        "import sys, gymnasium as gym\n"
        "env = gym.make('hgru_gym:HGRU4REC-v0'); env.reset(); env.step(env.action_space.sample())\n"
        "from hgru_gym import Recommender, runs; Recommender.load(runs.DEMO_RUN).recommend()\n"
        "print([name for name in ('lightning', 'wandb', 'polars') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-W", "error", "-c", code], text=True) == "[]\n"


def test_the_demo_is_small_and_marked_synthetic():
    assert sum(file.stat().st_size for file in DEMO_RUN.rglob("*")) < 3_000_000
    assert Run(DEMO_RUN).read_json("data.json")["synthetic"]


@pytest.mark.parametrize("strategy", ["noise", "gate", "memory", "boost"])
@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_the_native_vector_env_equals_sync_vector_env(strategy, mode, boost_run, monkeypatch):
    monkeypatch.setenv("HGRU_GYM_RUN", str(boost_run.path))
    native = gym.make_vec(THESIS, 5, strategy=strategy, autoreset_mode=mode)
    plain = gym.make_vec(THESIS, 5, "sync", {"autoreset_mode": mode}, strategy=strategy)
    assert native.metadata["autoreset_mode"] is native.autoreset_mode is mode
    assert_same(native.reset(seed=3), plain.reset(seed=3))
    native.action_space.seed(0)
    ends = transitions = decisions = 0
    for step in range(30):
        actions = native.action_space.sample() * 0.3
        result = native.step(actions)
        assert_same(result, plain.step(actions))
        terminated, info = result[2], result[4]
        ends += terminated.sum()
        scored = info["ranks"] + info.get("final_info", {"ranks": 0})["ranks"]
        decisions += (scored[:, 0] > 0).sum()
        transitions += 5 - terminated.sum() * (mode is AutoresetMode.NEXT_STEP and step < 29)
        if mode is AutoresetMode.DISABLED and terminated.any():
            seeds = [7, None, 2**63 + 9, None, 0] if step % 2 else None
            resets = [
                env.reset(seed=seeds, options={"reset_mask": terminated}) for env in (native, plain)
            ]
            assert_same(*resets)
    assert ends > 5
    assert transitions == decisions


def test_the_first_two_ids_keep_their_spaces_and_settings(tiny_run):
    for name, sizes, settings in (
        (THESIS, (16, 49), ("noise", "hit", None, False, 5, 5, 3, True)),
        (MEMORY, (11, 81), ("memory", "ndcg", None, True, 1, 1, 2, False)),
    ):
        env = gym.make(name, run=tiny_run.path).unwrapped
        assert (*env.action_space.shape, *env.observation_space.shape) == sizes
        assert env.options.settings == EnvSettings(*settings)
        assert env.reset(seed=0)[1]["position"] == env.options.settings.min_step + 1


def test_statistics_and_normalising_wrappers_work():
    envs = wrappers.RecordEpisodeStatistics(gym.make_vec(THESIS, 8))
    envs = wrappers.NormalizeReward(wrappers.NormalizeObservation(envs))
    envs.reset(seed=0)
    lengths, finished = Run(DEMO_RUN).log.session_lengths, 0
    for _ in range(12):
        observations, _, terminated, _, info = envs.step(envs.unwrapped.neutral_action)
        for row in np.flatnonzero(terminated):
            assert info["episode"]["l"][row] == (lengths[info["session"][row]] - 1) // 5
            finished += 1
    assert finished > 8
    assert abs(observations.mean()) < 0.3


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_async_vector_env(context):
    envs = gym.make_vec(MEMORY, 2, "async", {"context": context}, split="valid")
    native = gym.make_vec(MEMORY, 2, split="valid")
    try:
        assert_same(native.reset(seed=1), envs.reset(seed=1))
        assert_same(
            native.step(native.neutral_action + 0.2), envs.step(native.neutral_action + 0.2)
        )
    finally:
        envs.close()


def test_a_pickled_env_is_small_and_goes_on_from_where_it_was(env_id):
    for env in (gym.make(env_id).unwrapped, gym.make_vec(env_id, 3)):
        env = pickle.loads(pickle.dumps(env))
        env.reset(seed=4)
        env.step(env.neutral_action + 0.3)
        stored = pickle.dumps(env)
        twin = pickle.loads(stored)
        assert len(stored) < 50_000
        assert_same(twin.step(env.neutral_action), env.step(env.neutral_action))
        assert_same(twin.reset(), env.reset())


def test_envs_share_weights_and_states():
    one, two, other = (
        gym.make(MEMORY, split=split).unwrapped._envs._env for split in ("agent", "agent", "valid")
    )
    assert one.dynamics is two.dynamics
    assert one.dynamics.model is other.dynamics.model


def trace(env_id=MEMORY, **options):
    envs = gym.make_vec(env_id, 16, **{"split": "test", **options})
    observations, _ = envs.reset(seed=0)
    steps = [envs.step(envs.neutral_action + 0.2) for _ in range(3)]
    return [observations.tobytes(), *(step[0].tobytes() + step[1].tobytes() for step in steps)]


@pytest.mark.parametrize(
    "option",
    [
        {"split": "valid"},
        {"model": "hgru4rec"},
        {"strategy": "gate"},
        {"reward": "mrr"},
        {"cutoff": 2},
        {"paired": False},
        {"interval": 2},
        {"min_step": 2},
        {"min_sessions": 9},
        {"carry": True},
        {"observation": "features"},
    ],
    ids=str,
)
def test_every_option_has_an_effect(option):
    assert trace(**option) != trace()


def test_the_run_comes_from_the_argument_then_the_environment(tiny_run, monkeypatch):
    monkeypatch.setenv("HGRU_GYM_RUN", str(tiny_run.path))
    assert gym.make(THESIS).action_space.shape == (16,)
    assert gym.make(THESIS, run=str(DEMO_RUN)).action_space.shape == (100,)


def test_slices_name_the_whole_observation():
    env, short = (
        gym.make(MEMORY, observation=kind, min_step=3).unwrapped for kind in ("all", "features")
    )
    observation, slices = env.reset(seed=0)[0], env.observation_slices
    assert list(slices) == ["init", "predicted", "session", "log_step", "features"]
    assert_same(np.concatenate([observation[part] for part in slices.values()]), observation)
    assert observation[slices["log_step"]] == pytest.approx(np.log(3))
    assert_same(short.reset(seed=0)[0], observation[slices["features"]])


def test_render_shows_the_decision_in_the_logs_ids():
    env, log = gym.make(MEMORY, render_mode="ansi"), Run(DEMO_RUN).log
    _, info = env.reset(seed=0)
    first, target = (log.item_ids[item] for item in log.session_items(info["session"])[:2])
    assert "agent:" not in env.render()
    _, _, _, _, info = env.step(env.unwrapped.neutral_action + 0.4)
    lines = env.render().splitlines()
    assert lines[0].startswith(f"user {info['user']},")
    assert [line.split()[-1] for line in lines[1:3]] == [first, target]
    for line, key in zip(lines[3:], ("neutral_ranks", "ranks"), strict=True):
        assert line.endswith(f" {min(info[key][0], 20)})")


@pytest.mark.parametrize("vector", [False, True])
def test_bad_calls_say_what_to_do_and_change_nothing(vector):
    env, twin = (gym.make_vec(MEMORY, 2) if vector else gym.make(MEMORY).unwrapped for _ in "ab")
    zero = env.neutral_action
    with pytest.raises(ResetNeeded, match="reset"):
        env.step(zero)
    env.reset(seed=0), twin.reset(seed=0)
    for action, message in ((zero[1:], "give shape"), (zero + np.nan, "finite"), ("up", "NumPy")):
        with pytest.raises(InputError, match=message):
            env.step(action)
    with pytest.raises(InputError, match="reset takes"):
        env.reset(options={"user": "x"})
    assert_same(env.step(zero.astype(np.float64) + 1e300), twin.step(zero + 1))


def test_stepping_past_the_end_needs_a_reset():
    env = gym.make(THESIS).unwrapped
    env.reset(seed=0)
    while not env.step(env.neutral_action)[2]:
        pass
    with pytest.raises(ResetNeeded, match="has ended"):
        env.step(env.neutral_action)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stratgy": "gate"}, "Unknown option 'stratgy'.*strategy"),
        ({"strategy": "push"}, "choose one of noise, gate, memory"),
        ({"split": "environment"}, "choose one of agent, valid, test"),
        ({"model": "hgru4rec"}, "split='test'"),
        ({"run": "nowhere"}, "hgru run LOG --out nowhere"),
        ({"interval": 0}, "interval must be"),
        ({"interval": 1.5}, "whole number"),
        ({"carry": "no"}, "True, False"),
        ({"device": "abacus"}, "try 'auto'"),
    ],
)
def test_bad_options_say_what_to_do(options, message):
    with pytest.raises(InputError, match=message):
        gym.make(THESIS, **options)


@pytest.mark.filterwarnings("ignore:.*render_mode")
@pytest.mark.parametrize("limit", [None, 6])
def test_the_sb3_adapter_equals_its_own_dummy_vec_env(env_id, limit):
    ours, theirs = (
        hgru_gym.sb3.make_vec_env(env_id, 4, seed=5, max_episode_steps=limit),
        make_dummy_vec_env(env_id, 4, seed=5, env_kwargs={"max_episode_steps": limit}),
    )
    session = gym.make(env_id).reset(seed=9)[1]["session"]
    for envs in (ours, theirs):
        envs.set_options([{}, {"session": session}, {}, {}])
    assert_same(ours.reset(), theirs.reset())
    actions, ends = np.full((4, *ours.action_space.shape), 0.2, np.float32), 0
    for _ in range(20):
        results = ours.step(actions), theirs.step(actions)
        for row in np.flatnonzero(results[0][2]):
            episodes = [result[3][row].pop("episode") for result in results]
            assert episodes[0]["l"] == episodes[1]["l"]
            ends += 1
        assert_same(*results)
    assert ends > 2
