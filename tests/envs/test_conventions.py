"""What users of any Gymnasium env expect."""

import pickle
import re
import shutil
import weakref
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode

from hgru_gym import InputError, evaluate_policy
from hgru_gym.envs import tensor_env
from hgru_gym.envs.memory import FEATURES
from hgru_gym.runs import DEMO_RUN, Run
from tests.envs.sameness import assert_same

THESIS, MEMORY, BOOST = "HGRU4REC-v0", "HGRU4REC-Memory-v0", "HGRU4REC-Boost-v0"
DOCS = Path(__file__).parents[2] / "docs"
both_faces = pytest.mark.parametrize("vector", [False, True])


def make(vector, **options):
    return gym.make_vec(THESIS, 3, **options) if vector else gym.make(THESIS, **options)


def dynamics_of(env):
    return getattr(env, "_envs", env)._env.dynamics


def test_a_single_env_keeps_its_users_id_as_torch():
    pytest.importorskip("array_api_compat")
    env, plain = gym.wrappers.NumpyToTorch(gym.make(THESIS)), gym.make(THESIS)
    info, expected = env.reset(seed=0)[1], plain.reset(seed=0)[1]
    assert info["user"] == expected["user"]
    env.reset(options={"session": info["session"]})
    assert env.step(torch.zeros(100))[4]["user"] == expected["user"]


@pytest.mark.parametrize("kind", ["vector_entry_point", "sync"])
@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_a_vector_env_works_as_torch(kind, mode):
    pytest.importorskip("array_api_compat")
    chosen = {"autoreset_mode": mode}
    plain = gym.make_vec(THESIS, 4, **chosen)
    options = {"vector_kwargs": chosen} if kind == "sync" else chosen
    envs = gym.wrappers.vector.NumpyToTorch(gym.make_vec(THESIS, 4, kind, **options))
    assert list(envs.reset(seed=0)[1]["user"]) == list(plain.reset(seed=0)[1]["user"])
    ends = 0
    for _ in range(6):
        *_, ended, _, info = envs.step(torch.zeros(4, 100))
        expected = plain.step(plain.neutral_action)[4]
        assert list(info["user"]) == list(expected["user"])
        assert torch.equal(info["ranks"], torch.from_numpy(expected["ranks"]))
        ends += ended.sum()
        for row in np.flatnonzero(expected.get("_final_obs", [])):
            assert_same(info["final_obs"][row].numpy(), expected["final_obs"][row])
            assert info["final_info"]["user"][row] == expected["final_info"]["user"][row]
        if mode is AutoresetMode.DISABLED and ended.any():
            envs.reset(options={"reset_mask": ended})
            plain.reset(options={"reset_mask": ended.numpy()})
    assert ends > 0


@both_faces
def test_a_generator_that_the_user_sets_chooses_the_episodes(vector):
    def sessions(env, seed):
        env.np_random = np.random.default_rng(seed)
        return np.ravel([env.reset()[1]["session"] for _ in range(5)]).tolist()

    env = make(vector)
    first = sessions(env, 1)
    assert sessions(env, 2) != first == sessions(env, 1) == sessions(make(vector), 1)
    fresh = make(vector)
    assert_same([env.reset(seed=3), env.reset()], [fresh.reset(seed=3), fresh.reset()])


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_a_step_limit_truncates_as_it_does_in_single_envs(mode):
    options = {"max_episode_steps": 2, "interval": 2}
    native = gym.make_vec(THESIS, 5, autoreset_mode=mode, **options)
    plain = gym.make_vec(THESIS, 5, "sync", {"autoreset_mode": mode}, **options)
    assert_same(native.reset(seed=3), plain.reset(seed=3))
    actions, cut_short = native.neutral_action + 0.1, 0
    for _ in range(12):
        result = native.step(actions)
        assert_same(result, plain.step(actions))
        terminated, truncated = result[2:4]
        cut_short += (truncated & ~terminated).sum()
        if mode is AutoresetMode.DISABLED and (terminated | truncated).any():
            with pytest.raises(ResetNeeded, match=r"terminated \| truncated"):
                native.step(actions)
            for envs in (native, plain):
                envs.reset(options={"reset_mask": terminated | truncated})
    assert cut_short > 5
    with pytest.raises(InputError, match="max_episode_steps must"):
        gym.make_vec(THESIS, 2, max_episode_steps=0)


@pytest.mark.parametrize("replay_bytes", [tensor_env.REPLAY_BYTES, 100_000])
@both_faces
def test_a_reset_can_choose_the_session(vector, replay_bytes, tiny_run, monkeypatch):
    monkeypatch.setattr(tensor_env, "REPLAY_BYTES", replay_bytes // 4)
    env = make(vector, run=tiny_run.path, min_step=1, interval=1).unwrapped
    first = env.reset(seed=1)
    step = env.step(env.neutral_action + 0.2)
    assert np.any(env.reset(seed=2)[1]["session"] != first[1]["session"])
    assert_same(env.reset(options={"session": first[1]["session"]}), first)
    assert_same(pickle.loads(pickle.dumps(env)).step(env.neutral_action + 0.2), step)
    assert np.any(env.reset()[1]["session"] != first[1]["session"])
    env.close()


@both_faces
@pytest.mark.parametrize("session", [0, -1, 10**9, 1.5, "7"])
def test_a_session_that_is_no_episode_is_refused_with_one_that_is(vector, session):
    env = make(vector)
    with pytest.raises(InputError, match="not one of this env's episodes") as refusal:
        env.reset(options={"session": session})
    advised = int(re.search(r"such as (\d+)", str(refusal.value))[1])
    assert np.all(env.reset(options={"session": advised})[1]["session"] == advised)


@both_faces
@pytest.mark.parametrize("user", [{}, {"user": "hgru_gym.SimulatedUser"}])
def test_closing_the_last_env_frees_the_states_and_the_weights(vector, user, run_copy):
    one, two = (make(vector, run=run_copy.path, **user).unwrapped for _ in "ab")
    for env in (one, two):
        env.reset(seed=0)
        env.step(env.neutral_action)
    replay = dynamics_of(one)
    held = [weakref.ref(replay), weakref.ref(replay.model)]
    del replay
    one.close()
    assert dynamics_of(make(vector, run=run_copy.path, **user).unwrapped) is held[0]()
    expected = two.reset()
    two.close()
    assert [ref() for ref in held] == [None, None]
    assert_same(one.reset(), expected)


@both_faces
@pytest.mark.parametrize("replaced", ["run", "model"])
def test_a_pickled_env_refuses_another_run(vector, replaced, run_copy):
    env = make(vector, run=run_copy.path)
    env.reset(seed=0)
    if replaced == "run":
        shutil.copytree(DEMO_RUN, run_copy.path, dirs_exist_ok=True)
    else:
        shutil.copy(run_copy.file("models/hgru4rec"), run_copy.file("models/environment"))
    with pytest.raises(InputError, match="no longer the one"):
        pickle.loads(pickle.dumps(env))


def test_a_policys_score_names_its_run(run_copy):
    demo = evaluate_policy(lambda rows: np.zeros((len(rows), 100)), THESIS)
    assert (Path(demo["run"]), demo["synthetic"]) == (Run(DEMO_RUN).path, True)
    (run_copy.path / "data.json").write_text('{"synthetic": false}')
    own = evaluate_policy(lambda rows: np.zeros((len(rows), 16)), THESIS, run=run_copy.path)
    assert (Path(own["run"]), own["synthetic"]) == (run_copy.path, False)


@pytest.mark.parametrize(
    ("name", "page"),
    [(THESIS, "hgru4rec"), (MEMORY, "memory"), (BOOST, "boost"), ("HGRU4REC-Sim-v1", "sim")],
)
def test_the_docs_give_the_sizes_of_the_spaces(name, page):
    text, env = (DOCS / "envs" / f"{page}.md").read_text(), gym.make(name)
    actions = "(H,)" if env.action_space.shape == (100,) else env.action_space.shape
    assert f"## Action Space\n\n`Box(-1, 1, {actions})`" in text
    extra = env.observation_space.shape[0] - 3 * 100
    assert f"## Observation Space\n\n`Box((3H + {extra},))`" in text
    assert f"observes {len(FEATURES)} features" in (DOCS / "method.md").read_text()
