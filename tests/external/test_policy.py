import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import hgru_gym
from hgru_gym import InputError, evaluate_policy
from hgru_gym.agents.stored import StoredAgent
from hgru_gym.evaluation.stored import stored_ranks

BOOST, MEMORY = "HGRU4REC-Boost-v0", "HGRU4REC-Memory-v0"


def test_our_agent_as_a_named_policy_gets_its_own_results(run):
    agent = StoredAgent.load(run, "agent", "cpu")
    options = {"run": run.path, "model": "hgru4rec", "observation": "features", "name": "twin"}
    found = evaluate_policy(lambda seen: agent(torch.from_numpy(seen)), BOOST, **options)
    results = run.read_json("results.json")
    assert results["test"]["twin"] == results["test"]["hgru4rec+agent"] == found["policy"]
    assert found["against"]["rules"] == results["paired"]["hgru4rec+agent"]["rules"]
    assert "Your policies on <code>hgru4rec</code>" in (run.path / "report.html").read_text()
    with pytest.raises(InputError, match="on test"):
        evaluate_policy(np.zeros_like, BOOST, "valid", run=run.path, name="early")
    arrays, metadata = run.load("models/hgru4rec")
    run.save("models/hgru4rec", arrays | {"items": 2 * arrays["items"]}, metadata)
    assert "twin" not in stored_ranks(run)


def test_a_normalised_sb3_model_gets_into_the_report(run):
    options = {"run": run.path, "observation": "features"}
    envs = VecNormalize(hgru_gym.sb3.make_vec_env(BOOST, 8, **options))
    model = PPO("MlpPolicy", envs, n_steps=8, n_epochs=1, seed=0).learn(64)
    count = envs.obs_rms.count
    found = evaluate_policy(model, envs, name="ppo")
    lead = found["against"]["hgru4rec+agent"]["all"]["mrr@5"]
    assert lead["low"] < lead["gain"] < lead["high"] and envs.obs_rms.count == count
    assert "<code>ppo</code>" in (run.path / "report.html").read_text()

    def scored(change):
        return evaluate_policy(
            lambda x: model.predict(change(x), deterministic=True)[0], BOOST, **options
        )["policy"]

    assert scored(envs.normalize_obs) == found["policy"] != scored(np.copy)
    assert evaluate_policy(model, BOOST, **options)["policy"] == found["policy"]


def as_dict(env):
    space = spaces.Dict(x=env.observation_space)
    return wrappers.TransformObservation(env, lambda seen: {"x": seen}, space)


def single(env):
    env = wrappers.RescaleAction(wrappers.NormalizeObservation(env), np.float32(0), np.float32(4))
    return wrappers.NormalizeReward(as_dict(wrappers.RecordEpisodeStatistics(env)))


def vector(options):
    envs = wrappers.vector.NormalizeObservation(gym.make_vec(MEMORY, 7, **options))
    envs = wrappers.vector.RescaleAction(envs, np.float32(0), np.float32(4))
    return wrappers.vector.VectorizeTransformObservation(envs, as_dict)


@pytest.mark.filterwarnings("ignore:.*render_mode")
@pytest.mark.parametrize(
    "make",
    [
        lambda options: single(gym.make(MEMORY, **options)),
        lambda options: gym.make_vec(MEMORY, 1, "sync", wrappers=[single], **options),
        lambda options: make_vec_env(MEMORY, env_kwargs=options, wrapper_class=single),
        vector,
    ],
)
def test_wrappers_act_as_they_did_in_training(tiny_run, make):
    options = {"run": tiny_run.path, "observation": "features"}
    env = make(options)
    env.reset()
    action = env.action_space.sample()
    env.step(action[None] if hasattr(env, "step_wait") else action)
    inner = getattr(env, "envs", [env])[0]
    while "obs_rms" not in vars(inner):
        inner = inner.env
    mean, deviation = inner.obs_rms.mean.copy(), np.sqrt(inner.obs_rms.var + inner.epsilon)
    found = evaluate_policy(lambda seen: 2 + np.tanh(seen["x"][:, :11]), env)
    plain = evaluate_policy(
        lambda x: np.tanh((x - mean) / deviation)[:, :11] / 2, MEMORY, **options
    )
    assert found["policy"]["all"] == pytest.approx(plain["policy"]["all"], abs=1e-4)
    assert found["policy"]["all"] != pytest.approx(found["neutral"]["all"], abs=1e-3)
    assert inner.update_running_mean and np.array_equal(inner.obs_rms.mean, mean)


def test_a_wrapper_that_remembers_and_a_foreign_env_are_refused(tiny_run):
    for env, message in (
        (wrappers.FrameStackObservation(gym.make(MEMORY, run=tiny_run.path), 2), "FrameStack"),
        (
            wrappers.TimeAwareObservation(gym.make(MEMORY, run=tiny_run.path, max_episode_steps=9)),
            "TimeAware",
        ),
        (VecFrameStack(hgru_gym.sb3.make_vec_env(MEMORY, run=tiny_run.path), 2), "VecFrameStack"),
        (gym.make("CartPole-v1"), "not an env of"),
    ):
        with pytest.raises(InputError, match=message):
            evaluate_policy(np.zeros_like, env)


def test_compare_keeps_the_sign_of_an_interval_on_a_negative_reward(run):
    def cost(outcome):
        return outcome.hit.float() - 2

    def policy(observations):
        return -observations[:, -33:-1]

    evaluate_policy(policy, "HGRU4REC-Sim-v1", run=run.path, reward=cost, episodes=100, name="ours")
    rows = hgru_gym.compare(run, methods="ours").filter(method="ours").to_dicts()
    assert rows[-1]["mean"] < 0
    assert all(row["low"] <= row["gain"] <= row["high"] for row in rows)
