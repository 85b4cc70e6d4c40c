"""Every env id through each library's own way of stepping it."""

import logging
import os
import tempfile
import warnings
from itertools import product

# Ray reads these on import. No cluster is started: see train_rllib.py.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

import gymnasium as gym
import minari
import numpy as np
import ray
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from stable_baselines3 import PPO
from tianshou.algorithm.algorithm_base import RandomActionPolicy
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from torchrl.envs import GymWrapper

import hgru_gym
from hgru_gym.envs.strategies import STRATEGIES

CASES = [
    *((f"HGRU4REC-{name}v0", {}) for name in ("", "Memory-", "Boost-")),
    ("HGRU4REC-v0", {"episode": "user"}),
    *(("HGRU4REC-Sim-v1", {"strategy": name}) for name in STRATEGIES),
]
NUM_ENVS, STEPS = (
    16,
    40,
)  # with fewer envs all could end at once, and TorchRL would reset them twice
warnings.filterwarnings("ignore", message=r"`\w+` is set to None")
logging.getLogger("torchrl").setLevel(logging.WARNING)


def stable_baselines3(env_id, options):
    envs = hgru_gym.sb3.make_vec_env(env_id, NUM_ENVS, seed=0, **options)
    assert (
        PPO("MlpPolicy", envs, n_steps=STEPS, batch_size=STEPS)
        .learn(NUM_ENVS * STEPS)
        .ep_info_buffer
    )


def torchrl(env_id, options):
    """It must see what one NumPy env gives, with each episode's last observation."""
    for mode, array in product(("Disabled", "SameStep"), ("torch", "numpy")):
        envs = gym.make_vec(
            env_id, NUM_ENVS, autoreset_mode=mode, array=array, user_ids=False, **options
        )
        wrapped = GymWrapper(
            envs, categorical_action_encoding=True, convert_actions_to_numpy=array == "numpy"
        )
        seen = wrapped.rollout(
            STEPS, tensordict=wrapped.reset(seed=0), auto_reset=False, break_when_any_done=False
        )[0]
        assert seen["next", "terminated"].any()
        env = gym.make(env_id, **options)
        env.reset(seed=0)
        for step in seen:
            observation, reward, ended, _, _ = env.step(step["action"].numpy())
            np.testing.assert_allclose(step["next", "observation"], observation, atol=1e-4)
            np.testing.assert_allclose(step["next", "reward"], reward, atol=1e-6)
            if ended:
                env.reset()


def tianshou(env_id, options):
    envs = DummyVectorEnv([lambda: gym.make(env_id, **options)] * NUM_ENVS)
    buffer = VectorReplayBuffer(NUM_ENVS * STEPS, NUM_ENVS)
    collector = Collector(RandomActionPolicy(envs.action_space[0]), envs, buffer)
    assert collector.collect(
        n_step=NUM_ENVS * STEPS, random=True, reset_before_collect=True
    ).n_collected_episodes


def rllib(env_id, options):
    config = PPOConfig().environment(f"hgru_gym:{env_id}", env_config=options)
    config.env_runners(
        num_env_runners=0,
        num_envs_per_env_runner=NUM_ENVS,
        gym_env_vectorize_mode="vector_entry_point",
    )
    episodes = SingleAgentEnvRunner(config=config).sample(num_timesteps=NUM_ENVS * STEPS)
    assert any(episode.is_terminated for episode in episodes)
    assert not ray.is_initialized()


def minari_dataset(env_id, options):
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MINARI_DATASETS_PATH"] = folder
        env, ended = minari.DataCollector(gym.make(env_id, **options), record_infos=True), False
        env.reset(seed=0)
        while not ended:
            ended = env.step(env.action_space.sample())[2]
        dataset = env.create_dataset("check-v0", algorithm_name="random", description="Uniform")
        env, episode = dataset.recover_environment(), dataset[0]
        env.reset(seed=0)
        np.testing.assert_array_equal(
            [env.step(x)[0] for x in episode.actions], episode.observations[1:]
        )


for case in CASES:
    with gym.make(case[0], **case[1]):  # the others share what this one loads
        for check in (stable_baselines3, torchrl, tianshou, rllib, minari_dataset):
            check(*case)
    print(*case, "works in all five")
